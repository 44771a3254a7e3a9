//! Joining a sandbox to the proxy, keeping its settings for that current, and `policy check`.

use std::sync::Arc;

use super::boot::Blueprint;
use super::guest::Guest;
use super::registry_finder::Finder;
use super::sandbox::Sandbox;
use super::stack::Outlook;
use super::{Context, Service};
use crate::api::{Question, Result, Ruling, SandboxId};
use crate::egress::presets::{Findings, Pristine};
use crate::egress::{self, Authority, Egress, GuestSettings, Terms};
use crate::image::Template;
use crate::policy::network::{Phase, Reach};
use crate::wire::Request;

/// Cargo reads the first of these in place of the second, which is the file that `@cargo` writes.
const CARGO_CONFIGS: [&str; 2] = ["~/.cargo/config", "~/.cargo/config.toml"];

impl Service {
    /// Only a guest that `is_pristine` may speak for its template.
    pub(super) async fn egress_for(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        (id, phase, outlook, authority): (&SandboxId, Phase, Outlook, Authority),
        guest: &Guest,
        is_pristine: bool,
    ) -> Result<Arc<Egress>> {
        let reach = blueprint.reach(phase);
        let finder = Finder::new(&self.registries, context, Some(blueprint));
        let findings = finder.find_with(context.policy.presets(&reach), is_pristine.then_some(guest)).await;
        let terms = Terms {
            id: id.clone(),
            asker: context.asker.clone(),
            scratch: self.state.0.clone(),
            secrets: context.secrets.clone(),
            gate: self.gate.clone(),
            reach,
            authority,
            findings,
            finder: Box::new(finder),
            has_users_home: matches!(blueprint.template, Template::Host(_)),
            neighbours: Box::new(outlook),
        };
        Egress::new(terms, guest.tasks().clone())
    }

    pub(super) async fn find_registries(
        &self,
        context: &Context,
        reach: &Reach,
        pristine: Option<&Pristine<'_>>,
    ) -> Findings {
        Finder::new(&self.registries, context, None).find_in(context.policy.presets(reach), pristine).await
    }

    pub async fn check(&self, context: &Context, question: Question) -> Result<Ruling> {
        let question = self.gate.admit(context, None, question).await?;
        let mut reach = Reach {
            phase: if question.during_setup { Phase::Setup } else { Phase::Agent },
            ..Reach::default()
        };
        let findings = self.find_registries(context, &reach, None).await;
        reach.registries = findings.registries();
        let mut ruling = egress::rule(&context.policy, &reach, context.caller(), &question)?;
        ruling.notes.extend_from_slice(findings.warnings());
        Ok(ruling)
    }
}

/// Opens the sandbox's ways to the proxy. Returns the ports that this takes from it, and any warnings.
pub async fn hook_up(
    guest: &Guest,
    egress: Arc<Egress>,
    reserves_ports: bool,
) -> Result<(Vec<u16>, Vec<String>)> {
    const DNS: u16 = 53;
    let GuestSettings { hookup, warnings, count } = settings_for(guest, &egress).await?;
    *egress.settings_in_guest.lock().await = count;
    let mut reserved: std::collections::BTreeSet<_> = hookup.loopback.iter().map(|(_, port)| *port).collect();
    if reserves_ports {
        reserved.extend(egress.policy()?.ports(&egress.reach(), None).into_iter().chain([DNS]));
    }
    guest.serve(egress);
    guest.ask(&Request::HookUp(hookup)).await?;
    Ok((reserved.into_iter().collect(), warnings))
}

/// Points the sandbox's package managers at the registries of any preset that has been allowed since it started.
pub async fn update_presets(sandbox: &Sandbox) -> Result<()> {
    let Some(egress) = sandbox.guest.egress() else { return Ok(()) };
    egress.load_new_presets().await;
    let mut in_guest = egress.settings_in_guest.lock().await;
    if *in_guest == egress.settings_count() {
        return Ok(());
    }
    let GuestSettings { hookup, warnings, count } = settings_for(&sandbox.guest, egress).await?;
    sandbox.guest.ask(&Request::UpdateNetwork(hookup)).await?;
    *in_guest = count;
    warnings.into_iter().for_each(|warning| sandbox.remark(warning));
    Ok(())
}

/// As [`update_presets`], before a call that goes ahead either way.
pub async fn update_presets_or_remark(sandbox: &Sandbox) {
    if let Err(error) = update_presets(sandbox).await {
        sandbox.remark(format!(
            "the package managers were not given a newly allowed preset's settings: {}. A new sandbox gets them",
            error.message
        ));
    }
}

/// On the `host` template, cargo's config is left as it is: another name for a source would void the cached crates.
async fn settings_for(guest: &Guest, egress: &Egress) -> Result<GuestSettings> {
    let mut settings = egress.guest_settings()?;
    let files = &mut settings.hookup.files;
    if egress.has_users_home && files.iter().any(|(path, _)| CARGO_CONFIGS.contains(&path.as_str())) {
        for config in CARGO_CONFIGS {
            if guest.is_folder(config).await?.is_some() {
                files.retain(|(path, _)| !CARGO_CONFIGS.contains(&path.as_str()));
            }
        }
    }
    Ok(settings)
}
