//! Packs that hold exactly the allowed objects. A pack that holds nothing else is used as it is.

use std::io::Read;
use std::path::Path;

use foldhash::HashSet;

use super::git_folder::{PACKS, file};
use super::id::{Id, lines};
use crate::workspace::git::{self, Repository};
use crate::workspace::host_file::OpenedFile;
use crate::workspace::scratch_repository::{GitEnvironment, Outcome, ScratchRepository};
use crate::workspace::{Leaf, Tree, host};

/// Each change adds a pack. Beyond this many, the small ones are packed afresh.
const MAX_PACKS: usize = 32;
/// An index of version 2 begins so. Then come 256 counts, of which the last is that of all its ids, and the ids.
const INDEX_HEADER: &[u8] = b"\xfftOc\0\0\0\x02";

pub struct Packs {
    allowed: HashSet<Id>,
    /// The allowed objects that `files` lacks.
    needed: HashSet<Id>,
    /// The files for `objects/pack`.
    files: Tree,
}

impl Packs {
    pub fn new(allowed: HashSet<Id>) -> Self {
        Self { needed: allowed.clone(), allowed, files: Tree::default() }
    }

    /// Returns a pack's ids if all are allowed and some are needed. The hash in its name gives their length.
    fn usable(&self, name: &Path, index: &[u8]) -> Option<Vec<Id>> {
        let length =
            name.file_stem()?.to_str()?.strip_prefix("pack-").filter(|hash| Id::parse(hash).is_some())?.len()
                / 2;
        let ids = ids_in_index(index, length)?.map(|id| self.allowed.contains(&id).then_some(id));
        let ids: Vec<_> = ids.collect::<Option<_>>()?;
        ids.iter().any(|id| self.needed.contains(id)).then_some(ids)
    }

    fn add(&mut self, name: &Path, index: Leaf, pack: Leaf, ids: &[Id]) {
        self.files.set_leaf(name, Some(index));
        self.files.set_leaf(&name.with_extension("pack"), Some(pack));
        for id in ids {
            self.needed.remove(id);
        }
    }

    /// Reuses the usable packs of `known`, which is an `objects/pack` folder that the daemon holds.
    pub fn reuse(&mut self, known: &Tree) -> Outcome<()> {
        let names = Vec::from_iter(known.nodes.keys().map(Path::new).filter(|name| is_index(name)));
        for name in &names {
            let Some((index, pack)) = known.leaf(name).zip(known.leaf(&name.with_extension("pack"))) else {
                continue;
            };
            if names.len() <= MAX_PACKS || pack.content.size() >= git::KEEP_OPEN_SIZE {
                let mut content = Vec::new();
                index.content.write_to(&mut content)?;
                if let Some(ids) = self.usable(name, &content) {
                    self.add(name, index.clone(), pack.clone(), &ids);
                }
            }
        }
        Ok(())
    }

    /// Reuses the host's usable packs. A pack that cannot be opened is passed over, since git may be replacing it.
    pub fn reuse_from_host(
        &mut self,
        repository: &Repository,
        environment: GitEnvironment<'_>,
    ) -> Outcome<()> {
        let Ok(folder) = host::open(&repository.shared.join(PACKS)) else { return Ok(()) };
        for (name, _) in host::children(&folder).unwrap_or_default() {
            let name = Path::new(&name);
            if !is_index(name) || self.files.leaf(name).is_some() {
                continue;
            }
            let open = |extension| OpenedFile::new(&folder, name.with_extension(extension));
            let (Ok(index), Ok(pack), Ok(OpenedFile { mut file, mut start, .. })) =
                (open("idx"), open("pack"), open("idx"))
            else {
                continue;
            };
            file.read_to_end(&mut start)?;
            if let Some(ids) = self.usable(name, &start) {
                self.add(name, environment.keep(index)?, environment.keep(pack)?, &ids);
            }
        }
        Ok(())
    }

    /// Packs the rest. Only a partial clone may lack any of it.
    pub fn finish(mut self, scratch: &ScratchRepository<'_>, is_partial: bool) -> Outcome<Tree> {
        let mut needed = lines(&self.needed);
        if is_partial {
            let answers = scratch.run(&["cat-file", "--buffer", "--batch-check=%(objectname)"], needed)?;
            needed = lines(&Vec::from_iter(answers.split(|&byte| byte == b'\n').filter_map(Id::parse)));
        }
        if !needed.is_empty() {
            // Git keeps the deltas that it has, except those on an object that stays out, and looks for no new ones.
            for (name, node) in &scratch.pack_with(&["--window=0", "--compression=1"], needed)?.nodes {
                self.files.set(name.as_ref(), Some(node.clone()));
            }
        }
        Ok(self.files)
    }
}

/// Returns the ids in a pack's index, each of which has `length` bytes.
pub fn ids_in_index(index: &[u8], length: usize) -> Option<impl Iterator<Item = Id>> {
    let (counts, rest) = index.strip_prefix(INDEX_HEADER)?.split_at_checked(1024)?;
    let count = usize::try_from(u32::from_be_bytes(*counts.last_chunk()?)).ok()?;
    Some(rest.get(..count * length)?.chunks(length).filter_map(Id::from_bytes))
}

fn is_index(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "idx")
}

/// Marks each pack as a promisor pack. Git accepts that an object is missing only if a pack with such a mark names it.
pub fn mark_as_promisor_packs(packs: &mut Tree) {
    for name in packs.clone().nodes.keys().map(Path::new).filter(|name| is_index(name)) {
        packs.set_leaf(&name.with_extension("promisor"), Some(file("")));
    }
}
