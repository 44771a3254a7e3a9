//! Plans edits against the host folder as it is now, or finds their conflicts. Nothing is written.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, FileType, MetadataExt};

use crate::api::{Conflict, Error, Result};
use crate::workspace::host_file::{self, FileReader, OpenedFile};
use crate::workspace::names::{self, folded};
use crate::workspace::{BlobWriter, Differences, Edit, Leaf, git, host, is_same, merge};

/// Returns the differences to apply, or the conflicts. A folder in `gone` is removed only if that leaves it empty. A
/// file that `is_private` is never merged, since whether a merge works would tell what it holds.
pub fn plan(
    folder: &Path,
    wanted: &Differences,
    is_private: &dyn Fn(&Path) -> bool,
    writer: BlobWriter,
) -> Result<std::result::Result<Differences, Vec<Conflict>>> {
    let top = host::open(folder).map_err(|error| {
        Error::not_found(format!("cannot open {}: {error}. Tell the user", folder.display()))
    })?;
    let mut planner = Planner {
        folder,
        top,
        is_private,
        reader: FileReader::new(writer, u64::MAX),
        listings: HashMap::new(),
        removed: HashSet::new(),
        reserved: HashMap::new(),
        plan: Differences::default(),
    };
    let mut conflicts = Vec::new();
    let mut edits = Vec::from_iter(&wanted.edits);
    let mut attempt = |path: &Path, outcome| match outcome {
        Err(PlanError::Fatal(error)) => Err(error),
        Err(PlanError::Conflict(reason)) => {
            conflicts.push(Conflict { path: path.to_string_lossy().into(), reason });
            Ok(())
        }
        Ok(()) => Ok(()),
    };
    // Deletions come first, since they make room.
    let additions = Vec::from_iter(edits.extract_if(.., |edit| edit.new.is_some()));
    edits.into_iter().try_for_each(|edit| attempt(&edit.path, planner.edit(edit)))?;
    wanted.gone.iter().rev().try_for_each(|(path, _)| attempt(path, planner.remove_if_empty(path)))?;
    planner.plan.gone.reverse();
    wanted.made.iter().try_for_each(|(path, mode)| attempt(path, planner.make_folder(path, *mode)))?;
    additions.into_iter().try_for_each(|edit| attempt(&edit.path, planner.edit(edit)))?;
    Ok(if conflicts.is_empty() { Ok(planner.plan) } else { Err(conflicts) })
}

enum PlanError {
    Conflict(String),
    Fatal(Error),
}

impl From<io::Error> for PlanError {
    fn from(error: io::Error) -> Self {
        Self::Conflict(format!("it cannot be read on the host: {error}"))
    }
}

type Outcome<T> = std::result::Result<T, PlanError>;

fn conflict<T>(reason: impl ToString) -> Outcome<T> {
    Err(PlanError::Conflict(reason.to_string()))
}

struct Planner<'a> {
    folder: &'a Path,
    top: Dir,
    is_private: &'a dyn Fn(&Path) -> bool,
    reader: FileReader,
    /// Each folder's exact names, which a lookup would not reveal on a file system that ignores case.
    listings: HashMap<PathBuf, BTreeMap<OsString, FileType>>,
    removed: HashSet<PathBuf>,
    /// For each folder that gains a name: all that it will have, by their folded form.
    reserved: HashMap<PathBuf, HashMap<String, OsString>>,
    plan: Differences,
}

impl Planner<'_> {
    /// Lists a folder. The listing is empty unless the host has a real folder there that stays.
    fn listing(&mut self, folder: &Path) -> io::Result<&BTreeMap<OsString, FileType>> {
        if !self.listings.contains_key(folder) {
            let is_folder = folder.parent().is_none() || self.kind(folder)?.is_some_and(|kind| kind.is_dir());
            let children =
                if is_folder { host::children(&host::descend(&self.top, folder)?)? } else { Vec::new() };
            self.listings.insert(folder.into(), children.into_iter().collect());
        }
        Ok(&self.listings[folder])
    }

    fn kind(&mut self, path: &Path) -> io::Result<Option<FileType>> {
        let Some((folder, name)) =
            path.parent().zip(path.file_name()).filter(|_| !self.removed.contains(path))
        else {
            return Ok(None);
        };
        Ok(self.listing(folder)?.get(name).copied())
    }

    fn edit(&mut self, Edit { path, old, new }: &Edit) -> Outcome<()> {
        let is_private = (self.is_private)(path);
        if names::reaches_git(path)
            || is_private && path.ancestors().any(|above| git::is_git_folder(&self.folder.join(above)))
        {
            return conflict("it lies in a git folder");
        }
        let present = match self.kind(path)? {
            Some(kind) if kind.is_dir() && new.is_some() => return conflict("the host has a folder there"),
            Some(kind) if !kind.is_dir() => Some(self.read(path)?),
            _ => None,
        };
        if is_private && present.is_some() && !is_same(present.as_ref(), old.as_ref()) {
            return conflict("the host has a file there that is kept from sandboxes");
        }
        let Some(merged) = merge(old.as_ref(), present.as_ref(), new.as_ref()).map_err(PlanError::Fatal)?
        else {
            return conflict(match (old, &present, new) {
                (None, ..) => "the host has another file there",
                (_, None, _) => "it was deleted on the host",
                (.., None) => "it was changed on the host, and would be deleted",
                _ => "it was changed on the host too, in a way that cannot be merged",
            });
        };
        if is_same(present.as_ref(), merged.as_ref()) {
            return Ok(());
        }
        match &merged {
            None => drop(self.removed.insert(path.clone())),
            Some(leaf) if leaf.is_link && self.leads_outside(path, leaf)? => {
                return conflict("it would lead outside, through a link of the host's");
            }
            Some(_) if present.is_none() => self.reserve(path)?,
            Some(_) => {}
        }
        self.plan.edits.push(Edit { path: path.clone(), old: present, new: merged });
        Ok(())
    }

    fn read(&self, path: &Path) -> Outcome<Leaf> {
        let (folder, name) = host::parent(&self.top, path)?;
        if folder.symlink_metadata(name)?.is_symlink() {
            return Ok(host_file::read_link(&folder, name)?);
        }
        Ok(self.reader.file(OpenedFile::new(&folder, name)?).map_err(PlanError::Fatal)??)
    }

    /// Returns whether a link leads outside through the host's links. A link that plainly leads outside is refused
    /// earlier, unless it is the user's own, put back by an undo.
    fn leads_outside(&self, link: &Path, leaf: &Leaf) -> Outcome<bool> {
        let place = names::destination(link, &leaf.target().map_err(PlanError::Fatal)?);
        let real = place
            .and_then(|place| place.ancestors().find_map(|part| self.folder.join(part).canonicalize().ok()));
        Ok(real.is_some_and(|real| real.strip_prefix(self.folder).map_or(true, names::reaches_git)))
    }

    fn remove_if_empty(&mut self, folder: &Path) -> Outcome<()> {
        if self.kind(folder)?.is_some_and(|kind| kind.is_dir()) {
            let inside = Vec::from_iter(self.listing(folder)?.keys().map(|name| folder.join(name)));
            if inside.iter().all(|path| self.removed.contains(path)) {
                self.plan
                    .gone
                    .push((folder.into(), host::descend(&self.top, folder)?.dir_metadata()?.mode() & 0o7777));
                self.removed.insert(folder.into());
            }
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &Path, mode: u32) -> Outcome<()> {
        let is_planned = || {
            path.parent().zip(path.file_name()).is_none_or(|(folder, name)| {
                self.reserved
                    .get(folder)
                    .is_some_and(|names| names.get(&folded(name)).is_some_and(|taken| taken == name))
            })
        };
        match (is_planned(), self.kind(path)?) {
            (_, Some(kind)) if kind.is_dir() => Ok(()),
            (_, Some(kind)) => conflict(format_args!(
                "the host has a {} at {}",
                if kind.is_symlink() { "link" } else { "file" },
                path.display()
            )),
            (true, None) => Ok(()),
            (false, None) => self.reserve(path).map(|()| self.plan.made.push((path.into(), mode))),
        }
    }

    /// Reserves a new name, and plans the folders above it.
    fn reserve(&mut self, path: &Path) -> Outcome<()> {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        self.make_folder(folder, 0o755)?;
        if !self.reserved.contains_key(folder) {
            let mut present = Vec::from_iter(self.listing(folder)?.keys().cloned());
            present.retain(|name| !self.removed.contains(&folder.join(name)));
            self.reserved
                .insert(folder.into(), present.into_iter().map(|name| (folded(&name), name)).collect());
        }
        match self
            .reserved
            .entry(folder.into())
            .or_default()
            .entry(folded(name))
            .or_insert_with(|| name.into())
        {
            taken if taken == name => Ok(()),
            taken => conflict(format_args!(
                "{} and {} differ only by case or accent, and some systems take them for one",
                name.display(),
                taken.display()
            )),
        }
    }
}
