//! Decides what a sandbox may reach. Nothing is allowed unless something allows it, and deny beats allow.
//!
//! `evaluator` makes each decision from the `denylist`, the managed ceiling and the `allowlist`, in that order.

mod address;
mod allowlist;
mod attempt;
mod credentials;
mod denylist;
mod evaluator;
pub(super) mod host_requests;
mod sandbox;
mod settings;
#[cfg(test)]
pub(super) mod tests;

pub(super) use self::allowlist::Allowlist;
pub use self::attempt::{Attempt, TrafficKind};
pub use self::credentials::{Credential, CredentialSpec, SecretSource};
pub(super) use self::denylist::Denylist;
pub use self::evaluator::EgressAllowed;
pub(super) use self::evaluator::Evaluator;
pub use self::sandbox::{NetworkAccess, Phase, PresetHint, Registry};
pub use self::settings::{NetworkPolicy, Pinned};
pub use super::http_scope::Request;
