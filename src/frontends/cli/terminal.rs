//! The user's terminal. What comes from a sandbox is shown there as text, and never drives it.
//! All that is said there is [`Lines`], so no such text can begin a line either.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::AsyncReadExt;

use crate::api::{self, CommandResult, Error, Lines, printable};
use crate::daemon::Output;

/// As a shell reports a program whose reader has gone.
const BROKEN_PIPE: i32 = 128 + 13;

pub fn say(text: impl Into<Lines>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", text.into().text())
}

/// JSON escapes most controls itself. This escapes the rest, in a way that is still JSON.
pub fn say_json(json: &str) -> io::Result<()> {
    let escape =
        |c: char| if api::is_printable(c) { c.to_string() } else { format!("\\u{:04x}", u32::from(c)) };
    writeln!(io::stdout(), "{}", json.chars().map(escape).collect::<String>())
}

pub fn remark(text: impl Into<Lines>) {
    let _ = writeln!(io::stderr(), "fumehood: {}", text.into().text());
}

/// For an error, which may end with a log.
pub fn complain(error: impl Display) {
    remark(Lines::message(error));
}

/// Whether a person is there to be asked.
pub fn is_attended() -> bool {
    io::stdin().is_terminal() && keyboard().is_ok()
}

/// While a question is open, it alone reads the terminal, and no sandbox writes there.
static IS_ASKING: AtomicBool = AtomicBool::new(false);

struct Asking;

impl Drop for Asking {
    fn drop(&mut self) {
        IS_ASKING.store(false, Ordering::Relaxed);
    }
}

fn keyboard() -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty")
}

/// It polls, since macOS cannot wait for this device. So dropping the future takes no later line.
async fn typed(may_read: impl Fn() -> bool) -> io::Result<Vec<u8>> {
    let (mut keyboard, mut line) = (keyboard()?, [0; 4096]);
    loop {
        // In the background, a read would stop this process.
        let is_behind =
            rustix::termios::tcgetpgrp(&keyboard).is_ok_and(|group| group != rustix::process::getpgrp());
        match (may_read() && !is_behind).then(|| keyboard.read(&mut line)) {
            Some(Ok(read)) => return Ok(line[..read].into()),
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// A line in lower case.
pub async fn ask(question: impl Into<Lines>) -> io::Result<String> {
    ask_exactly(question).await.map(|line| line.to_lowercase())
}

/// Nothing typed before the question counts.
pub async fn ask_exactly(question: impl Into<Lines>) -> io::Result<String> {
    let (mut keyboard, _asking) = (keyboard()?, Asking);
    IS_ASKING.store(true, Ordering::Relaxed);
    while keyboard.read(&mut [0; 256]).is_ok_and(|read| read > 0) {}
    let question = format!("{} ", question.into().text());
    File::options().write(true).open("/dev/tty")?.write_all(question.as_bytes())?;
    Ok(String::from_utf8_lossy(&typed(|| true).await?).trim().into())
}

pub async fn confirm(question: impl Into<Lines>) -> io::Result<bool> {
    ask(Lines::trusted(question.into().text() + " [y/N]"))
        .await
        .map(|reply| ["y", "yes"].contains(&reply.as_str()))
}

pub async fn next_input() -> Option<Vec<u8>> {
    if is_attended() {
        return typed(|| !IS_ASKING.load(Ordering::Relaxed)).await.ok().filter(|line| !line.is_empty());
    }
    let mut bytes = Vec::with_capacity(64 << 10);
    tokio::io::stdin().read_buf(&mut bytes).await.ok().filter(|&read| read > 0).map(|_| bytes)
}

/// A command's two outputs: byte for byte into a pipe or file, and made safe for a terminal.
pub struct Streams {
    stdout: Option<Screen>,
    stderr: Option<Screen>,
}

impl Streams {
    pub fn new() -> Self {
        Self {
            stdout: io::stdout().is_terminal().then(Screen::default),
            stderr: io::stderr().is_terminal().then(Screen::default),
        }
    }

    /// Waits while a question is open, which a command's output could otherwise push off the screen or mimic.
    pub async fn write(&mut self, output: Output) -> api::Result<()> {
        while IS_ASKING.load(Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let (screen, bytes, target): (_, _, &mut dyn Write) = match output {
            Output::Stdout(bytes) => (&mut self.stdout, bytes, &mut io::stdout()),
            Output::Stderr(bytes) => (&mut self.stderr, bytes, &mut io::stderr()),
        };
        let bytes = screen.as_mut().map(|screen| screen.text(&bytes).into_bytes()).unwrap_or(bytes);
        match target.write_all(&bytes).and_then(|()| target.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(BROKEN_PIPE),
            written => written
                .map_err(|error| Error::unavailable(format!("cannot write the command's output: {error}"))),
        }
    }
}

/// A command's two outputs, gathered for `--json`.
#[derive(Default)]
pub struct Gathered {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    truncated: bool,
}

impl Gathered {
    pub fn add(&mut self, output: Output) {
        let (kept, bytes) = match output {
            Output::Stdout(bytes) => (&mut self.stdout, bytes),
            Output::Stderr(bytes) => (&mut self.stderr, bytes),
        };
        kept.extend(bytes);
        self.truncated |= kept.len() > api::MAX_CONTENT;
        kept.truncate(api::MAX_CONTENT);
    }

    pub fn into_result(self, rest: CommandResult) -> CommandResult {
        let [stdout, stderr] =
            [self.stdout, self.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        CommandResult { stdout, stderr, truncated: self.truncated, ..rest }
    }
}

#[derive(Default)]
struct Screen {
    /// The beginning of a character whose end has yet to come.
    pending: Vec<u8>,
}

impl Screen {
    /// Carriage returns pass, because progress bars are made of them.
    fn text(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let whole: Vec<_> =
            self.pending.drain(..self.pending.len() - api::unfinished(&self.pending)).collect();
        String::from_utf8_lossy(&whole).split('\r').map(printable).collect::<Vec<_>>().join("\r")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_gets_whole_characters_and_no_escape_codes() {
        let mut screen = Screen::default();
        assert_eq!(screen.text(b"\x1b]0;title\x07 50%\r\xe2\x82"), "\\u{1b}]0;title\\u{7} 50%\r");
        assert_eq!(screen.text(b"\xac\n"), "€\n");
    }
}
