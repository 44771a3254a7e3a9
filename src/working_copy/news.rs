//! Gives one of a sandbox's repositories the objects of the user's newer commits.

use std::path::{Path, PathBuf};

use super::copy::WorkingCopy;
use super::fetch::FetchedFile;
use super::guest_files::{FileUpdate, Update};
use super::guest_git::GuestGit;
use super::initial_files::mark_absent;
use super::state::SyncState;
use crate::api::{Result, shell_word};
use crate::util::blocking;
use crate::workspace::commits::{Id, News, Wanted};
use crate::workspace::{Blob, Leaf, Withheld};

/// Returns what these refs reach in the user's repository at `top`, without what the `known` commits reach in the sandbox.
pub async fn read(
    copy: &WorkingCopy,
    state: &SyncState,
    top: &str,
    refs: Vec<String>,
    known: Vec<Id>,
) -> Result<News> {
    let top = PathBuf::from(top);
    let listing = match copy.fetcher().fetch(&[top.join(".git/shallow")]).await?.pop() {
        Some(FetchedFile::Leaf { leaf, .. }) => leaf.content.read_start()?,
        _ => Vec::new(),
    };
    let shallow = String::from_utf8_lossy(&listing).lines().filter_map(Id::parse).collect();
    let (mirror, max_bytes) = (state.mirror.clone(), copy.files.guest.disk_bytes());
    blocking(move || mirror.news(max_bytes, &Wanted { top, refs, known, shallow })).await
}

/// Adds the objects to the repository at `top`, and then runs a script there.
pub async fn send(copy: &WorkingCopy, top: &str, news: &News, script: &str) -> Result<()> {
    let guest = GuestGit(copy);
    let mut first = format!("cd {} || exit\n", shell_word(&format!("./{top}")));
    guest.change(&format!("{first}g rev-parse --git-dir")).await?;
    let mut files = news.files.clone();
    for id in &news.shallow {
        first += &format!("grep -qs {id} .git/shallow || echo {id} >>.git/shallow\n");
    }
    if !news.replacements.is_empty() {
        for (name, text) in [("incoming-refs", &news.replacements), ("incoming-settings", &news.settings)] {
            files.set_leaf(name.as_ref(), Some(Leaf::file(Blob::of(text), 0o644)));
        }
        first += "g config remote.withheld.url >/dev/null || cat .git/incoming-settings >>.git/config
            g update-ref --stdin <.git/incoming-refs; rm .git/incoming-refs .git/incoming-settings\n";
    }
    let folder = Path::new(top).join(".git");
    let mut updates = Vec::new();
    files.walk(&mut |path, node| {
        updates.extend(
            node.leaf().map(|leaf| FileUpdate::new(folder.join(path), Update::Leaf(Some(leaf.clone())))),
        );
        true
    });
    copy.files.update(updates).await?;
    guest.change(&format!("{first}{script}\n:")).await
}

/// Tells the repository at `top` which of its tracked files are left out, after its `HEAD` has moved.
pub async fn mark_left_out(copy: &WorkingCopy, top: &str, absent: &Withheld) -> Result<()> {
    for (repository, files) in absent.iter().filter(|(repository, _)| repository == top) {
        mark_absent(&copy.files.guest, repository, files).await?;
    }
    Ok(())
}
