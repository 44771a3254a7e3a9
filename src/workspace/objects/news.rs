//! What a running sandbox needs of the user's newer commits, under the rules of a new copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::git_folder::{PACKS, content, file};
use super::id::{Id, lines};
use super::placeholders::{self, SPARSE_PATTERNS};
use super::rules::Withholding;
use super::{FilteredHistory, open, packs, reftable};
use crate::workspace::git::Repository;
use crate::workspace::lfs::{MAX_POINTER, Pointer};
use crate::workspace::scratch_repository::{
    Failure, GitEnvironment, Outcome, ScratchRepository, next_object,
};
use crate::workspace::{Node, Tree};

/// For each repository, the tracked files that were left out. The sandbox's git would show them as deleted.
pub type Withheld = Vec<(String, Vec<String>)>;

/// A commit of the user's. Its id in the sandbox differs if the workspace is only a part of the repository.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub host: Id,
    pub inside: Id,
}

#[derive(Default)]
pub struct Wanted {
    /// The folder of the repository, such as a submodule's. It is empty for the workspace's own.
    pub top: PathBuf,
    pub refs: Vec<String>,
    /// The commits that the sandbox has.
    pub known: Vec<Id>,
    /// The commits whose parents the sandbox says it lacks.
    pub shallow: Vec<Id>,
}

#[derive(Default)]
pub struct News {
    /// The commit of each ref that was asked for and exists, as the sandbox knows it.
    pub tips: BTreeMap<String, Id>,
    /// The real id of the commit that `HEAD` stands for, if the workspace is only a part of the repository.
    pub real_head: Option<Id>,
    /// The files to add to the sandbox's `.git`.
    pub files: Tree,
    /// The new commits whose parents the user's clone lacks.
    pub shallow: Vec<Id>,
    /// The lines for `git update-ref --stdin` that put placeholders in for the new blobs that are withheld.
    pub replacements: String,
    /// The settings that those need.
    pub settings: String,
    /// Every blob that is withheld.
    pub withheld: BTreeSet<Id>,
    /// The tracked files that are left out.
    pub absent: Withheld,
}

impl FilteredHistory {
    /// Returns what the refs reach, without what the sandbox has. This comes right after an update.
    pub fn news(
        &self,
        repository: &Repository,
        environment: GitEnvironment<'_>,
        Wanted { refs, known, shallow, .. }: &Wanted,
    ) -> Outcome<News> {
        let copied = self.inputs.as_ref().map(|inputs| &inputs.git_folder);
        let (copied, withholding) =
            copied.zip(self.withholding.as_ref()).ok_or_else(|| Failure::unexpected("log"))?;
        let mut news = News { withheld: withholding.withheld.clone(), ..News::default() };
        if refs.is_empty() {
            return Ok(news);
        }
        let scratch = open(repository, &reftable::to_files(repository, copied, environment)?, environment)?;
        let cut = content(copied, "shallow")?;
        let cut = BTreeSet::from_iter(String::from_utf8_lossy(&cut).lines().filter_map(Id::parse));
        if !shallow.is_empty() {
            let both = Vec::from_iter(cut.iter().chain(shallow).copied());
            scratch.write("shallow".as_ref(), &Node::Leaf(file(lines(&both))))?;
        }
        let answers = scratch.run_on_lines(&["cat-file", "--batch-check=%(objectname)"], refs)?;
        news.tips =
            refs.iter().zip(answers).filter_map(|(name, id)| Some((name.clone(), Id::parse(id)?))).collect();

        let revisions = news.tips.values().map(Id::to_string).chain(known.iter().map(|id| format!("^{id}")));
        let list = [
            "rev-list",
            "--objects",
            "--no-object-names",
            "--missing=allow-any",
            "--ignore-missing",
            "--stdin",
        ];
        let listed = scratch.run_on_lines(&list, revisions)?;
        let (withheld, mut objects): (Vec<_>, Vec<_>) =
            listed.iter().filter_map(Id::parse).partition(|id| withholding.withheld.contains(id));
        news.shallow = objects.iter().copied().filter(|id| cut.contains(id)).collect();
        self.add_lfs_files(&scratch, &objects, &mut news.files)?;
        if !withheld.is_empty() {
            objects.extend(add_placeholders(&scratch, withheld, &mut news)?);
            news.files.set(SPARSE_PATTERNS.as_ref(), self.git_folder.get(SPARSE_PATTERNS.as_ref()).cloned());
            news.settings += &placeholders::settings(withholding);
            news.settings += &repository.config.default_remote();
        }
        if !objects.is_empty() {
            let mut packs = scratch.pack_with(&["--window=0", "--compression=1"], lines(&objects))?;
            if repository.config.is_partial_clone() || !withholding.withheld.is_empty() {
                packs::mark_as_promisor_packs(&mut packs);
            }
            news.files.set(PACKS.as_ref(), Some(Node::Folder(packs)));
        }
        Ok(news)
    }

    /// Adds the files of Git LFS that these objects point to, if a new copy would have them.
    fn add_lfs_files(
        &self,
        scratch: &ScratchRepository<'_>,
        objects: &[Id],
        files: &mut Tree,
    ) -> Outcome<()> {
        if self.git_folder.get("lfs".as_ref()).is_none() {
            return Ok(());
        }
        let describe = ["cat-file", "--buffer", "--batch-check=%(objecttype) %(objectsize) %(objectname)"];
        let described = scratch.run_on_lines(&describe, objects.iter().map(Id::to_string))?;
        let small = described.iter().filter_map(|line| {
            let (size, id) = line.strip_prefix("blob ")?.split_once(' ')?;
            Id::parse(id).filter(|_| size.parse().is_ok_and(|size: u64| size <= MAX_POINTER))
        });
        let output =
            scratch.run(&["cat-file", "--buffer", "--batch=%(objectsize)"], lines(&Vec::from_iter(small)))?;
        let mut rest = &output[..];
        for pointer in std::iter::from_fn(|| next_object(&mut rest)).filter_map(Pointer::parse) {
            let path = Path::new("lfs").join(pointer.path());
            files.set_leaf(&path, self.git_folder.leaf(&path).cloned());
        }
        Ok(())
    }
}

/// Returns the placeholders' ids.
fn add_placeholders(scratch: &ScratchRepository<'_>, withheld: Vec<Id>, news: &mut News) -> Outcome<Vec<Id>> {
    let withholding = Withholding { withheld: withheld.into_iter().collect(), ..Withholding::default() };
    let mut git_folder = Tree::default();
    git_folder.set_leaf("config".as_ref(), Some(file("")));
    let ids = placeholders::add(scratch, &withholding, &mut git_folder)?;
    let refs = content(&git_folder, "packed-refs")?;
    let update = |line: &str| line.split_once(' ').map(|(id, name)| format!("update {name} {id}\n"));
    news.replacements = String::from_utf8_lossy(&refs).lines().filter_map(update).collect();
    Ok(ids)
}
