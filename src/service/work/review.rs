//! `changes`, of a sandbox or of the snapshot that keeps an ended one's work.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::look::{Passed, look};
use super::sync::current;
use super::tool_use::in_workspace;
use super::{kept_edits, workspace_at};
use crate::api::{
    self, ChangeList, Changes, Digest, Error, Flag, GuestPath, Reference, Result, SandboxId, SnapshotId,
    WorkspaceMode,
};
use crate::gate::Act;
use crate::service::sandbox::Lease;
use crate::service::{Context, Service, snapshots};
use crate::store::SnapshotRecord;
use crate::util::blocking;
use crate::workspace::diff::Differ;
use crate::workspace::{self, Change, Differences, Inspector, Reviewed, UserEdits, View, is_same, remark};

/// One page. Clients cut a longer result, and the model would never know.
const PAGE_FILES: usize = 200;
const PAGE_BYTES: usize = 32 << 10;
const MAX_WHOLE: usize = 20 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Paged,
    Whole,
    Patch,
}

/// Whose changes they are.
pub enum Author {
    Sandbox(Lease),
    Kept(Box<SnapshotRecord>),
}

impl Author {
    pub fn sandbox(&self) -> Option<&Lease> {
        if let Self::Sandbox(sandbox) = self { Some(sandbox) } else { None }
    }

    pub fn id(&self) -> Option<&SandboxId> {
        self.sandbox().map(|sandbox| sandbox.id())
    }
}

struct Found {
    view: View,
    differences: Differences,
    /// There are none in a mount, whose changes are the user's too.
    user_edits: Option<UserEdits>,
    notes: Vec<String>,
}

/// The changes that a caller has chosen.
pub struct Selection {
    pub view: View,
    pub files: Vec<Reviewed>,
    /// The folders that those leave behind.
    pub gone: Vec<(PathBuf, u32)>,
    pub digest: Digest,
    /// Of all the changes, chosen or not.
    pub whole_digest: Digest,
    pub notes: Vec<String>,
}

impl Selection {
    fn new(
        Found { view, differences, user_edits, notes }: Found,
        paths: Option<Vec<PathBuf>>,
    ) -> Result<Self> {
        let Differences { edits, mut gone, .. } = differences;
        let mut changes = Change::all(edits)?;
        let (whole_digest, all) = (workspace::digest(&changes)?, changes.len());
        changes.retain(|change| {
            paths.as_ref().is_none_or(|chosen| {
                change.paths().any(|path| chosen.iter().any(|one| path.starts_with(one)))
            })
        });
        let digest = if changes.len() == all { whole_digest.clone() } else { workspace::digest(&changes)? };
        let left = changes
            .iter()
            .filter_map(|change| change.from.as_ref().or(change.new.is_none().then_some(&change.path)));
        let touched: HashSet<_> = left
            .flat_map(|path| path.ancestors())
            .chain(changes.iter().map(|change| &*change.path))
            .collect();
        let tops: HashSet<_> = gone
            .iter()
            .map(|(folder, _)| folder.clone())
            .filter(|folder| touched.contains(&**folder))
            .collect();
        gone.retain(|(folder, _)| folder.ancestors().any(|above| tops.contains(above)));
        let (inspector, mut files) = (LazyCell::new(|| Inspector::new(&view)), Vec::new());
        let reverted =
            user_edits.map(|edits| edits.reverted_by(&changes, &view)).transpose()?.unwrap_or_default();
        for (number, change) in changes.into_iter().enumerate() {
            files.push(inspector.review(change, reverted.get(number) == Some(&true))?);
        }
        Ok(Self { view: view.clone(), files, gone, digest, whole_digest, notes })
    }

    /// For whatever would take them to the host.
    pub fn check_refused(&self) -> Result<()> {
        let refused = Vec::from_iter(
            self.files
                .iter()
                .filter(|one| one.file.flags.contains(&Flag::Refused))
                .map(|one| &one.change.path),
        );
        let why = "these are never applied, as links that lead outside, names for .git, Fumehood's own files, or stand-ins for withheld content";
        remark(&refused, why, "Delete them, or choose the others with `paths`")
            .map_or(Ok(()), |refusal| Err(Error::denied(refusal)))
    }

    fn list(self, page: usize, form: Form) -> Result<ChangeList> {
        let Self { view, files, digest, mut notes, .. } = self;
        let (differ, mut pages) = (
            Differ::new((form == Form::Patch).then(|| view.prefix())),
            Pages { wanted: page, ..Pages::default() },
        );
        let (per_page, size) =
            if form == Form::Paged { (PAGE_FILES, PAGE_BYTES) } else { (usize::MAX, MAX_WHOLE) };
        let too_large = || {
            Error::limit(format!(
                "the patch is over {} MiB. Choose fewer paths, or use `apply` or `cp`",
                MAX_WHOLE >> 20
            ))
        };
        for Reviewed { change, .. } in &files {
            let is_huge = |leaf: &workspace::Leaf| leaf.content.size() > 4 * MAX_WHOLE as u64;
            if pages.current > page {
                break;
            } else if form == Form::Patch && change.old.iter().chain(&change.new).any(is_huge) {
                return Err(too_large());
            }
            differ.of(change)?.split_inclusive('\n').for_each(|line| pages.add(line, size));
        }
        let (total_files, skipped) = (files.len(), page.saturating_mul(per_page));
        let goes_on = pages.current > page || total_files.saturating_sub(skipped) > per_page;
        match form {
            Form::Patch if goes_on => return Err(too_large()),
            Form::Whole if goes_on => {
                notes.push(format!("the diff is cut at {} MiB. Name some paths", MAX_WHOLE >> 20))
            }
            _ => {}
        }
        let files = files.into_iter().skip(skipped).take(per_page).map(|one| one.file).collect();
        let next_page = (goes_on && form == Form::Paged).then_some(page as u64 + 2);
        Ok(ChangeList { files, diff: pages.text, digest, total_files, next_page, notes })
    }
}

/// Cuts text into pages, between lines where it can, and keeps one. They are counted from zero.
#[derive(Default)]
struct Pages {
    wanted: usize,
    current: usize,
    filled: usize,
    text: String,
}

impl Pages {
    fn add(&mut self, mut line: &str, size: usize) {
        while !line.is_empty() {
            if self.filled > 0 && self.filled + line.len() > size {
                (self.current, self.filled) = (self.current + 1, 0);
            }
            let (part, rest) = line
                .split_at((0..=size.min(line.len())).rfind(|&end| line.is_char_boundary(end)).unwrap_or(0));
            self.text.extend((self.current == self.wanted).then_some(part));
            (self.filled, line) = (self.filled + part.len(), rest);
        }
    }
}

impl Service {
    /// With the context of its project.
    pub(super) async fn author(
        self: &Arc<Self>,
        context: &Context,
        reference: &Reference,
        act: &impl Act,
    ) -> Result<(Author, Context)> {
        let find = async {
            if !reference.starts_with(SnapshotId::PREFIX) {
                let sandbox = self.find(context, reference).await?;
                return Ok((context.within(&sandbox.info.project)?, Author::Sandbox(Lease::new(sandbox))));
            }
            let record = snapshots::find(&self.store, context, reference).await?;
            match record.info.kept_until {
                Some(_) => Ok((context.within(&record.info.project)?, Author::Kept(record.into()))),
                None => Err(Error::invalid(
                    "this snapshot holds a whole sandbox. Create one from it, and give that",
                )),
            }
        };
        find.await
            .map(|(context, author)| (author, context))
            .map_err(|cause| self.gate.refuse(context, act, cause))
    }

    pub(super) async fn select(
        &self,
        context: &Context,
        author: &Author,
        paths: Option<&[GuestPath]>,
    ) -> Result<Selection> {
        let folder = match author {
            Author::Sandbox(sandbox) => sandbox.info.workspace.as_deref(),
            Author::Kept(record) => record.workspace.as_deref(),
        };
        let inside = |path: &GuestPath| {
            in_workspace(path, folder).ok_or_else(|| {
                Error::invalid(format!("`paths`: {} is not in /workspace", api::abridged(path, 200)))
            })
        };
        let paths = paths.map(|paths| paths.iter().map(inside).collect()).transpose()?;
        let found = match author {
            Author::Sandbox(sandbox) => of_sandbox(sandbox).await?,
            Author::Kept(record) => {
                let workspace = workspace_at(context, record.workspace.as_deref().unwrap_or_default(), None);
                let (view, (differences, user_edits)) =
                    (self.view(context, &workspace).await?.1, kept_edits(self, record).await?);
                Found { view, differences, user_edits: Some(user_edits), notes: Vec::new() }
            }
        };
        blocking(move || Selection::new(found, paths)).await
    }

    pub(in crate::service) async fn changes(
        self: &Arc<Self>,
        context: &Context,
        request: Changes,
        form: Form,
    ) -> Result<ChangeList> {
        let (author, context) = self.author(context, &request.sandbox_id, &request).await?;
        let permit = self.gate.admit(&context, author.id(), request).await?;
        let list = async {
            if let Some(sandbox) = author.sandbox() {
                self.sync(&context, sandbox).await;
            }
            let selection = self.select(&context, &author, permit.paths.as_deref()).await?;
            if form == Form::Patch {
                selection.check_refused()?;
            }
            let page =
                permit.page.map_or(Ok(0), |page| usize::try_from(page.get() - 1)).map_err(Error::invalid)?;
            blocking(move || selection.list(page, form)).await
        };
        list.await.inspect_err(|error| self.note_failure(&context, author.id(), permit.call, error))
    }
}

async fn of_sandbox(sandbox: &Lease) -> Result<Found> {
    let none = || {
        Error::invalid(
            "this sandbox is not tied to a folder of the user's. Create one with `workspace`, or take its files out with `fumehood cp` or a download",
        )
    };
    let work = sandbox.work.as_ref().ok_or_else(none)?;
    let mut state = work.state.lock().await;
    let mut found = Found {
        view: state.view.clone(),
        differences: Differences::default(),
        user_edits: None,
        notes: Vec::new(),
    };
    if work.mode == WorkspaceMode::Mount {
        found.differences = state.base.differences(current(sandbox, work, &state).await?.tree());
        found.differences.edits.retain(|edit| !is_same(edit.old.as_ref(), edit.new.as_ref()));
        found.notes.push(
            "the folder is mounted, so these are in it already, and the user's own edits are among them"
                .into(),
        );
    } else if work.mode == WorkspaceMode::Copy {
        // Git's settings bear on what is ignored and what is flagged, and no watch covers them.
        let (mirror, most) = (state.mirror.clone(), sandbox.limits.disk_mb.get() << 20);
        state.view = blocking(move || mirror.fresh_view(most)).await.unwrap_or(found.view);
        let (differences, Passed { hooks, caches, unreadable }) = look(sandbox, work, &mut state).await?;
        let paths = differences.edits.iter().map(|edit| edit.path.as_path()).collect();
        found = Found {
            view: state.view.clone(),
            user_edits: Some(state.user_edits.about(&paths)),
            differences,
            notes: [hooks, caches, unreadable].into_iter().flatten().collect(),
        };
    }
    work.note(state.conflict_note());
    found.notes.extend(work.take_notes());
    Ok(found)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_pages_add_up_to_the_text(text in "[a€\n]{0,60}") {
            let page = |wanted| {
                let mut pages = Pages { wanted, ..Pages::default() };
                text.split_inclusive('\n').for_each(|line| pages.add(line, 8));
                pages.text
            };
            prop_assert!((0..60).all(|number| page(number).len() <= 8));
            prop_assert_eq!((0..60).map(page).collect::<String>(), text.clone());
        }
    }
}
