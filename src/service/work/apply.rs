//! `apply`. What the user approves is held on the host from then on, so nothing in the sandbox can change it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use super::review::{Author, Selection};
use super::{State, workspace_at};
use crate::api::audit::Event;
use crate::api::{
    Applied, Apply, ChangedFile, Code, Conflict, Digest, Error, Flag, Result, SandboxId, UndoId,
    WorkspaceMode,
};
use crate::gate::{Delivery, Permit};
use crate::service::sandbox::Sandbox;
use crate::service::{Context, Service};
use crate::util::blocking;
use crate::workspace::branch::{Branches, Draft};
use crate::workspace::diff::Differ;
use crate::workspace::land::{self, Heading, KeptAttributes, Record};
use crate::workspace::{Differences, Edit, Reviewed, is_same, remark};

pub const LISTED: usize = 200;
const MAX_AUDITED: usize = 256 << 10;

enum Plan {
    Files(Differences),
    Commit(Draft),
    Blocked(Vec<Conflict>),
}

impl State {
    /// The lines of an applied edit are the agent's own, though they are in the user's file now.
    fn note_applied(&mut self, Edit { path, old, new }: &Edit) {
        self.user_edits.note_applied(path, old.as_ref(), new.as_ref());
        self.last_reads
            .get_mut(path)
            .into_iter()
            .for_each(|read| read.follow_apply(old.as_ref(), new.as_ref()));
        self.disputes.remove(path);
    }
}

impl Service {
    pub(in crate::service) async fn apply(
        self: &Arc<Self>,
        context: &Context,
        request: Apply,
    ) -> Result<Applied> {
        let (author, context) = self.author(context, &request.sandbox_id, &request).await?;
        let refuse = |cause| self.gate.refuse(&context, &request, cause);
        let selection = Arc::new(self.choose(&context, &author, &request).await.map_err(refuse)?);
        // Nobody is asked about what cannot be done.
        let (service, chosen, asked) = (self.clone(), selection.clone(), request.clone());
        let idle = match blocking(move || service.plan_apply(&chosen, &asked)).await.map_err(refuse)? {
            Plan::Blocked(conflicts) => {
                Some(("it has conflicts", Applied { conflicts, ..Applied::default() }))
            }
            _ if selection.files.is_empty() => Some(("there are no such changes", Applied::default())),
            _ => None,
        };
        if let Some((why, applied)) = idle {
            let refusal = refuse(Error::conflict(format!("nothing was written: {why}")));
            if refusal.code != Code::Conflict {
                return Err(refusal);
            }
            return Ok(self
                .conclude(
                    &context,
                    author.sandbox().map(|lease| &***lease),
                    &selection,
                    Applied { notes: vec![refusal.message], ..applied },
                )
                .await);
        }

        let mut files =
            Vec::from_iter(selection.files.iter().map(|one| (one.file.clone(), one.lines.clone())));
        files
            .sort_by_key(|(file, _)| file.flags.first().copied().map_or((1, None), |worst| (0, Some(worst))));
        let (source, digest) = (&selection.view.source, selection.digest.clone());
        let folder = source.folder.to_string_lossy().into_owned();
        // The approval that a `create` waited for may have made its folder a root since.
        let workspace = workspace_at(&context, &folder, None);
        let is_rooted = source.is_rooted()
            || context.policy.check_workspace(&workspace, &self.places(&context)) == Ok(None);
        let delivery = Delivery { request, folder, is_rooted, digest, files, content: selection.clone() };
        let permit = Arc::new(self.gate.admit(&context, author.id(), delivery).await?);
        // It is not called off with its call.
        let (service, context) = (self.clone(), context.detached());
        self.chores
            .spawn(async move { service.deliver(context, author, permit).await })
            .await
            .map_err(Error::internal)?
    }

    async fn choose(&self, context: &Context, author: &Author, request: &Apply) -> Result<Selection> {
        context.policy.check_apply()?;
        if let Some(work) = author
            .sandbox()
            .and_then(|sandbox| sandbox.work.as_ref())
            .filter(|work| work.mode != WorkspaceMode::Copy)
        {
            return Err(Error::invalid(format!(
                "a sandbox with the workspace_mode `{}` has nothing to apply",
                work.mode
            )));
        }
        // Only a conflict that may have been settled calls for this, since it can change what a digest stands for.
        if let Some((sandbox, work)) =
            author.sandbox().and_then(|sandbox| Some((sandbox, sandbox.work.as_ref()?)))
            && !work.state.lock().await.disputes.is_empty()
        {
            self.sync(context, sandbox).await;
        }
        let selection = self.select(context, author, request.paths.as_deref()).await?;
        if request
            .digest
            .as_ref()
            .is_some_and(|digest| ![&selection.digest, &selection.whole_digest].contains(&digest))
        {
            return Err(Error::conflict(
                "these are no longer the changes that this digest stands for, so nothing was written. Call `changes` again",
            ));
        }
        selection.check_refused().map(|()| selection)
    }

    fn plan_apply(&self, Selection { view, files, gone, .. }: &Selection, request: &Apply) -> Result<Plan> {
        let (edits, view) = (
            files.iter().flat_map(|one| one.change.edits()).collect(),
            self.mirrors.of(view.source.as_ref().clone()).view(u64::MAX)?,
        );
        let wanted = Differences { edits, made: Vec::new(), gone: gone.clone() };
        Ok(match &request.branch {
            Some(branch) => {
                Branches::of(&view)?.draft(branch, &wanted.edits)?.map_or_else(Plan::Blocked, Plan::Commit)
            }
            None => land::plan(
                &view.source.folder,
                &wanted,
                &|path| view.leaves_out(path),
                self.mirrors.packer(),
            )?
            .map_or_else(Plan::Blocked, Plan::Files),
        })
    }

    async fn deliver(
        self: Arc<Self>,
        context: Context,
        author: Author,
        permit: Arc<Permit<Delivery<Arc<Selection>>>>,
    ) -> Result<Applied> {
        let (service, asker, id, held) =
            (self.clone(), context.clone(), author.id().cloned(), permit.clone());
        let outcome = blocking(move || service.write(&asker, id, &held)).await;
        let conflict = Error::conflict("nothing was written: it has conflicts");
        if let Some(error) =
            outcome.as_ref().map_or_else(Some, |applied| (!applied.conflicts.is_empty()).then_some(&conflict))
        {
            self.note_failure(&context, author.id(), permit.call, error);
            self.gate.refund(&permit);
        }
        Ok(self.conclude(&context, author.sandbox().map(|lease| &***lease), &permit.content, outcome?).await)
    }

    /// The folder may have changed while the user thought it over, so it is planned again.
    fn write(
        &self,
        context: &Context,
        sandbox: Option<SandboxId>,
        permit: &Permit<Delivery<Arc<Selection>>>,
    ) -> Result<Applied> {
        let (Selection { view, files, digest, .. }, _turn) = (&*permit.content, self.applies.turn());
        let heading = Heading {
            id: UndoId::random()?,
            project: context.project_name(),
            folder: view.source.folder.clone(),
            sandbox,
            made: SystemTime::now(),
            keep_days: context.policy.keep_days,
            branch: None,
            undoes: None,
            umask: Some(context.caller().umask),
        };
        let paths = files.iter().take(LISTED).map(|one| one.file.path.clone()).collect();
        let mut applied = Applied { applied: paths, undo_id: Some(heading.id.clone()), ..Applied::default() };
        match (self.plan_apply(&permit.content, &permit.request)?, permit.request.branch.clone()) {
            (Plan::Blocked(conflicts), _) => applied = Applied { conflicts, ..Applied::default() },
            (Plan::Files(differences), _) if differences.edits.is_empty() => {
                (applied.undo_id, applied.notes) =
                    (None, vec!["the user's folder had these changes already".into()]);
            }
            (Plan::Files(differences), _) => {
                self.audit_apply(context, permit.call, &heading, digest, files)?;
                let mut attributes = KeptAttributes::default().with_removed(&heading.folder, &differences);
                for Reviewed { change, .. } in files {
                    change.from.iter().for_each(|from| attributes.rename(from, &change.path));
                }
                self.land(&Record { heading, differences, attributes })?;
            }
            (Plan::Commit(draft), branch) => {
                let branch = branch.ok_or_else(|| Error::internal("a commit needs a branch"))?;
                self.audit_apply(context, permit.call, &heading, digest, files)?;
                let message = format!("Apply a sandbox's changes\n\nFumehood-Digest: {digest}\n");
                let commit = Branches::of(view)?.commit(&branch, &draft, &message, &self.state.copies())?;
                let record = Record {
                    heading: Heading { branch: Some((branch, commit.clone())), ..heading },
                    differences: Differences::default(),
                    attributes: KeptAttributes::default(),
                };
                applied.undo_id = applied.undo_id.filter(|_| self.applies.keep(&record).is_ok());
                applied.notes.extend(remark(
                    &draft.whole,
                    "these are committed whole",
                    "They hold work that the user had not committed",
                ));
                applied.commit = Some(commit);
            }
        }
        self.applies.prune();
        Ok(applied)
    }

    pub(super) fn land(&self, record: &Record) -> Result<()> {
        let _no_scan = self.mirrors.landing();
        self.applies.land(record)
    }

    pub(super) fn audit_apply(
        &self,
        context: &Context,
        call: u64,
        heading: &Heading,
        digest: &Digest,
        files: &[Reviewed],
    ) -> Result<()> {
        let (differ, mut diff) = (Differ::new(None), String::new());
        // An undo adds the user's own lines.
        let is_private = |file: &ChangedFile| heading.undoes.is_some() || file.flags.contains(&Flag::Secret);
        for Reviewed { change, file, .. } in files {
            if diff.len() <= MAX_AUDITED {
                let text = differ.of(change)?;
                diff += if is_private(file) {
                    text.find("\n@@").map_or(&text, |end| &text[..=end])
                } else {
                    &text
                };
            }
        }
        let is_diff_cut = diff.len() > MAX_AUDITED;
        diff.truncate((0..=MAX_AUDITED).rfind(|&end| diff.is_char_boundary(end)).unwrap_or(0));
        let (undo_id, folder) =
            (heading.undoes.as_ref().unwrap_or(&heading.id).clone(), heading.folder.to_string_lossy().into());
        let event = Event::Applied {
            call,
            undo_id,
            folder,
            digest: digest.clone(),
            files: files.len(),
            diff,
            is_diff_cut,
        };
        self.gate.ledger.record(context, heading.sandbox.as_ref(), event)?;
        self.gate.ledger.sync()
    }

    /// What was applied is no longer a change. Of what conflicts, the sandbox gets the host's version to merge.
    async fn conclude(
        &self,
        context: &Context,
        sandbox: Option<&Sandbox>,
        selection: &Selection,
        mut applied: Applied,
    ) -> Applied {
        applied.notes.extend(selection.notes.iter().filter(|_| applied.conflicts.is_empty()).cloned());
        if let Some((sandbox, work)) = sandbox.and_then(|sandbox| Some((sandbox, sandbox.work.as_ref()?))) {
            let conflicts: HashSet<_> =
                applied.conflicts.iter().map(|conflict| conflict.path.as_str()).collect();
            let (has_landed, mut state) =
                (conflicts.is_empty() && applied.commit.is_none(), work.state.lock().await);
            for edit in selection.files.iter().flat_map(|one| one.change.edits()) {
                let is_conflict = conflicts.contains(&*edit.path.to_string_lossy());
                if (has_landed || is_conflict) && is_same(state.base.leaf(&edit.path), edit.old.as_ref()) {
                    if has_landed {
                        state.note_applied(&edit);
                    }
                    let base = if has_landed { edit.new } else { edit.old };
                    state.seen.set_leaf(&edit.path, base.clone());
                    state.base.set_leaf(&edit.path, base);
                }
            }
            state.delivered =
                applied.commit.as_ref().map(|_| selection.digest.clone()).or(state.delivered.take());
            drop(state);
            crate::service::lasting::note_exchange(sandbox).await;
            if !applied.conflicts.is_empty() {
                self.sync(context, sandbox).await;
                work.note(work.state.lock().await.conflict_note());
                applied.notes.extend(work.take_notes());
            }
        }
        applied.conflicts.truncate(LISTED);
        applied
    }
}
