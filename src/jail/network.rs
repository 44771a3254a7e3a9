//! A sandbox's network namespace: loopback, and a tun device whose other end is the guest.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use crate::sys::{self, Interface};

/// The tun device has all of 240.0.0.0/4, which no real network uses. The guest gives twelve bits of an address to the
/// number of a host name, and sixteen to a port.
pub const TUN_NETMASK: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 0);
/// The sandbox's own address on the tun device.
pub const TUN_ADDRESS: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 1);
/// The address at which the guest answers DNS queries through the tun device.
pub const TUN_NAME_SERVER: Ipv4Addr = Ipv4Addr::new(240, 1, 0, 1);
/// The address at which the guest answers DNS queries where there is no tun device.
pub const LOOPBACK_NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

const NAME: &str = "proxy0";
const LARGEST_PACKET: i32 = 65535;

/// Returns the address at which the guest answers DNS queries.
pub fn name_server(has_tun: bool) -> Ipv4Addr {
    if has_tun { TUN_NAME_SERVER } else { LOOPBACK_NAME_SERVER }
}

pub fn bring_up_loopback() -> io::Result<()> {
    sys::set_interface(UnixDatagram::unbound()?.as_fd(), "lo", Interface::Flags, &short(libc::IFF_UP)?)
}

pub fn set_up_loopback() -> io::Result<()> {
    bring_up_loopback()?;
    // This network is the sandbox's own, so its user may serve on port 80.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

pub fn can_make_tun() -> bool {
    tun_driver().is_ok()
}

fn tun_driver() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/net/tun")
}

pub fn open_tun() -> io::Result<File> {
    let device = tun_driver()?;
    sys::set_interface(device.as_fd(), NAME, Interface::CreateTun, &short(libc::IFF_TUN | libc::IFF_NO_PI)?)?;
    sys::keep_tun(device.as_fd())?;
    // Not all kernels have IPv6, so this may fail. Those that do would send needless packets on the device.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NAME}/disable_ipv6"), "1");
    let socket = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let set = |setting, value: &[u8]| sys::set_interface(socket.as_fd(), NAME, setting, value);
    let family = short(libc::AF_INET)?;
    let address = |address: Ipv4Addr| [&family[..], &[0; 2], &address.octets()].concat();
    set(Interface::Mtu, &LARGEST_PACKET.to_ne_bytes())?;
    set(Interface::Address, &address(TUN_ADDRESS))?;
    set(Interface::Netmask, &address(TUN_NETMASK))?;
    set(Interface::Flags, &short(libc::IFF_UP)?).map(|()| device)
}

fn short(value: libc::c_int) -> io::Result<[u8; 2]> {
    Ok(u16::try_from(value).map_err(io::Error::other)?.to_ne_bytes())
}
