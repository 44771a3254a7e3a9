//! The agent's ends of a command's standard streams: pipes, a terminal or a socket.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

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
    /// `launch` holds the other ends until it is dropped.
    pub fn connect(launch: &mut Command, plumbing: Plumbing) -> io::Result<Self> {
        let (stdin, dialogue) = match plumbing {
            Plumbing::Terminal(window) => return Self::of_terminal(launch, window),
            Plumbing::Closed => {
                launch.stdin(Stdio::null());
                (None, None)
            }
            Plumbing::Open => {
                let (far, near) = io::pipe()?;
                launch.stdin(far);
                (Some(Inlet { pipe: pipe::Sender::from_owned_fd(near.into())?, is_terminal: false }), None)
            }
            Plumbing::Dialogue => {
                let (far, near) = std::os::unix::net::UnixStream::pair()?;
                launch.stdin(OwnedFd::from(far));
                near.set_nonblocking(true)?;
                (None, Some(UnixStream::from_std(near)?))
            }
        };
        let ((stdout, far_stdout), (stderr, far_stderr)) = (io::pipe()?, io::pipe()?);
        launch.stdout(far_stdout).stderr(far_stderr);
        let [stdout, stderr] = [stdout, stderr].map(|pipe| pipe::Receiver::from_owned_fd(pipe.into()));
        Ok(Self { stdin, stdout: stdout?, stderr: Some(stderr?), dialogue })
    }

    fn of_terminal(launch: &mut Command, window: Window) -> io::Result<Self> {
        let near = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::unlockpt(&near)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let far = File::from(rustix::fs::open(pty::ptsname(&near, [])?, flags, Mode::empty())?);
        resize(&near, window)?;
        // So that a backspace takes back a whole character.
        let mut settings = termios::tcgetattr(&far)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&far, OptionalActions::Now, &settings)?;
        launch.stdin(far.try_clone()?).stdout(far.try_clone()?).stderr(far);
        crate::sys::take_terminal(launch);

        rustix::io::ioctl_fionbio(&near, true)?;
        let pipe = pipe::Sender::from_owned_fd_unchecked(near.try_clone()?)?;
        let stdout = pipe::Receiver::from_owned_fd_unchecked(near)?;
        Ok(Self { stdin: Some(Inlet { pipe, is_terminal: true }), stdout, stderr: None, dialogue: None })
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
