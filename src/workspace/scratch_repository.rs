//! A temporary repository in the daemon's own folder, in which git packs objects of a user's repository.
//!
//! It reads those objects as an alternate. It has none of the user's settings and no remote, so git runs no
//! hook or filter in it and fetches nothing.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, result};

use cap_std::fs::Dir;
use tempfile::TempDir;

use super::diff::quote;
use super::git::{self, Repository};
use super::host_file::{self, FileReader};
use super::{Leaf, Node, Tree, host};
use crate::api::{Caller, Error};

pub enum Failure {
    /// The copy goes on with less history, and a warning gives this cause.
    Git(String),
    /// The whole copy has failed.
    Fatal(Error),
}

pub type Outcome<T> = result::Result<T, Failure>;

impl Failure {
    pub fn unexpected(command: &str) -> Self {
        Self::Git(format!("`git {command}` gave an unexpected answer. Run `git fsck` on the host"))
    }
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Git(cause)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Fatal(super::blob::storage_error(error))
    }
}

/// What is needed to build the `.git` folders of one copy.
#[derive(Clone, Copy)]
pub struct GitEnvironment<'a> {
    pub caller: &'a Caller,
    pub reader: &'a FileReader,
    /// A folder of the daemon's own, for temporary files.
    pub scratch: &'a Path,
}

impl GitEnvironment<'_> {
    /// Keeps a file of git's that never changes.
    pub fn keep(&self, file: host_file::OpenedFile) -> Outcome<Leaf> {
        let leaf = if file.metadata.len() >= git::KEEP_OPEN_SIZE {
            file.into_open_leaf()
        } else {
            self.reader.file(file).map_err(Failure::Fatal)??
        };
        Ok(Leaf { stamp: None, ..leaf })
    }
}

pub struct ScratchRepository<'a> {
    folder: TempDir,
    origin: &'a Repository,
    environment: GitEnvironment<'a>,
}

impl<'a> ScratchRepository<'a> {
    /// Makes an empty repository with the object format of `origin`.
    pub fn new(origin: &'a Repository, environment: GitEnvironment<'a>) -> Outcome<Self> {
        let scratch = Self { folder: tempfile::tempdir_in(environment.scratch)?, origin, environment };
        fs::create_dir(scratch.work_tree())?;
        for folder in ["objects/info", "objects/pack", "refs"] {
            fs::create_dir_all(scratch.git_folder().join(folder))?;
        }
        fs::write(scratch.git_folder().join("HEAD"), "ref: refs/heads/main\n")?;
        fs::write(scratch.git_folder().join("config"), origin.config.object_format())?;
        Ok(scratch)
    }

    pub fn is_of_partial_clone(&self) -> bool {
        self.origin.config.is_partial_clone()
    }

    fn git_folder(&self) -> PathBuf {
        self.folder.path().join("git")
    }

    pub fn work_tree(&self) -> PathBuf {
        self.folder.path().join("work")
    }

    /// Makes the origin's objects readable. No command that writes a loose object may run after this, since
    /// git would then touch the origin's file of that object.
    pub fn borrow_objects(&self) -> Outcome<()> {
        let line = format!("{}\n", quote("", &self.origin.shared.join("objects")));
        Ok(fs::write(self.git_folder().join(git::ALTERNATES), line)?)
    }

    /// Writes a file or a whole folder into its git folder.
    pub fn write(&self, path: &Path, node: &Node) -> Outcome<()> {
        let target = self.git_folder().join(path);
        match node {
            Node::Leaf(leaf) => Ok(leaf.content.write_to(fs::File::create(target)?)?),
            Node::Folder(tree) => {
                fs::create_dir_all(target)?;
                tree.nodes.iter().try_for_each(|(name, node)| self.write(&path.join(name), node))
            }
        }
    }

    /// Runs git with this input, and returns its output.
    pub fn run(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome<Vec<u8>> {
        let mut stdin = tempfile::tempfile_in(self.folder.path())?;
        stdin.write_all(input.as_ref())?;
        stdin.rewind()?;
        let mut git = Command::new("git");
        git.envs(self.environment.caller.variable("PATH").map(|path| ("PATH", path)))
            .envs([("GIT_DIR", self.git_folder()), ("GIT_WORK_TREE", self.work_tree())])
            .envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")])
            .envs([
                ("GIT_LITERAL_PATHSPECS", "1"),
                ("GIT_ALLOW_PROTOCOL", ""),
                ("GIT_NO_REPLACE_OBJECTS", "1"),
            ])
            .current_dir(self.work_tree());
        Ok(git::stdout(git.args(["-c", "core.fsync=none"]).args(arguments).stdin(stdin))?)
    }

    /// Runs git with one line of input for each item, and returns the lines of its output.
    pub fn run_on_lines(
        &self,
        arguments: &[&str],
        lines: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Outcome<Vec<String>> {
        let input: String = lines.into_iter().map(|line| format!("{}\n", line.as_ref())).collect();
        Ok(String::from_utf8_lossy(&self.run(arguments, input)?).lines().map(String::from).collect())
    }

    /// Packs what the revisions reach, and returns the files for `objects/pack`. A revision that begins with
    /// `^` leaves out what it reaches. `options` go to `git pack-objects`.
    pub fn pack(&self, options: &[&str], revisions: &[String]) -> Outcome<Tree> {
        self.pack_with(
            &[&["--revs"], options].concat(),
            String::from_iter(revisions.iter().map(|line| format!("{line}\n"))),
        )
    }

    /// Does as [`Self::pack`], for any input that `git pack-objects` takes with these options.
    pub fn pack_with(&self, options: &[&str], input: impl AsRef<[u8]>) -> Outcome<Tree> {
        let output = tempfile::tempdir_in(self.folder.path())?;
        let base = Path::new("..").join(output.path().file_name().unwrap_or_default()).join("pack");
        let command = ["pack-objects", "--quiet", "--non-empty", "--delta-base-offset"];
        self.run(&[&command, options, &[&base.to_string_lossy()]].concat(), input)?;
        self.read_packs(output.path())
    }

    pub fn index(&self) -> Outcome<Leaf> {
        let folder = Dir::open_ambient_dir(self.git_folder(), cap_std::ambient_authority())?;
        Ok(Leaf { mode: 0o644, ..self.environment.keep(host_file::OpenedFile::new(&folder, "index")?)? })
    }

    fn read_packs(&self, path: &Path) -> Outcome<Tree> {
        let folder = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        let mut files = Tree::default();
        for (name, _) in host::children(&folder)? {
            let leaf = self.environment.keep(host_file::OpenedFile::new(&folder, &name)?)?;
            files.set_leaf(name.as_ref(), Some(Leaf { mode: 0o444, ..leaf }));
        }
        Ok(files)
    }
}

/// Takes one object off the output of `git cat-file --batch=%(objectsize)`.
pub fn next_object<'a>(output: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (size, rest) = output.split_at(output.iter().position(|&byte| byte == b'\n')?);
    let (object, rest) = rest[1..].split_at_checked(str::from_utf8(size).ok()?.parse().ok()?)?;
    *output = rest.get(1..)?;
    Some(object)
}

/// Returns an `objects` folder with the files of these packs.
pub fn objects_of<'a>(packs: impl IntoIterator<Item = &'a Tree>) -> Tree {
    let mut objects = Tree::default();
    objects.set("pack".as_ref(), Some(Node::Folder(Tree::default())));
    for (name, node) in packs.into_iter().flat_map(|pack| &pack.nodes) {
        objects.set(&Path::new("pack").join(name), Some(node.clone()));
    }
    objects
}
