//! The programs of a pod, which has two containers: the sandbox, and the gateway.
//!
//! What an exec starts has none of the guest's isolation. So nothing is ever started in the sandbox's container, where
//! a command could replace or trace it. The host's [`relay`] runs in the other container, whose [`gateway`] passes each
//! connection to the [`guest`].

pub mod gateway;
pub mod guest;
mod isolation;
pub mod relay;
mod root;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::wire::pod::VOLUME;

/// The abstract socket by which the guest reaches the gateway, in the network namespace that the containers share. It
/// takes one connection, before any command has run.
const GUEST_SOCKET: &str = "fumehood-agent";
/// The socket by which a relay reaches the gateway. It is among the files of the gateway's container.
const RELAY_SOCKET: &str = "/.fumehood/door";

/// Creates the workspace's folder on a volume. A volume's top is root's, and may hold a `lost+found`. A folder that the
/// kubelet made would be root's too.
pub fn make_workspace() -> io::Result<()> {
    let folder = Path::new(VOLUME.0).join(VOLUME.1);
    // A command of an earlier pod may have made the folder unreadable.
    let mode = match fs::create_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::metadata(&folder)?.permissions().mode()
        }
        made => made.map(|()| 0o755)?,
    };
    fs::set_permissions(folder, Permissions::from_mode(mode | 0o700))
}

/// Connects to the gateway, which may not be listening yet.
fn connect_with_retry(connect: impl Fn() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match connect() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            connected => return connected,
        }
    }
}
