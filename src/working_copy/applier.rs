//! Writes changes into the user's folder or onto a branch, and takes them back. Each write is in the audit log first.

use std::sync::Arc;
use std::time::SystemTime;

use super::changes::Selection;
use super::folders::HostFolders;
use crate::api::audit::Event;
use crate::api::{Applied, Apply, ChangedFile, Conflict, Digest, Error, Flag, Result, SandboxId, UndoId};
use crate::gate::{ApplyPlan, AuditLog, CallContext, Permit, Undo};
use crate::store::StateFolder;
use crate::workspace::apply::{self, ApplyRecords, KeptAttributes, Record, RecordHeader};
use crate::workspace::branch::{Branches, Draft};
use crate::workspace::diff::Differ;
use crate::workspace::{
    self, Change, Differences, Edit, Inspector, Mirrors, Reviewed, View, note_about_paths,
};

/// The most files or conflicts that a result names.
pub const LISTED: usize = 200;
const MAX_AUDITED: usize = 256 << 10;

enum Plan {
    Files(Differences),
    Commit(Draft),
    Blocked(Vec<Conflict>),
}

/// Every method blocks.
pub struct Applier {
    state: StateFolder,
    mirrors: Arc<Mirrors>,
    audit_log: Arc<AuditLog>,
    applies: ApplyRecords,
}

impl Applier {
    pub fn open(folders: HostFolders, audit_log: Arc<AuditLog>) -> std::io::Result<Self> {
        let HostFolders { state, mirrors } = folders;
        Ok(Self { applies: ApplyRecords::open(state.applies())?, state, mirrors, audit_log })
    }

    /// Returns the conflicts that would stop an apply now.
    pub fn conflicts(&self, selection: &Selection, request: &Apply) -> Result<Option<Vec<Conflict>>> {
        Ok(if let Plan::Blocked(conflicts) = self.plan(selection, request)? { Some(conflicts) } else { None })
    }

    fn plan(&self, Selection { view, files, gone, .. }: &Selection, request: &Apply) -> Result<Plan> {
        let edits = files.iter().flat_map(|one| one.change.edits()).collect();
        let view = self.mirrors.of(view.source.as_ref().clone()).view(u64::MAX)?;
        let wanted = Differences { edits, made: Vec::new(), gone: gone.clone() };
        Ok(match &request.branch {
            Some(branch) => {
                Branches::of(&view)?.draft(branch, &wanted.edits)?.map_or_else(Plan::Blocked, Plan::Commit)
            }
            None => apply::plan(
                &view.source.folder,
                &wanted,
                &|path| view.leaves_out(path),
                self.mirrors.blob_writer(),
            )?
            .map_or_else(Plan::Blocked, Plan::Files),
        })
    }

    /// Writes the changes. The folder may have changed while the user thought it over, so the apply is planned again.
    pub fn apply(
        &self,
        context: &CallContext,
        sandbox: Option<SandboxId>,
        permit: &Permit<ApplyPlan<Arc<Selection>>>,
    ) -> Result<Applied> {
        let Selection { view, files, digest, .. } = &*permit.content;
        let _only_writer = self.applies.lock();
        let header = RecordHeader {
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
        let mut applied = Applied { applied: paths, undo_id: Some(header.id.clone()), ..Applied::default() };
        match (self.plan(&permit.content, &permit.request)?, permit.request.branch.clone()) {
            (Plan::Blocked(conflicts), _) => applied = Applied { conflicts, ..Applied::default() },
            (Plan::Files(differences), _) if differences.edits.is_empty() => {
                applied.undo_id = None;
                applied.notes = vec!["the user's folder had these changes already".into()];
            }
            (Plan::Files(differences), _) => {
                self.audit(context, permit.call, &header, digest, files)?;
                let mut attributes = KeptAttributes::default().with_removed(&header.folder, &differences);
                for Reviewed { change, .. } in files {
                    change.from.iter().for_each(|from| attributes.rename(from, &change.path));
                }
                self.write(&Record { header, differences, attributes })?;
            }
            (Plan::Commit(draft), branch) => {
                let branch = branch.ok_or_else(|| Error::internal("a commit needs a branch"))?;
                self.audit(context, permit.call, &header, digest, files)?;
                let message = format!("Apply a sandbox's changes\n\nFumehood-Digest: {digest}\n");
                let commit = Branches::of(view)?.commit(&branch, &draft, &message, &self.state.copies())?;
                let record = Record {
                    header: RecordHeader { branch: Some((branch, commit.clone())), ..header },
                    differences: Differences::default(),
                    attributes: KeptAttributes::default(),
                };
                applied.undo_id = applied.undo_id.filter(|_| self.applies.save(&record).is_ok());
                applied.notes.extend(note_about_paths(
                    &draft.with_uncommitted_work,
                    "these are committed whole",
                    "They hold work that the user had not committed",
                ));
                applied.commit = Some(commit);
            }
        }
        self.applies.prune();
        Ok(applied)
    }

    fn write(&self, record: &Record) -> Result<()> {
        let _no_scan = self.mirrors.lock_for_apply();
        self.applies.apply(record)
    }

    fn audit(
        &self,
        context: &CallContext,
        call: u64,
        header: &RecordHeader,
        digest: &Digest,
        files: &[Reviewed],
    ) -> Result<()> {
        let differ = Differ::new(None);
        let mut diff = String::new();
        // An undo adds the user's own lines.
        let is_private = |file: &ChangedFile| header.undoes.is_some() || file.flags.contains(&Flag::Secret);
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
        let undo_id = header.undoes.as_ref().unwrap_or(&header.id).clone();
        let folder = header.folder.to_string_lossy().into();
        let event = Event::Applied {
            call,
            undo_id,
            folder,
            digest: digest.clone(),
            files: files.len(),
            diff,
            is_diff_cut,
        };
        self.audit_log.record(context, header.sandbox.as_ref(), event)?;
        self.audit_log.sync()
    }

    /// Finds an apply that can be undone. Without an id, it is the project's latest.
    pub fn find(&self, project: &str, id: Option<&UndoId>) -> Result<Record> {
        let is_meant = |header: &RecordHeader| {
            header.undoes.is_none() && id.map_or(header.project == project, |id| header.id == *id)
        };
        self.applies.find(is_meant).ok_or_else(|| {
            let which = id.map_or("no apply in this project".into(), |id| format!("no apply {id}"));
            Error::not_found(format!(
                "there is {which} to undo. One can be undone once, within workspace.keep_days"
            ))
        })
    }

    /// Takes an apply back, and returns the edits that this made too. Edits made since are merged, or are a conflict.
    pub fn undo(
        &self,
        context: &CallContext,
        view: &View,
        record: &Record,
        permit: &Permit<Undo>,
    ) -> Result<(Applied, Vec<Edit>)> {
        let Undo(id) = &**permit;
        let _only_writer = self.applies.lock();
        if let Some((branch, commit)) = &record.header.branch {
            Branches::of(view)?.delete(branch, commit)?;
            self.applies.remove(id);
            return Ok((
                Applied {
                    notes: vec![format!("the branch {branch} was deleted. It was at {commit}")],
                    ..Applied::default()
                },
                Vec::new(),
            ));
        }
        let differences = match apply::plan(
            &record.header.folder,
            &record.inverse(),
            &|_| false,
            self.mirrors.blob_writer(),
        )? {
            Ok(differences) => differences,
            Err(conflicts) => return Ok((Applied { conflicts, ..Applied::default() }, Vec::new())),
        };
        let changes = Change::all(differences.edits.clone())?;
        let inspector = Inspector::new(view);
        let digest = workspace::digest(&changes)?;
        let files =
            changes.into_iter().map(|change| inspector.review(change, false)).collect::<Result<Vec<_>>>()?;
        let header = RecordHeader {
            id: UndoId::random()?,
            made: SystemTime::now(),
            undoes: Some(id.clone()),
            umask: None,
            ..record.header.clone()
        };
        let attributes = record.attributes.clone().with_removed(&header.folder, &differences);
        let inverse = Record { header, differences, attributes };
        self.audit(context, permit.call, &inverse.header, &digest, &files)?;
        self.write(&inverse)?;
        self.applies.remove(id);
        self.applies.remove(&inverse.header.id);
        let applied = files.into_iter().take(LISTED).map(|one| one.file.path).collect();
        Ok((Applied { applied, ..Applied::default() }, inverse.differences.edits))
    }
}
