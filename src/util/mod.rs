//! Plumbing that every part of the host shares: locks, tasks, atomic writes, host programs and text decoding.
//!
//! Nothing here knows about sandboxes.

pub mod atomic_file;
mod locks;
mod paths;
pub mod program;
mod tasks;
pub mod text;
mod time;

pub use self::locks::{KeyedMutex, lock};
pub use self::paths::resolve_links;
pub use self::tasks::{BackgroundTasks, blocking, spawn};
pub use self::time::{days, millis, timestamp};
