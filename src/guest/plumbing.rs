//! The agent's ends of a command's standard streams: pipes, a terminal or a socket.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use crate::wire::{Input, Plumbing, Window};

const END_OF_TEXT: &[u8] = b"\x04";

pub struct Ends {
    pub stdin: Option<Inlet>,
    pub stdout: pipe::Receiver,
    /// A terminal has only the one output.
    pub stderr: Option<pipe::Receiver>,
    pub dialogue: Option<UnixStream>,
}

pub struct Inlet {
    pipe: pipe::Sender,
    is_terminal: bool,
}

impl Ends {
    /// With the command's own three.
    pub fn connect(plumbing: Plumbing) -> io::Result<(Self, [OwnedFd; 3])> {
        let (far_stdin, stdin, dialogue) = match plumbing {
            Plumbing::Terminal(window) => return Self::of_terminal(window),
            Plumbing::Closed => (File::open("/dev/null")?.into(), None, None),
            Plumbing::Open => {
                let (far, near) = io::pipe()?;
                let pipe = pipe::Sender::from_owned_fd(near.into())?;
                (far.into(), Some(Inlet { pipe, is_terminal: false }), None)
            }
            Plumbing::Dialogue => {
                let (far, near) = std::os::unix::net::UnixStream::pair()?;
                near.set_nonblocking(true)?;
                (far.into(), None, Some(UnixStream::from_std(near)?))
            }
        };
        let ((stdout, far_stdout), (stderr, far_stderr)) = (io::pipe()?, io::pipe()?);
        let [stdout, stderr] = [stdout, stderr].map(|pipe| {
            rustix::io::ioctl_fionbio(&pipe, true)?;
            pipe::Receiver::from_owned_fd_unchecked(pipe.into())
        });
        Ok((
            Self { stdin, stdout: stdout?, stderr: Some(stderr?), dialogue },
            [far_stdin, far_stdout.into(), far_stderr.into()],
        ))
    }

    fn of_terminal(window: Window) -> io::Result<(Self, [OwnedFd; 3])> {
        let near = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&near)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let far = rustix::fs::open(pty::ptsname(&near, [])?, flags, Mode::empty())?;
        resize(&near, window)?;
        // So that a backspace takes back a whole character.
        let mut settings = termios::tcgetattr(&far)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&far, OptionalActions::Now, &settings)?;

        rustix::io::ioctl_fionbio(&near, true)?;
        let pipe = pipe::Sender::from_owned_fd_unchecked(near.try_clone()?)?;
        let stdout = pipe::Receiver::from_owned_fd_unchecked(near)?;
        let near =
            Self { stdin: Some(Inlet { pipe, is_terminal: true }), stdout, stderr: None, dialogue: None };
        Ok((near, [far.try_clone()?, far.try_clone()?, far]))
    }
}

impl Inlet {
    /// False once it takes no more.
    pub async fn take(&mut self, input: Input) -> bool {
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
