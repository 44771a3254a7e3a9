//! Takes a snapshot of a sandbox and its sidecars.

use super::managed::ManagedSandbox;
use crate::api::{Error, Result, SnapshotKind, SnapshotTaken, WorkspaceMode};
use crate::sandbox::Sandbox;
use crate::snapshots::{Capture, CaptureDepth, MemorySnapshots, capture};
use crate::store::{MachineShape, SnapshotRecord};

/// Saves the sandbox's files under this record.
pub async fn save_files(sandbox: &ManagedSandbox, record: SnapshotRecord) -> Result<SnapshotTaken> {
    let snapshot_id = record.id().clone();
    let running = sandbox
        .processes
        .list()
        .iter()
        .filter(|process| process.running && process.service.is_none())
        .count();
    let mut omitted = Vec::new();
    if running > 0 {
        omitted.push(format!("running commands ({running}): their files are as they were at that moment"));
    }
    omitted.extend(borrowed_workspace(sandbox));
    omitted.extend(
        capture::save(&sandbox.snapshots.store, &sandbox.capture_source(), record, CaptureDepth::Whole)
            .await?,
    );
    Ok(SnapshotTaken { snapshot_id, kind: SnapshotKind::Files, omitted })
}

/// Saves the sandbox's memory and processes, and its files too, under this record.
pub async fn save_machine(
    sandbox: &ManagedSandbox,
    memory: &MemorySnapshots,
    mut record: SnapshotRecord,
) -> Result<SnapshotTaken> {
    let runtime = sandbox.info.runtime;
    if !sandbox.guest.machine().can_save() {
        return Err(Error::unavailable(format!(
            "the {runtime} runtime cannot save memory and processes. Use kind `files`"
        )));
    }
    record.machine = Some(MachineShape { runtime, limits: sandbox.spec.limits });
    let snapshot_id = record.id().clone();
    let source = sandbox.capture_source();
    let capture = Capture::begin(&sandbox.snapshots.store, &source, record, CaptureDepth::Whole).await?;
    let live = sandbox.sandbox.clone();
    let saved = match memory.save(sandbox.guest.clone(), &snapshot_id, move || live.processes.save()).await {
        Ok(saved) => saved,
        Err(error) => return Err(sandbox.explain(error).await),
    };
    let of_files = capture.finish().await?;
    saved.keep();
    let mut omitted = vec!["connections to the outside: they were cut, in this sandbox too".into()];
    let of_files = borrowed_workspace(sandbox).into_iter().chain(of_files);
    omitted.extend(of_files.map(|what| format!("only if its files are restored alone: {what}")));
    Ok(SnapshotTaken { snapshot_id, kind: SnapshotKind::Machine, omitted })
}

fn borrowed_workspace(sandbox: &Sandbox) -> Option<String> {
    let is_borrowed = sandbox.working_copy.as_ref().is_some_and(|copy| copy.mode != WorkspaceMode::Copy);
    is_borrowed.then(|| "/workspace: it is not the sandbox's own".into())
}
