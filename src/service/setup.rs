//! `setup`: commands that run in a sandbox of their own, whose files become a snapshot for the real one.
//!
//! So no process, connection or right of the set-up is left when the agent begins, and the same snapshot
//! serves every later `create` with the same inputs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::attachment::{self, Attachment, Output};
use super::boot::{Blueprint, Particulars};
use super::content::{Content, HostDependencies, Overlay};
use super::sandbox::{Doomed, Lease, Sandbox};
use super::volumes::Attached;
use super::{Context, Service, setup_inputs, snapshots, work};
use crate::api::{
    self, Code, CommandLine, CommandResult, Env, Error, Exec, Name, Progress, Result, SandboxId, Seconds,
    Signal, Volumes,
};
use crate::image::{Meter, Template};
use crate::policy::network::Phase;
use crate::store::SnapshotRecord;
use crate::util::blocking;
use crate::wire::{Manner, Request};
use crate::workspace::Tree;

const PREFIX: &str = "setup-";
const KEY_DIGITS: usize = 24;
pub const MAX_COMMANDS: usize = 32;
const COMMAND_TIMEOUT: Seconds = Seconds::of::<3600>();
/// Results that each project keeps, and for how long: what an unpinned command fetches goes stale.
const KEPT: usize = 4;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_LAST_WORDS: usize = 3000;

/// Commands that run together, and all that they run under.
pub struct Stage {
    pub commands: Vec<CommandLine>,
    pub phase: Phase,
    pub env: Env,
    pub volumes: Volumes,
    /// The code of a failure, and what to do about it.
    pub remedy: (Code, String),
}

/// A set-up that is not cached.
struct Run {
    stage: Stage,
    content: Content,
    /// The name of its result.
    by_inputs: Name,
    /// The files that it sees though they are no inputs, and the name of its result if it changes any of them.
    rest: Option<(Tree, Name)>,
}

/// The snapshot that a set-up has left.
#[derive(Clone)]
pub enum Outcome {
    /// It lacks the project's files that are no inputs.
    WithoutRest(SnapshotRecord),
    Whole(SnapshotRecord),
}

/// Whether only a set-up may give a snapshot this name.
pub fn is_reserved(name: &str) -> bool {
    name.strip_prefix(PREFIX)
        .is_some_and(|key| key.len() == KEY_DIGITS && key.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

impl Service {
    /// Returns `content` as it is after the stage's commands.
    ///
    /// The result is cached by its inputs, and the project's other files are put beside it as they are now. With
    /// `listed_inputs` the commands see only those files. Without, they see all, and the inputs are inferred.
    pub(super) async fn set_up(
        self: &Arc<Self>,
        context: &Context,
        blueprint: &Arc<Blueprint>,
        stage: Stage,
        content: Content,
        listed_inputs: Option<&[String]>,
        deadline: Option<Instant>,
    ) -> Result<Content> {
        let patterns = listed_inputs.map_or_else(|| setup_inputs::infer(&stage.commands), <[_]>::to_vec);
        let (inputs, rest) = content.split(&patterns)?;
        let registries = self.find_registries(context, &blueprint.reach(stage.phase), None).await;
        let name_of =
            |digest: String| key(context, blueprint, &stage, &format!("{digest} {:?}", registries.urls()));
        let by_inputs = name_of(format!("{} {}", inputs.digest().await?, listed_inputs.is_some()));
        let mut outcome = self.cached(context, &by_inputs).await?.map(Outcome::WithoutRest);
        let mut by_all = None;
        if outcome.is_none() && listed_inputs.is_none() && rest.is_some() {
            let name = by_all.insert(name_of(content.digest().await?.to_string()));
            outcome = self.cached(context, name).await?.map(Outcome::Whole);
        }
        let outcome = match outcome {
            Some(known) => known,
            None => {
                let seen = if listed_inputs.is_some() { inputs } else { content.clone() };
                let rest = rest.as_ref().map(|rest| rest.tree.clone()).zip(by_all);
                self.run_once(context, blueprint, Run { stage, content: seen, by_inputs, rest }, deadline)
                    .await?
            }
        };
        let (dependencies, record, rest) = match outcome {
            Outcome::WithoutRest(record) => (content.dependencies, record, rest),
            // Its source has the times of the set-up, and the project may have been built again since.
            Outcome::Whole(record) => {
                let as_then = |(found, at): (HostDependencies, _)| HostDependencies {
                    usable: found.usable.built_by(at),
                    at,
                    ..found
                };
                (content.dependencies.zip(record.dependencies_at).map(as_then), record, None)
            }
        };
        let overlay = rest.map(Overlay::Folder);
        let snapshot = Content::snapshot(record, blueprint.limits.disk_mb.get())?;
        Ok(Content { overlay, dependencies, withheld: content.withheld, ..snapshot })
    }

    /// Calls that want the same run meanwhile share it.
    async fn run_once(
        self: &Arc<Self>,
        context: &Context,
        blueprint: &Arc<Blueprint>,
        Run { stage, content, by_inputs, rest }: Run,
        deadline: Option<Instant>,
    ) -> Result<Outcome> {
        let (service, detached, blueprint) = (self.clone(), context.detached(), blueprint.clone());
        let name = rest.as_ref().map_or(&by_inputs, |(_, by_all)| by_all);
        let (job, lines) = (format!("{:?} {name}", context.session.id), context.progress.downgrade());
        let build = |meter| {
            Ok(async move {
                let doomed =
                    service.run_stage(&detached, &blueprint, &stage, &content, &meter, lines).await?;
                let sandbox = &doomed.sandbox;
                meter.begin("saving the set-up", 0);
                if let Some((rest, by_all)) = rest {
                    let changed = work::remove_untouched(sandbox, &rest).await?;
                    // What the commands made of a file depends on that file. Git's own folder is always the user's.
                    if changed.iter().any(|path| !path.iter().any(|name| name == ".git")) {
                        let untouched = rest.filter(|path, _| !changed.contains(path));
                        sandbox.guest.import(Manner::Around, move |send| untouched.send(send)).await?;
                        return service.keep(&detached, sandbox, by_all).await.map(Outcome::Whole);
                    }
                }
                service.keep(&detached, sandbox, by_inputs).await.map(Outcome::WithoutRest)
            })
        };
        self.setups.join(job, &context.progress, deadline, build).await
    }

    pub(super) async fn run_stage(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        stage: &Stage,
        content: &Content,
        meter: &Meter,
        lines: mpsc::WeakSender<Progress>,
    ) -> Result<Doomed> {
        let own = Particulars {
            owner: Some(context.session.id),
            phase: stage.phase,
            ..Particulars::new(SandboxId::random()?, stage.env.clone(), context.patience)
        };
        let doomed = Doomed::new(self.boot(context, blueprint, own, content).await?.0, "its work was done");
        // The sandbox that comes of it tries again, and tells of any failure.
        Attached::new(&self.store, context, stage.volumes.clone())?.bring_in(&doomed.sandbox, false).await;
        let mut started = Vec::new();
        for command in &stage.commands {
            let shown = api::abridged(command, 200);
            meter.begin(format!("running `{shown}`"), 0);
            let (result, last_words) = self.run_command(context, &doomed.sandbox, command, &lines).await?;
            if result.exit_code != Some(0) {
                return Err(failure(stage, &shown, &result, &last_words));
            }
            started.push(result.process_id.0);
        }
        for pid in started {
            doomed.sandbox.guest.ask(&Request::Signal { pid, signal: Signal::KILL.number() }).await?;
        }
        Ok(doomed)
    }

    /// Its result, and the end of its output.
    async fn run_command(
        &self,
        context: &Context,
        sandbox: &Arc<Sandbox>,
        command: &CommandLine,
        lines: &mpsc::WeakSender<Progress>,
    ) -> Result<(CommandResult, String)> {
        let request = Exec {
            timeout_seconds: Some(COMMAND_TIMEOUT),
            ..Exec::new(sandbox.id().clone().into(), command.clone())
        };
        let permit = self.gate.admit(context, Some(sandbox.id()), request).await?;
        let ((_, input), (output, mut printed)) = (mpsc::channel(1), mpsc::channel(1));
        let gather = async {
            let mut last_words = Vec::new();
            while let Some(Output::Stdout(bytes) | Output::Stderr(bytes)) = printed.recv().await {
                if let Some(lines) = lines.upgrade() {
                    for line in String::from_utf8_lossy(&bytes).lines() {
                        let _ = lines.send(Progress::Line(api::abridged(line, 1000).into())).await;
                    }
                }
                last_words.extend(bytes);
                last_words.drain(..last_words.len().saturating_sub(MAX_LAST_WORDS));
            }
            String::from_utf8_lossy(&last_words).into_owned()
        };
        let (result, last_words) = tokio::join!(
            attachment::attach(
                (Lease::new(sandbox.clone()), permit),
                Attachment { input, window: None, output }
            ),
            gather
        );
        Ok((result?, last_words))
    }

    /// If its name is taken, it gets one that no later `create` will look for.
    async fn keep(&self, context: &Context, sandbox: &Sandbox, name: Name) -> Result<SnapshotRecord> {
        for name in [name, name_for(sandbox.id())] {
            match snapshots::save(&self.store, sandbox, Some(name.clone())).await {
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

    /// It also removes the project's results that are too old or too many.
    async fn cached(&self, context: &Context, name: &Name) -> Result<Option<SnapshotRecord>> {
        let (store, project, name) =
            (self.store.clone(), context.project.folder.to_string_lossy().into_owned(), name.clone());
        blocking(move || {
            let mut results = store.snapshots(Some(&project), None)?;
            results.retain(|record| record.info.name.as_deref().is_some_and(is_reserved));
            let mut found = None;
            for (rank, record) in results.into_iter().rev().enumerate() {
                let taken = humantime::parse_rfc3339(&record.info.created_at);
                if rank >= KEPT || !taken.is_ok_and(|taken| taken + KEPT_FOR > SystemTime::now()) {
                    store.remove(&record.info.snapshot_id)?;
                } else if record.info.name.as_ref() == Some(&name) {
                    found = Some(record);
                }
            }
            Ok(found)
        })
        .await
    }
}

fn key(
    context: &Context,
    blueprint: &Blueprint,
    Stage { commands, phase, env, volumes, .. }: &Stage,
    content: &str,
) -> Name {
    let path = if let Template::Host(view) = &blueprint.template { &view.path[..] } else { &[] };
    let network = context.policy.network_fingerprint(&blueprint.reach(*phase));
    // An embedded sandbox keeps no owners, so its result would not do for a container.
    let inputs = format!(
        "{commands:?} {phase:?} {env:?} {volumes:?} {content} {:?} {path:?} {network} {}",
        blueprint.basis,
        blueprint.runtime.name()
    );
    name_for(&inputs)
}

fn name_for(inputs: &str) -> Name {
    let name = format!("{PREFIX}{:.KEY_DIGITS$}", blake3::hash(inputs.as_bytes()).to_hex().as_str());
    name.parse().expect("letters, digits and a hyphen make a name")
}

fn failure(
    Stage { remedy: (code, remedy), .. }: &Stage,
    command: &str,
    result: &CommandResult,
    last_words: &str,
) -> Error {
    let end = match result.exit_code.filter(|_| !result.timed_out) {
        Some(code) => format!("exited with {code}"),
        None => format!("ran for its {COMMAND_TIMEOUT} seconds"),
    };
    let reasons = result.blocked.iter().map(|blocked| &blocked.reason).chain(&result.notes);
    let reasons: String = reasons.map(|reason| format!("\n{reason}")).collect();
    let message = format!(
        "the set-up command `{command}` {end}, so no sandbox was made. {remedy}.{reasons}\nIts output ended:\n{}",
        api::printable(last_words.trim())
    );
    Error { code: *code, message }
}
