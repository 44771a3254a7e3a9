//! The runtimes. Each starts a machine and dials its guest. Every other feature uses the wire, and is written once.
//!
//! A runtime never falls back to weaker isolation, and never reports a limit that it does not enforce.

mod choice;
pub mod docker;
#[cfg(target_os = "linux")]
mod embedded;
#[cfg(target_os = "linux")]
mod firecracker;
mod guest;
mod guest_layer;
mod host_runtimes;
mod interface;
mod kubernetes;
mod machine;
#[cfg(target_os = "linux")]
mod shim;
mod spec;
mod storage;
mod version;

pub use self::choice::{Chosen, RuntimeRequest, Runtimes};
pub use self::host_runtimes::{HostRuntimes, variables};
pub use self::interface::{PendingChange, Runtime, Started, VolumeClaims};
pub use self::machine::{DISK_LIMIT_EXCEEDED, Machine, MachineAddress, Survivors};
pub use self::spec::{ContainerSetup, Jail, MachineSpec, SharedPath, WorkspaceMount, WritableLayer};
pub use self::storage::{
    disk_usage, has_files_outside_workspace, is_folder_kept, keep_folder, release_folder,
    remove_writable_layer,
};
