//! A template that is ready on a runtime, with the limits and the network that its sandboxes get.

use std::path::PathBuf;
use std::sync::Arc;

use crate::api::{Allowance, Limits, SandboxId};
use crate::gate::Receipt;
use crate::image::{ConfiguredImage, Image, Recipe, Template};
use crate::policy::network::{NetworkAccess, Phase};
use crate::runtime::{MachineSpec, Runtime, WorkspaceMount, WritableLayer};
use crate::store::Basis;

/// What a sandbox shares with the sandboxes that run its set-up. It takes a permit to make one.
#[derive(Clone)]
pub struct ResolvedSpec {
    pub admitted: Receipt,
    pub runtime: Arc<dyn Runtime>,
    pub template: Template,
    pub template_name: String,
    /// The user named the template's image, and not just a pattern that a caller's choice fits.
    pub is_users_choice: bool,
    pub basis: Option<Basis>,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    /// Those of `allow_hosts` that the user has just approved.
    pub granted: Vec<Allowance>,
    /// The host path of the workspace, if a sandbox can have a folder there.
    pub workdir: Option<PathBuf>,
}

impl ResolvedSpec {
    /// Returns the spec for a sandbox on an image, with no network and no workspace.
    pub fn on_image(
        admitted: Receipt,
        runtime: Arc<dyn Runtime>,
        image: Arc<Image>,
        recipe: &Recipe,
        limits: Limits,
    ) -> Self {
        Self {
            admitted,
            runtime,
            basis: Some(Basis {
                image: image.id.clone(),
                user: recipe.user.clone(),
                env: recipe.env.clone(),
            }),
            template: Template::Image(ConfiguredImage::new(image, recipe)),
            template_name: recipe.name.clone(),
            is_users_choice: false,
            limits,
            allow_hosts: Some(Vec::new()),
            granted: Vec::new(),
            workdir: None,
        }
    }

    pub fn is_host_template(&self) -> bool {
        matches!(self.template, Template::Host(_))
    }

    pub fn reach(&self, phase: Phase) -> NetworkAccess {
        // What the user's own set-up may reach is not for a caller to ask about.
        let granted = if phase == Phase::Agent { self.granted.clone() } else { Vec::new() };
        NetworkAccess { phase, allow_hosts: self.allow_hosts.clone(), granted, ..NetworkAccess::default() }
    }

    /// Returns what the runtime needs to start an empty sandbox.
    pub fn machine_spec<'a>(&'a self, id: &'a SandboxId) -> MachineSpec<'a> {
        MachineSpec {
            id,
            template: &self.template,
            limits: self.limits,
            workspace_mount: WorkspaceMount::Empty,
            workdir: self.workdir.as_deref(),
            saved: None,
            writable_layer: WritableLayer::Temporary,
            continued: None,
            beside: None,
        }
    }
}
