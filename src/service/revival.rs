//! Finding the sandbox that a call names, and starting it again if it is persistent and has stopped, or
//! taking it over if an earlier daemon has left it running.

use std::sync::Arc;

use super::boot::Particulars;
use super::capture::{self, Captured};
use super::content::Content;
use super::lasting::{self, Keeper, Lasting, Resident};
use super::registry::is_visible;
use super::sandbox::Sandbox;
use super::volumes::Attached;
use super::work::Tie;
use super::{Context, Service, create};
use crate::api::{Destroy, Destroyed, Error, Name, Reference, Result, SandboxId, SandboxInfo, State, Usage};
use crate::gate::Patience;
use crate::runtime::Wish;
use crate::store::{Hidden, SnapshotRecord, StateFolder, Store};
use crate::util::blocking;

pub struct Stored {
    resident: Resident,
    checkpoint: SnapshotRecord,
}

impl Stored {
    /// Blocks.
    fn weigh(&self, state: &StateFolder) -> u64 {
        self.checkpoint.info.size
            + crate::runtime::weigh(&state.persistent().join(&*self.resident.info.sandbox_id))
    }
}

/// Removes, in the background, the folders of persistent sandboxes whose `create` or `destroy` was cut short.
/// Returns the sandboxes that stay.
pub fn sweep(state: &StateFolder, store: &Store) -> Result<Vec<SandboxId>> {
    let mut known = Vec::from_iter(store.checkpoints()?.into_iter().map(|checkpoint| checkpoint.label));
    let folders = std::fs::read_dir(state.persistent()).into_iter().flatten().flatten();
    for folder in Vec::from_iter(folders.filter(|folder| !known.iter().any(|id| folder.file_name() == **id)))
    {
        let (name, folder) = (folder.file_name(), folder.path());
        if lasting::is_marked(&folder) {
            known.push(name.to_string_lossy().into());
            tracing::warn!(folder = %folder.display(), "the store has no record of this persistent sandbox");
        } else {
            tokio::task::spawn_blocking(move || lasting::remove_folder(&folder));
        }
    }
    // That fails on a full disk, and the next checkpoint tries again.
    let _ = store.remove_replaced();
    Ok(known.iter().flat_map(|id| id.parse()).collect())
}

impl Service {
    pub(super) async fn find(
        self: &Arc<Self>,
        context: &Context,
        reference: &Reference,
    ) -> Result<Arc<Sandbox>> {
        match self.look_for(context, reference).await? {
            Ok(live) => Ok(live),
            Err(Stored { resident: Resident { info, .. }, .. }) => {
                Box::pin(self.revive(context, &info, true)).await
            }
        }
    }

    /// The inner error is a sandbox that has stopped, or is being started.
    async fn look_for(
        &self,
        context: &Context,
        reference: &Reference,
    ) -> Result<std::result::Result<Arc<Sandbox>, Stored>> {
        let is_best =
            |info: &SandboxInfo| info.project == context.project_name() || *info.sandbox_id == **reference;
        let live = match self.registry.find(context, reference) {
            Ok(sandbox) if is_best(&sandbox.info) && !self.revivals.is_locked(sandbox.id()) => {
                return Ok(Ok(sandbox));
            }
            other => other,
        };
        let mut stored = self.stored(context).await?;
        stored.retain(|one| one.resident.info.answers_to(reference));
        match context.pick(reference, stored, |one| &one.resident.info.project)? {
            Some(stored) if live.is_err() || is_best(&stored.resident.info) => Ok(Err(stored)),
            _ => live.map(Ok),
        }
    }

    /// The sandboxes in the store that a caller may see: the persistent ones, whether or not they run, and any that
    /// await adoption.
    async fn stored(&self, context: &Context) -> Result<Vec<Stored>> {
        let store = self.store.clone();
        let read = |Hidden { record, resident, label }| {
            let damaged =
                |error| Error::internal(format!("the record of the sandbox {label} is damaged: {error}"));
            Ok(Stored {
                resident: serde_json::from_str(&resident.unwrap_or_default()).map_err(damaged)?,
                checkpoint: record,
            })
        };
        let all: Vec<Stored> = blocking(move || store.checkpoints()?.into_iter().map(read).collect()).await?;
        let (all, rest): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|Stored { resident: Resident { info, .. }, .. }| {
                info.persistent
                    || self.awaits_adoption(&info.sandbox_id)
                    || self.revivals.is_locked(&info.sandbox_id)
            });
        for Stored { resident: Resident { info, .. }, .. } in rest {
            if self.registry.get(&info.sandbox_id).is_none() {
                self.mourn(&info);
                self.forget(info.sandbox_id).await?;
            }
        }
        Ok(all.into_iter().rev().filter(|one| is_visible(&one.resident.info, context)).collect())
    }

    /// For one that does not run here.
    async fn forget(&self, id: SandboxId) -> Result<()> {
        let (store, folder) = (self.store.clone(), self.state.persistent().join(&*id));
        self.abandon(&id);
        blocking(move || lasting::forget(&store, &id, Some(&folder))).await
    }

    pub(super) async fn stopped(&self, context: &Context, is_measured: bool) -> Result<Vec<SandboxInfo>> {
        let mut all = self.stored(context).await?;
        all.retain(|one| {
            self.registry.get(&one.resident.info.sandbox_id).is_none_or(|live| live.cause_of_end().is_some())
        });
        let (state, runs) = (
            self.state.clone(),
            Vec::from_iter(all.iter().map(|one| self.awaits_adoption(&one.resident.info.sandbox_id))),
        );
        let describe = move |(stored, runs): (Stored, bool)| {
            let usage = is_measured.then(|| Usage { disk_bytes: stored.weigh(&state), ..Usage::default() });
            match stored.resident.info {
                info if runs => SandboxInfo { state: State::Running, ..info },
                info => SandboxInfo { state: State::Stopped, expires_in_seconds: 0, usage, ..info },
            }
        };
        blocking(move || Ok(all.into_iter().zip(runs).map(describe).collect())).await
    }

    pub(super) async fn weigh_persistent(&self, context: &Context) -> Result<u64> {
        let (all, state) = (self.stored(context).await?, self.state.clone());
        blocking(move || Ok(all.iter().map(|stored| stored.weigh(&state)).sum())).await
    }

    /// The registry knows only the names of those that run.
    pub(super) async fn check_stored_name(&self, context: &Context, name: &Name) -> Result<()> {
        let has_it = |one: &Stored| {
            one.resident.info.project == context.project_name() && one.resident.info.answers_to(name)
        };
        match self.stored(context).await?.into_iter().find(has_it) {
            Some(one) => Err(Error::conflict(format!(
                "a {}sandbox named `{name}` exists. Use it, destroy it, or choose another name",
                if one.resident.info.persistent { "persistent " } else { "" }
            ))),
            None => Ok(()),
        }
    }

    /// One that has stopped is started, so that its unapplied work can be kept. If it cannot start, only `force` gives that up.
    pub(super) async fn destroy_sandbox(
        self: &Arc<Self>,
        context: &Context,
        reference: &Reference,
        request: Destroy,
    ) -> Result<Destroyed> {
        if let Ok(Err(Stored { resident: Resident { info, claim_at, .. }, .. })) =
            self.look_for(context, reference).await
        {
            let asker = context.within(&info.project)?;
            let permit = self.gate.admit(&asker, Some(&info.sandbox_id), request).await?;
            let cause = match self.revive(context, &info, false).await {
                Ok(sandbox) => {
                    return super::sandbox::destroy((super::sandbox::Lease::new(sandbox), permit)).await;
                }
                Err(error) if error.code == crate::api::Code::ApprovalPending => return Err(error),
                Err(error) if info.workspace.is_some() && permit.force != Some(true) => {
                    let message =
                        format!("{}. It may hold unapplied work, which `force` would give up", error.message);
                    return Err(Error { message, ..error });
                }
                Err(error) => error.message,
            };
            self.forget(info.sandbox_id.clone()).await?;
            let wish = Wish { runtime: info.runtime, floor: Default::default(), mounts: false };
            if claim_at.is_some()
                && let Some(claims) =
                    self.runtimes.choose(&asker, wish, false).await.ok().and_then(|one| one.runtime.claims())
            {
                claims.release(&info.sandbox_id).await;
            }
            let notes =
                Vec::from_iter(info.workspace.map(|_| format!("any unapplied work is lost: {cause}")));
            return Ok(Destroyed {
                removed: info.sandbox_id.to_string(),
                snapshot_id: None,
                lost: !notes.is_empty(),
                notes,
            });
        }
        self.in_sandbox(context, reference, request, super::sandbox::destroy).await
    }

    /// The start outlives the call, so that no impatient client leaves it half done. Unless it `is_for_use`,
    /// it starts no service and saves no volume.
    async fn revive(
        self: &Arc<Self>,
        context: &Context,
        info: &SandboxInfo,
        is_for_use: bool,
    ) -> Result<Arc<Sandbox>> {
        let turn = self.revivals.lock(info.sandbox_id.clone()).await;
        let (service, id) = (self.clone(), info.sandbox_id.clone());
        let context = Context { progress: tokio::sync::mpsc::channel(1).0, ..context.within(&info.project)? };
        let start = async move {
            let _turn = turn;
            match service.registry.get(&id) {
                Some(live) if live.cause_of_end().is_none() => return Ok(live),
                Some(ending) => ending.gone.cancelled().await,
                None => {}
            }
            let stored =
                service.stored(&context).await?.into_iter().find(|one| one.resident.info.sandbox_id == id);
            let stored = stored.ok_or_else(|| {
                Error::not_found(format!("the sandbox `{id}` was destroyed. Create a new one"))
            })?;
            let trouble = match stored.resident.info.persistent {
                true => "the persistent sandbox had stopped, and cannot start again",
                false => "the server has restarted, and cannot take the sandbox over",
            };
            let started = Box::pin(service.start_again(&context, stored, is_for_use)).await;
            started.map_err(|error| Error { message: format!("{trouble}: {}", error.message), ..error })
        };
        self.chores.spawn(start).await.map_err(Error::internal)?
    }

    async fn start_again(
        self: &Arc<Self>,
        context: &Context,
        stored: Stored,
        is_for_use: bool,
    ) -> Result<Arc<Sandbox>> {
        let Stored { resident: Resident { info, makeup, volumes, has_folder, claim_at }, checkpoint } =
            stored;
        let (id, checkpoint_id, mut remarks) =
            (info.sandbox_id.clone(), checkpoint.info.snapshot_id.clone(), Vec::new());
        let deadline = create::deadline(context);
        let blueprint = self
            .draw_again(
                context,
                (&id, info.name.as_ref()),
                &makeup,
                info.workspace.as_deref(),
                deadline,
                &mut remarks,
            )
            .await?;
        let mut plans = self
            .draw_sidecars(context, &blueprint, &makeup.stack, Some(checkpoint_id.clone()), deadline)
            .await?;
        let keeper = match blueprint.runtime.claims().zip(claim_at.as_ref()) {
            Some((claims, place)) if claims.has(&id, place).await? => Keeper::Claim(claims),
            _ if has_folder => Keeper::Folder,
            _ => Keeper::Nothing,
        };
        let lasting = Lasting::new(id.clone(), self.store.clone(), &self.state, keeper, true);
        if claim_at.is_some() && !lasting.has_claim() {
            remarks.push("its volume claim has gone, so the server alone keeps its files from now on".into());
        }
        if blueprint.basis != makeup.basis {
            return Err(Error::unavailable("the image that it ran on has gone. Destroy it"));
        } else if let Some(folder) = lasting.folder_of(None).filter(|folder| !folder.exists()) {
            return Err(Error::unavailable(format!(
                "{} has gone. Put that back, or destroy it",
                folder.display()
            )));
        }
        let volumes = Attached::new(&self.store, context, volumes)?;
        if !is_for_use {
            volumes.save_none();
        }
        let tie = async { self.tie_again(context, &checkpoint, self.base_of(&checkpoint_id).await?).await }
            .await
            .unwrap_or_else(|error| {
                remarks
                    .push(format!("its changes cannot be applied until its next start: {}", error.message));
                None
            });
        let adopted = self.adopt(context, (&id, None), blueprint.limits).await?;
        if adopted.is_none() && !info.persistent {
            self.mourn(&info);
            self.forget(id).await?;
            return Err(Error::not_found("it has ended meanwhile. Create a new one"));
        }
        if !is_for_use {
            plans.clear();
        }
        let sidecars = self.adopt_services(context, &id, &plans, blueprint.limits).await?;
        // Its checkpoint has none of their files.
        for (name, plan) in
            plans.iter_mut().filter(|(name, _)| !info.persistent && !sidecars.contains_key(name))
        {
            plan.start_afresh();
            remarks.push(format!("the service `{name}` had ended, and has started again without its data"));
        }
        remarks.insert(0, account_of_return(adopted.is_some(), &lasting, &checkpoint.info.created_at));
        let content = Content {
            snapshot: (!has_folder && adopted.is_none()).then_some(checkpoint),
            has_workspace: lasting.has_claim(),
            ..Content::default()
        };
        let own = Particulars {
            name: info.name.clone(),
            tie: tie.map(|tie| Tie { is_behind: true, ..tie }),
            stack: makeup.stack,
            volumes: Some(volumes),
            folder: lasting.folder_of(None),
            lasting: info.persistent.then_some(lasting),
            earlier: Some(info),
            adopted,
            is_tethered: true,
            is_id_spent: true,
            ..Particulars::new(id, makeup.env, Patience::Usual)
        };
        let (sandbox, _) = self.boot(context, &blueprint, own, &content).await?;
        *sandbox.captured.lock().await = Captured::from(checkpoint_id, capture::base_of(&sandbox).await);
        if is_for_use {
            remarks.extend(
                self.start_services(context, &sandbox, &plans, sidecars)
                    .await
                    .err()
                    .map(|error| error.message),
            );
        }
        self.abandon(sandbox.id());
        remarks.into_iter().for_each(|remark| sandbox.remark(remark));
        Ok(sandbox)
    }
}

fn account_of_return(is_adopted: bool, lasting: &Lasting, saved_at: &str) -> String {
    if is_adopted {
        return "the server has restarted, and the sandbox ran on. Its exposed ports and approvals have ended. A command \
                from before that uses HTTPS must be started again, since the proxy has a new certificate"
            .into();
    }
    let files = match lasting.folder_of(None) {
        Some(_) => "Its files are as they were".into(),
        None if lasting.has_claim() => {
            format!("/workspace is as it was, and its other files as at {saved_at}")
        }
        None => format!("Its files are as they were at {saved_at}"),
    };
    format!(
        "the sandbox had stopped, and has started again. {files}. Its commands, interpreters, exposed ports and approvals have ended"
    )
}
