//! Joins an exec's stdin and stdout to the agent, until either side hangs up or the doorman lets it go.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::{RELAYS_SOCKET, knock};
use crate::guest::door;
use crate::wire::pod::OPEN;

pub fn main() -> io::Result<()> {
    let (mut doorman, (own, agents)) = (knock(|| UnixStream::connect(RELAYS_SOCKET))?, UnixStream::pair()?);
    door::hand_in(&doorman, agents.as_fd())?;
    drop(agents);
    doorman.read_exact(&mut [0])?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    output.write_all(&[OPEN])?;
    let inward = own.try_clone()?;
    std::thread::spawn(move || carry(io::stdin(), inward));
    std::thread::spawn(move || carry(doorman, io::stderr()));
    carry(own, output)
}

fn carry(mut from: impl Read, mut to: impl Write) -> ! {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(size @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..size]).is_ok()
    {}
    std::process::exit(0)
}
