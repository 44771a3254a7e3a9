//! The relay joins an exec's stdin and stdout to the guest, until either side hangs up or the gateway drops the relay.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use super::{RELAY_SOCKET, connect_with_retry};
use crate::guest::control_socket;
use crate::wire::pod::RELAY_READY;

pub fn main() -> io::Result<()> {
    let mut gateway = connect_with_retry(|| UnixStream::connect(RELAY_SOCKET))?;
    let (own, guest_end) = UnixStream::pair()?;
    control_socket::send_connection(&gateway, guest_end.as_fd())?;
    drop(guest_end);
    gateway.read_exact(&mut [0])?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    output.write_all(&[RELAY_READY])?;
    let inward = own.try_clone()?;
    std::thread::spawn(move || copy_then_exit(io::stdin(), inward));
    std::thread::spawn(move || copy_then_exit(gateway, io::stderr()));
    copy_then_exit(own, output)
}

fn copy_then_exit(mut from: impl Read, mut to: impl Write) -> ! {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(size @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..size]).is_ok()
    {}
    std::process::exit(0)
}
