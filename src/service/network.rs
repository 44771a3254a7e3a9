//! Joining a new sandbox to the proxy, and `policy check`.

use std::sync::Arc;

use futures_util::FutureExt;

use super::boot::Blueprint;
use super::guest::Guest;
use super::stack::Outlook;
use super::{Context, Service};
use crate::api::{Question, Result, Ruling, SandboxId};
use crate::egress::presets::{Findings, OnHost, Pristine};
use crate::egress::{self, Authority, Egress, Terms};
use crate::image::{Template, host};
use crate::policy::network::{Phase, Reach};
use crate::wire::Request;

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
        let stand_in = &tokio::sync::OnceCell::new();
        let run = |script: &'static str| {
            let output = async move {
                let guest = match is_pristine {
                    true => guest,
                    false => stand_in.get_or_try_init(|| blueprint.pristine_guest()).await.ok()?,
                };
                guest.run_aside(script, "/", Vec::new()).await.ok()?
            };
            output.map(|output| output.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())).boxed()
        };
        let pristine = match &blueprint.template {
            Template::Host(_) => None,
            Template::Image(fitted) => Some(Pristine {
                image: &fitted.image.id,
                is_users_choice: blueprint.is_users_choice,
                cargo_home: fitted.env.get("CARGO_HOME").map(String::as_str),
                run: &run,
            }),
        };
        let findings = self.find_registries(context, &reach, pristine.as_ref()).await;
        let terms = Terms {
            id: id.clone(),
            asker: context.asker.clone(),
            scratch: self.state.0.clone(),
            secrets: context.secrets.clone(),
            gate: self.gate.clone(),
            reach,
            authority,
            findings,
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
        let (caller, presets) = (context.caller(), context.policy.presets(reach));
        if presets.is_empty() {
            return Findings::default();
        }
        let toolchains = host::usual_path(caller);
        // A project's own virtual environment would bring the project's own settings.
        let folders = caller.path_outside(&context.project).into_iter().chain(toolchains);
        let host = OnHost { caller, path: std::env::join_paths(folders).unwrap_or_default() };
        self.registries.find(presets, &host, pristine).await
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
    let (hookup, warnings) = egress.hookup()?;
    let mut reserved: std::collections::BTreeSet<_> = hookup.loopback.iter().map(|(_, port)| *port).collect();
    if reserves_ports {
        reserved.extend(egress.policy()?.ports(&egress.reach(), None).into_iter().chain([DNS]));
    }
    guest.serve(egress);
    guest.ask(&Request::HookUp(hookup)).await?;
    Ok((reserved.into_iter().collect(), warnings))
}
