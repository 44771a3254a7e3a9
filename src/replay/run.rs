//! Makes a sandbox like the recorded one, runs the steps in it, and compares the files.

use std::collections::BTreeMap;
use std::time::Duration;

use super::load::{self, Recording};
use super::steps;
use crate::api::{Error, Replay, Replayed, Result, SandboxId, SnapshotId, StepOutcome};
use crate::gate::CallContext;
use crate::guest_client;
use crate::manager::{
    Launcher, Lease, MachineOrigin, Purpose, Resolver, StartRequest, StopOnDrop, StoredTarget, files,
    services,
};
use crate::sandbox::recording::{self, placeholders};
use crate::sandbox::{FileDigests, Recorder, RecordingHeader, Step, StopReason};
use crate::store::{SnapshotRecord, SnapshotStore};
use crate::util::blocking;
use crate::working_copy::{InitialFiles, TopFiles};

const LIST_FILES_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn replay(resolver: &Resolver, context: &CallContext, request: Replay) -> Result<Replayed> {
    let launcher = resolver.launcher.clone();
    let project = context.project_name();
    let mut recording = blocking(move || {
        load::read(&launcher.recordings, &launcher.gate.audit_log, &project, request.sandbox)
    })
    .await?;
    let Launcher { gate, registry, recordings, .. } = &*resolver.launcher;
    let context = &context.in_project(&recording.project)?;
    let original = registry.find(context, &recording.id.clone().into()).ok();
    let mut secrets = placeholders::configured(&context.policy);
    secrets.extend(original.iter().flat_map(|live| &live.journal.recorder).flat_map(Recorder::secrets));
    secrets.extend(request.secrets);
    let ((header, steps), Recording { id, mut warnings, .. }) =
        blocking(move || Ok((recording.restore(&secrets)?, recording))).await?;
    let recorded = match (steps.last().map(|last| &last.step), original) {
        (Some(Step::Files { files }), _) => Some(files.clone()),
        (_, Some(original)) => {
            or_warning(recording::digest_changed_files(&Lease::new(original).guest), &mut warnings).await
        }
        _ => None,
    };

    recordings.flush(Some(id.clone())).await;
    let temporary = start_like(resolver, context, header, &mut warnings).await?;
    let sandbox = &temporary.sandbox;
    let first = or_warning(recording::digest_all_files(&sandbox.guest), &mut warnings).await;
    let steps = steps::run(gate, context, sandbox, steps).await?;
    let unclaimed = sandbox.guest.egress().map(|egress| egress.take_blocked()).unwrap_or_default();
    warnings.extend(unclaimed.into_iter().filter(steps::is_held_back).map(|blocked| blocked.reason));
    let last = or_warning(recording::digest_changed_files(&sandbox.guest), &mut warnings).await;
    let files = first
        .zip(last)
        .zip(recorded)
        .map(|((first, last), recorded)| recording::differences(&first, &recorded, &last));
    if files.is_none() {
        warnings.push(
            "files were not compared: the original ended before it had listed them, or had too many".into(),
        );
    }
    let is_same = steps.iter().any(|step| step.outcome == StepOutcome::Same)
        && steps.iter().all(|step| step.outcome != StepOutcome::Differs)
        && files.as_ref().is_none_or(Vec::is_empty);
    Ok(Replayed { sandbox_id: id, is_same, steps, files, warnings })
}

/// Starts a sandbox with the spec, the files and the services that the recorded sandbox began with.
async fn start_like(
    resolver: &Resolver,
    context: &CallContext,
    header: RecordingHeader,
    warnings: &mut Vec<String>,
) -> Result<StopOnDrop> {
    let launcher = &*resolver.launcher;
    let RecordingHeader { spec: recorded, snapshot, folder, withheld, .. } = header;
    let folder = stored_start(&launcher.snapshots.store, folder)?;
    let snapshot = stored_start(&launcher.snapshots.store, snapshot)?;
    let lowest = snapshot.as_ref().or(folder.as_ref());
    let id = SandboxId::random()?;
    let target =
        StoredTarget { id: &id, name: None, folder: lowest.and_then(|record| record.workspace.as_deref()) };
    let spec = resolver.resolve_stored(context, target, &recorded, None, warnings).await?;
    let dependencies = match lowest {
        Some(record) => {
            files::dependencies_beneath(&launcher.folders, context, &spec, record, warnings).await
        }
        None => None,
    };
    let top = folder.map(|record| TopFiles::Stored(record.info.snapshot_id));
    let files = &InitialFiles { snapshot, top, dependencies, withheld, ..InitialFiles::default() };
    if spec.basis != recorded.basis {
        warnings.push(format!("the image that `{}` had then is gone, so this is today's", recorded.template));
    }
    let plans = services::plan_sidecars(resolver, context, &spec, &recorded.stack, None, None).await?;
    let purpose = Purpose::Replay(recorded.stack);
    let request =
        StartRequest { id, spec: &spec, files, env: recorded.env, origin: MachineOrigin::New, purpose };
    let temporary = StopOnDrop::new(launcher.start(context, request).await?.0, StopReason::ReplayDone);
    if let Err(error) =
        services::start_all(launcher, context, &temporary.sandbox, &plans, BTreeMap::new()).await
    {
        warnings.push(error.message);
    }
    Ok(temporary)
}

fn stored_start(store: &SnapshotStore, id: Option<SnapshotId>) -> Result<Option<SnapshotRecord>> {
    let lost = || {
        Error::not_found(
            "the files that this sandbox began with were not kept: its daemon stopped, or the disk was full",
        )
    };
    id.map(|id| store.recording_start(&id)?.ok_or_else(lost)).transpose()
}

async fn or_warning(
    listing: impl Future<Output = Result<FileDigests>>,
    warnings: &mut Vec<String>,
) -> Option<FileDigests> {
    guest_client::with_timeout(LIST_FILES_TIMEOUT, listing)
        .await
        .map_err(|error| warnings.push(error.message))
        .ok()
}
