//! Building a sandbox: its namespaces, its root file system and its user.
//!
//! For the embedded runtime the [`shim`] does all of it, from a [`Plan`]. The guest of a container, a pod or a virtual
//! machine uses the parts that its runtime leaves undone. Nothing here starts a thread, and nothing falls back: isolation
//! that cannot be built fails the start.

pub mod account;
pub mod browsers;
mod cleanup;
mod disk_limit;
mod enter;
mod guest_setup;
mod idmap;
mod memory;
pub mod monitor;
pub mod mount;
mod mount_point;
mod neighbour;
pub mod network;
mod overlay;
mod plan;
pub mod prepare;
pub mod root;
mod shared;
pub mod shim;
mod supervisor;
mod system_layer;
pub mod system_request;
mod written;

pub use self::cleanup::{KEEP_MARK, clean_up, is_kept, lock, remove_cgroups};
pub use self::guest_setup::{GUEST_MODE, GuestSetup};
pub use self::idmap::MappedFolders;
pub use self::neighbour::{Bind, Neighbour};
pub use self::plan::{Cgroups, Mount, Outcome, Overlay, Plan, Root, SystemLayer};
pub use self::shared::Shared;
pub use self::shim::{DISK_FULL, MODE, OUT_OF_MEMORY};
