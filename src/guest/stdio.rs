//! The guest's ends of a command's standard streams: pipes, a terminal or a socket.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use crate::wire::{Input, StdioMode, Window};

const END_OF_TEXT: &[u8] = b"\x04";

pub struct StdioEnds {
    pub stdin: Option<StdinWriter>,
    pub stdout: pipe::Receiver,
    /// A terminal has only the one output.
    pub stderr: Option<pipe::Receiver>,
    pub socket: Option<UnixStream>,
}

pub struct StdinWriter {
    pipe: pipe::Sender,
    is_terminal: bool,
}

impl StdioEnds {
    /// Creates the streams. Returns the guest's ends, and the command's stdin, stdout and stderr.
    pub fn connect(mode: StdioMode) -> io::Result<(Self, [OwnedFd; 3])> {
        let (far_stdin, stdin, socket) = match mode {
            StdioMode::Terminal(window) => return Self::of_terminal(window),
            StdioMode::Closed => (File::open("/dev/null")?.into(), None, None),
            StdioMode::Open => {
                let (far, near) = io::pipe()?;
                let pipe = pipe::Sender::from_owned_fd(near.into())?;
                (far.into(), Some(StdinWriter { pipe, is_terminal: false }), None)
            }
            StdioMode::Socket => {
                let (far, near) = std::os::unix::net::UnixStream::pair()?;
                near.set_nonblocking(true)?;
                (far.into(), None, Some(UnixStream::from_std(near)?))
            }
        };
        let (stdout, far_stdout) = io::pipe()?;
        let (stderr, far_stderr) = io::pipe()?;
        let [stdout, stderr] = [stdout, stderr].map(|pipe| {
            rustix::io::ioctl_fionbio(&pipe, true)?;
            pipe::Receiver::from_owned_fd_unchecked(pipe.into())
        });
        Ok((
            Self { stdin, stdout: stdout?, stderr: Some(stderr?), socket },
            [far_stdin, far_stdout.into(), far_stderr.into()],
        ))
    }

    fn of_terminal(window: Window) -> io::Result<(Self, [OwnedFd; 3])> {
        let near = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&near)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let far = rustix::fs::open(pty::ptsname(&near, [])?, flags, Mode::empty())?;
        resize(&near, window)?;
        // This makes a backspace take back a whole character.
        let mut settings = termios::tcgetattr(&far)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&far, OptionalActions::Now, &settings)?;

        rustix::io::ioctl_fionbio(&near, true)?;
        let pipe = pipe::Sender::from_owned_fd_unchecked(near.try_clone()?)?;
        let stdout = pipe::Receiver::from_owned_fd_unchecked(near)?;
        let near =
            Self { stdin: Some(StdinWriter { pipe, is_terminal: true }), stdout, stderr: None, socket: None };
        Ok((near, [far.try_clone()?, far.try_clone()?, far]))
    }
}

impl StdinWriter {
    /// Delivers one input. Returns false once stdin takes no more.
    pub async fn write(&mut self, input: Input) -> bool {
        match input {
            Input::Data(bytes) => self.pipe.write_all(&bytes).await.is_ok(),
            Input::End => self.is_terminal && self.pipe.write_all(END_OF_TEXT).await.is_ok(),
            Input::Resize(window) => !self.is_terminal || resize(&self.pipe, window).is_ok(),
        }
    }
}

fn resize(terminal: impl AsFd, Window { rows, columns }: Window) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}
