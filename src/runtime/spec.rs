//! Describes the machine that a runtime is asked to start.

use std::path::{Path, PathBuf};

use crate::api::{Limits, SandboxId};
use crate::image::Template;

/// Everything that a runtime needs to start one machine.
pub struct MachineSpec<'a> {
    pub id: &'a SandboxId,
    pub template: &'a Template,
    pub limits: Limits,
    pub workspace_mount: WorkspaceMount<'a>,
    /// The host path of the workspace, which is also its second path inside the sandbox.
    pub workdir: Option<&'a Path>,
    /// A folder to restore from, which [`Machine::save`](super::Machine::save) wrote with this template and these limits.
    pub saved: Option<&'a Path>,
    pub writable_layer: WritableLayer<'a>,
    /// The kept [folder](super::Machine::folder) of a machine that has ended, to go on in. The layers must be those that it had.
    pub continued: Option<&'a Path>,
    /// The machine that this one runs a container for. The two share their cgroups.
    pub beside: Option<(&'a Jail, &'a ContainerSetup)>,
}

/// A running embedded sandbox, as one beside it needs to know it.
#[derive(Clone)]
pub struct Jail {
    pub(super) id: SandboxId,
    pub(super) pid: i32,
    pub(super) ids: (u32, u32),
    pub(super) cores: Option<Vec<usize>>,
}

/// What an embedded machine that runs a container has of its own.
#[derive(Clone)]
pub struct ContainerSetup {
    pub hostname: String,
    /// The other machine's files that it mounts.
    pub shared: Vec<SharedPath>,
}

/// A file or folder of a sandbox, and its place in a container.
#[derive(Clone)]
pub struct SharedPath {
    pub source: String,
    pub target: String,
    pub is_read_only: bool,
    /// If the source is empty, it first gets what the image has at the target.
    pub is_filled: bool,
}

/// Where a sandbox's writes go.
#[derive(Clone, Copy)]
pub enum WritableLayer<'a> {
    /// Writes go to storage that is removed with the sandbox.
    Temporary,
    /// Writes go to this folder, which stays, even through a crash. A later sandbox on this template may continue there.
    Persistent(&'a Path),
    /// Writes go to this new folder, which stays as a lower layer for other sandboxes.
    SharedLower(&'a Path),
    /// Writes are temporary, and lie over the files of this shared lower layer.
    OverSharedLower(&'a Path),
    /// Writes to the workspace go to this sandbox's volume claim, which is created if need be. The rest are temporary.
    VolumeClaim(&'a SandboxId),
}

/// What is mounted at /workspace.
#[derive(Clone, Copy)]
pub enum WorkspaceMount<'a> {
    /// The sandbox's own folder, which is filled over the wire.
    Empty,
    /// A folder that is filled over the wire, and that only the host can write.
    Sealed,
    /// A prepared copy in the state folder, which holds this many bytes. It is renamed into the sandbox's folder.
    Prepared(&'a Path, u64),
    /// The sandbox's own folder, over these layers that it shares with other sandboxes. The lowest layer is first.
    Layered(&'a [PathBuf]),
    /// A host folder that the sandbox can only read.
    ReadOnly(&'a Path),
    /// The user's own folder. Of the paths in it, `sealed` are read-only, and `hidden` are covered.
    Shared { folder: &'a Path, sealed: &'a [PathBuf], hidden: &'a [PathBuf] },
}
