//! What finding a sandbox takes. `recover.rs` looks sandboxes up with it, and `recovery.rs` saves the work of those that have died.

use std::sync::Arc;

use super::resolve::Resolver;
use crate::util::BackgroundTasks;

#[derive(Clone)]
pub struct SandboxFinder {
    pub resolver: Arc<Resolver>,
    pub background: BackgroundTasks,
}
