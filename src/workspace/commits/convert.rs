//! Has the user's git turn files into blobs and back, with its line endings, encodings and filters.
//!
//! Git works in a temporary folder, with an index of its own. Each filter runs in the user's real folder, so a command
//! such as `./clean.sh` is the user's file and never the sandbox's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gix_glob::pattern::Case;
use tempfile::TempDir;

use super::entry::Entry;
use super::objects::Objects;
use super::pack::Kind;
use super::{Id, UserGit};
use crate::api::{Error, Result};
use crate::workspace::attributes::{self, Attributes};
use crate::workspace::blob::storage_error;
use crate::workspace::{Blob, BlobWriter, git_config};

const IN_USERS_FOLDER: &str =
    "cd \"$FUMEHOOD_TOP\" || exit; export GIT_WORK_TREE=\"$FUMEHOOD_TOP\"; unset GIT_INDEX_FILE";
#[rustfmt::skip]
const PLAIN_INDEX: [&str; 8] = [
    "-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "-c", "index.sparse=false", "-c", "core.untrackedCache=false",
];

/// What one tree's attributes do to some of its files. Paths start at the workspace's folder.
pub struct Conversions<'a> {
    git: &'a UserGit,
    attributes: Attributes,
    /// The tree's attributes files, with paths from the top of the repository.
    files: Vec<(PathBuf, Blob)>,
    /// Some attribute may change a file that has no carriage return.
    may_recode: bool,
}

impl<'a> Conversions<'a> {
    /// `tree` is that of the workspace's folder. The folders above that are as the user's `outer` commit has them.
    pub fn of<'p>(
        objects: &mut Objects<'a>,
        outer: Option<Id>,
        tree: Id,
        paths: impl Iterator<Item = &'p Path>,
    ) -> Result<Self> {
        let git = objects.git;
        let prefix = git.view.prefix();
        let mut found = BTreeMap::new();
        for (folder, commit) in prefix.ancestors().skip(1).filter_map(|folder| Some((folder, outer?))) {
            let top = objects.commit(commit)?.tree;
            found.insert(folder.to_owned(), objects.search(top, &folder.join(attributes::FILE))?);
        }
        for folder in BTreeSet::from_iter(paths.flat_map(|path| path.ancestors().skip(1))) {
            found.insert(prefix.join(folder), objects.search(tree, &folder.join(attributes::FILE))?);
        }
        let mut attributes = git.repository.attributes.clone();
        let mut files = Vec::new();
        // A folder sorts before what it holds, so the innermost file comes last.
        for (folder, entry) in found {
            let Some(entry) = entry.filter(|entry| entry.is_file()) else { continue };
            let content = objects.blob(entry.id)?.unwrap_or(Blob::of([]));
            attributes.add_file(&git.repository.top.join(&folder), &content.read_start()?);
            files.push((folder.join(attributes::FILE), content));
        }
        Ok(Self { git, may_recode: attributes.may_recode(), attributes, files })
    }

    pub fn filter(&self, path: &Path) -> Option<&str> {
        let case = if self.git.repository.config.ignores_case() { Case::Fold } else { Case::Sensitive };
        self.attributes.filter(&self.git.view.source.folder.join(path), case)
    }

    /// Returns whether the path has a filter that the user's settings give a command.
    pub fn is_filtered(&self, path: &Path) -> bool {
        let command = |name, key| self.git.repository.config.get(&format!("filter.{name}.{key}"));
        let has_command = |name| {
            ["clean", "process"].iter().any(|key| command(name, key).is_some_and(|line| !line.is_empty()))
        };
        self.filter(path).is_some_and(has_command)
    }

    /// Returns why a file must not be committed at this path, if the user's git is meant to encrypt it and would not.
    pub fn why_in_the_clear(&self, path: &Path) -> Option<String> {
        let config = &self.git.repository.config;
        let own = self.filter(path).filter(|filter| git_config::encrypts(filter, Some(config)));
        let filter = own.or(self.git.view.encrypting_filter(path))?;
        (own.is_none() || !self.is_filtered(path)).then(|| {
            format!("git encrypts it with the filter `{filter}`, which is locked or taken away here, so it would be committed in the clear. Apply without `branch`, or leave it out of `paths`")
        })
    }

    /// Returns false if a file's blob is known to have the same bytes.
    pub fn may_change(&self, path: &Path, content: &Blob) -> bool {
        let has_return =
            |chunk: Result<Vec<u8>>| chunk.map_or(true, |chunk| memchr::memchr(b'\r', &chunk).is_some());
        self.may_recode || self.is_filtered(path) || content.chunks().any(has_return)
    }

    /// Adds files as `git add` would, and returns their blobs. Each comes with the entry that it replaces.
    pub fn clean(
        &self,
        objects: &mut Objects<'_>,
        files: &[(&Path, Content, Option<Entry>)],
    ) -> Result<Vec<Id>> {
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let folder = self.work_folder()?;
        let prefix = self.git.view.prefix();
        let paths = Vec::from_iter(files.iter().map(|(path, ..)| prefix.join(path)));
        for (path, (_, content, _)) in paths.iter().zip(files) {
            let file = create(&folder, path)?;
            match content {
                Content::File(blob) => blob.write_to(file).map_err(storage_error)?,
                Content::Blob(id) => {
                    objects
                        .copy(*id, Kind::Blob, u64::MAX, file)?
                        .ok_or_else(|| Error::internal("a blob has gone"))?;
                }
            }
        }
        self.git.give_to_owner(folder.path()).map_err(storage_error)?;
        // With `text=auto`, git keeps the line endings that a file is committed with.
        let known = paths.iter().zip(files).filter_map(|(path, (.., old))| Some((path, (*old)?)));
        self.set_entries(&folder, known.filter(|(_, entry)| entry.is_file()))?;
        let names =
            Vec::from_iter(paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()));
        let add = ["update-index", "--add", "--replace", "-z", "--stdin"];
        self.git.add_objects(self.command(&folder).args(add), names)?;
        let listing = self.git.run(self.command(&folder).args(["ls-files", "--stage", "-z"]), "")?;
        let staged = BTreeMap::from_iter(listing.split(|&byte| byte == 0).filter_map(staged_file));
        let lost =
            |path: &Path| Error::invalid(format!("git does not take the name {}. Rename it", path.display()));
        paths.iter().map(|path| staged.get(&**path).copied().ok_or_else(|| lost(path))).collect()
    }

    /// Returns the content that `git checkout` would write for blobs of the user's.
    pub fn check_out(&self, files: &[(&Path, Entry)]) -> Result<Vec<Blob>> {
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let folder = self.work_folder()?;
        self.git.give_to_owner(folder.path()).map_err(storage_error)?;
        let paths = Vec::from_iter(files.iter().map(|(path, _)| self.git.view.prefix().join(path)));
        self.set_entries(&folder, paths.iter().zip(files.iter().map(|(_, entry)| *entry)))?;
        self.git.run(self.command(&folder).args(["checkout-index", "--all", "--force"]), "")?;
        let writer = BlobWriter::new(&self.git.scratch);
        let read = |path: &PathBuf| {
            writer.add(&fs::read(folder.path().join("work").join(path)).map_err(storage_error)?)
        };
        paths.iter().map(read).collect()
    }

    fn work_folder(&self) -> Result<TempDir> {
        let folder = self.git.shared_folder()?;
        fs::create_dir(folder.path().join("work")).map_err(storage_error)?;
        for (path, content) in &self.files {
            content.write_to(create(&folder, path)?).map_err(storage_error)?;
        }
        Ok(folder)
    }

    fn set_entries<'p>(
        &self,
        folder: &TempDir,
        entries: impl Iterator<Item = (&'p PathBuf, Entry)>,
    ) -> Result<()> {
        let line = |(path, Entry { mode, id }): (&PathBuf, Entry)| {
            [format!("{mode:o} {id}\t").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
        };
        let lines = Vec::from_iter(entries.flat_map(line));
        if !lines.is_empty() {
            self.git.run(self.command(folder).args(["update-index", "-z", "--index-info"]), lines)?;
        }
        Ok(())
    }

    fn command(&self, folder: &TempDir) -> Command {
        let config = &self.git.repository.config;
        let work = folder.path().join("work");
        let mut command = self.git.writer();
        command
            .env("FUMEHOOD_TOP", &self.git.repository.top)
            .env("GIT_INDEX_FILE", folder.path().join("index"));
        command.env("GIT_WORK_TREE", &work).current_dir(work).args(PLAIN_INDEX);
        for (key, value) in config.entries() {
            let Some((name, step)) = key.strip_prefix("filter.").and_then(|rest| rest.rsplit_once('.'))
            else {
                continue;
            };
            if ["clean", "smudge", "process"].contains(&step)
                && config.get(key) == Some(value)
                && !value.is_empty()
            {
                command.args(["-c", &format!("{key}={IN_USERS_FOLDER}\n{value}")]);
                if git_config::encrypts(name, Some(config)) {
                    command.args(["-c", &format!("filter.{name}.required=true")]);
                }
            }
        }
        command
    }
}

pub enum Content {
    File(Blob),
    Blob(Id),
}

/// Creates a file in the work folder, which holds no link. Names that the file system takes for one are an error.
fn create(folder: &TempDir, path: &Path) -> Result<File> {
    let target = folder.path().join("work").join(path);
    let is_rewritten = path.file_name() == Some(attributes::FILE.as_ref());
    target.parent().map_or(Ok(()), fs::create_dir_all).map_err(storage_error)?;
    let file = File::options().write(true).create(true).truncate(true).create_new(!is_rewritten).open(target);
    file.map_err(storage_error)
}

fn staged_file(line: &[u8]) -> Option<(&Path, Id)> {
    let (about, path) = line.split_at(line.iter().position(|&byte| byte == b'\t')?);
    Some((OsStr::from_bytes(&path[1..]).as_ref(), Id::parse(about.split(|&byte| byte == b' ').nth(1)?)?))
}
