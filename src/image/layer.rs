//! Reads a layer's tar archive. A caller can trust that each entry, and whatever the entry is a hard link to, lies
//! inside the layer, with no symbolic link on the way.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest as _, Sha256};
use tar::EntryType;

use crate::api::{Digest, abridged};

/// The most that one layer may come to, unpacked.
pub const MAX_BYTES: u64 = 32 << 30;
const MAX_ENTRIES: usize = 4 << 20;
const MAX_PATH: usize = 4095;
/// The most that may lie between two files' contents. The `tar` crate holds all of that in memory.
const MAX_HEADERS: u64 = 1 << 20;

pub struct Entry<'a> {
    /// The path is relative, and empty for the root.
    pub path: &'a Path,
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: u64,
    pub size: u64,
    pub content: &'a mut dyn Read,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    Folder,
    File,
    Symlink(PathBuf),
    HardLink(PathBuf),
    /// Deletes `path` from the layers below.
    Whiteout,
    /// Hides all that the layers below have in the folder `path`.
    Opaque,
    /// A device or a pipe.
    Special,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Returns the plain bytes of a stream. Its first bytes say how it is compressed, since media types are often wrong.
pub fn inflate<'a>(source: impl Read + 'a) -> io::Result<(Compression, Box<dyn Read + 'a>)> {
    let mut source = BufReader::with_capacity(256 << 10, source);
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => (Compression::Gzip, Box::new(flate2::bufread::MultiGzDecoder::new(source))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (Compression::Zstd, Box::new(zstd::Decoder::with_buffer(source)?)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => {
            return Err(invalid_archive(
                "it is compressed with xz or bzip2, and only gzip and zstd are read",
            ));
        }
        _ => (Compression::None, Box::new(source)),
    })
}

/// Returns an error that blames the archive itself, as opposed to the disk.
pub fn invalid_archive(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// Calls `visit` with each entry of a tar archive, and returns the digest of the archive's plain form.
pub fn walk(source: impl Read, mut visit: impl FnMut(Entry<'_>) -> io::Result<()>) -> io::Result<Digest> {
    let allowance = std::cell::Cell::new(MAX_HEADERS);
    let plain = BufReader::with_capacity(256 << 10, inflate(source)?.1);
    let mut archive = tar::Archive::new(LimitedHashingReader {
        plain,
        hash: Sha256::new(),
        total: 0,
        allowance: &allowance,
    });
    let mut links = HashSet::new();
    let mut unpacked = 0u64;
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry =
            entry.map_err(|error| invalid_archive(format!("it is not a whole tar archive ({error})")))?;
        unpacked = unpacked.saturating_add(entry.size());
        if count == MAX_ENTRIES || unpacked > MAX_BYTES {
            return Err(invalid_archive(format!(
                "it is over the limit of {MAX_ENTRIES} files or {} GiB",
                MAX_BYTES >> 30
            )));
        }
        allowance.set(entry.size() + MAX_HEADERS);
        if entry.header().entry_type() != EntryType::XGlobalHeader {
            let (path, kind) = classify(&entry, &links)?;
            if matches!(&kind, Kind::Symlink(_)) || matches!(&kind, Kind::HardLink(to) if links.contains(to))
            {
                links.insert(path.clone());
            }
            let mode = entry.header().mode().unwrap_or(0o644);
            let modified = entry.header().mtime().unwrap_or(0);
            let id = |id: io::Result<u64>| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
            let owner = (id(entry.header().uid()), id(entry.header().gid()));
            visit(Entry {
                path: &path,
                kind,
                mode,
                owner,
                modified,
                size: entry.size(),
                content: &mut entry,
            })?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
    let mut rest = archive.into_inner();
    allowance.set(MAX_BYTES);
    io::copy(&mut rest, &mut io::sink())?;
    Ok(Digest::from_sha256(rest.hash.finalize().into()))
}

fn classify(entry: &tar::Entry<'_, impl Read>, links: &HashSet<PathBuf>) -> io::Result<(PathBuf, Kind)> {
    let path = confine(&entry.path()?, links)?;
    let target = || {
        entry.link_name()?.ok_or_else(|| invalid_archive(format!("the link {} leads nowhere", shown(&path))))
    };
    let deleted = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".wh."));
    let kind = match (deleted, entry.header().entry_type()) {
        (Some(b".wh..opq"), _) => return Ok((path.parent().unwrap_or(&path).into(), Kind::Opaque)),
        (Some(b"" | b"." | b".."), _) => {
            return Err(invalid_archive(format!("{} deletes its own folder", shown(&path))));
        }
        (Some(name), _) => {
            return Ok((path.with_file_name(std::ffi::OsStr::from_bytes(name)), Kind::Whiteout));
        }
        (_, EntryType::Directory) => Kind::Folder,
        _ if path.as_os_str().is_empty() => return Err(invalid_archive("its root is not a folder")),
        (_, EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse) => Kind::File,
        (_, EntryType::Symlink) => Kind::Symlink(target()?.into()),
        (_, EntryType::Link) => Kind::HardLink(confine(&target()?, links)?),
        _ => Kind::Special,
    };
    Ok((path, kind))
}

/// Returns the path relative to the layer, or fails if it could leave the layer. A leading `/` means the layer's root,
/// as it does to every unpacker.
fn confine(path: &Path, links: &HashSet<PathBuf>) -> io::Result<PathBuf> {
    if path.as_os_str().len() > MAX_PATH {
        return Err(invalid_archive(format!("the path {} is over {MAX_PATH} bytes", shown(path))));
    }
    let mut inside = PathBuf::new();
    for part in path.components() {
        match part {
            Component::RootDir | Component::CurDir => {}
            Component::Normal(_) if links.contains(&inside) => {
                return Err(invalid_archive(format!(
                    "{} leads through the symbolic link {}",
                    shown(path),
                    shown(&inside)
                )));
            }
            Component::Normal(name) => inside.push(name),
            _ => return Err(invalid_archive(format!("the path {} has `..` in it", shown(path)))),
        }
    }
    Ok(inside)
}

fn shown(path: &Path) -> String {
    format!("{:?}", abridged(&path.to_string_lossy(), 200))
}

/// A reader that hashes its bytes, and fails when more come than are expected.
struct LimitedHashingReader<'a, R> {
    plain: R,
    hash: Sha256,
    total: u64,
    allowance: &'a std::cell::Cell<u64>,
}

impl<R: Read> Read for LimitedHashingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self
            .plain
            .read(buffer)
            .map_err(|error| if error.raw_os_error().is_none() { invalid_archive(error) } else { error })?;
        self.hash.update(&buffer[..read]);
        self.total += read as u64;
        let left = self.allowance.get().checked_sub(read as u64).filter(|_| self.total <= MAX_BYTES);
        self.allowance
            .set(left.ok_or_else(|| invalid_archive("it, or a header in it, is over the limit on size"))?);
        Ok(read)
    }
}

/// Writes an archive with any entries, even those that `tar::Builder` refuses to write.
#[cfg(test)]
pub fn raw_archive(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, kind, body) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let (content, target) = if kind.is_file() { (*body, "") } else { ("", *body) };
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o4555);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tar::EntryType::{Directory, Link, Regular, Symlink};

    use super::*;

    fn listing(archive: &[u8]) -> io::Result<Vec<(String, Kind)>> {
        let mut found = Vec::new();
        walk(archive, |entry| {
            found.push((entry.path.display().to_string(), entry.kind));
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn entries_come_in_one_form() {
        let archive = raw_archive(&[
            ("./", Directory, ""),
            ("/a/./b", Regular, "x"),
            ("a/.wh.old", Regular, ""),
            ("a/.wh..wh..opq", Regular, ""),
            ("out", Symlink, "/etc"),
            ("same", Link, "./a/b"),
        ]);
        let expected = [
            ("", Kind::Folder),
            ("a/b", Kind::File),
            ("a/old", Kind::Whiteout),
            ("a", Kind::Opaque),
            ("out", Kind::Symlink("/etc".into())),
            ("same", Kind::HardLink("a/b".into())),
        ];
        assert_eq!(listing(&archive).unwrap(), expected.map(|(path, kind)| (path.to_owned(), kind)));
    }

    #[test]
    fn every_way_out_is_refused() {
        let cases: [&[_]; 7] = [
            &[("a/../../b", Regular, "")],
            &[("a", Symlink, "/tmp"), ("a/b", Regular, "")],
            &[("a", Symlink, ".."), ("b", Link, "a"), ("b/c", Regular, "")],
            &[("a", Symlink, "/etc"), ("b", Link, "a/passwd")],
            &[("a", Link, "../b")],
            &[(".wh...", Regular, "")],
            &[(".", Symlink, "/")],
        ];
        for entries in cases {
            assert_eq!(
                listing(&raw_archive(entries)).unwrap_err().kind(),
                io::ErrorKind::InvalidData,
                "{entries:?}"
            );
        }
    }

    #[test]
    fn the_digest_is_that_of_the_plain_form() {
        let plain = raw_archive(&[("a", Regular, "x")]);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        for form in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap(), plain.clone()] {
            assert_eq!(walk(&form[..], |_| Ok(())).unwrap(), Digest::of(&plain));
        }
    }

    #[test]
    fn a_name_of_megabytes_is_not_read_into_memory() {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_data(&mut tar::Header::new_gnu(), "a/".repeat(1 << 20), io::empty()).unwrap();
        assert!(listing(&archive.into_inner().unwrap()).unwrap_err().to_string().contains("limit"));
    }

    /// Returns archives without their padding, so that damage hits the bytes that matter.
    fn samples() -> Vec<Vec<u8>> {
        let mut long = tar::Builder::new(Vec::new());
        long.append_pax_extensions([("path", &b"a/pax"[..]), ("size", b"0")]).unwrap();
        long.append_data(&mut tar::Header::new_gnu(), "a/".repeat(70), io::empty()).unwrap();
        let short = raw_archive(&[("a", Symlink, "b"), ("b/.wh.c", Regular, "x"), ("d", Link, "a")]);
        let packed = zstd::encode_all(&short[..], 1).unwrap();
        [long.into_inner().unwrap(), short]
            .map(|plain| plain[..plain.len() - 1024].to_vec())
            .into_iter()
            .chain([packed])
            .collect()
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_archive_is_refused_or_stays_inside(mut archive in crate::fuzz::damaged(samples())) {
            for block in archive.chunks_exact_mut(512).filter(|block| &block[257..262] == b"ustar") {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
            let is_inside = |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
            let _ = walk(&archive[..], |entry| {
                assert!(is_inside(entry.path) && !matches!(&entry.kind, Kind::HardLink(to) if !is_inside(to)));
                assert!(io::copy(entry.content, &mut io::sink())? <= archive.len() as u64 + (1 << 20));
                Ok(())
            });
        }
    }
}
