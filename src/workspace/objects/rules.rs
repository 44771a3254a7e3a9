//! Decides which blobs are withheld: each that has been, in any commit, stash or index, a file that stays out of the
//! copy.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::generated::is_generated;
use super::git_folder::LFS_OBJECTS;
use super::graph::{Entry, Graph, Paths, Reached};
use super::id::{Id, lines};
use super::renames;
use crate::policy::secrets;
use crate::workspace::filter::UserFilter;
use crate::workspace::git::{MAX_COMMITTED, Repository};
use crate::workspace::scan::{ScannedFolder, SkipReason};
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository, next_object};
use crate::workspace::{Node, Tree, View, dependencies};

/// A key under an ordinary name is looked for in blobs up to this size.
const MAX_KEY_SIZE: u64 = 64 << 10;
/// No key is looked for in the old versions of such files, which are most of a history.
#[rustfmt::skip]
const SOURCE_EXTENSIONS: [&str; 24] = [
    "c", "cc", "cpp", "cs", "css", "go", "h", "html", "java", "js", "jsx", "kt", "md", "php", "png", "py", "rb", "rs",
    "rst", "scala", "svg", "swift", "ts", "tsx",
];
/// Such a file may be private though it holds no key or password.
#[rustfmt::skip]
const DATA_EXTENSIONS: [&str; 16] = [
    "bak", "csv", "db", "docx", "dump", "har", "jsonl", "mbox", "parquet", "pdf", "sql", "sqlite", "sqlite3", "tsv", "xls", "xlsx",
];
/// A larger version of an ignored build file is withheld unread.
const MAX_GENERATED_SIZE: u64 = 1 << 20;
/// How many bytes of blobs one process reads.
const BATCH_SIZE: u64 = 16 << 20;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A view's rules, for the paths in the history of one repository.
pub struct Rules<'a> {
    pub view: &'a View,
    pub repository: &'a Repository,
    pub filter: &'a UserFilter,
    /// The content of each secret on the host. Any of them may have been committed under another name.
    pub secrets: &'a [Vec<u8>],
    /// Where that history's paths start, from the top of the view.
    pub top: &'a Path,
}

/// What a path alone says of its versions.
enum PathClass {
    /// No version goes in, because this file or folder stays out.
    Out(PathBuf),
    /// The user has named the path in `workspace.include`.
    Named,
    /// A build file, an editor's file or a deleted file that is now ignored. Each committed version goes in unless it holds a secret.
    Generated,
    Open {
        has_secret_name: bool,
        is_worth_reading: bool,
        is_ignored: bool,
        /// The host still has the file, though git now ignores it and no longer tracks it.
        is_untracked: bool,
    },
}

/// What a blob is read as, which decides how much in it counts as a secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum BlobRole {
    Committed,
    Uncommitted,
    Generated,
}

/// What the rules withhold from one repository's history.
#[derive(Default)]
pub struct Withholding {
    pub withheld: BTreeSet<Id>,
    /// The files that have a withheld version.
    pub paths: BTreeSet<PathBuf>,
    /// The files and folders that no checkout should write.
    pub absent: BTreeSet<PathBuf>,
    /// The files that are in the index with no conflict, and stay out of the working tree.
    pub missing: Vec<PathBuf>,
}

impl Rules<'_> {
    /// Returns the settings that stop git from committing this repository's encrypted files in the clear.
    pub(super) fn failing_filters(&self) -> String {
        let own = &self.nearest("".as_ref()).scope.repository;
        let mut names = BTreeSet::new();
        self.view.each_folder(|_, folder| {
            if folder.scope.repository.as_ref().map(Arc::as_ptr) == own.as_ref().map(Arc::as_ptr) {
                names.extend(folder.scope.attributes.filters());
            }
        });
        self.repository.config.failing_filters(names)
    }

    fn is_excluded(&self, path: &Path) -> bool {
        let mut parts = path.ancestors().filter(|part| !part.as_os_str().is_empty());
        parts.any(|part| self.filter.excludes(&self.host_path(part), part != path))
    }

    fn host_path(&self, path: &Path) -> PathBuf {
        self.view.source.folder.join(self.top).join(path)
    }

    fn goes_in(&self, path: &Path) -> bool {
        self.view.tree().leaf(&self.top.join(path)).is_some()
    }

    /// Returns the innermost folder of the view on the way to a path.
    fn nearest(&self, path: &Path) -> &ScannedFolder {
        let mut folder = &*self.view.top;
        for name in self.top.iter().chain(path) {
            let Some(inner) = folder.folders.get(name) else { break };
            folder = inner;
        }
        folder
    }

    fn class(&self, path: &Path) -> PathClass {
        let nearest = self.nearest(path);
        let file = self.host_path(path);
        let mut is_ignored = nearest.is_ignored;
        let mut is_untracked = false;
        let mut folder = Some(self.nearest("".as_ref()));
        let mut part = PathBuf::new();
        let mut host = self.host_path("".as_ref());
        for name in path {
            part.push(name);
            host.push(name);
            let is_folder = part != path;
            let skip = folder.and_then(|folder| folder.left_out.get(name));
            folder = folder.and_then(|folder| folder.folders.get(name)).map(|inner| &**inner);
            if folder.is_some() {
                continue;
            } else if skip.is_some_and(|skip| skip.is_kept_out())
                || self.view.source.own_paths.contains(&host)
                || self.filter.excludes(&host, is_folder)
                || is_folder
                    && secrets::has_secret_name(&self.top.join(&part), true)
                    && !self.filter.names(&host, true)
            {
                return PathClass::Out(part);
            } else if skip == Some(&SkipReason::Ignored) && file.is_file() {
                is_untracked = true;
            }
            is_ignored = is_ignored || nearest.scope.ignores(&host, is_folder);
        }
        // Even if the user has named an encrypted file, its plain text must not pass for a change to commit.
        if nearest.scope.is_decrypted(&file) {
            PathClass::Out(path.into())
        } else if self.filter.names(&file, false) {
            PathClass::Named
        } else {
            PathClass::Open {
                has_secret_name: secrets::has_secret_name(path, false),
                is_worth_reading: secrets::may_hold_secret(&file),
                is_ignored: is_ignored && !self.goes_in(path),
                is_untracked,
            }
        }
    }

    fn classes(&self, paths: &Paths, reached: &Reached) -> Vec<PathClass> {
        let mut classes: Vec<_> =
            (0..paths.count()).into_par_iter().map(|number| self.class(paths.get(number))).collect();
        // To untrack and ignore a file is the usual way to take it back. A dependency goes in all the same.
        let dependencies = LazyCell::new(|| HashSet::<PathBuf>::from_iter(dependencies::paths(self.view)));
        let indexed = LazyCell::new(|| HashSet::from_iter(reached.indexed.iter().map(|entry| entry.path)));
        for (number, class) in classes.iter_mut().enumerate() {
            let PathClass::Open { has_secret_name, is_ignored, is_untracked, .. } = *class else { continue };
            let path = paths.get(number);
            // A file that only another branch tracks has not been taken back.
            let is_deleted = !is_untracked
                && is_ignored
                && reached.on_branch.contains(&number)
                && !indexed.contains(&number);
            let is_dependency = || self.top.join(path).ancestors().any(|above| dependencies.contains(above));
            if is_untracked && !is_dependency() {
                let is_harmless = !has_secret_name && is_generated(path);
                *class = if is_harmless { PathClass::Generated } else { PathClass::Out(path.into()) };
            } else if is_deleted && !has_secret_name && !is_generated(path) && !is_dependency() {
                // Most such files are a tool's old settings or output, and withholding any blob costs the clone some of git.
                if has_extension(path, &DATA_EXTENSIONS) {
                    *class = PathClass::Out(path.into());
                } else if !is_source(path) {
                    *class = PathClass::Generated;
                }
            }
        }
        classes
    }

    /// Decides what is withheld. `known` keeps, from one copy to the next, whether each blob that was read is a secret.
    pub(super) fn find_withheld(
        &self,
        scratch: &ScratchRepository<'_>,
        graph: &Graph,
        reached: &Reached,
        known: &mut HashMap<(Entry, BlobRole), bool>,
    ) -> Outcome<Withholding> {
        let paths = &graph.paths;
        let mut versions = vec![0; paths.count()];
        for entry in reached.entries() {
            versions[entry.path] += 1;
        }
        let classes = self.classes(paths, reached);

        let mut out = self.entries_that_stay_out(scratch, paths, reached, &classes, known)?;
        let mut withheld = BTreeSet::from_iter(out.iter().map(|entry| entry.id));
        withheld
            .extend(blob_ids(scratch, self.secrets)?.into_iter().filter(|id| reached.objects.contains(id)));
        if !withheld.is_empty() {
            // What a file that goes in has too is no secret from the sandbox.
            let shared = reached
                .indexed
                .iter()
                .filter(|entry| !out.contains(entry) && self.goes_in(paths.get(entry.path)));
            let mut public = HashSet::from_iter(shared.map(|entry| entry.id).chain(Id::empty_blobs()));
            withheld.retain(|id| !public.contains(id));
            public.extend(self.harmless_versions(scratch, paths, reached, &out, &withheld)?);
            withheld.retain(|id| !public.contains(id));

            let indexed = HashSet::from_iter(reached.indexed.iter().map(|entry| entry.path));
            let is_gone = |path: usize| {
                !indexed.contains(&path)
                    && !matches!(classes[path], PathClass::Named)
                    && !self.goes_in(paths.get(path))
            };
            renames::follow(scratch, graph, reached, is_gone, &public, &mut out, &mut withheld)?;
        }

        let is_missing = |entry: &&Entry| {
            matches!(classes[entry.path], PathClass::Out(_))
                && !self.goes_in(paths.get(entry.path))
                && !reached.conflicted.iter().any(|other| other.path == entry.path)
                && self.host_path(paths.get(entry.path)).exists()
        };
        let missing =
            reached.indexed.iter().filter(is_missing).map(|entry| paths.get(entry.path).into()).collect();
        let mut withholding =
            Withholding { withheld, paths: BTreeSet::new(), absent: BTreeSet::new(), missing };
        for entry in
            reached.entries().filter(|entry| out.contains(entry) || withholding.withheld.contains(&entry.id))
        {
            let path = paths.get(entry.path);
            withholding.paths.insert(path.into());
            versions[entry.path] -= 1;
        }
        // What `versions` now counts goes in.
        for entry in reached.committed.iter().chain(&reached.indexed) {
            let path = || paths.get(entry.path);
            match &classes[entry.path] {
                PathClass::Out(part) => _ = withholding.absent.insert(part.clone()),
                _ if versions[entry.path] == 0 && !self.goes_in(path()) => {
                    _ = withholding.absent.insert(path().into())
                }
                _ => {}
            }
        }
        Ok(withholding)
    }

    /// Returns the withheld blobs that are also plainly harmless versions of a sample or of a file that goes in. What
    /// the user has excluded is never among them.
    fn harmless_versions(
        &self,
        scratch: &ScratchRepository<'_>,
        paths: &Paths,
        reached: &Reached,
        out: &HashSet<Entry>,
        withheld: &BTreeSet<Id>,
    ) -> Outcome<Vec<Id>> {
        let is_open = |path| self.goes_in(path) || secrets::is_sample(path);
        let mut shared = Vec::from_iter(reached.committed.iter().filter(|entry| {
            withheld.contains(&entry.id) && !out.contains(entry) && is_open(paths.get(entry.path))
        }));
        let mut ids = HashSet::from_iter(shared.iter().map(|entry| entry.id));
        for entry in out {
            if ids.contains(&entry.id) && self.is_excluded(paths.get(entry.path)) {
                ids.remove(&entry.id);
            }
        }
        shared.retain(|entry| ids.contains(&entry.id));
        let requests = Vec::from_iter(shared.iter().map(|entry| (entry.id, MAX_COMMITTED)));
        let answers = read_blobs(scratch, &requests, |position, content| {
            let Entry { id, path } = *shared[position];
            secrets::is_plainly_harmless(paths.get(path), content?).then_some(id)
        })?;
        Ok(answers.into_iter().flatten().flatten().collect())
    }

    /// Returns the files that have a withheld version, though the user has not excluded them.
    pub(super) fn withheld_not_excluded(
        &self,
        paths: &Paths,
        reached: &Reached,
        withholding: &Withholding,
    ) -> Vec<PathBuf> {
        let withheld = reached.entries().filter(|entry| withholding.withheld.contains(&entry.id));
        let files = BTreeSet::from_iter(withheld.map(|entry| paths.get(entry.path)));
        files.into_iter().filter(|path| !self.is_excluded(path)).map(PathBuf::from).collect()
    }

    /// Returns the entries that stay out. This goes by each entry's path, and reads its blob only if that leaves a
    /// doubt. `classes` is by path.
    fn entries_that_stay_out(
        &self,
        scratch: &ScratchRepository<'_>,
        paths: &Paths,
        reached: &Reached,
        classes: &[PathClass],
        known: &mut HashMap<(Entry, BlobRole), bool>,
    ) -> Outcome<HashSet<Entry>> {
        let mut out = HashSet::<Entry>::from_iter(reached.converted.iter().copied());
        let mut undecided = Vec::new();
        let committed = reached.committed.iter().map(|entry| (*entry, true));
        for (entry, is_committed) in committed.chain(reached.uncommitted.iter().map(|entry| (*entry, false)))
        {
            let path = paths.get(entry.path);
            let role = if is_committed { BlobRole::Committed } else { BlobRole::Uncommitted };
            match classes[entry.path] {
                PathClass::Named => {}
                PathClass::Generated if is_committed => {
                    undecided.push(((entry, BlobRole::Generated), MAX_GENERATED_SIZE))
                }
                PathClass::Out(_) | PathClass::Generated => _ = out.insert(entry),
                PathClass::Open { has_secret_name, is_ignored, .. }
                    if !is_committed
                        && (has_secret_name || is_ignored && !reached.indexed.contains(&entry)) =>
                {
                    out.insert(entry);
                }
                PathClass::Open { has_secret_name, is_worth_reading, .. } => {
                    let is_scanned = || reached.indexed.contains(&entry) && self.goes_in(path);
                    if has_secret_name || is_worth_reading {
                        undecided.push(((entry, role), MAX_COMMITTED));
                    } else if !is_committed || !is_source(path) && !is_scanned() {
                        undecided.push(((entry, role), MAX_KEY_SIZE));
                    }
                }
            }
        }
        let unread = Vec::from_iter(undecided.iter().filter(|(key, _)| !known.contains_key(key)));
        let requests = Vec::from_iter(unread.iter().map(|((entry, _), limit)| (entry.id, *limit)));
        let answers = read_blobs(scratch, &requests, |position, content| {
            let (entry, role) = unread[position].0;
            self.is_secret(paths.get(entry.path), content, role != BlobRole::Uncommitted)
                || role == BlobRole::Generated && content.is_none_or(secrets::holds_secret)
        })?;
        known.extend(unread.iter().zip(answers).filter_map(|((key, _), answer)| Some((*key, answer?))));
        let has_secret_name =
            |entry: &Entry| matches!(classes[entry.path], PathClass::Open { has_secret_name: true, .. });
        let secret = undecided
            .iter()
            .filter(|(key, _)| known.get(key).copied().unwrap_or_else(|| has_secret_name(&key.0)));
        out.extend(secret.map(|((entry, _), _)| *entry));
        Ok(out)
    }

    /// Returns whether a blob is a secret. `content` is `None` for a blob that is too large to read.
    fn is_secret(&self, path: &Path, content: Option<&[u8]>, is_committed: bool) -> bool {
        let host = self.host_path(path);
        let has_secret_name = secrets::has_secret_name(path, false);
        let Some(content) = content.filter(|content| !content.starts_with(LFS_POINTER)) else {
            return has_secret_name;
        };
        let from_top = host.strip_prefix(&self.repository.top).unwrap_or(path);
        (has_secret_name || secrets::has_secret_content(&host, content))
            && !(is_committed && secrets::is_test_data_or_defaults(from_top, content))
    }

    /// Returns the hashes of the Git LFS files whose pointers go in.
    pub(super) fn lfs_objects(
        &self,
        scratch: &ScratchRepository<'_>,
        git_folder: &Tree,
        paths: &Paths,
        reached: &Reached,
        withholding: &Withholding,
    ) -> Outcome<HashSet<String>> {
        const MAX_POINTER: u64 = 1024;
        let Some(files) = git_folder.get(LFS_OBJECTS.as_ref()).and_then(Node::folder) else {
            return Ok(HashSet::default());
        };
        let has_filter = |path| self.nearest(path).scope.filter(&self.host_path(path)) == Some("lfs");
        let is_pointer = Vec::from_iter((0..paths.count()).map(|number| has_filter(paths.get(number))));
        let pointers = reached
            .entries()
            .filter(|entry| is_pointer[entry.path] && !withholding.withheld.contains(&entry.id));
        let hashes = read_blobs(
            scratch,
            &Vec::from_iter(pointers.map(|entry| (entry.id, MAX_POINTER))),
            |_, content| {
                str::from_utf8(content?)
                    .ok()?
                    .lines()
                    .find_map(|line| line.strip_prefix("oid sha256:"))
                    .map(String::from)
            },
        )?;
        let mut hashes = HashSet::from_iter(hashes.into_iter().flatten().flatten());

        // Another commit may have other attributes. A file's hash and size give the pointer that it would have there.
        let mut others = Vec::new();
        let mut pointers = Vec::new();
        files.walk(&mut |path, node| {
            let hash = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if let Some(size) =
                node.leaf().filter(|_| !hashes.contains(&hash)).map(|leaf| leaf.content.size())
            {
                let rest = format!(".github.com/spec/v1\noid sha256:{hash}\nsize {size}\n");
                pointers.push([LFS_POINTER, rest.as_bytes()].concat());
                others.push(hash);
            }
            true
        });
        let goes_in = |id: &Id| reached.objects.contains(id) && !withholding.withheld.contains(id);
        let others = others.into_iter().zip(blob_ids(scratch, &pointers)?);
        hashes.extend(others.filter(|(_, id)| goes_in(id)).map(|(hash, _)| hash));
        Ok(hashes)
    }
}

fn is_source(path: &Path) -> bool {
    has_extension(path, &SOURCE_EXTENSIONS)
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|one| found.eq_ignore_ascii_case(one)))
}

/// Returns the id that each content would have as a blob.
fn blob_ids(scratch: &ScratchRepository<'_>, contents: &[Vec<u8>]) -> Outcome<Vec<Id>> {
    if contents.is_empty() {
        return Ok(Vec::new());
    }
    let names = Vec::from_iter((0..contents.len()).map(|number| number.to_string()));
    for (name, content) in names.iter().zip(contents) {
        std::fs::write(scratch.work_tree().join(name), content)?;
    }
    let ids = scratch.run_on_lines(&["hash-object", "--no-filters", "--stdin-paths"], names)?;
    Ok(ids.iter().filter_map(Id::parse).collect())
}

/// Calls `visit` with each blob's position, and with its content unless that is over the size beside its id.
/// A blob that is missing has no result.
fn read_blobs<T: Send>(
    scratch: &ScratchRepository<'_>,
    blobs: &[(Id, u64)],
    visit: impl Fn(usize, Option<&[u8]>) -> T + Sync,
) -> Outcome<Vec<Option<T>>> {
    let mut results = Vec::from_iter(blobs.iter().map(|_| None));
    if blobs.is_empty() {
        return Ok(results);
    }
    let sizes = scratch.run(
        &["cat-file", "--buffer", "--batch-check=%(objectsize)"],
        lines(blobs.iter().map(|(id, _)| id)),
    )?;
    let mut small = Vec::new();
    let mut total = 0;
    for (position, size) in String::from_utf8_lossy(&sizes).lines().enumerate().take(blobs.len()) {
        match size.parse::<u64>() {
            Ok(size) if size <= blobs[position].1 => {
                total += size;
                small.push((total / BATCH_SIZE, position));
            }
            Ok(_) => results[position] = Some(visit(position, None)),
            Err(_) => {}
        }
    }
    let read = |batch: &[(u64, usize)]| {
        let ids = lines(batch.iter().map(|(_, position)| &blobs[*position].0));
        let output = scratch.run(&["cat-file", "--buffer", "--batch=%(objectsize)"], ids)?;
        let mut rest = &output[..];
        let visited = batch
            .iter()
            .map(|&(_, position)| Some((position, visit(position, Some(next_object(&mut rest)?)))));
        visited.collect::<Option<Vec<_>>>().ok_or_else(|| Failure::unexpected("cat-file"))
    };
    let batches: Outcome<Vec<_>> = small.par_chunk_by(|one, next| one.0 == next.0).map(read).collect();
    for (position, result) in batches?.into_iter().flatten() {
        results[position] = Some(result);
    }
    Ok(results)
}
