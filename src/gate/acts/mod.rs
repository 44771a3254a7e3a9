//! Each thing that needs a permit: what policy sees of it, what the user would be shown, and what the
//! audit log keeps.

mod act;
mod admin;
mod commands;
mod docker;
mod images;
mod outbound;
mod sandboxes;
mod streams;
mod work;

pub use self::act::{Act, Concerns};
pub use self::docker::DockerRequest;
pub use self::images::{Build, Import, InstallKernel, Pull, Remove};
pub use self::outbound::Outbound;
pub use self::sandboxes::{AccessPlan, CreatePlan};
pub use self::work::{ApplyPlan, Undo};
