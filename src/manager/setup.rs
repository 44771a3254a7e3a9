//! `setup`: commands that run in a sandbox of their own, whose files become a snapshot for the real one.
//!
//! So no process, connection or right of the set-up is left when the agent begins, and the same snapshot
//! serves every later `create` with the same inputs.

use std::sync::Arc;

use tokio::time::Instant;

use super::managed::ManagedSandbox;
use super::setup_run::{self, SetupStage};
use super::start::Launcher;
use super::{setup_inputs, snapshot};
use crate::api::{Code, Error, Name, Result};
use crate::gate::CallContext;
use crate::image::Template;
use crate::snapshots::retention;
use crate::store::{SnapshotRecord, StoredKind};
use crate::templates::{ResolvedSpec, SharedJobs};
use crate::util::BackgroundTasks;
use crate::wire::ImportMode;
use crate::working_copy::{HostDependencies, InitialFiles, TopFiles};
use crate::workspace::Tree;

const PREFIX: &str = "setup-";
const KEY_DIGITS: usize = 24;
pub const MAX_COMMANDS: usize = 32;

/// A set-up that is not cached.
struct Run {
    stage: SetupStage,
    files: InitialFiles,
    /// The name of the result.
    by_inputs: Name,
    /// The files that the commands see though they are no inputs, and the name of the result if any of those change.
    rest: Option<(Tree, Name)>,
}

/// The snapshot that a set-up has left.
#[derive(Clone)]
pub enum SetupResult {
    /// The snapshot lacks the project's files that are no inputs.
    WithoutRest(SnapshotRecord),
    Whole(SnapshotRecord),
}

/// Returns whether only a set-up may give a snapshot this name.
pub fn is_reserved(name: &str) -> bool {
    name.strip_prefix(PREFIX)
        .is_some_and(|key| key.len() == KEY_DIGITS && key.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

pub struct SetupCache {
    launcher: Arc<Launcher>,
    runs: Arc<SharedJobs<SetupResult>>,
}

impl SetupCache {
    pub fn new(launcher: Arc<Launcher>, background: BackgroundTasks) -> Self {
        Self { launcher, runs: SharedJobs::new("the set-up", background) }
    }

    /// Returns `files` as it is after the stage's commands.
    ///
    /// The result is cached by its inputs, and the project's other files are put beside it as they are now. With
    /// `listed_inputs` the commands see only those files. Without, they see all, and the inputs are inferred.
    pub async fn files_after(
        self: &Arc<Self>,
        context: &CallContext,
        spec: &Arc<ResolvedSpec>,
        stage: SetupStage,
        files: InitialFiles,
        listed_inputs: Option<&[String]>,
        deadline: Option<Instant>,
    ) -> Result<InitialFiles> {
        let patterns = listed_inputs.map_or_else(|| setup_inputs::infer(&stage.commands), <[_]>::to_vec);
        let (inputs, rest) = files.split(&patterns)?;
        let registries = self.launcher.find_registries(context, &spec.reach(stage.phase)).await;
        let name_of =
            |digest: String| key(context, spec, &stage, &format!("{digest} {:?}", registries.urls()));
        let by_inputs = name_of(format!("{} {}", inputs.digest().await?, listed_inputs.is_some()));
        let mut outcome = self.cached(context, &by_inputs).await?.map(SetupResult::WithoutRest);
        let mut by_all = None;
        if outcome.is_none() && listed_inputs.is_none() && rest.is_some() {
            let name = by_all.insert(name_of(files.digest().await?.to_string()));
            outcome = self.cached(context, name).await?.map(SetupResult::Whole);
        }
        let outcome = match outcome {
            Some(known) => known,
            None => {
                let seen = if listed_inputs.is_some() { inputs } else { files.clone() };
                let rest = rest.as_ref().map(|rest| rest.tree.clone()).zip(by_all);
                self.run_once(context, spec, Run { stage, files: seen, by_inputs, rest }, deadline).await?
            }
        };
        let (dependencies, record, rest) = match outcome {
            SetupResult::WithoutRest(record) => (files.dependencies, record, rest),
            // The snapshot's source has the times of the set-up, and the project may have been built again since.
            SetupResult::Whole(record) => {
                let as_then = |(found, at): (HostDependencies, _)| HostDependencies {
                    usable: found.usable.built_by(at),
                    at,
                    ..found
                };
                (files.dependencies.zip(record.dependencies_at).map(as_then), record, None)
            }
        };
        let top = rest.map(TopFiles::Folder);
        let snapshot = InitialFiles::of_snapshot(record, spec.limits.disk_mb.get())?;
        Ok(InitialFiles { top, dependencies, withheld: files.withheld, ..snapshot })
    }

    /// Runs the commands. Calls that want the same run meanwhile share it.
    async fn run_once(
        self: &Arc<Self>,
        context: &CallContext,
        spec: &Arc<ResolvedSpec>,
        Run { stage, files, by_inputs, rest }: Run,
        deadline: Option<Instant>,
    ) -> Result<SetupResult> {
        let cache = self.clone();
        let detached = context.detached();
        let spec = spec.clone();
        let name = rest.as_ref().map_or(&by_inputs, |(_, by_all)| by_all);
        let job = format!("{:?} {name}", context.session);
        let lines = context.progress.downgrade();
        let build = |meter| {
            Ok(async move {
                let temporary =
                    setup_run::run(&cache.launcher, &detached, &spec, &stage, &files, &meter, lines).await?;
                let sandbox = &temporary.sandbox;
                meter.begin("saving the set-up", 0);
                if let Some((rest, by_all)) = rest {
                    let changed = sandbox.files.remove_untouched(&rest).await?;
                    // What the commands made of a file depends on that file. Git's own folder is always the user's.
                    if changed.iter().any(|path| !path.iter().any(|name| name == ".git")) {
                        let untouched = rest.filter(|path, _| !changed.contains(path));
                        sandbox
                            .guest
                            .import(ImportMode::KeepExisting, move |send| untouched.send(send))
                            .await?;
                        return cache.save(&detached, sandbox, by_all).await.map(SetupResult::Whole);
                    }
                }
                cache.save(&detached, sandbox, by_inputs).await.map(SetupResult::WithoutRest)
            })
        };
        self.runs.join(job, &context.progress, deadline, build).await
    }

    /// Saves the result. If its name is taken, it gets a name that no later `create` will look for.
    async fn save(
        &self,
        context: &CallContext,
        sandbox: &ManagedSandbox,
        name: Name,
    ) -> Result<SnapshotRecord> {
        for name in [name, name_for(sandbox.id())] {
            let mut record = sandbox.new_record(StoredKind::SetupCache)?;
            record.info.name = Some(name.clone());
            record.expires_at = Some(retention::expiry_of_setup());
            match snapshot::save_files(sandbox, record).await {
                // Another client has saved the very same, or has yet to finish.
                Err(error) if error.code == Code::Conflict => {}
                saved => drop(saved?),
            }
            if let Some(record) = self.cached(context, &name).await? {
                return Ok(record);
            }
        }
        Err(Error::unavailable("the set-up's snapshot was destroyed meanwhile. Try again"))
    }

    async fn cached(&self, context: &CallContext, name: &Name) -> Result<Option<SnapshotRecord>> {
        self.launcher.snapshots.find_setup(context.project_name(), name.clone()).await
    }
}

/// Returns the name of a result. It hashes `Debug` forms, so a change to one of those makes every cached set-up run again.
fn key(
    context: &CallContext,
    spec: &ResolvedSpec,
    SetupStage { commands, phase, env, volumes, .. }: &SetupStage,
    files: &str,
) -> Name {
    let path = if let Template::Host(view) = &spec.template { &view.path[..] } else { &[] };
    let network = context.policy.network_fingerprint(&spec.reach(*phase));
    // An embedded sandbox keeps no owners, so its result would not do for a container.
    let inputs = format!(
        "{commands:?} {phase:?} {env:?} {volumes:?} {files} {:?} {path:?} {network} {}",
        spec.basis,
        spec.runtime.name()
    );
    name_for(&inputs)
}

fn name_for(inputs: &str) -> Name {
    let name = format!("{PREFIX}{:.KEY_DIGITS$}", blake3::hash(inputs.as_bytes()).to_hex().as_str());
    name.parse().expect("letters, digits and a hyphen make a name")
}
