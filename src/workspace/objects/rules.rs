//! Which blobs are withheld: each that has been, in any commit, stash or index, a file that stays out of the copy.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::graph::{Entry, Paths, Reached};
use super::id::Id;
use super::{LFS_OBJECTS, lines};
use crate::policy::secrets;
use crate::workspace::filter::UserFilter;
use crate::workspace::git::{self, MAX_COMMITTED, Repository};
use crate::workspace::scan::{Scanned, Skip};
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository, next_object};
use crate::workspace::{Tree, View, dependencies};

/// A key under an ordinary name is looked for in files up to this size that have had at most this many versions.
const MAX_KEY_SIZE: u64 = 16 << 10;
const MAX_KEY_VERSIONS: usize = 4;
/// No key is looked for in the old versions of such files, which are most of a history.
#[rustfmt::skip]
const SOURCE_EXTENSIONS: [&str; 24] = [
    "c", "cc", "cpp", "cs", "css", "go", "h", "html", "java", "js", "jsx", "kt", "md", "php", "png", "py", "rb", "rs",
    "rst", "scala", "svg", "swift", "ts", "tsx",
];
/// How many bytes of blobs one process reads.
const BATCH_SIZE: u64 = 16 << 20;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A view's rules, for the paths in the history of one repository.
pub struct Rules<'a> {
    pub view: &'a View,
    pub repository: &'a Repository,
    filter: &'a UserFilter,
    /// Where that history's paths start, from the top of the view.
    top: &'a Path,
}

/// What a path alone says of its versions.
enum Class {
    /// No version goes in, because this file or folder stays out.
    Out(PathBuf),
    /// The user has named it in `workspace.include`.
    Named,
    Open {
        has_secret_name: bool,
        is_worth_reading: bool,
        is_ignored: bool,
        /// The host still has the file, though git now ignores it and no longer tracks it.
        is_untracked: bool,
    },
}

pub struct Verdict {
    pub withheld: BTreeSet<Id>,
    /// The files that have a withheld version.
    pub paths: BTreeSet<PathBuf>,
    /// The files and folders that no checkout should write.
    pub absent: BTreeSet<PathBuf>,
}

impl<'a> Rules<'a> {
    pub fn new(view: &'a View, filter: &'a UserFilter, repository: &'a Repository, top: &'a Path) -> Self {
        Self { view, repository, filter, top }
    }

    fn host_path(&self, path: &Path) -> PathBuf {
        self.view.source.folder.join(self.top).join(path)
    }

    fn goes_in(&self, path: &Path) -> bool {
        self.view.tree().leaf(&self.top.join(path)).is_some()
    }

    /// The innermost folder of the view on the way to a path.
    fn nearest(&self, path: &Path) -> &Scanned {
        let mut folder = &*self.view.top;
        for name in self.top.iter().chain(path) {
            let Some(inner) = folder.folders.get(name) else { break };
            folder = inner;
        }
        folder
    }

    fn class(&self, path: &Path) -> Class {
        let (nearest, file) = (self.nearest(path), self.host_path(path));
        let mut is_ignored = nearest.is_ignored;
        let mut is_untracked = false;
        let mut folder = Some(self.nearest("".as_ref()));
        let (mut part, mut host) = (PathBuf::new(), self.host_path("".as_ref()));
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
                return Class::Out(part);
            } else if skip == Some(&Skip::Ignored) && file.is_file() {
                is_untracked = true;
            }
            is_ignored = is_ignored || nearest.scope.ignores(&host, is_folder);
        }
        // Even if the user has named an encrypted file, its plain text must not pass for a change to commit.
        if nearest.scope.encrypting_filter(&file).is_some() {
            Class::Out(path.into())
        } else if self.filter.names(&file, false) {
            Class::Named
        } else {
            Class::Open {
                has_secret_name: secrets::has_secret_name(path, false),
                is_worth_reading: secrets::is_worth_reading(&file),
                is_ignored: is_ignored && !self.goes_in(path),
                is_untracked,
            }
        }
    }

    fn classes(&self, paths: &Paths) -> Vec<Class> {
        let mut classes: Vec<_> =
            (0..paths.count()).into_par_iter().map(|number| self.class(paths.get(number))).collect();
        // To untrack and ignore a file is the usual way to take it back. A dependency goes in all the same.
        let dependencies = LazyCell::new(|| HashSet::<PathBuf>::from_iter(dependencies::paths(self.view)));
        for (number, class) in classes.iter_mut().enumerate() {
            let path = paths.get(number);
            if matches!(class, Class::Open { is_untracked: true, .. })
                && !self.top.join(path).ancestors().any(|above| dependencies.contains(above))
            {
                *class = Class::Out(path.into());
            }
        }
        classes
    }

    /// `known` keeps, from one copy to the next, whether each blob that was read is a secret.
    pub(super) fn judge(
        &self,
        scratch: &ScratchRepository<'_>,
        paths: &Paths,
        reached: &Reached,
        known: &mut HashMap<(Entry, bool), bool>,
    ) -> Outcome<Verdict> {
        let mut versions = vec![0; paths.count()];
        reached.entries().for_each(|entry| versions[entry.path] += 1);
        let classes = self.classes(paths);

        let out = self.entries_that_stay_out(scratch, paths, reached, &classes, &versions, known)?;
        let mut withheld = BTreeSet::from_iter(out.iter().map(|entry| entry.id));
        withheld.extend(self.ids_of_secrets(scratch)?.into_iter().filter(|id| reached.objects.contains(id)));
        // What a file that goes in has too is no secret from the sandbox.
        let shared = reached
            .indexed
            .iter()
            .filter(|entry| !out.contains(entry) && self.goes_in(paths.get(entry.path)));
        shared.map(|entry| entry.id).chain(Id::empty_blobs()).for_each(|id| _ = withheld.remove(&id));

        let mut verdict = Verdict { withheld, paths: BTreeSet::new(), absent: BTreeSet::new() };
        for entry in
            reached.entries().filter(|entry| out.contains(entry) || verdict.withheld.contains(&entry.id))
        {
            let path = paths.get(entry.path);
            verdict.paths.insert(path.into());
            versions[entry.path] -= 1;
        }
        // What `versions` now counts goes in.
        for entry in reached.committed.iter().chain(&reached.indexed) {
            let path = || paths.get(entry.path);
            match &classes[entry.path] {
                Class::Out(part) => _ = verdict.absent.insert(part.clone()),
                _ if versions[entry.path] == 0 && !self.goes_in(path()) => {
                    _ = verdict.absent.insert(path().into())
                }
                _ => {}
            }
        }
        Ok(verdict)
    }

    /// Goes by each entry's path, and reads its blob only if that leaves a doubt. `classes` and `versions` are by path.
    fn entries_that_stay_out(
        &self,
        scratch: &ScratchRepository<'_>,
        paths: &Paths,
        reached: &Reached,
        classes: &[Class],
        versions: &[usize],
        known: &mut HashMap<(Entry, bool), bool>,
    ) -> Outcome<HashSet<Entry>> {
        let mut out = HashSet::<Entry>::from_iter(reached.converted.iter().copied());
        let mut doubtful = Vec::new();
        let committed = reached.committed.iter().map(|entry| (*entry, true));
        for (entry, is_committed) in committed.chain(reached.uncommitted.iter().map(|entry| (*entry, false)))
        {
            let path = paths.get(entry.path);
            match classes[entry.path] {
                Class::Named => {}
                Class::Out(_) => _ = out.insert(entry),
                Class::Open { has_secret_name, is_ignored, .. }
                    if !is_committed
                        && (has_secret_name || is_ignored && !reached.indexed.contains(&entry)) =>
                {
                    out.insert(entry);
                }
                Class::Open { has_secret_name, is_worth_reading, .. } => {
                    let is_source = || {
                        path.extension()
                            .is_some_and(|found| SOURCE_EXTENSIONS.iter().any(|source| found == *source))
                    };
                    let is_scanned = || reached.indexed.contains(&entry) && self.goes_in(path);
                    if has_secret_name || is_worth_reading {
                        doubtful.push(((entry, is_committed), MAX_COMMITTED));
                    } else if !is_committed
                        || versions[entry.path] <= MAX_KEY_VERSIONS && !is_source() && !is_scanned()
                    {
                        doubtful.push(((entry, is_committed), MAX_KEY_SIZE));
                    }
                }
            }
        }
        let unread = Vec::from_iter(doubtful.iter().filter(|(key, _)| !known.contains_key(key)));
        let questions = Vec::from_iter(unread.iter().map(|((entry, _), most)| (entry.id, *most)));
        let answers = read_blobs(scratch, &questions, |position, content| {
            let (entry, is_committed) = unread[position].0;
            self.is_secret(paths.get(entry.path), content, is_committed)
        })?;
        known.extend(unread.iter().zip(answers).filter_map(|((key, _), answer)| Some((*key, answer?))));
        let has_secret_name =
            |entry: &Entry| matches!(classes[entry.path], Class::Open { has_secret_name: true, .. });
        let secret = doubtful
            .iter()
            .filter(|(key, _)| known.get(key).copied().unwrap_or_else(|| has_secret_name(&key.0)));
        out.extend(secret.map(|((entry, _), _)| *entry));
        Ok(out)
    }

    /// The ids that the host's secrets would have as blobs. Any of them may have been committed under another name.
    fn ids_of_secrets(&self, scratch: &ScratchRepository<'_>) -> Outcome<Vec<Id>> {
        let files = self.view.left_out_secrets().into_iter().map(|path| self.view.source.folder.join(path));
        let mut names = Vec::new();
        for content in files.filter_map(|file| git::read_small(&file).ok()) {
            names.push(names.len().to_string());
            std::fs::write(scratch.work_tree().join(&names[names.len() - 1]), content)?;
        }
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let ids = scratch.run_on_lines(&["hash-object", "--no-filters", "--stdin-paths"], names)?;
        Ok(ids.iter().filter_map(Id::parse).collect())
    }

    /// `content` is `None` for a blob that is too large to read.
    fn is_secret(&self, path: &Path, content: Option<&[u8]>, is_committed: bool) -> bool {
        let host = self.host_path(path);
        let has_secret_name = secrets::has_secret_name(path, false);
        let Some(content) = content.filter(|content| !content.starts_with(LFS_POINTER)) else {
            return has_secret_name;
        };
        let from_top = host.strip_prefix(&self.repository.top).unwrap_or(path);
        (has_secret_name || secrets::has_secret_content(&host, content))
            && !(is_committed && secrets::is_meant_for_all(from_top, content))
    }

    /// The hashes of the Git LFS files whose pointers go in.
    pub(super) fn lfs_objects(
        &self,
        scratch: &ScratchRepository<'_>,
        git_folder: &Tree,
        paths: &Paths,
        reached: &Reached,
        verdict: &Verdict,
    ) -> Outcome<HashSet<String>> {
        const MAX_POINTER: u64 = 1024;
        if git_folder.get(LFS_OBJECTS.as_ref()).is_none() {
            return Ok(HashSet::default());
        }
        let has_filter = |path| self.nearest(path).scope.filter(&self.host_path(path)) == Some("lfs");
        let is_pointer = Vec::from_iter((0..paths.count()).map(|number| has_filter(paths.get(number))));
        let pointers =
            reached.entries().filter(|entry| is_pointer[entry.path] && !verdict.withheld.contains(&entry.id));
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
        Ok(hashes.into_iter().flatten().flatten().collect())
    }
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
    batches?.into_iter().flatten().for_each(|(position, result)| results[position] = Some(result));
    Ok(results)
}
