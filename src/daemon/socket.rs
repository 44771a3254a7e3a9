//! The daemon's Unix socket, in a state folder that only its user can enter.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

const NAME: &str = "daemon.sock";
/// A socket's address holds little more than this.
const MAX_ADDRESS: usize = 100;

/// Makes the state folder if need be, and closes it to other users.
pub fn secure_folder(state: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(state)?;
    let metadata = fs::metadata(state)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    } else if metadata.mode() & 0o1000 != 0 {
        return Err(io::Error::other("it is shared with other users"));
    }
    if metadata.mode() & 0o077 == 0 {
        Ok(())
    } else {
        fs::set_permissions(state, fs::Permissions::from_mode(0o700))
    }
}

/// The socket's path, and the open folder that a path too long for an address must go through.
fn address(state: &Path) -> io::Result<(PathBuf, Option<File>)> {
    let direct = state.join(NAME);
    if direct.as_os_str().len() <= MAX_ADDRESS {
        return Ok((direct, None));
    } else if cfg!(not(target_os = "linux")) {
        return Err(io::Error::other("its path is too long for a socket"));
    }
    let folder = File::open(state)?;
    Ok((format!("/proc/self/fd/{}/{NAME}", folder.as_raw_fd()).into(), Some(folder)))
}

/// Only the holder of the lock may call this.
pub fn listen(state: &Path) -> io::Result<UnixListener> {
    remove(state);
    let (path, _folder) = address(state)?;
    UnixListener::bind(path)
}

pub fn remove(state: &Path) {
    let _ = fs::remove_file(state.join(NAME));
}

/// Returns `None` if no daemon is listening.
pub async fn connect(state: &Path) -> io::Result<Option<UnixStream>> {
    let connected = async {
        let (path, _folder) = address(state)?;
        UnixStream::connect(path).await
    };
    match connected.await {
        Ok(stream) if is_same_user(&stream) => Ok(Some(stream)),
        Ok(_) => Err(io::Error::other("another user's process is listening there")),
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn is_same_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}
