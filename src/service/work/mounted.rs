//! Watching over a folder that a sandbox has itself, where no `apply` stands between.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{State, Work};
use crate::api::audit::Event;
use crate::api::{self, Error, Result};
use crate::service::sandbox::Sandbox;
use crate::util::blocking;
use crate::workspace::{Change, Differences, Edit, Inspector, View, is_same, remark};

/// Each is a mount of its own.
const MAX_SEALED: usize = 2000;
const NAMED_IN_AUDIT: usize = 1000;

/// The paths of a folder that are read-only, and those that are covered.
#[derive(Default)]
pub struct Seals {
    pub folder: PathBuf,
    pub sealed: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// Each as it was at the start. While it is open, no other file can get its number.
    held: Vec<(PathBuf, File)>,
}

impl Seals {
    pub fn of(view: &View) -> Result<Self> {
        let (folder, sealed) = (view.source.folder.clone(), Vec::from_iter(Inspector::new(view).guarded()));
        if sealed.len() > MAX_SEALED {
            return Err(Error::limit(format!(
                "over {MAX_SEALED} paths in this folder would have to be read-only. Mount a subfolder, or use the workspace_mode `copy`"
            )));
        }
        let hidden = Vec::from_iter(
            view.source.own_paths.iter().filter_map(|own| Some(own.strip_prefix(&folder).ok()?.to_owned())),
        );
        let open = |path: &Path| {
            File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
                .open(folder.join(path))
        };
        let held =
            sealed.iter().chain(&hidden).filter_map(|path| Some((path.clone(), open(path).ok()?))).collect();
        Ok(Self { folder, sealed, hidden, held })
    }

    /// A file that the host replaces, as some editors do when they save, takes its mount with it.
    fn broken(&self) -> Vec<&PathBuf> {
        let is_replaced = |(path, held): &&(PathBuf, File)| {
            self.folder
                .join(path)
                .symlink_metadata()
                .is_ok_and(|now| held.metadata().is_ok_and(|then| now.ino() != then.ino()))
        };
        self.held.iter().filter(is_replaced).map(|(path, _)| path).collect()
    }

    /// Ends the sandbox if a path is no longer guarded.
    pub fn enforce(&self, sandbox: &Sandbox) {
        let paths = Vec::from_iter(self.broken().into_iter().map(|path| path.to_string_lossy().into_owned()));
        if let Some(first) = paths.first().filter(|_| sandbox.cause_of_end().is_none()) {
            sandbox.end(&format!(
                "{} was replaced, and so was no longer guarded in the mount. The user should look at it",
                api::quoted(first)
            ));
            sandbox.journal.note(Event::Flagged { paths });
        }
    }
}

/// Nothing stops a new flagged file, so the user must hear of it.
pub(super) async fn report(
    sandbox: &Sandbox,
    work: &Work,
    state: &mut State,
    view: &View,
    differences: Differences,
) -> Result<()> {
    let (view, seals, reported) = (view.clone(), state.seals.clone(), state.reported.clone());
    let (guarded, paths) = blocking(move || {
        let (inspector, mut found) = (Inspector::new(&view), Vec::new());
        let sealed = BTreeSet::from_iter(seals.held.iter().map(|(path, _)| path.as_path()));
        // The sandbox cannot write what is sealed, so an edit there is the user's.
        let is_open = |Edit { path, old, new }: &Edit| {
            new.is_some()
                && !path.ancestors().any(|above| sealed.contains(above))
                && !is_same(old.as_ref(), new.as_ref())
        };
        for change in Change::all(differences.edits.into_iter().filter(is_open).collect())? {
            let file = inspector.review(change, false)?.file;
            found.extend((!file.flags.is_empty()).then(|| (PathBuf::from(&file.path), file.labels())));
        }
        let guarded = inspector.guarded();
        let unseen = Vec::from_iter(
            guarded.difference(&reported).filter(|new| !found.iter().any(|(path, _)| path.starts_with(new))),
        );
        found.extend(unseen.into_iter().map(|path| (path.clone(), " [runs_on_host]".into())));
        Ok((
            guarded,
            Vec::from_iter(found.into_iter().map(|(path, labels)| format!("{}{labels}", path.display()))),
        ))
    })
    .await?;
    state.reported = guarded;
    work.note(remark(
        &paths,
        "flagged files are new or changed in the user's own folder",
        "Tell the user, who should look at them",
    ));
    if !paths.is_empty() {
        sandbox.journal.note(Event::Flagged { paths: paths.into_iter().take(NAMED_IN_AUDIT).collect() });
    }
    Ok(())
}
