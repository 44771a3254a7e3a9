//! `fumehood replay`: a sandbox's recorded steps again, in a fresh one from the same beginning.
//!
//! It runs under today's policy. No grant counts in it and nobody is asked, so it repeats no approved act.
//! Nothing else that may change something outside is sent either.

mod load;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use self::load::Recording;
use super::boot::Particulars;
use super::content::{Content, Overlay};
use super::recording::{Beginning, Files, Recorder, Step};
use super::sandbox::{Doomed, Lease};
use super::{Context, Service, guest, placeholders, survey};
use crate::api::{Error, Reference, Replayed, Result, SandboxId, Secrets, SnapshotId, StepOutcome};
use crate::gate::Patience;
use crate::store::SnapshotRecord;
use crate::util::blocking;

const SURVEY_TIMEOUT: Duration = Duration::from_secs(600);

impl Service {
    /// Without a reference, it is the project's latest. `given` has the values of its secrets.
    pub async fn replay(
        self: &Arc<Self>,
        context: &Context,
        reference: Option<Reference>,
        given: Secrets,
    ) -> Result<Replayed> {
        context.insist_on_user()?;
        let (service, project) = (self.clone(), context.project_name());
        let mut recording = blocking(move || service.load(&project, reference)).await?;
        let context = &context.within(&recording.project)?;
        let original = self.registry.find(context, &recording.id.clone().into()).ok();
        let mut values = placeholders::configured(&context.policy);
        values.extend(original.iter().flat_map(|live| &live.journal.recorder).flat_map(Recorder::values));
        values.extend(given);
        let ((beginning, steps), Recording { id, mut warnings, .. }) =
            blocking(move || Ok((recording.restore(&values)?, recording))).await?;
        let recorded = match (steps.last().map(|last| &last.step), original) {
            (Some(Step::Files { files }), _) => Some(files.clone()),
            (_, Some(original)) => survey_of(&Lease::new(original), false, &mut warnings).await,
            _ => None,
        };

        self.recordings.settle(Some(id.clone())).await;
        let doomed = self.begin_again(context, beginning, &mut warnings).await?;
        let sandbox = &doomed.sandbox;
        let first = survey_of(sandbox, true, &mut warnings).await;
        let steps =
            steps::run(self, &context.with(Patience::NeverAsks), &context.progress, sandbox, steps).await?;
        let unclaimed = sandbox.guest.egress().map(|egress| egress.take_blocked()).unwrap_or_default();
        warnings.extend(unclaimed.into_iter().filter(steps::is_held_back).map(|blocked| blocked.reason));
        let last = survey_of(sandbox, false, &mut warnings).await;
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
        self: &Arc<Self>,
        context: &Context,
        beginning: Beginning,
        warnings: &mut Vec<String>,
    ) -> Result<Doomed> {
        let Beginning { makeup, snapshot, folder, withheld, .. } = beginning;
        let folder = self.start(folder)?;
        let snapshot = self.start(snapshot)?;
        let first = snapshot.clone().or(folder.clone());
        let overlay = folder.map(|record| Overlay::Stored(record.info.snapshot_id));
        let id = SandboxId::random()?;
        let workspace = first.as_ref().and_then(|record| record.workspace.as_deref());
        let blueprint = self.draw_again(context, (&id, None), &makeup, workspace, None, warnings).await?;
        let dependencies = self.dependencies_beneath(context, &blueprint, first.as_ref(), warnings).await;
        let content = Content { snapshot, overlay, dependencies, withheld, ..Content::default() };
        if blueprint.basis != makeup.basis {
            warnings
                .push(format!("the image that `{}` had then is gone, so this is today's", makeup.template));
        }
        let plans = self.draw_sidecars(context, &blueprint, &makeup.stack, None, None).await?;
        let own = Particulars {
            owner: Some(context.session.id),
            stack: makeup.stack,
            ..Particulars::new(id, makeup.env, Patience::NeverAsks)
        };
        let doomed =
            Doomed::new(self.boot(context, &blueprint, own, &content).await?.0, "its replay was over");
        warnings.extend(
            self.start_services(context, &doomed.sandbox, &plans, Default::default())
                .await
                .err()
                .map(|error| error.message),
        );
        Ok(doomed)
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
