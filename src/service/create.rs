//! `create`: from a request to a sandbox that is ready for its first command.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::guest::{Guest, PATIENCE};
use super::sandbox::Sandbox;
use super::{Context, Service, snapshots, timestamp};
use crate::api::{Create, Created, Door, Error, Result, SandboxId, SandboxInfo, WORKDIR};
use crate::gate::{Launch, Permit, Workspace};
use crate::image::{self, Template, host};
use crate::policy::Places;
use crate::runtime::Spec;
use crate::store::SnapshotRecord;
use crate::wire::{self, Area, Entry, EntryKind, Piece, Request, Timestamp};
use crate::workspace;

/// So that `git commit` works in any repository. One copied from the host brings the user's own name.
const GIT_CONFIG: &str =
    "[user]\n\tname = Agent\n\temail = agent@sandbox.invalid\n[init]\n\tdefaultBranch = main\n";

impl Service {
    pub(super) async fn create(&self, context: &Context, request: Create) -> Result<Created> {
        let id = SandboxId::random()?;
        let permit = self.gate.admit(&context.asker(), Some(&id), self.plan(context, request)?)?;
        self.launch(context, id, permit).await
    }

    fn plan(&self, context: &Context, request: Create) -> Result<Launch> {
        if request.workspace.is_some() && request.from_snapshot.is_some() {
            return Err(Error::invalid(
                "a snapshot brings its own workspace: give `workspace` or `from_snapshot`, not both",
            ));
        }
        let (caller, policy, project) = (context.caller(), &context.policy, &context.project);
        let workspace = request.workspace.as_deref().map(|folder| {
            let configured = policy.workspace.roots.iter().map(|root| resolved(&caller.expand(root)));
            let roots = [project.folder.clone()]
                .into_iter()
                .chain(project.other_roots.clone())
                .chain(configured)
                .collect();
            Workspace { folder: resolved(&project.folder.join(caller.expand(folder))), roots }
        });
        Ok(Launch {
            runtime: request.runtime.unwrap_or(policy.runtime),
            limits: policy.limits_for(&request),
            places: Places {
                home: resolved(&caller.home),
                state: self.state.0.clone(),
                config: resolved(&caller.config),
            },
            workspace,
            request,
        })
    }

    async fn launch(&self, context: &Context, id: SandboxId, permit: Permit<Launch>) -> Result<Created> {
        let Launch { request, runtime, limits, workspace, places } = permit.into_inner();
        let project = context.project.folder.to_string_lossy().into_owned();
        let slot = self.registry.reserve(&project, request.name.as_ref())?;
        let content = match (workspace, &request.from_snapshot) {
            (Some(workspace), _) => Content::folder(context, workspace, &places, limits.disk_mb.get() << 20)?,
            (None, Some(reference)) => Content::snapshot(
                snapshots::find(&self.store, context, reference).await?,
                limits.disk_mb.get(),
            )?,
            (None, None) => Content::Empty,
        };
        let inherited = if let Content::Snapshot(record) = &content { Some(record) } else { None };
        let env = inherited.map(|record| record.env.clone()).unwrap_or_default();
        let env = env.with(&request.env.unwrap_or_default()).map_err(Error::invalid)?;
        let template = request.template.as_deref().or(inherited.map(|record| record.info.template.as_str()));
        let template = resolve_template(context, template.or(context.policy.template.as_deref()), &places)?;
        let runtime = self.runtimes.choose(runtime, context.policy.floor())?;

        let started = runtime.start(&Spec { id: &id, template: &template, limits }).await?;
        let guest = Guest::new(started.machine);
        let info = SandboxInfo {
            sandbox_id: id.clone(),
            name: request.name,
            project,
            template: template.name().into(),
            runtime: runtime.name(),
            isolation: started.isolation,
            workspace: content.origin(),
            created_at: timestamp(),
            expires_in_seconds: limits.ttl_seconds.get(),
        };
        let mut warnings = started.warnings;
        warnings.extend(self.fill(&guest, content).await?);

        let owner = (context.caller().door != Door::Cli).then_some(context.session.id);
        self.registry.insert(Arc::new(Sandbox::new(info, owner, env, limits, guest)), slot)?;
        Ok(Created {
            sandbox_id: id,
            runtime: runtime.name(),
            isolation: started.isolation,
            workdir: WORKDIR.into(),
            limits: started.limits,
            warnings,
        })
    }

    /// Writes a new sandbox's files, and returns the warnings about them.
    async fn fill(&self, guest: &Guest, content: Content) -> Result<Vec<String>> {
        let store = self.store.clone();
        let copied = guest.import(move |send| match content {
            Content::Snapshot(record) => {
                store.restore(&record.info.snapshot_id, send).map(|()| workspace::Copied::default())
            }
            Content::Folder(source) => furnish_home(send).and_then(|()| workspace::copy(&source, send)),
            Content::Empty => furnish_home(send).map(|()| workspace::Copied::default()),
        });
        let workspace::Copied { mut warnings, withheld } = copied.await?;
        for (repository, files) in withheld {
            if !mark_absent(guest, &repository, &files).await? {
                warnings.push("git in the sandbox shows the tracked files that were left out as deleted; do not commit that".into());
            }
        }
        Ok(warnings)
    }
}

/// What a new sandbox starts with.
enum Content {
    Empty,
    Folder(workspace::Source),
    Snapshot(SnapshotRecord),
}

impl Content {
    fn folder(context: &Context, workspace: Workspace, places: &Places, max_bytes: u64) -> Result<Self> {
        let Workspace { folder, roots } = workspace;
        if !folder.is_dir() {
            let project = context.project.folder.display();
            return Err(Error::not_found(format!(
                "{} is not a folder on the host. Use \".\" for the project, {project}",
                folder.display()
            )));
        }
        Ok(Self::Folder(workspace::Source {
            folder,
            roots: places.usable_roots(&roots),
            policy: context.policy.workspace.clone(),
            own_paths: [places.state.clone(), places.config.clone()],
            caller: context.caller().clone(),
            max_bytes,
        }))
    }

    fn snapshot(record: SnapshotRecord, disk_mb: u64) -> Result<Self> {
        let needed = record.info.size.div_ceil(1 << 20);
        if needed > disk_mb {
            return Err(Error::limit(format!(
                "the snapshot holds {needed} MB, and disk_mb is {disk_mb}. Raise that"
            )));
        }
        Ok(Self::Snapshot(record))
    }

    /// The host folder that the workspace began as.
    fn origin(&self) -> Option<String> {
        match self {
            Self::Empty => None,
            Self::Folder(source) => Some(source.folder.to_string_lossy().into_owned()),
            Self::Snapshot(record) => record.workspace.clone(),
        }
    }
}

/// `path` with its links resolved, as far as it exists. Policy then gives the same answer about a
/// forbidden folder whether it exists or not.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.components().next_back()) {
        (Some(parent), Some(last)) => resolved(parent).join(last),
        _ => path.to_owned(),
    })
}

fn resolve_template(context: &Context, name: Option<&str>, places: &Places) -> Result<Template> {
    let caller = context.caller();
    let extra: Vec<_> = context.policy.show.iter().map(|folder| caller.expand(folder)).collect();
    if let Some((folder, objection)) =
        extra.iter().find_map(|folder| Some((folder, places.objection(&resolved(folder))?)))
    {
        let config = places.config.display();
        return Err(Error::denied(format!(
            "{} is never shown: {objection}. The user must take it out of host.show in {config}",
            folder.display()
        )));
    }
    let private =
        [&places.home, &places.state, &places.config, &context.project.folder].map(PathBuf::as_path);
    image::resolve(name, &host::Machine { caller, extra: &extra, private: &private })
}

fn furnish_home(send: &mut dyn FnMut(Piece) -> Result<()>) -> Result<()> {
    let path = b".gitconfig".to_vec();
    send(Piece::Entry(Entry {
        area: Area::Home,
        path,
        kind: EntryKind::File,
        mode: 0o644,
        modified: Timestamp::now(),
    }))?;
    send(Piece::Data(GIT_CONFIG.into()))
}

/// Tells the sandbox's own git that these files are absent on purpose. False if it would not listen.
async fn mark_absent(guest: &Guest, repository: &Path, files: &[PathBuf]) -> Result<bool> {
    // Callers' commands are numbered from one.
    let command = wire::Command {
        pid: 0,
        line: "git update-index --skip-worktree -z --stdin".into(),
        cwd: Path::new(WORKDIR).join(repository).to_string_lossy().into_owned(),
        env: Vec::new(),
    };
    let stdin: Vec<u8> =
        files.iter().flat_map(|file| [file.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let request =
        Request::Start { command, stdin: stdin.into(), wait_ms: super::processes::millis(PATIENCE) };
    Ok(guest.report(&request, PATIENCE).await?.exit_code == Some(0))
}
