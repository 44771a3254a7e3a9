//! `fumehood undo`: an apply's inverse, by the same road. Edits made since are merged, or are a conflict.

use std::sync::Arc;
use std::time::SystemTime;

use super::apply::LISTED;
use super::workspace_at;
use crate::api::{Applied, Code, Error, Result, UndoId};
use crate::gate::{Permit, Undo};
use crate::service::{Context, Service, lasting};
use crate::util::blocking;
use crate::workspace::branch::Branches;
use crate::workspace::land::{self, Heading, Record};
use crate::workspace::{self, Change, Edit, Inspector, View, is_same};

impl Service {
    /// Without an id, it is the project's latest that stands.
    pub(super) async fn undo(self: &Arc<Self>, context: &Context, id: Option<UndoId>) -> Result<Applied> {
        let (service, project) = (self.clone(), context.project_name());
        let record = blocking(move || {
            let is_meant = |heading: &Heading| {
                heading.undoes.is_none()
                    && id.as_ref().map_or(heading.project == project, |id| heading.id == *id)
            };
            service.applies.find(is_meant).ok_or_else(|| {
                let which =
                    id.as_ref().map_or("no apply in this project".into(), |id| format!("no apply {id}"));
                Error::not_found(format!(
                    "there is {which} to undo. One can be undone once, within workspace.keep_days"
                ))
            })
        })
        .await?;
        let (Heading { id, project, folder, sandbox, .. }, service) = (record.heading.clone(), self.clone());
        let context = context.within(&project)?;
        let permit = self.gate.admit(&context, sandbox.as_ref(), Undo(id)).await?;
        // A persistent one that has stopped is started, since its base must go back too.
        let live = match async { Some(self.find(&context, &sandbox.clone()?.into()).await) }.await {
            Some(Err(error)) if error.code == Code::NotFound => None,
            found => found
                .transpose()
                .inspect_err(|error| self.note_failure(&context, sandbox.as_ref(), permit.call, error))?,
        };
        let (call, context) = (permit.call, context.detached());
        let undo = async move {
            // It must have the user's later edits first, or its work would seem to take them out. And until its
            // base has gone back, it must not take the undo for an edit of theirs.
            let mut state = None;
            if let Some((live, work)) = live.as_ref().and_then(|live| Some((live, live.work.as_ref()?))) {
                let mut held = work.state.lock().await;
                let _ = super::sync::sync(live, work, &mut held).await;
                state = Some(held);
            }
            let (worker, asker) = (service.clone(), context.clone());
            let taken = async {
                let (_, view) =
                    service.view(&context, &workspace_at(&context, &folder.to_string_lossy(), None)).await?;
                blocking(move || worker.take_back(&asker, &view, &record, &permit)).await
            };
            let (applied, edits) = taken
                .await
                .inspect_err(|error| service.note_failure(&context, sandbox.as_ref(), call, error))?;
            // It keeps its work, which is a change again.
            if let Some(mut state) = state {
                state.delivered = None;
                for Edit { path, old, new } in edits {
                    if is_same(state.base.leaf(&path), old.as_ref()) {
                        state.user_edits.forget_deliberate(&path, old.as_ref(), new.as_ref());
                        state
                            .last_reads
                            .get_mut(&path)
                            .into_iter()
                            .for_each(|read| read.follow_apply(old.as_ref(), new.as_ref()));
                        state.seen.set_leaf(&path, new.clone());
                        state.base.set_leaf(&path, new);
                    }
                }
            }
            if let Some(live) = &live {
                lasting::note_exchange(live).await;
                lasting::note_change(live).await;
            }
            Ok(applied)
        };
        self.chores.spawn(undo).await.map_err(Error::internal)?
    }

    /// With the edits that it made.
    fn take_back(
        &self,
        context: &Context,
        view: &View,
        record: &Record,
        permit: &Permit<Undo>,
    ) -> Result<(Applied, Vec<Edit>)> {
        let (Undo(id), _turn) = (&**permit, self.applies.turn());
        if let Some((branch, commit)) = &record.heading.branch {
            Branches::of(view)?.delete(branch, commit)?;
            self.applies.forget(id);
            return Ok((
                Applied {
                    notes: vec![format!("the branch {branch} was deleted. It was at {commit}")],
                    ..Applied::default()
                },
                Vec::new(),
            ));
        }
        let differences =
            match land::plan(&record.heading.folder, &record.inverse(), &|_| false, self.mirrors.packer())? {
                Ok(differences) => differences,
                Err(conflicts) => return Ok((Applied { conflicts, ..Applied::default() }, Vec::new())),
            };
        let (changes, inspector) = (Change::all(differences.edits.clone())?, Inspector::new(view));
        let (digest, files) = (
            workspace::digest(&changes)?,
            changes.into_iter().map(|change| inspector.review(change, false)).collect::<Result<Vec<_>>>()?,
        );
        let heading = Heading {
            id: UndoId::random()?,
            made: SystemTime::now(),
            undoes: Some(id.clone()),
            umask: None,
            ..record.heading.clone()
        };
        let attributes = record.attributes.clone().with_removed(&heading.folder, &differences);
        let inverse = Record { heading, differences, attributes };
        self.audit_apply(context, permit.call, &inverse.heading, &digest, &files)?;
        self.land(&inverse)?;
        [id, &inverse.heading.id].into_iter().for_each(|id| self.applies.forget(id));
        let applied = files.into_iter().take(LISTED).map(|one| one.file.path).collect();
        Ok((Applied { applied, ..Applied::default() }, inverse.differences.edits))
    }
}
