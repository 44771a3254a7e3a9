//! What passes between the host and a virtual machine's first process, its steward.
//!
//! Each connection begins with a [`Greeting`], which is answered by a `Result<Abilities, SetupError>`.

use serde::{Deserialize, Serialize};

use super::{Boot, Timestamp};

/// The argument that makes the guest binary a steward.
pub const MODE: &str = "machine";
/// Where the initramfs has the guest, and the modules to load in the order of their names.
pub const INIT_PATH: &str = "/fumehood-guest";
pub const MODULES_PATH: &str = "/modules";
/// The vsock port that the steward listens on.
pub const PORT: u32 = 1024;

/// Any of them may come again, if its connection was lost.
#[derive(Debug, Serialize, Deserialize)]
pub enum Greeting {
    /// Builds the sandbox and starts its agent. It comes first.
    Boot(Moment, Setup),
    /// Stops every process of the sandbox. So a restored one runs no instruction before its `Wake`.
    Freeze,
    /// Lets them go on. The rest of the connection is the wire.
    Wake(Moment),
}

/// What a machine that has been saved gets wrong: the time, and how random its random numbers are.
#[derive(Debug, Serialize, Deserialize)]
pub struct Moment {
    pub time: Timestamp,
    pub seed: [u8; 32],
}

/// Nothing in it is one sandbox's own, so a machine that was booted with it can become any of them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub boot: Boot,
    pub env: Vec<(String, String)>,
    /// Of CPU time in each second.
    pub cpu_millis: u64,
    /// Only the host may write /workspace.
    pub is_workspace_sealed: bool,
}

/// What the machine's kernel turned out to have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Abilities {
    pub has_tun: bool,
}
