//! The one place where an act is allowed, put to the user or refused, and recorded whichever it is.
//!
//! Code that acts takes a [`Permit`], which only this module can make, so a forgotten check does not
//! compile. The record is written first: if it cannot be, the act does not happen. Every refusal is
//! weighed before any approval, and again after the wait for one.

mod acts;
mod admission;
mod audit;
mod audit_log;
mod call;
mod context;
mod queue;
mod request;
#[cfg(test)]
pub mod tests;

pub use self::acts::{
    AccessPlan, Act, ApplyPlan, Build, CreatePlan, DockerRequest, Import, InstallKernel, Outbound, Pull,
    Remove, Undo,
};
pub use self::admission::{Gate, Permit, Receipt};
pub use self::audit::{AuditReader, WrittenRecord};
pub use self::audit_log::{AuditLog, Listener};
pub use self::call::{CallContext, SessionId};
pub use self::context::{ApprovalWait, PolicySource, ProjectFileKeeper, RequestContext};
pub use self::queue::unknown_request;
pub use crate::policy::secret_text::has_known_token;
