//! Reads the objects of the user's repository and of a quarantine, and holds new objects until they are imported.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::commit::Commit;
use super::entry::{self, Folder};
use super::pack::{self, Kind, Quarantine};
use super::user_git::revisions;
use super::{Id, UserGit};
use crate::api::{Error, Result};
use crate::util::program::Program;
use crate::workspace::Blob;

/// The limits of one piece of work, such as a review of all of a sandbox's commits.
const TIMEOUT: Duration = Duration::from_mins(10);
const MAX_READ: u64 = 16 << 30;
/// The largest tree or commit. Of a blob, one byte more than this is read for a review or a merge.
const MAX_HELD: u64 = 16 << 20;
const MAX_CACHED: usize = 64 << 20;

pub fn id_of(git: &UserGit, kind: Kind, content: &Blob) -> Result<Id> {
    let mut hash = pack::hasher(git.is_sha256());
    hash.update(format!("{} {}\0", kind.name(), content.size()).as_bytes());
    content.chunks().try_for_each(|chunk| chunk.map(|chunk| hash.update(&chunk)))?;
    Id::from_bytes(hash.finish().as_ref()).ok_or_else(|| Error::internal("a hash has an unknown length"))
}

pub struct Objects<'a> {
    pub git: &'a UserGit,
    quarantine: Option<&'a Quarantine>,
    /// The `git cat-file` that the first read starts.
    reader: Option<(ChildStdin, BufReader<ChildStdout>, Program)>,
    read_bytes: u64,
    made: HashMap<Id, (Kind, Blob)>,
    trees: HashMap<Id, Arc<[u8]>>,
    pub(super) folders: HashMap<Id, Arc<Folder>>,
    cached_bytes: usize,
    pub(super) id_length: usize,
}

impl<'a> Objects<'a> {
    pub fn new(git: &'a UserGit, quarantine: Option<&'a Quarantine>) -> Self {
        Self {
            git,
            quarantine,
            reader: None,
            read_bytes: 0,
            made: HashMap::default(),
            trees: HashMap::default(),
            folders: HashMap::default(),
            cached_bytes: 0,
            id_length: if git.is_sha256() { 32 } else { 20 },
        }
    }

    /// Writes up to `limit` bytes of an object to `target`. Returns the object's size, or `None` if there is no such object.
    pub fn copy(&mut self, id: Id, kind: Kind, limit: u64, mut target: impl Write) -> Result<Option<u64>> {
        let failed =
            |error| Error::unavailable(format!("the host's git cannot read the object {id}: {error}"));
        if let Some((_, content)) = self.made.get(&id) {
            return content.write_to(target).map(|()| Some(content.size())).map_err(failed);
        }
        let (input, output, _) = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(start_reader(self.git, self.quarantine).map_err(failed)?),
        };
        let mut line = String::new();
        input
            .write_all(format!("{id}\n").as_bytes())
            .and_then(|()| output.read_line(&mut line))
            .map_err(failed)?;
        let (found, size) = match Vec::from_iter(line.split_ascii_whitespace())[..] {
            [_, "missing"] => return Ok(None),
            [_, found, size] => (found, size.parse::<u64>().map_err(Error::internal)?),
            _ => return Err(failed(io::Error::other("it has stopped"))),
        };
        self.read_bytes = self.read_bytes.saturating_add(size);
        if self.read_bytes > MAX_READ {
            self.reader = None;
            return Err(Error::limit(format!(
                "the versions of their files add up to over {} GiB",
                MAX_READ >> 30
            )));
        }
        let wanted = if found == kind.name() { size.min(limit) } else { 0 };
        let copied = io::copy(&mut output.take(wanted), &mut target).map_err(failed)?;
        let skipped = io::copy(&mut output.take(size - wanted + 1), &mut io::sink()).map_err(failed)?;
        if copied + skipped <= size {
            return Err(failed(io::Error::other("it has stopped")));
        }
        Ok((found == kind.name()).then_some(size))
    }

    fn read(&mut self, id: Id, kind: Kind) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match self.copy(id, kind, MAX_HELD, &mut bytes)? {
            Some(0..=MAX_HELD) => Ok(bytes),
            Some(_) => Err(Error::limit(format!("the {} {id} is over {} MiB", kind.name(), MAX_HELD >> 20))),
            None => Err(Error::invalid(format!("the user's repository lacks the {} {id}", kind.name()))),
        }
    }

    /// Returns a blob, which is cut if it is too large to be shown or merged. A partial clone may lack it.
    pub fn blob(&mut self, id: Id) -> Result<Option<Blob>> {
        let mut bytes = Vec::new();
        Ok(self.copy(id, Kind::Blob, MAX_HELD + 1, &mut bytes)?.map(|_| Blob::of(bytes)))
    }

    /// Does as [`Self::blob`], and returns `None` for a blob that would be cut.
    pub fn whole_blob(&mut self, id: Id) -> Result<Option<Blob>> {
        Ok(self.blob(id)?.filter(|blob| blob.size() <= MAX_HELD))
    }

    pub fn commit(&mut self, id: Id) -> Result<Commit> {
        let text = self.read(id, Kind::Commit)?;
        Commit::parse(id, text).ok_or_else(|| Error::invalid(format!("the commit {id} is malformed")))
    }

    pub fn tree(&mut self, id: Id) -> Result<Arc<[u8]>> {
        if let Some(tree) = self.trees.get(&id) {
            return Ok(tree.clone());
        }
        let tree = Arc::<[u8]>::from(self.read(id, Kind::Tree)?);
        self.cached_bytes += tree.len();
        if self.cached_bytes > MAX_CACHED {
            self.trees.clear();
            self.folders.clear();
            self.cached_bytes = tree.len();
        }
        self.trees.insert(id, tree.clone());
        Ok(tree)
    }

    pub fn make(&mut self, kind: Kind, content: Blob) -> Result<Id> {
        let id = id_of(self.git, kind, &content)?;
        self.keep(id, kind, content);
        Ok(id)
    }

    /// Does as [`Self::make`], where the id is known.
    pub fn keep(&mut self, id: Id, kind: Kind, content: Blob) {
        self.made.insert(id, (kind, content));
    }

    /// Puts all that `roots` reach into the user's repository, and nothing else. That has the commits in `known` already.
    pub fn import(&mut self, roots: Vec<Id>, known: &[Id]) -> Result<()> {
        let mut pending = roots;
        let mut made = Vec::new();
        let mut received = foldhash::HashSet::default();
        while let Some(id) = pending.pop() {
            let Some((kind, content)) = self.made.remove(&id) else {
                received.extend(self.quarantine.is_some_and(|held| held.ids.contains(&id)).then_some(id));
                continue;
            };
            if kind != Kind::Blob {
                let mut bytes = Vec::new();
                content.write_to(&mut bytes).map_err(Error::internal)?;
                if kind == Kind::Tree {
                    let entries = entry::entries(&bytes, self.id_length).map(|(_, entry)| entry);
                    pending.extend(entries.filter(|entry| !entry.is_submodule()).map(|entry| entry.id));
                } else if let Some(commit) = Commit::parse(id, bytes) {
                    pending.extend(commit.parents.into_iter().chain([commit.tree]));
                }
            }
            made.push((kind, content));
        }
        if let Some(quarantine) = self.quarantine.filter(|_| !received.is_empty()) {
            let trees = known.iter().map(|id| Ok(self.commit(*id)?.tree)).collect::<Result<Vec<_>>>()?;
            quarantine.import(self.git, &revisions(received, known.iter().copied().chain(trees)))?;
        }
        pack::import_made(self.git, &made)
    }
}

fn start_reader(
    git: &UserGit,
    quarantine: Option<&Quarantine>,
) -> io::Result<(ChildStdin, BufReader<ChildStdout>, Program)> {
    let mut command = quarantine.map_or_else(|| git.reader(), |quarantine| quarantine.command(git));
    let mut program = Program::spawn(command.args(["cat-file", "--batch"]).stdin(Stdio::piped()), TIMEOUT)?;
    let (input, output) = program.take_stdin().zip(program.take_stdout()).ok_or(io::ErrorKind::BrokenPipe)?;
    Ok((input, BufReader::with_capacity(64 << 10, output), program))
}
