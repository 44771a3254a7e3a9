//! What passes between the host and a virtual machine's first process, the VM init.
//!
//! Each connection begins with an [`InitRequest`], which is answered by a `Result<KernelFeatures, SetupError>`.

use serde::{Deserialize, Serialize};

use super::{Boot, Timestamp};

/// The argument that makes the guest binary the VM init.
pub const MODE: &str = "machine";
/// Where the initramfs has the guest, and the modules to load in the order of their names.
pub const INIT_PATH: &str = "/fumehood-guest";
pub const MODULES_PATH: &str = "/modules";
/// The vsock port that the VM init listens on.
pub const PORT: u32 = 1024;

/// A request to the VM init. The host may repeat any request whose connection was lost.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename = "Greeting")]
pub enum InitRequest {
    /// Builds the sandbox and starts its guest. This request comes first.
    Boot(ClockAndSeed, Setup),
    /// Stops every process of the sandbox, so that a restored sandbox runs no instruction before its `Wake`.
    Freeze,
    /// Resumes the sandbox's processes. The rest of the connection is the wire.
    Wake(ClockAndSeed),
}

/// The current time and fresh entropy, which a restored machine lacks.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename = "Moment")]
pub struct ClockAndSeed {
    pub time: Timestamp,
    pub seed: [u8; 32],
}

/// The settings that a machine boots with. None is specific to one sandbox, so a booted machine can become any sandbox
/// that has the same settings.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub boot: Boot,
    pub env: Vec<(String, String)>,
    /// The milliseconds of CPU time that the sandbox may use in each second.
    pub cpu_millis: u64,
    /// Whether only the host may write /workspace.
    pub is_workspace_sealed: bool,
    /// Whether commands are the machine's real root, with every capability and every system call.
    pub is_privileged: bool,
}

/// What the machine's kernel turned out to have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename = "Abilities")]
pub struct KernelFeatures {
    pub has_tun: bool,
}
