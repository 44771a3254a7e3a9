//! What outlives the daemon: snapshots and the user's answers, in one SQLite file.
//!
//! Content is cut into chunks, each stored once under its BLAKE3 hash. With chunks in the same database
//! as the snapshots that use them, one commit makes a snapshot durable, and no crash can part the two.
//! A snapshot's paths come from a guest: they are data here, and never touch the host's file system.

mod answers;
mod database;
mod draft;
mod folder;
mod record;
mod reserve;
mod restore;
mod rows;
mod snapshots;
#[cfg(test)]
mod tests;
mod tokens;
mod volume;

pub use self::answers::{ApprovalStore, TrustStore};
pub use self::database::{Database, Error};
pub use self::draft::Draft;
pub use self::folder::{StateFolder, read_settings};
pub use self::record::{Basis, MachineShape, SnapshotRecord, StoredKind, without_secrets};
pub use self::reserve::{Borrower, Reserve, Room};
pub use self::snapshots::SnapshotStore;
pub use self::tokens::Tokens;
pub use self::volume::VolumeBase;
