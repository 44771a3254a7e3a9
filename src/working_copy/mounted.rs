//! Watches over a host folder that a sandbox has mounted, where no `apply` stands between the two.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::copy::WorkingCopy;
use super::state::SyncState;
use crate::api::Result;
use crate::api::audit::Event;
use crate::util::blocking;
use crate::workspace::{Change, Differences, Edit, Inspector, View, is_same, note_about_paths};

const NAMED_IN_AUDIT: usize = 1000;

/// Ends the sandbox if a path is no longer guarded.
pub fn enforce_guards(copy: &WorkingCopy, state: &SyncState) {
    let paths =
        Vec::from_iter(state.guards.broken().into_iter().map(|path| path.to_string_lossy().into_owned()));
    if !paths.is_empty() {
        copy.files.observer.guards_broken(paths);
    }
}

/// Reports the flagged files that are new or changed. Nothing stops those, so the user must hear of them.
pub async fn report_flagged(
    copy: &WorkingCopy,
    state: &mut SyncState,
    view: &View,
    differences: Differences,
) -> Result<()> {
    let view = view.clone();
    let guards = state.guards.clone();
    let reported = state.reported.clone();
    let (guarded, paths) = blocking(move || {
        let inspector = Inspector::new(&view);
        let mut found = Vec::new();
        let sealed = BTreeSet::from_iter(guards.held.iter().map(|(path, _)| path.as_path()));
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
        let guarded = inspector.protected_paths();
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
    copy.add_note(note_about_paths(
        &paths,
        "flagged files are new or changed in the user's own folder",
        "Tell the user, who should look at them",
    ));
    if !paths.is_empty() {
        copy.files.observer.note(Event::Flagged { paths: paths.into_iter().take(NAMED_IN_AUDIT).collect() });
    }
    Ok(())
}
