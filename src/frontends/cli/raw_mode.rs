//! Connects the user's terminal, in raw mode, to a command in a sandbox.
//!
//! The sandbox can then draw anything, so no approval prompt is shown here: the user could not tell it from a forgery.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::api::{self, Attach, CommandResult, Env, Error, Exec, Progress, Project};
use crate::daemon::{Client, Output};
use crate::terminal::Filter;
use crate::wire::{Input, Window};

/// These replace a sandbox's defaults, which suit non-interactive programs.
const INTERACTIVE_ENV: [(&str, &str); 2] = [("TERM", "xterm-256color"), ("GIT_EDITOR", "vi")];

/// Keeps the terminal in raw mode, so that every key is passed on, until it is dropped.
struct RawTerminal {
    settings: Termios,
    filter: RefCell<Filter>,
}

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        let settings = termios::tcgetattr(io::stdin())?;
        let mut raw = settings.clone();
        raw.make_raw();
        // A read gives up after a tenth of a second, so that no pending read takes the user's next line.
        raw.special_codes[termios::SpecialCodeIndex::VMIN] = 0;
        raw.special_codes[termios::SpecialCodeIndex::VTIME] = 1;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { settings, filter: RefCell::default() })
    }

    fn draw(&self, bytes: &[u8]) -> io::Result<()> {
        io::stdout()
            .write_all(self.filter.borrow_mut().pass(bytes).as_bytes())
            .and_then(|()| io::stdout().flush())
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // These steps fail only if the terminal has gone, and then nothing is left to restore.
        let _ = write!(io::stdout(), "{}", self.filter.borrow().reset_sequence())
            .and_then(|()| io::stdout().flush());
        // The terminal's answers to the sandbox must not reach the user's own shell.
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.settings);
    }
}

fn window() -> Option<Window> {
    let size = termios::tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_col > 0)?;
    Some(Window { rows: size.ws_row, columns: size.ws_col })
}

/// Runs a command on the user's terminal, and forwards keys and changes of the window's size.
pub async fn attach(client: &Client, project: &Project, mut request: Exec) -> anyhow::Result<CommandResult> {
    let defaults =
        Env::try_from(BTreeMap::from(INTERACTIVE_ENV.map(|(name, value)| (name.into(), value.into()))));
    request.env = Some(
        defaults
            .and_then(|defaults| defaults.with(&request.env.unwrap_or_default()))
            .map_err(Error::invalid)?,
    );
    let mut resizes = signal(SignalKind::window_change())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let terminal = RawTerminal::enter()?;
    let (key_sender, mut keys) = mpsc::channel(16);
    let reader = std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let (false, Ok(read)) = (key_sender.is_closed(), io::stdin().read(&mut bytes)) {
            if read > 0 {
                // A closed channel ends the loop.
                let _ = key_sender.blocking_send(Input::Data(bytes[..read].to_vec().into()));
            }
        }
    });
    let input = async || loop {
        tokio::select! {
            key = keys.recv() => return key,
            _ = resizes.recv() => if let Some(window) = window() {
                return Some(Input::Resize(window));
            },
        }
    };
    let output = async |(Output::Stdout(bytes) | Output::Stderr(bytes))| {
        terminal
            .draw(&bytes)
            .map_err(|error| Error::unavailable(format!("cannot write to the terminal: {error}")))
    };
    let watch = |progress| {
        if let Progress::AwaitingApproval(_) = progress {
            let _ = write!(io::stderr(), "\r\nfumehood: {}\r\n", api::one_line(&progress.to_string()));
        }
    };
    let result = tokio::select! {
        result = client.attach(project, Attach { request, window: window() }, input, output, watch) => result,
        _ = terminations.recv() => Err(Error::unavailable("it was told to end")),
    };
    drop(keys);
    let _ = reader.join();
    Ok(result?)
}
