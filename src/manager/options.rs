//! What to start: where a sandbox's machine comes from, and what the sandbox is for.

use std::path::PathBuf;
use std::sync::Arc;

use super::group::SandboxGroup;
use super::leftover::Leftover;
use super::managed::ManagedSandbox;
use super::persistence::Persistence;
use super::pool::WarmMachine;
use super::reattach::Reattached;
use crate::api::{Env, Name, SandboxId, SandboxInfo, Stack, WorkspaceMode};
use crate::gate::{ApprovalWait, CallContext, SessionId};
use crate::policy::network::Phase;
use crate::runtime::ContainerSetup;
use crate::snapshots::AttachedVolumes;
use crate::templates::ResolvedSpec;
use crate::working_copy::{InitialFiles, WorkspaceBinding};

pub struct StartRequest<'a> {
    pub id: SandboxId,
    pub spec: &'a ResolvedSpec,
    pub files: &'a InitialFiles,
    pub env: Env,
    pub origin: MachineOrigin,
    pub purpose: Purpose,
}

/// Where a sandbox's machine comes from.
pub enum MachineOrigin {
    New,
    /// The pool has had a spare under the sandbox's id. If the spare has ended or does not fit, a new machine is started.
    Pool(Option<Box<WarmMachine>>),
    /// A persistent sandbox had stopped, and gets a new machine.
    Restart,
    /// An earlier daemon left the machine running.
    Reattach(Box<Reattached>),
    /// A new machine goes on in the folder that an ended sandbox left.
    Continue(Arc<Leftover>),
}

/// What a sandbox is for.
pub enum Purpose {
    /// A caller has asked for the sandbox.
    User(Box<UserOptions>),
    /// The sandbox had ended with its work unsaved. It gets no network and no call, and stops at once to save that.
    Recovery(Box<UserOptions>),
    /// The sandbox runs a service for another sandbox.
    Sidecar { head: Arc<ManagedSandbox>, service: Name },
    /// The sandbox runs a container for another sandbox.
    Container { head: Arc<ManagedSandbox>, options: ContainerOptions },
    /// The sandbox runs set-up commands, with the network of this phase.
    Setup(Phase),
    /// The sandbox runs a recording's steps, with these services.
    Replay(Stack),
}

pub struct ContainerOptions {
    pub setup: ContainerSetup,
    pub has_network: bool,
}

/// What only a caller's own sandbox has.
#[derive(Default)]
pub struct UserOptions {
    pub name: Option<Name>,
    pub binding: Option<WorkspaceBinding>,
    pub stack: Stack,
    pub volumes: Option<AttachedVolumes>,
    pub persistence: Option<Persistence>,
    /// What the sandbox was before it stopped, or before its daemon did.
    pub earlier: Option<SandboxInfo>,
    /// The sandbox has the id and the work of one that had ended.
    pub is_resumed: bool,
}

/// All that follows from a [`Purpose`].
pub struct BootOptions {
    pub user: UserOptions,
    /// The sandbox that it serves, and the name of its service unless it is a container.
    pub sidecar_of: Option<(Arc<ManagedSandbox>, Option<Name>)>,
    pub container: Option<ContainerOptions>,
    pub group: Arc<SandboxGroup>,
    pub owner: Option<SessionId>,
    pub phase: Phase,
    /// How long whatever the sandbox sends out waits for an approval.
    pub approval_wait: ApprovalWait,
    /// The folder in which the sandbox's files outlive it.
    pub folder: Option<PathBuf>,
    pub is_recorded: bool,
    /// The sandbox's files are a caller's work, which nothing else keeps once it has ended.
    pub has_leftover: bool,
    /// A later daemon is to take the sandbox over, if its machine is still there.
    pub is_reattachable: bool,
}

impl BootOptions {
    pub fn of(context: &CallContext, purpose: Purpose, files: &InitialFiles) -> Self {
        let temporary = |stack: Stack| Self {
            group: SandboxGroup::new(stack.clone()),
            user: UserOptions { stack, ..UserOptions::default() },
            sidecar_of: None,
            container: None,
            owner: Some(context.session),
            phase: Phase::Agent,
            approval_wait: context.approval_wait,
            folder: None,
            is_recorded: false,
            has_leftover: false,
            is_reattachable: false,
        };
        match purpose {
            Purpose::Setup(phase) => Self { phase, ..temporary(Stack::default()) },
            Purpose::Replay(stack) => Self { approval_wait: ApprovalWait::NeverAsks, ..temporary(stack) },
            Purpose::Recovery(user) => {
                Self { user: *user, owner: None, has_leftover: true, ..temporary(Stack::default()) }
            }
            Purpose::Sidecar { head, service } => Self {
                group: head.group.clone(),
                owner: None,
                approval_wait: head.journal.creator.approval_wait,
                folder: head
                    .persistence
                    .as_ref()
                    .and_then(|persistence| persistence.folder_of_sidecar(&service)),
                is_reattachable: head.reattach.is_some(),
                sidecar_of: Some((head, Some(service))),
                ..temporary(Stack::default())
            },
            Purpose::Container { head, options } => Self {
                group: head.group.clone(),
                owner: None,
                sidecar_of: Some((head, None)),
                container: Some(options),
                ..temporary(Stack::default())
            },
            Purpose::User(user) => {
                let is_new = user.earlier.is_none();
                let is_copy = user.binding.as_ref().is_none_or(|binding| binding.mode == WorkspaceMode::Copy);
                let is_owned =
                    is_new && user.persistence.is_none() && context.caller().frontend.owns_sandboxes();
                Self {
                    group: SandboxGroup::new(user.stack.clone()),
                    sidecar_of: None,
                    container: None,
                    owner: is_owned.then_some(context.session),
                    phase: Phase::Agent,
                    approval_wait: ApprovalWait::AsConfigured,
                    folder: user.persistence.as_ref().and_then(Persistence::folder),
                    // A replay could not bring a machine's processes back.
                    is_recorded: is_new
                        && !user.is_resumed
                        && is_copy
                        && files.resumed().is_none()
                        // Nor could it repeat a model's answers, and the recording would have all that the user types.
                        && context.caller().agent.is_none()
                        && context.policy.replay_days > 0,
                    has_leftover: is_copy && user.persistence.is_none(),
                    is_reattachable: !is_owned && is_copy,
                    user: *user,
                }
            }
        }
    }
}
