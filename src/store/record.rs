//! What the store knows about a snapshot besides its files.

use serde::{Deserialize, Serialize};

use crate::api::{
    Digest, Env, Limits, Name, RuntimeChoice, SandboxId, ServiceSpec, SnapshotId, SnapshotInfo, Stack,
};
use crate::policy::secret_text::{REDACTED, is_secret_value, service_holds_secret};
use crate::wire::Timestamp;

/// A snapshot, and what a sandbox made from it inherits.
#[derive(Debug, Clone)]
pub struct SnapshotRecord {
    pub info: SnapshotInfo,
    pub kind: StoredKind,
    /// When the snapshot is deleted, in RFC 3339, if it has a date of its own.
    pub expires_at: Option<String>,
    pub workspace: Option<String>,
    pub env: Env,
    /// The image that the files lie over. The `host` template has none.
    pub basis: Option<Basis>,
    /// It is set if the snapshot has memory and processes too.
    pub machine: Option<MachineShape>,
    pub stack: Stack,
    /// When the sandbox got its host folder's dependencies, if the files lie over those.
    pub dependencies_at: Option<Timestamp>,
}

/// What a snapshot is for. Callers see only the first three kinds.
#[derive(Debug, Clone, PartialEq)]
pub enum StoredKind {
    /// A whole sandbox, which stays until it is destroyed.
    User,
    /// The result of set-up commands, for later sandboxes with the same inputs.
    SetupCache,
    /// The unapplied changes of a sandbox that has ended.
    RescuedChanges,
    /// The unapplied changes of a sandbox that runs. They become `RescuedChanges` if it ends with no chance to save any.
    Autosave(SandboxId),
    /// The files that this sandbox's recording begins from.
    RecordingStart(SandboxId),
    /// The tree that another snapshot's workspace is compared with.
    BaseOf(SnapshotId),
    /// The files of one service of another snapshot.
    Sidecar { of: SnapshotId, service: Name },
    /// A sandbox that can start again, and its record as JSON. Only the latest checkpoint counts.
    Checkpoint { sandbox: SandboxId, record: String },
    /// A version of a volume. Only the latest version counts. A shared volume's project is empty.
    Volume(Name),
}

/// What a saved machine needs to run again.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MachineShape {
    pub runtime: RuntimeChoice,
    pub limits: Limits,
}

/// An image, and its template's settings. They decide whose home `~` is. Its `Debug` form is part of the set-up cache's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub image: Digest,
    pub user: Option<String>,
    pub env: Env,
}

impl StoredKind {
    /// Returns the volume's name, the sandbox of a checkpoint or an autosave, or the sidecar's service.
    pub fn label(&self) -> Option<&str> {
        match self {
            Self::Sidecar { service: name, .. } | Self::Volume(name) => Some(name),
            Self::Checkpoint { sandbox, .. } | Self::Autosave(sandbox) => Some(sandbox),
            _ => None,
        }
    }
}

/// Keeps only the names of the variables that may be secrets, and of the services that hold such a value.
pub fn without_secrets(env: &Env, stack: &Stack) -> (Env, Stack) {
    let mut stack = stack.clone();
    for spec in stack.services.values_mut().filter(|spec| service_holds_secret(spec, env)) {
        *spec = ServiceSpec::default();
    }
    (
        env.filter_map(|name, value| {
            Some(if is_secret_value(name, value) { REDACTED } else { value }.into())
        }),
        stack,
    )
}

impl SnapshotRecord {
    pub fn id(&self) -> &SnapshotId {
        &self.info.snapshot_id
    }

    /// Returns the record for an unnamed snapshot of another kind, with the same origin and no date of its own.
    pub fn derive(&self, snapshot_id: SnapshotId, kind: StoredKind) -> Self {
        let info =
            SnapshotInfo { snapshot_id, name: None, kept_until: None, kept: None, ..self.info.clone() };
        Self { info, kind, expires_at: None, machine: None, ..self.clone() }
    }

    pub fn without_secrets(&self) -> Self {
        let (env, stack) = without_secrets(&self.env, &self.stack);
        Self { env, stack, ..self.clone() }
    }

    /// Takes out the variables and the services of which only the names were kept, and returns those names.
    pub fn take_withheld(&mut self) -> (Vec<String>, Vec<Name>) {
        let variables =
            self.env.iter().filter(|(_, value)| value == REDACTED).map(|(name, _)| name).collect();
        self.env = self.env.filter_map(|_, value| (value != REDACTED).then(|| value.into()));
        let services = self.stack.services.extract_if(.., |_, spec| *spec == ServiceSpec::default());
        (variables, services.map(|(name, _)| name).collect())
    }
}
