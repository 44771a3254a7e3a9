//! The programs of a pod, which has two containers: the sandbox, and its door.
//!
//! What an exec starts has none of the agent's walls around it. So nothing is ever started in the sandbox's container,
//! where a command could replace or trace it. The host's [`relay`] runs in the other, whose [`doorman`] hands each
//! connection in to the [`agent`].

pub mod agent;
pub mod doorman;
pub mod relay;
mod top;
mod wall;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::wire::pod::VOLUME;

/// In the network namespace that the containers share. It takes one connection, before any command has run.
const AGENTS_SOCKET: &str = "fumehood-agent";
/// In the door's own files.
const RELAYS_SOCKET: &str = "/.fumehood/door";

/// A volume's top is root's, and may hold a `lost+found`. A folder that the kubelet made would be root's too.
pub fn make_workspace() -> io::Result<()> {
    let folder = Path::new(VOLUME.0).join(VOLUME.1);
    // A command may have closed it in an earlier life.
    let mode = match fs::create_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::metadata(&folder)?.permissions().mode()
        }
        made => made.map(|()| 0o755)?,
    };
    fs::set_permissions(folder, Permissions::from_mode(mode | 0o700))
}

/// The doorman may not be listening yet.
fn knock(connect: impl Fn() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
    let give_up = Instant::now() + Duration::from_secs(60);
    loop {
        match connect() {
            Err(_) if Instant::now() < give_up => std::thread::sleep(Duration::from_millis(20)),
            connected => return connected,
        }
    }
}
