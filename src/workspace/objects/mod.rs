//! The objects of a copy's `.git`: those that its refs, stash and index reach, without the blobs of files that stay out.
//!
//! No other object may go in, whether it is the repository's own or borrowed. The refs are read from the copy,
//! which holds no links, so none can be another repository's. The user's repository is only read.

mod generated;
mod git_folder;
mod graph;
mod id;
mod index;
mod news;
mod packs;
mod placeholders;
mod reftable;
mod renames;
mod roots;
mod rules;
mod saved;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};

use self::git_folder::{LFS_OBJECTS, PACKS, add_settings, content, file};
use self::graph::{Entry, Graph};
pub use self::id::Id;
pub use self::news::{News, Position, Wanted, Withheld};
pub use self::packs::ids_in_index;
pub use self::placeholders::is_placeholder;
use self::roots::Roots;
pub use self::rules::Rules;
use self::rules::{BlobRole, Withholding};
pub use self::saved::SavedGraph;
use super::git::{self, Repository};
use super::host_file::CachedStat;
use super::scan::SkipReason;
use super::scratch_repository::{GitEnvironment, Outcome, ScratchRepository};
use super::{Node, Tree};

/// The graph is saved after reading this many commits.
const WORTH_SAVING: usize = 1000;

/// One repository's `.git` as sandboxes get it, and what was learnt in making that.
#[derive(Default)]
pub struct FilteredHistory {
    pub git_folder: Tree,
    /// The files that the host's index has and the copy's lacks, from the top of the copy's repository.
    pub unstaged: HashSet<PathBuf>,
    /// The files with a withheld version that the user has not excluded, from the same place.
    pub withheld_paths: Vec<PathBuf>,
    /// What `git_folder` was made from. There is none before the first success.
    inputs: Option<Inputs>,
    withholding: Option<Withholding>,
    /// The commit that `git_folder` has checked out.
    pub head: Option<Id>,
    graph: Graph,
    /// Whether each blob that has been read is a secret, by its path and by what it was read as.
    secrets: HashMap<(Entry, BlobRole), bool>,
}

struct Inputs {
    git_folder: Tree,
    left_out: Vec<PathBuf>,
    kept_out: Vec<PathBuf>,
    /// A hash of each secret on the host.
    secrets: Vec<blake3::Hash>,
    filters: String,
    /// A partial clone's later fetch adds objects and moves no ref.
    fetched: Option<CachedStat>,
}

impl FilteredHistory {
    /// Brings `git_folder` up to date. `copied` is a `.git` with the host's refs and index. If it has no objects, they
    /// are the repository's. No process starts if that, the list of what is left out and the host's secrets are as they
    /// were.
    pub fn update(
        &mut self,
        copied: &Tree,
        rules: &Rules<'_>,
        saved: &SavedGraph,
        environment: GitEnvironment<'_>,
    ) -> Outcome<()> {
        let repository = rules.repository;
        let left_out = rules.view.left_out(|_| true);
        let kept_out = rules.view.left_out(SkipReason::is_kept_out);
        let filters = rules.failing_filters();
        let secrets = Vec::from_iter(rules.secrets.iter().map(|content| blake3::hash(content)));
        if self.inputs.as_ref().is_some_and(|old| {
            has_same_files(&old.git_folder, copied)
                && (&old.left_out, &old.kept_out, &old.secrets, &old.filters)
                    == (&left_out, &kept_out, &secrets, &filters)
                && old.fetched.iter().all(CachedStat::is_current)
        }) {
            return Ok(());
        }
        let own_packs = copied.get(PACKS.as_ref()).and_then(Node::folder);
        let is_partial = own_packs.is_none() && repository.config.is_partial_clone();
        let fetched = is_partial.then(|| CachedStat::of(repository.shared.join(PACKS)));
        let mut git_folder = reftable::to_files(repository, copied, environment)?;
        let scratch = open(repository, &git_folder, environment)?;

        let roots = Roots::of(&scratch, &git_folder)?;
        if self.graph.paths.count() == 0 {
            self.graph = saved.load().unwrap_or_default();
        }
        let known = self.graph.commit_count();
        let reached = if is_partial && repository.config.may_lack_trees() {
            self.graph.reach_without_all_trees(&scratch, &roots)?
        } else {
            self.graph.reach(&scratch, &roots, content(copied, "shallow")?)?
        };
        if self.graph.commit_count() >= known + WORTH_SAVING
            && let Err(error) = saved.save(&self.graph)
        {
            tracing::warn!("cannot save what was read of a git history: {error}");
        }
        let mut withholding = rules.find_withheld(&scratch, &self.graph, &reached, &mut self.secrets)?;
        self.unstaged =
            index::rewrite(&scratch, &self.graph.paths, &reached, &mut withholding, &mut git_folder)?;
        self.withheld_paths = rules.withheld_not_excluded(&self.graph.paths, &reached, &withholding);
        add_settings(&mut git_folder, &filters)?;
        keep_lfs_objects(
            &mut git_folder,
            &rules.lfs_objects(&scratch, copied, &self.graph.paths, &reached, &withholding)?,
        );
        empty_patches(&mut git_folder, &withholding);

        let mut allowed = reached.objects;
        allowed.extend(roots.tags_and_indexed_objects(&scratch)?);
        allowed.retain(|id| !withholding.withheld.contains(id));
        if !withholding.withheld.is_empty() {
            allowed.extend(placeholders::add(&scratch, &withholding, &mut git_folder)?);
            // The repository of a part of a working tree has no remote of the user's.
            if own_packs.is_none() {
                add_settings(&mut git_folder, &repository.config.default_remote())?;
            }
        }
        let earlier = self.git_folder.get(PACKS.as_ref()).and_then(Node::folder);
        let mut packs = packs::Packs::new(allowed);
        own_packs.into_iter().chain(earlier).try_for_each(|known| packs.reuse(known))?;
        if own_packs.is_none() {
            packs.reuse_from_host(repository, environment)?;
        }
        let mut packs = packs.finish(&scratch, is_partial)?;
        if is_partial || !withholding.withheld.is_empty() {
            packs::mark_as_promisor_packs(&mut packs);
        }
        git_folder.set(PACKS.as_ref(), Some(Node::Folder(packs)));
        self.git_folder = git_folder;
        self.withholding = Some(withholding);
        self.head = roots.head;
        self.inputs =
            Some(Inputs { git_folder: copied.clone(), left_out, kept_out, secrets, filters, fetched });
        Ok(())
    }
}

fn open<'a>(
    repository: &'a Repository,
    copied: &Tree,
    environment: GitEnvironment<'a>,
) -> Outcome<ScratchRepository<'a>> {
    let scratch = ScratchRepository::new(repository, environment)?;
    let mut files = copied.clone();
    for part in ["config", "info", "lfs"] {
        files.set(part.as_ref(), None);
    }
    scratch.write("".as_ref(), &Node::Folder(files))?;
    if copied.get(git::OBJECTS.as_ref()).is_none() {
        scratch.write("config".as_ref(), &Node::Leaf(file(repository.config.object_format())))?;
        scratch.borrow_objects()?;
    }
    Ok(scratch)
}

/// Removes all Git LFS files but these. Git LFS names each of its files by the hash that a pointer holds.
fn keep_lfs_objects(git_folder: &mut Tree, hashes: &HashSet<String>) {
    let Some(all) = git_folder.get(LFS_OBJECTS.as_ref()).and_then(Node::folder) else { return };
    let kept = all
        .filter(|path, _| path.file_name().and_then(OsStr::to_str).is_some_and(|name| hashes.contains(name)));
    git_folder.set(LFS_OBJECTS.as_ref(), Some(Node::Folder(kept)));
}

/// Empties the patches that change a withheld file. A rebase or a `git am` that has stopped keeps its patches as text.
fn empty_patches(git_folder: &mut Tree, withholding: &Withholding) {
    let is_withheld = |line: &[u8]| {
        let has_name = |path: &PathBuf| memchr::memmem::find(line, path.as_os_str().as_bytes()).is_some();
        // Git quotes an unusual name, which is then not compared.
        line.starts_with(b"diff --git ")
            && withholding.paths.iter().any(|path| line.contains(&b'"') || has_name(path))
    };
    for folder in ["rebase-merge", "rebase-apply"].map(Path::new) {
        let Some(files) = git_folder.get(folder).and_then(Node::folder).cloned() else { continue };
        for (name, leaf) in files.nodes.iter().filter_map(|(name, node)| Some((name, node.leaf()?))) {
            if leaf
                .content
                .read_start()
                .map_or(true, |text| text.split(|&byte| byte == b'\n').any(is_withheld))
            {
                git_folder.set_leaf(&folder.join(name), Some(file("")));
            }
        }
    }
}

fn has_same_files(one: &Tree, other: &Tree) -> bool {
    one.nodes.keys().eq(other.nodes.keys())
        && one.nodes.values().zip(other.nodes.values()).all(|pair| match pair {
            (Node::Leaf(one), Node::Leaf(other)) => one.content.equals(&other.content),
            (Node::Folder(one), Node::Folder(other)) => has_same_files(one, other),
            _ => false,
        })
}
