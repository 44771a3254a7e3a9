//! What passes between host and guest before the first request.

use std::io;

use serde::{Deserialize, Serialize};

/// The argument that makes the guest binary the first process of a container. Its stdin brings a
/// [`Boot`], and its stdout takes back a `Result<(), SetupError>`. From then on the two are the wire.
pub const CONTAINER_MODE: &str = "container";
/// Where a container's image has the guest, in a layer above all the others.
pub const GUEST_PATH: &str = "/.fumehood/fumehood-guest";
/// Where a sandbox has the guest under the name `sudo`. An image's layer has the first, and any other sandbox mounts the second.
pub const SUDO_PATHS: [&str; 2] = ["/.fumehood/bin/sudo", "/dev/.fumehood/sudo"];
/// Where a `host` sandbox has the copy of the packaged files of /etc, until it has its system layer.
pub const PACKAGED: &str = "/etc/.packaged";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Boot {
    /// The guest refuses to go on unless it finds that gVisor is its kernel.
    pub gvisor: bool,
    /// The image's `USER`, and its `HOME` if it sets one.
    pub user: String,
    pub home: Option<String>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub pids: u64,
}

/// The step of a sandbox's set-up that failed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct SetupError {
    pub step: String,
    pub cause: String,
    pub errno: Option<i32>,
}

/// Names the set-up step that an I/O error belongs to.
pub trait Step<T> {
    fn step(self, name: impl std::fmt::Display) -> Result<T, SetupError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, name: impl std::fmt::Display) -> Result<T, SetupError> {
        self.map_err(|error| {
            let error = error.into();
            SetupError { step: name.to_string(), cause: error.to_string(), errno: error.raw_os_error() }
        })
    }
}
