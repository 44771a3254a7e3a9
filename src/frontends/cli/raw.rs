//! Lending the user's terminal to a command in a sandbox.
//!
//! Meanwhile the sandbox can draw anything, so no approval is asked for here: it could be a forgery.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::api::{self, CommandResult, Env, Error, Exec, Progress, Project};
use crate::daemon::{Client, Output};
use crate::terminal::Filter;
use crate::wire::{Input, Window};

/// What a sandbox has by default is for programs that nobody watches.
const FOR_A_PERSON: [(&str, &str); 2] = [("TERM", "xterm-256color"), ("GIT_EDITOR", "vi")];

/// The terminal, passing on every key, until this is dropped.
struct Lent {
    settings: Termios,
    filter: RefCell<Filter>,
}

impl Lent {
    fn begin() -> io::Result<Self> {
        let settings = termios::tcgetattr(io::stdin())?;
        let mut raw = settings.clone();
        raw.make_raw();
        // A read gives up after a tenth of a second, so that none is left to take the user's next line.
        (
            raw.special_codes[termios::SpecialCodeIndex::VMIN],
            raw.special_codes[termios::SpecialCodeIndex::VTIME],
        ) = (0, 1);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self { settings, filter: RefCell::default() })
    }

    fn draw(&self, bytes: &[u8]) -> io::Result<()> {
        io::stdout()
            .write_all(self.filter.borrow_mut().pass(bytes).as_bytes())
            .and_then(|()| io::stdout().flush())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let _ =
            write!(io::stdout(), "{}", self.filter.borrow().last_words()).and_then(|()| io::stdout().flush());
        // The terminal's answers to the sandbox must not reach the user's own shell.
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.settings);
    }
}

fn window() -> Option<Window> {
    let size = termios::tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_col > 0)?;
    Some(Window { rows: size.ws_row, columns: size.ws_col })
}

pub async fn attach(client: &Client, project: &Project, mut request: Exec) -> anyhow::Result<CommandResult> {
    let usual = Env::try_from(BTreeMap::from(FOR_A_PERSON.map(|(name, value)| (name.into(), value.into()))));
    request.env =
        Some(usual.and_then(|usual| usual.with(&request.env.unwrap_or_default())).map_err(Error::invalid)?);
    let (mut resizes, mut ends) = (signal(SignalKind::window_change())?, signal(SignalKind::terminate())?);
    let (lent, (typed, mut keys)) = (Lent::begin()?, mpsc::channel(16));
    let reader = std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let (false, Ok(read)) = (typed.is_closed(), io::stdin().read(&mut bytes)) {
            let _ = (read > 0).then(|| typed.blocking_send(Input::Data(bytes[..read].to_vec().into())));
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
        lent.draw(&bytes)
            .map_err(|error| Error::unavailable(format!("cannot write to the terminal: {error}")))
    };
    let watch = |progress| {
        if let Progress::Asking(_) = progress {
            let _ = write!(io::stderr(), "\r\nfumehood: {}\r\n", api::one_line(&progress.to_string()));
        }
    };
    let result = tokio::select! {
        result = client.attach(project, (request, window()), input, output, watch) => result,
        _ = ends.recv() => Err(Error::unavailable("it was told to end")),
    };
    drop(keys);
    let _ = reader.join();
    Ok(result?)
}
