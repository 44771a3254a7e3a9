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
use super::git::{self, Repository};
use super::intake::Witness;
use super::scratch_repository::{Failure, Outcome, ScratchRepository, Tools, objects_of};
use super::{Blob, Leaf, Node, Tree};
use crate::api::Caller;

/// The attributes from above the folder. In `info/attributes` they would overrule the folder's own.
const OUTER_ATTRIBUTES: &str = "info/outer-attributes";
/// For a detached `HEAD` with no commit of the folder to point at.
const FALLBACK_BRANCH: &str = "refs/heads/main";

pub struct Subfolder<'a> {
    pub repository: &'a Repository,
    pub folder: &'a Path,
    /// Git ignores the folder itself, or a folder above it.
    pub is_ignored: bool,
}

pub struct SubfolderHistory {
    pub git_folder: Tree,
    /// The top of the repository that it was made from.
    pub top: PathBuf,
    commits: Commits,
    /// The repository's `HEAD` that `commits` were made from.
    head: Option<String>,
    /// The files that can make the same `HEAD` give other commits.
    depth_witnesses: Vec<Witness>,
    witnesses: Vec<Witness>,
}

impl SubfolderHistory {
    pub fn warning(&self) -> Option<&String> {
        self.commits.warning.as_ref()
    }

    /// Tells without starting a process whether making it again would give the same.
    pub fn is_current(&self) -> bool {
        self.witnesses.iter().chain(&self.depth_witnesses).all(Witness::holds)
    }
}

struct Head {
    /// There is none if it is detached.
    branch: Option<PathBuf>,
    /// There is none if it is unborn.
    commit: Option<String>,
}

impl Subfolder<'_> {
    fn prefix(&self) -> &Path {
        self.folder.strip_prefix(&self.repository.top).unwrap_or(self.folder)
    }

    /// The commits of `old` are used again if `HEAD` has not moved.
    pub fn history(&self, old: Option<&SubfolderHistory>, tools: Tools<'_>) -> Outcome<SubfolderHistory> {
        let repository = self.repository;
        let mut witnesses = repository.witnesses.clone();
        let mut depth_witnesses = vec![Witness::of(repository.shared.join("shallow"))];
        if repository.config.is_partial_clone() {
            depth_witnesses.push(Witness::of(repository.shared.join("objects/pack")));
        }
        let head = self.head(tools.caller, &mut witnesses)?;

        let scratch = ScratchRepository::new(repository, tools)?;
        index::write(repository, self.folder, tools.caller, &scratch)?;
        scratch.borrow_objects()?;
        let known =
            old.filter(|old| old.head == head.commit && old.depth_witnesses.iter().all(Witness::holds));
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
        self.add_rules(&mut git_folder, tools.caller, &mut witnesses);
        let attributes = format!("[core]\n\tattributesFile = {}/{OUTER_ATTRIBUTES}\n", git::FOLDER);
        add_file(&mut git_folder, "config", repository.config.sanitized_for_subfolder() + &attributes);
        Ok(SubfolderHistory {
            git_folder,
            top: repository.top.clone(),
            commits,
            head: head.commit,
            depth_witnesses,
            witnesses,
        })
    }

    fn head(&self, caller: &Caller, witnesses: &mut Vec<Witness>) -> Outcome<Head> {
        let Repository { own, shared, .. } = self.repository;
        let mut watch = |file: PathBuf| {
            // With such a link and an alternate, whoever can edit the project could read another repository.
            if file.canonicalize().is_ok_and(|real| real != file) {
                return Err(Failure::Git(format!(
                    "{} is behind a link. Put the file itself there",
                    file.display()
                )));
            }
            witnesses.push(Witness::of(file));
            Ok(())
        };
        let ask = |arguments: &[&str]| git::optional_answer(self.repository.git(caller).args(arguments));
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
        let branch = ask(&["symbolic-ref", "--quiet", "HEAD"])?;
        let branch = branch.map(|name| PathBuf::from(OsStr::from_bytes(name.trim_ascii_end())));
        branch.iter().try_for_each(|branch| watch(shared.join(branch)))?;
        let commit = ask(&["rev-parse", "--quiet", "--verify", "HEAD"])?;
        Ok(Head {
            branch: branch.filter(|branch| branch.starts_with("refs/heads")),
            commit: commit.map(|id| String::from_utf8_lossy(&id).trim().to_owned()),
        })
    }

    /// Adds the ignore rules and the attributes that reach the folder from outside it, weakest first.
    fn add_rules(&self, git_folder: &mut Tree, caller: &Caller, witnesses: &mut Vec<Witness>) {
        let Repository { top, shared, .. } = self.repository;
        let mut read = |folder: &Path, name: &str| {
            witnesses.push(Witness::of(folder.join(name)));
            git::read_start(folder, name).unwrap_or_default()
        };
        let mut ignores = patterns::rebase_ignores(&self.users_ignores(caller), self.prefix());
        ignores += &patterns::rebase_ignores(&read(shared, "info/exclude"), self.prefix());
        let mut attributes = String::new();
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

    /// The repository's own settings may name any file as this one, so only the user's choice is read.
    fn users_ignores(&self, caller: &Caller) -> Vec<u8> {
        let key = "core.excludesfile";
        let Some(named) = self.repository.config.get(key) else {
            return git::read_small(&caller.settings_folder().join("git/ignore")).unwrap_or_default();
        };
        let users =
            git::answer(self.repository.git(caller).args(["config", "--global", "--includes", "--get", key]));
        let is_users = users.is_ok_and(|users| users.trim_ascii_end() == named.as_bytes());
        is_users.then(|| git::read_small(&caller.expand(named)).ok()).flatten().unwrap_or_default()
    }
}

fn add_refs(git_folder: &mut Tree, branch: Option<&Path>, commits: &Commits) {
    git_folder.set("refs/heads".as_ref(), Some(Node::Folder(Tree::default())));
    if let (None, Some(tip)) = (branch, &commits.tip) {
        add_file(git_folder, "HEAD", format!("{tip}\n"));
    } else {
        let branch = branch.unwrap_or(FALLBACK_BRANCH.as_ref());
        add_file(git_folder, "HEAD", [b"ref: ", branch.as_os_str().as_bytes(), b"\n"].concat());
        commits.tip.iter().for_each(|tip| add_file(git_folder, branch, format!("{tip}\n")));
    }
    if !commits.shallow.is_empty() {
        add_file(git_folder, "shallow", commits.shallow.join("\n") + "\n");
    }
}

fn add_file(git_folder: &mut Tree, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    git_folder.set_leaf(path.as_ref(), Some(Leaf::file(Blob::of(content), 0o644)));
}
