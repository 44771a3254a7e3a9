//! What a sandbox is made of.

use serde::{Deserialize, Serialize};

use crate::api::{Allowance, Env, Limits, RuntimeChoice, Stack};
use crate::store::{Basis, without_secrets};
use crate::templates::ResolvedSpec;

/// Recordings and checkpoints store this, to make such a sandbox again.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub template: String,
    pub basis: Option<Basis>,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    pub env: Env,
    #[serde(default)]
    pub stack: Stack,
}

impl SandboxSpec {
    pub fn new(resolved: &ResolvedSpec, env: Env, stack: Stack) -> Self {
        Self {
            template: resolved.template_name.clone(),
            basis: resolved.basis.clone(),
            runtime: resolved.runtime.name(),
            limits: resolved.limits,
            allow_hosts: resolved.allow_hosts.clone(),
            env,
            stack,
        }
    }

    pub fn without_secrets(&self) -> Self {
        let (env, stack) = without_secrets(&self.env, &self.stack);
        Self { env, stack, ..self.clone() }
    }
}
