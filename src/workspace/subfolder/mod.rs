//! A `.git` for a folder below the top of its repository, with that folder as its root.
//!
//! It holds no blob, file name or commit message of the rest of the repository. It has no remote, since its
//! commits are not the real ones. The user's repository is only read.

mod commits;
mod graph;
mod index;
mod patterns;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::commits::Commits;
use super::git::{self, OUTER_ATTRIBUTES, Repository};
use super::host_file::{self, CachedStat};
use super::scratch_repository::{Failure, GitEnvironment, Outcome, ScratchRepository, objects_of};
use super::{Blob, Leaf, Node, Tree};
use crate::api::Caller;

/// The branch for a detached `HEAD` with no commit of the folder to point at.
const FALLBACK_BRANCH: &str = "refs/heads/main";

pub struct Subfolder<'a> {
    pub repository: &'a Repository,
    pub folder: &'a Path,
    /// Git ignores the folder itself, or a folder above it.
    pub is_ignored: bool,
}

pub struct SubfolderHistory {
    pub git_folder: Tree,
    /// The top of the repository that this history was made from.
    pub top: PathBuf,
    commits: Commits,
    /// The repository's `HEAD` that `commits` were made from.
    pub head: Option<String>,
    /// The files that can make the same `HEAD` give other commits.
    depth_stats: Vec<CachedStat>,
    cached_stats: Vec<CachedStat>,
}

impl SubfolderHistory {
    pub fn warning(&self) -> Option<&String> {
        self.commits.warning.as_ref()
    }

    /// Returns whether building the history again would give the same result. This starts no process.
    pub fn is_current(&self) -> bool {
        self.cached_stats.iter().chain(&self.depth_stats).all(CachedStat::is_current)
    }
}

struct Head {
    /// The branch, unless `HEAD` is detached.
    branch: Option<PathBuf>,
    /// The commit, unless `HEAD` is unborn.
    commit: Option<String>,
}

impl Subfolder<'_> {
    fn prefix(&self) -> &Path {
        self.folder.strip_prefix(&self.repository.top).unwrap_or(self.folder)
    }

    /// Builds the folder's `.git`. The commits of `old` are used again if `HEAD` has not moved.
    pub fn history(
        &self,
        old: Option<&SubfolderHistory>,
        environment: GitEnvironment<'_>,
    ) -> Outcome<SubfolderHistory> {
        let repository = self.repository;
        let mut cached_stats = repository.cached_stats.clone();
        let mut depth_stats = vec![CachedStat::of(repository.shared.join("shallow"))];
        if repository.config.is_partial_clone() {
            depth_stats.push(CachedStat::of(repository.shared.join("objects/pack")));
        }
        let head = self.head(environment.caller, &mut cached_stats)?;

        let scratch = ScratchRepository::new(repository, environment)?;
        index::write(repository, self.folder, environment.caller, &scratch)?;
        scratch.borrow_objects()?;
        let known =
            old.filter(|old| old.head == head.commit && old.depth_stats.iter().all(CachedStat::is_current));
        let commits = match (known, &head.commit) {
            (Some(known), _) => known.commits.clone(),
            (None, Some(commit)) => Commits::of(repository, self.prefix(), commit, &scratch)?,
            (None, None) => Commits::default(),
        };
        let committed = Vec::from_iter(commits.tree.iter().map(|tree| format!("^{tree}")));
        let staged = scratch.pack(&["--indexed-objects"], &committed)?;

        let mut git_folder = Tree::default();
        git_folder.set("objects".as_ref(), Some(Node::Folder(objects_of([&commits.pack, &staged]))));
        git_folder.set_leaf("index".as_ref(), Some(scratch.index()?));
        add_refs(&mut git_folder, head.branch.as_deref(), &commits);
        self.add_rules(&mut git_folder, environment.caller, &mut cached_stats);
        let attributes = git::outer_attributes_setting();
        add_file(&mut git_folder, "config", repository.config.sanitized_for_subfolder() + &attributes);
        Ok(SubfolderHistory {
            git_folder,
            top: repository.top.clone(),
            commits,
            head: head.commit,
            depth_stats,
            cached_stats,
        })
    }

    fn head(&self, caller: &Caller, cached_stats: &mut Vec<CachedStat>) -> Outcome<Head> {
        let Repository { own, shared, .. } = self.repository;
        let mut watch = |file: PathBuf| {
            // With such a link and an alternate, whoever can edit the project could read another repository.
            if file.canonicalize().is_ok_and(|real| real != file) {
                return Err(Failure::Git(format!(
                    "{} is behind a link. Put the file itself there",
                    file.display()
                )));
            }
            cached_stats.push(CachedStat::of(file));
            Ok(())
        };
        let run_git = |arguments: &[&str]| git::optional_stdout(self.repository.git(caller).args(arguments));
        let tables = "reftable/tables.list";
        [
            own.join("HEAD"),
            own.join("index"),
            own.join(tables),
            shared.join(tables),
            shared.join("packed-refs"),
        ]
        .into_iter()
        .try_for_each(&mut watch)?;
        let branch = run_git(&["symbolic-ref", "--quiet", "HEAD"])?;
        let branch = branch.map(|name| PathBuf::from(OsStr::from_bytes(name.trim_ascii_end())));
        branch.iter().try_for_each(|branch| watch(shared.join(branch)))?;
        let commit = run_git(&["rev-parse", "--quiet", "--verify", "HEAD"])?;
        Ok(Head {
            branch: branch.filter(|branch| branch.starts_with("refs/heads")),
            commit: commit.map(|id| String::from_utf8_lossy(&id).trim().to_owned()),
        })
    }

    /// Adds the ignore rules and the attributes that reach the folder from outside it, weakest first.
    fn add_rules(&self, git_folder: &mut Tree, caller: &Caller, cached_stats: &mut Vec<CachedStat>) {
        let Repository { top, shared, .. } = self.repository;
        let mut read = |folder: &Path, name: &str| {
            cached_stats.push(CachedStat::of(folder.join(name)));
            host_file::read_start(folder, name).unwrap_or_default()
        };
        let mut ignores = patterns::rebase_ignores(&self.users_ignores(caller), self.prefix());
        ignores += &patterns::rebase_ignores(&read(shared, "info/exclude"), self.prefix());
        let mut attributes = patterns::rebase_attributes(&self.repository.users_attributes, self.prefix());
        let above =
            Vec::from_iter(self.folder.ancestors().skip(1).take_while(|above| above.starts_with(top)));
        for above in above.into_iter().rev() {
            let below = self.folder.strip_prefix(above).unwrap_or(self.folder);
            ignores += &patterns::rebase_ignores(&read(above, ".gitignore"), below);
            attributes += &patterns::rebase_attributes(&read(above, ".gitattributes"), below);
        }
        add_file(git_folder, "info/exclude", if self.is_ignored { "*\n" } else { &ignores });
        add_file(git_folder, OUTER_ATTRIBUTES, attributes);
        let overrides = patterns::rebase_attributes(&read(shared, "info/attributes"), self.prefix());
        add_file(git_folder, "info/attributes", overrides);
    }

    /// Reads the user's global ignore file. The repository's own settings may name any file for that, so only the
    /// user's choice is read.
    fn users_ignores(&self, caller: &Caller) -> Vec<u8> {
        let key = "core.excludesfile";
        let Some(named) = self.repository.config.get(key) else {
            return host_file::read_small(&caller.settings_folder().join("git/ignore")).unwrap_or_default();
        };
        let users =
            git::stdout(self.repository.git(caller).args(["config", "--global", "--includes", "--get", key]));
        let is_users = users.is_ok_and(|users| users.trim_ascii_end() == named.as_bytes());
        is_users.then(|| host_file::read_small(&caller.expand(named)).ok()).flatten().unwrap_or_default()
    }
}

fn add_refs(git_folder: &mut Tree, branch: Option<&Path>, commits: &Commits) {
    git_folder.set("refs/heads".as_ref(), Some(Node::Folder(Tree::default())));
    if let (None, Some(tip)) = (branch, &commits.tip) {
        add_file(git_folder, "HEAD", format!("{tip}\n"));
    } else {
        let branch = branch.unwrap_or(FALLBACK_BRANCH.as_ref());
        add_file(git_folder, "HEAD", [b"ref: ", branch.as_os_str().as_bytes(), b"\n"].concat());
        if let Some(tip) = &commits.tip {
            add_file(git_folder, branch, format!("{tip}\n"));
        }
    }
    if !commits.shallow.is_empty() {
        add_file(git_folder, "shallow", commits.shallow.join("\n") + "\n");
    }
}

fn add_file(git_folder: &mut Tree, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    git_folder.set_leaf(path.as_ref(), Some(Leaf::file(Blob::of(content), 0o644)));
}
