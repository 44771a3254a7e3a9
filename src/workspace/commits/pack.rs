//! Packs: those that a sandbox has sent, and those that go into the user's repository.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::process::Command;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use foldhash::HashSet;
use tempfile::TempDir;

use super::{Id, UserGit};
use crate::api::{Error, Result};
use crate::workspace::Blob;
use crate::workspace::blob::storage_error;
use crate::workspace::diff::quote;
use crate::workspace::objects::ids_in_index;

/// The most objects in a sandbox's pack.
const MAX_OBJECTS: u32 = 2_000_000;
/// The most memory that git takes for one of them, so that a small delta cannot stand for an endless object.
const MAX_ALLOCATION: &str = "1g";

/// The numbers are those of a pack.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Tree => "tree",
            Self::Blob => "blob",
        }
    }
}

/// A sandbox's objects, checked and kept apart from the user's.
pub struct Quarantine {
    folder: TempDir,
    packs: usize,
    pub ids: HashSet<Id>,
}

impl Quarantine {
    pub fn new(git: &UserGit) -> Result<Self> {
        let make = || {
            let folder = tempfile::tempdir_in(&git.scratch)?;
            ["info", "pack"].iter().try_for_each(|name| fs::create_dir(folder.path().join(name)))?;
            let line = format!("{}\n", quote("", &git.repository.shared.join("objects")));
            fs::write(folder.path().join("info/alternates"), line).map(|()| folder)
        };
        Ok(Self { folder: make().map_err(storage_error)?, packs: 0, ids: HashSet::default() })
    }

    /// Returns a git command that sees these objects and the user's.
    pub fn command(&self, git: &UserGit) -> Command {
        let mut command = git.reader();
        command.env("GIT_OBJECT_DIRECTORY", self.folder.path()).env("GIT_ALLOC_LIMIT", MAX_ALLOCATION);
        command
    }

    /// Checks each object of a pack as `git fsck --strict` does, and adds it.
    pub fn add(&mut self, git: &UserGit, pack: &Blob) -> Result<()> {
        let start = pack.chunks().next().transpose()?.unwrap_or_default();
        match start.get(8..).and_then(<[u8]>::first_chunk).map(|count| u32::from_be_bytes(*count)) {
            Some(0) => return Ok(()),
            Some(1..=MAX_OBJECTS) => {}
            _ => return Err(Error::limit(format!("they are no pack of at most {MAX_OBJECTS} objects"))),
        }
        self.packs += 1;
        let path = self.folder.path().join(format!("pack/pack-{}.pack", self.packs));
        File::create(&path).and_then(|file| pack.write_to(file)).map_err(storage_error)?;
        let settings = ["-c", "core.fsync=none", "-c", "pack.writeReverseIndex=false"];
        let check = ["index-pack", "--fsck-objects", "--index-version=2"];
        let checked = git.run(self.command(git).args(settings).args(check).arg(&path), "");
        // Git only names a `.gitmodules` that it could not check.
        if checked.map_err(|error| Error::invalid(error.message))?.trim_ascii().contains(&b'\n') {
            return Err(Error::invalid("they name a .gitmodules that they do not hold"));
        }
        let index = fs::read(path.with_extension("idx")).map_err(storage_error)?;
        let ids = ids_in_index(&index, if git.is_sha256() { 32 } else { 20 });
        self.ids.extend(ids.ok_or_else(|| Error::internal("git wrote an unknown kind of index"))?);
        Ok(())
    }

    /// Copies what these lines for `git rev-list` select into the user's repository.
    pub fn import(&self, git: &UserGit, revisions: &str) -> Result<()> {
        let folder = tempfile::tempdir_in(&git.scratch).map_err(storage_error)?;
        let pack = ["pack-objects", "--quiet", "--revs", "--non-empty", "--delta-base-offset", "--window=0"];
        let mut command = self.command(git);
        command
            .args(["-c", "core.fsync=none"])
            .args(pack)
            .args(["--missing=allow-any", "--no-use-bitmap-index"]);
        let names = git.run(command.arg(folder.path().join("pack")), revisions)?;
        for name in String::from_utf8_lossy(&names).lines() {
            let file = File::open(folder.path().join(format!("pack-{name}.pack"))).map_err(storage_error)?;
            store(git, file, &[])?;
        }
        Ok(())
    }
}

pub fn hasher(is_sha256: bool) -> Context {
    Context::new(if is_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY })
}

struct Hashed<W>(W, Context);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.update(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Checks objects that the daemon has made from a sandbox's files, and puts them in the user's repository.
pub fn import_made(git: &UserGit, objects: &[(Kind, Blob)]) -> Result<()> {
    let write = || {
        let file = BufWriter::new(tempfile::tempfile_in(&git.scratch)?);
        let mut pack = Hashed(file, hasher(git.is_sha256()));
        let count = u32::try_from(objects.len()).map_err(io::Error::other)?;
        pack.write_all(&[*b"PACK", 2u32.to_be_bytes(), count.to_be_bytes()].concat())?;
        let mut deflated = ZlibEncoder::new(Vec::new(), Compression::fast());
        for (kind, content) in objects {
            pack.write_all(&entry_header(*kind, content.size()))?;
            for chunk in content.chunks() {
                deflated.write_all(&chunk.map_err(io::Error::other)?)?;
                pack.write_all(&std::mem::take(deflated.get_mut()))?;
            }
            pack.write_all(&deflated.reset(Vec::new())?)?;
        }
        let Hashed(mut file, hash) = pack;
        file.write_all(hash.finish().as_ref())?;
        let mut file = file.into_inner()?;
        file.rewind().map(|()| file)
    };
    if objects.is_empty() { Ok(()) } else { store(git, write().map_err(storage_error)?, &["--fsck-objects"]) }
}

/// An entry begins with its kind and its size, of which the first byte has four bits and each later byte seven.
fn entry_header(kind: Kind, size: u64) -> Vec<u8> {
    let mut header = vec![(kind as u8) << 4 | size.to_le_bytes()[0] & 15];
    let mut rest = size >> 4;
    while rest > 0 {
        header.iter_mut().for_each(|byte| *byte |= 0x80);
        header.push(rest.to_le_bytes()[0] & 0x7f);
        rest >>= 7;
    }
    header
}

fn store(git: &UserGit, pack: File, options: &[&str]) -> Result<()> {
    git.add_objects(git.writer().args(["index-pack", "--stdin"]).args(options).stdin(pack), "")
}
