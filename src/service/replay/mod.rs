//! `fumehood replay`: a sandbox's recorded steps again, in a fresh one from the same beginning.
//!
//! It runs under today's policy. No grant counts in it and nobody is asked, so it repeats no approved act.

mod load;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use self::load::Recording;
use super::boot::Particulars;
use super::content::{Content, Overlay};
use super::recording::{Beginning, Files, Step};
use super::sandbox::{Doomed, Lease};
use super::{Context, Service, guest, survey};
use crate::api::{Create, Error, Reference, Replayed, Result, SandboxId, SnapshotId, StepOutcome};
use crate::gate::Patience;
use crate::policy::network::Phase;
use crate::store::SnapshotRecord;
use crate::threads::blocking;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(600);

impl Service {
    /// Without a reference, it is the project's latest.
    pub async fn replay(
        self: &Arc<Self>,
        context: &Context,
        reference: Option<Reference>,
    ) -> Result<Replayed> {
        context.insist_on_user()?;
        let (service, project) = (self.clone(), context.project_name());
        let Recording { id, beginning, steps, mut warnings } =
            blocking(move || service.load(&project, reference)).await?;
        let context = &context.within(&beginning.project)?;
        let recorded =
            match (steps.last().map(|last| &last.step), self.registry.find(context, &id.clone().into())) {
                (Some(Step::Files { files }), _) => Some(files.clone()),
                (_, Ok(original)) => survey_of(&Lease::new(original), false, &mut warnings).await,
                _ => None,
            };

        self.recordings.settle(Some(id.clone())).await;
        let sandbox = self.begin_again(context, beginning, &mut warnings).await?;
        let first = survey_of(&sandbox.0, true, &mut warnings).await;
        let steps =
            steps::run(self, &context.with(Patience::NeverAsks), &context.progress, &sandbox.0, steps)
                .await?;
        let last = survey_of(&sandbox.0, false, &mut warnings).await;
        let files = first
            .zip(last)
            .zip(recorded)
            .map(|((first, last), recorded)| survey::differences(&first, &recorded, &last));
        if files.is_none() {
            warnings.push(
                "files were not compared: the original ended before it had listed them, or had too many"
                    .into(),
            );
        }
        let is_same = steps.iter().any(|step| step.outcome == StepOutcome::Same)
            && steps.iter().all(|step| step.outcome != StepOutcome::Differs)
            && files.as_ref().is_none_or(Vec::is_empty);
        Ok(Replayed { sandbox_id: id, is_same, steps, files, warnings })
    }

    async fn begin_again(
        &self,
        context: &Context,
        beginning: Beginning,
        warnings: &mut Vec<String>,
    ) -> Result<Doomed> {
        let Beginning {
            template, basis, runtime, limits, allow_hosts, env, snapshot, folder, withheld, ..
        } = beginning;
        let overlay = self.start(folder)?.map(|record| Overlay::Stored(record.info.snapshot_id));
        let content = Content { snapshot: self.start(snapshot)?, is_resumed: false, overlay, withheld };
        let approved = context.policy.beyond_config(allow_hosts.as_deref().unwrap_or_default());
        let most = context.policy.limits;
        if context.policy.check_limits(&limits).is_err() {
            warnings.push("the original had higher limits than today's policy allows".into());
        }
        let request = Create {
            template: template.parse().ok(),
            runtime: Some(runtime),
            allow_hosts: allow_hosts
                .map(|hosts| hosts.into_iter().filter(|host| !approved.contains(host)).collect()),
            cpus: Some(limits.cpus).filter(|cpus| *cpus <= most.cpus),
            memory_mb: Some(limits.memory_mb).filter(|memory| *memory <= most.memory_mb),
            disk_mb: Some(limits.disk_mb).filter(|disk| *disk <= most.disk_mb),
            pids: Some(limits.pids).filter(|pids| *pids <= most.pids),
            ..Create::default()
        };
        let (id, recipe) = (SandboxId::random()?, self.recipe_as_it_was(context, &template, basis.as_ref())?);
        let permit = self
            .gate
            .admit(context, Some(&id), self.plan_launch(context, request, Some(&recipe), None).await?)
            .await?;
        let (blueprint, _) =
            self.draw(context, &permit, recipe, basis.as_ref().map(|basis| &basis.image), None).await?;
        if blueprint.basis != basis {
            warnings.push(format!("the image that `{template}` had then is gone, so this is today's"));
        }
        let owner = Some(context.session.id);
        let own = Particulars {
            id,
            name: None,
            owner,
            phase: Phase::Agent,
            env,
            patience: Patience::NeverAsks,
            is_recorded: false,
            tie: None,
        };
        Ok(Doomed(Lease::new(self.boot(context, &blueprint, own, &content).await?.0)))
    }

    fn start(&self, id: Option<SnapshotId>) -> Result<Option<SnapshotRecord>> {
        let lost = || {
            Error::not_found(
                "the files that this sandbox began with were not kept: its daemon stopped, or the disk was full",
            )
        };
        id.map(|id| self.store.start(&id)?.ok_or_else(lost)).transpose()
    }
}

async fn survey_of(sandbox: &Lease, whole: bool, warnings: &mut Vec<String>) -> Option<Files> {
    guest::within(SURVEY_TIMEOUT, survey::take(&sandbox.guest, whole))
        .await
        .map_err(|error| warnings.push(error.message))
        .ok()
}
