//! The daemon that owns the sandboxes, and the way that clients reach it.
//!
//! There is one for each state folder. The first client starts it, a file lock elects it, and it leaves
//! when it has had nothing to do for a moment, or for some minutes if it has a large project ready. It trusts only its own user, and nothing depends on its
//! graceful exit.

mod client;
mod environment;
mod full_disk;
mod launch;
mod protocol;
mod server;
mod socket;
mod stream;

pub use self::client::{Client, Output};
pub use self::environment::state_and_caller;
pub use self::launch::{COMMAND, detach, raise_limits};
pub use self::server::serve;
pub use self::socket::secure_folder;
pub use self::stream::{Next, Stream};
pub use crate::gate::{ApprovalWait, AuditReader};
