//! Writes SquashFS 4.0, which every distribution's kernel reads, and Firecracker's own too.
//!
//! Nothing is compressed: the host caches the disk once, and no guest spends time inflating it.

use std::collections::HashMap;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::image::layer::invalid_archive;

const BLOCK_LOG: u16 = 17;
const BLOCK: u64 = 1 << BLOCK_LOG;
const SUPERBLOCK: usize = 96;
/// Tables are cut into metadata blocks of this size, each behind a header of two bytes.
const METADATA_BLOCK: usize = 8192;
const NONE: u32 = u32::MAX;

#[derive(Debug)]
pub struct Node {
    pub body: Body,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: u32,
}

#[derive(Debug, PartialEq)]
pub enum Body {
    Folder,
    File { start: u64, size: u64 },
    Symlink(PathBuf),
}

impl Node {
    /// A folder that no archive describes.
    pub const FOLDER: Self = Self { body: Body::Folder, mode: 0o755, owner: (0, 0), modified: 0 };
}

/// Appends numbers, each in its own width.
macro_rules! put {
    ($bytes:expr, $($number:expr),+ $(,)?) => {{ $($bytes.extend($number.to_le_bytes());)+ }};
}

fn fit<T: TryFrom<U>, U>(number: U) -> io::Result<T> {
    T::try_from(number).map_err(|_| invalid_archive("it has more owners or files than a root image can hold"))
}

pub struct Writer<W> {
    out: W,
    position: u64,
}

impl<W: Write + Seek> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&[0; SUPERBLOCK]).map(|()| Self { out, position: SUPERBLOCK as u64 })
    }

    pub fn add_content(&mut self, content: &mut dyn Read) -> io::Result<Body> {
        let start = self.position;
        let size = io::copy(content, &mut self.out)?;
        self.position += size;
        Ok(Body::File { start, size })
    }

    /// Writes the tables and the superblock. `paths` pairs each path with its node, is sorted, and begins with the
    /// root.
    pub fn finish(mut self, nodes: &[Node], paths: &[(&Path, usize)]) -> io::Result<()> {
        let Tables { inodes, listings, ids, places, .. } = Tables::of(nodes, paths)?;
        let inode_table = self.add_table(&inodes)?;
        let listing_table = self.add_table(&listings)?;
        let id_bytes = Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes()));
        let id_table = self.add_table(&id_bytes)?;
        let id_index = self.position;
        for block in 0..id_bytes.len().div_ceil(METADATA_BLOCK) {
            self.add_bytes(&(id_table + (block * (METADATA_BLOCK + 2)) as u64).to_le_bytes())?;
        }
        let used = self.position;
        self.add_bytes(&vec![0; fit(used.next_multiple_of(4096) - used)?])?;

        const GZIP: u16 = 1;
        const PLAIN_AND_WITHOUT_FRAGMENTS_OR_XATTRS: u16 = 0x0a1b;
        let mut head = b"hsqs".to_vec();
        let (block, offset) = locate(places[&paths[0].1])?;
        put!(head, fit::<u32, _>(nodes.len())?, 0u32, 1u32 << BLOCK_LOG, 0u32, GZIP, BLOCK_LOG);
        put!(head, PLAIN_AND_WITHOUT_FRAGMENTS_OR_XATTRS, fit::<u16, _>(ids.len())?, 4u16, 0u16);
        put!(head, u64::from(block) << 16 | u64::from(offset), used, id_index, u64::MAX);
        put!(head, inode_table, listing_table, id_table, u64::MAX);
        self.out.rewind()?;
        self.out.write_all(&head).and_then(|()| self.out.flush())
    }

    fn add_bytes(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.add_content(&mut bytes).map(drop)
    }

    /// Appends a table, and returns where it starts.
    fn add_table(&mut self, table: &[u8]) -> io::Result<u64> {
        const PLAIN: u16 = 1 << 15;
        let start = self.position;
        for block in table.chunks(METADATA_BLOCK) {
            self.add_bytes(&[&(fit::<u16, _>(block.len())? | PLAIN).to_le_bytes(), block].concat())?;
        }
        Ok(start)
    }
}

/// For a position in a table, returns where its metadata block starts on disk, and its offset in that block.
fn locate(place: usize) -> io::Result<(u32, u16)> {
    Ok((fit(place / METADATA_BLOCK * (METADATA_BLOCK + 2))?, fit(place % METADATA_BLOCK)?))
}

/// Returns a node's inode number.
fn number(node: usize) -> io::Result<u32> {
    fit(node + 1)
}

#[derive(Default)]
struct Tables<'a> {
    nodes: &'a [Node],
    inodes: Vec<u8>,
    listings: Vec<u8>,
    ids: Vec<u32>,
    /// Where each node's inode is in its table.
    places: HashMap<usize, usize>,
}

impl<'a> Tables<'a> {
    fn of(nodes: &'a [Node], paths: &[(&Path, usize)]) -> io::Result<Self> {
        let mut tables = Self { nodes, ..Self::default() };
        let mut links = vec![0u32; nodes.len()];
        for &(_, node) in paths {
            links[node] += 1;
        }
        let mut children: HashMap<&Path, Vec<(&[u8], usize)>> = HashMap::new();
        // The paths are taken backwards, because a folder's listing says where its children's inodes are.
        for &(path, node) in paths.iter().rev() {
            if !tables.places.contains_key(&node) {
                let parent = path
                    .parent()
                    .and_then(|parent| paths.binary_search_by_key(&parent, |found| found.0).ok());
                let parent = parent.map_or(nodes.len(), |place| paths[place].1);
                tables.add_inode(node, links[node], parent, children.remove(path).unwrap_or_default())?;
            }
            if let Some((parent, name)) = path.parent().zip(path.file_name()) {
                children.entry(parent).or_default().push((name.as_bytes(), node));
            }
        }
        Ok(tables)
    }

    fn add_inode(
        &mut self,
        node: usize,
        links: u32,
        parent: usize,
        children: Vec<(&[u8], usize)>,
    ) -> io::Result<()> {
        const LONG_FOLDER: u16 = 8;
        const LONG_FILE: u16 = 9;
        const SYMLINK: u16 = 3;
        const PLAIN: u32 = 1 << 24;
        let Node { body, mode, owner, modified } = &self.nodes[node];
        let mut rest = Vec::new();
        let kind = match body {
            Body::Folder => {
                let folders =
                    children.iter().filter(|(_, child)| self.nodes[*child].body == Body::Folder).count();
                let (block, offset) = locate(self.listings.len())?;
                let start = self.listings.len();
                self.add_listing(children)?;
                // The three extra bytes stand for `.` and `..`.
                let size: u32 = fit(self.listings.len() - start + 3)?;
                put!(rest, fit::<u32, _>(2 + folders)?, size, block, number(parent)?, 0u16, offset, NONE);
                LONG_FOLDER
            }
            Body::File { start, size } => {
                put!(rest, start, size, 0u64, links, NONE, 0u32, NONE);
                for done in (0..*size).step_by(1 << BLOCK_LOG) {
                    put!(rest, fit::<u32, _>(BLOCK.min(size - done))? | PLAIN);
                }
                LONG_FILE
            }
            Body::Symlink(target) => {
                put!(rest, links, fit::<u32, _>(target.as_os_str().len())?);
                rest.extend(target.as_os_str().as_bytes());
                SYMLINK
            }
        };
        let user = self.id(owner.0)?;
        let group = self.id(owner.1)?;
        self.places.insert(node, self.inodes.len());
        put!(self.inodes, kind, fit::<u16, _>(*mode)?, user, group, modified, number(node)?);
        self.inodes.extend(rest);
        Ok(())
    }

    fn id(&mut self, id: u32) -> io::Result<u16> {
        let index = self.ids.iter().position(|&known| known == id).unwrap_or(self.ids.len());
        self.ids.extend((index == self.ids.len()).then_some(id));
        fit(index)
    }

    /// Appends a folder's listing. A run of entries shares a header, which has the block that holds their inodes and an
    /// inode number near theirs.
    fn add_listing(&mut self, mut children: Vec<(&[u8], usize)>) -> io::Result<()> {
        const NEAR: usize = 1 << 15;
        children.sort();
        let run_of = |(_, node): &(&[u8], usize)| (self.places[node] / METADATA_BLOCK, node / NEAR);
        for run in children.chunk_by(|a, b| run_of(a) == run_of(b)).flat_map(|run| run.chunks(256)) {
            let first = run[0].1 / NEAR * NEAR;
            put!(
                self.listings,
                fit::<u32, _>(run.len() - 1)?,
                locate(self.places[&run[0].1])?.0,
                number(first)?
            );
            for &(name, node) in run {
                let kind: u16 = match self.nodes[node].body {
                    Body::Folder => 1,
                    Body::File { .. } => 2,
                    Body::Symlink(_) => 3,
                };
                let length = u8::try_from(name.len())
                    .map_err(|_| invalid_archive("a name in it is over 255 bytes"))?;
                put!(
                    self.listings,
                    locate(self.places[&node])?.1,
                    fit::<i16, _>(node - first)?,
                    kind,
                    u16::from(length - 1)
                );
                self.listings.extend(name);
            }
        }
        Ok(())
    }
}
