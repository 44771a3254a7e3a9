//! Files that both sides have changed, and that cannot be merged.
//!
//! The sandbox gets a copy of the host's version, and deletes that to say that its own file now stands for both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::State;
use super::fetch::{Fetcher, Got, Order, What, amend};
use crate::api::Result;
use crate::service::sandbox::Sandbox;
use crate::wire::DISPUTED_FOLDER;
use crate::workspace::{Blob, Leaf, remark};

const ADVICE: &str = "Merge theirs into yours, then delete that copy; until then `apply` reports a conflict";

pub struct Dispute {
    /// The host's latest version.
    pub theirs: Option<Leaf>,
    /// The one that the sandbox has a copy of. That is never replaced, or it could be deleted unread.
    pub offered: Option<Option<Leaf>>,
}

pub fn copy_of(path: &Path) -> PathBuf {
    Path::new(DISPUTED_FOLDER).join(path)
}

/// It lies beside the copies. If it has gone with them, the sandbox has only emptied its /tmp.
fn notice() -> PathBuf {
    Path::new(DISPUTED_FOLDER).with_extension("txt")
}

impl State {
    /// Makes each version whose copy was deleted the base. Returns the bases that they replace.
    pub(super) async fn settle(
        &mut self,
        fetcher: &mut Fetcher<'_>,
    ) -> Result<BTreeMap<PathBuf, Option<Leaf>>> {
        let open = Vec::from_iter(self.disputes.iter_mut().filter(|(_, dispute)| dispute.offered.is_some()));
        let paths =
            Vec::from_iter(open.iter().map(|(path, _)| copy_of(path)).chain(open.first().map(|_| notice())));
        let (mut found, mut former) = (fetcher.fetch(&paths).await?, BTreeMap::new());
        let is_meant = matches!(found.pop(), Some(Got::Leaf { .. }));
        for ((path, dispute), _) in
            open.into_iter().zip(found).filter(|(_, copy)| matches!(copy, Got::Nothing))
        {
            if let Some(offered) = dispute.offered.take().filter(|_| is_meant) {
                former.insert(path.clone(), self.base.leaf(path).cloned());
                self.user_edits.note_resolved(path, self.base.leaf(path), offered.as_ref());
                self.base.set_leaf(path, offered);
            }
        }
        Ok(former)
    }

    /// Gives the sandbox the copies that it lacks. Returns a note if there were any.
    pub(super) async fn offer(&mut self, sandbox: &Sandbox) -> Result<Option<String>> {
        let text = |text: &str| Leaf::file(Blob::of(text), 0o644);
        let put = |path, leaf| Order::new(path, What::Leaf(Some(leaf)));
        let due = Vec::from_iter(self.disputes.iter_mut().filter(|(_, dispute)| dispute.offered.is_none()));
        let copies = due.iter().map(|(path, dispute)| {
            put(
                copy_of(path),
                dispute.theirs.clone().unwrap_or_else(|| text("The user deleted this file.\n")),
            )
        });
        let about = due.first().map(|_| {
            put(
                notice(),
                text(&format!(
                    "The user's versions of files in conflict are in {DISPUTED_FOLDER}. {ADVICE}.\n"
                )),
            )
        });
        let (refused, note) =
            (amend(sandbox, copies.chain(about).collect()).await?, note(due.iter().map(|(path, _)| *path)));
        for (_, dispute) in due.into_iter().filter(|(path, _)| !refused.contains(&copy_of(path))) {
            dispute.offered = Some(dispute.theirs.clone());
        }
        Ok(note)
    }

    pub(super) fn conflict_note(&self) -> Option<String> {
        note(self.disputes.keys())
    }
}

fn note<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Option<String> {
    let advice = format!("The sandbox keeps your version, and theirs is under {DISPUTED_FOLDER}. {ADVICE}");
    remark(&Vec::from_iter(paths), "conflict: the user changed these files too", &advice)
}
