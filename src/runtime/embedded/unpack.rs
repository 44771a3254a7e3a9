//! Unpacks layers into folders that an overlay can stack. Each layer is unpacked once, and shared by all its sandboxes.
//!
//! Every write goes through a handle on the new folder, which no path can leave. Everything belongs to the sandboxes'
//! one user, so owners, set-id bits, devices and extended attributes are dropped.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, OpenOptions};
use rustix::fs::{AtFlags, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};

use crate::api::{Digest, Error, Result};
use crate::image::layer::{self, Entry, Kind};
use crate::image::{Image, ProgressMeter};

/// The most that is read of an image's /etc/passwd or /etc/group.
const MAX_ACCOUNT_FILE_BYTES: u64 = 4 << 20;

pub fn is_unpacked(image: &Image) -> bool {
    image.layers.iter().all(|layer| image.library.unpacked(layer).exists())
}

/// Unpacks the layers of an image that are not unpacked yet. This call blocks.
pub fn unpack(image: &Image, owner: (u32, u32), meter: &ProgressMeter) -> Result<()> {
    let library = &image.library;
    let is_missing = |layer: &&Digest| !library.unpacked(layer).exists();
    meter.begin(
        "unpacking the image",
        image.layers.iter().filter(is_missing).map(|layer| library.layer_size(layer)).sum(),
    );
    let scratch = library.scratch()?;
    for layer in image.layers.iter().filter(is_missing) {
        let folder = scratch.path.join(layer.hex());
        let place = library.unpacked(layer);
        let unpack = || {
            if extract(meter.reader(File::open(library.layer(layer))?), &folder, owner)? != *layer {
                return Err(io::Error::other("it has changed on disk"));
            }
            rustix::fs::syncfs(File::open(&folder)?)?;
            // Another daemon may have been quicker.
            fs::rename(&folder, &place).or_else(|error| if place.exists() { Ok(()) } else { Err(error) })
        };
        unpack().map_err(|error| {
            Error::unavailable(format!(
                "cannot unpack the layer {layer} in {}: {error}. Check the space there, or `fumehood template rm` the image",
                library.folder().display()
            ))
        })?;
    }
    Ok(())
}

fn extract(archive: impl Read, folder: &Path, (user, group): (u32, u32)) -> io::Result<Digest> {
    fs::create_dir(folder)?;
    let root = Dir::from_std_file(File::open(folder)?);
    let owner = (Some(Uid::from_raw(user)), Some(Gid::from_raw(group)));
    let mut tree = Tree { root, owner, folders: BTreeMap::from([(PathBuf::new(), (0o755, 0))]) };
    let digest = layer::walk(archive, |entry| {
        let path = entry.path;
        tree.add(entry).map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))
    })?;
    tree.close().map(|()| digest)
}

/// The folder that one layer is being unpacked into.
struct Tree {
    root: Dir,
    owner: (Option<Uid>, Option<Gid>),
    /// Each folder's mode and time. They are set last, since the mode may forbid filling it.
    folders: BTreeMap<PathBuf, (u32, u64)>,
}

impl Tree {
    fn add(&mut self, Entry { path, kind, mode, modified, content, .. }: Entry<'_>) -> io::Result<()> {
        let (Some(above), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let parent = self.folder(above)?;
        let existing = parent.symlink_metadata(name).ok();
        match (&kind, existing) {
            (Kind::Special, _) => return Ok(()),
            (Kind::Folder | Kind::Opaque, Some(found)) if found.is_dir() => {}
            // A whiteout hides only what is below this layer.
            (Kind::Whiteout, Some(found)) => {
                return if found.is_dir() { self.mark_opaque(path) } else { Ok(()) };
            }
            (_, Some(found)) if found.is_dir() => {
                parent.remove_dir_all(name)?;
                self.folders.retain(|folder, _| !folder.starts_with(path));
            }
            (_, Some(_)) => {
                parent.remove_file(name)?;
                // A folder that was deleted and created again has none of its old content.
                if kind == Kind::Folder {
                    self.mark_opaque(path)?;
                }
            }
            (_, None) => {}
        }
        match kind {
            Kind::Folder => {
                self.folder(path)?;
                self.folders.insert(path.into(), (mode & 0o1777, modified));
                return Ok(());
            }
            Kind::Opaque => return self.mark_opaque(path),
            Kind::HardLink(original) => return self.root.hard_link(original, &parent, name),
            Kind::File => {
                let mut file =
                    parent.open_with(name, OpenOptions::new().write(true).create_new(true))?.into_std();
                io::copy(content, &mut file)?;
                file.set_permissions(Permissions::from_mode(mode & 0o777))?;
            }
            Kind::Symlink(target) => parent.symlink_contents(target, name)?,
            Kind::Whiteout | Kind::Special => {
                rustix::fs::mknodat(&parent, name, FileType::CharacterDevice, Mode::empty(), 0)?;
            }
        }
        self.set_owner_and_time(&parent, name.as_ref(), modified)
    }

    /// Opens a folder. Creates the folder and its parents where the archive left them out.
    fn folder(&mut self, path: &Path) -> io::Result<Dir> {
        let unknown: Vec<_> =
            path.ancestors().take_while(|above| !self.folders.contains_key(*above)).collect();
        for folder in unknown.into_iter().rev() {
            self.root.create_dir(folder)?;
            self.folders.insert(folder.into(), (0o755, 0));
        }
        self.root.open_dir_nofollow(Path::new(".").join(path))
    }

    fn mark_opaque(&mut self, path: &Path) -> io::Result<()> {
        let folder = crate::disk::open_folder(self.folder(path)?, ".")?;
        Ok(rustix::fs::fsetxattr(folder, "user.overlay.opaque", b"y", XattrFlags::empty())?)
    }

    fn set_owner_and_time(&self, parent: impl AsFd, name: &Path, modified: u64) -> io::Result<()> {
        let time = Timespec { tv_sec: modified.try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::chownat(&parent, name, self.owner.0, self.owner.1, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(rustix::fs::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn close(self) -> io::Result<()> {
        self.folders.iter().rev().try_for_each(|(path, &(mode, modified))| {
            let folder =
                crate::disk::open_folder(self.root.open_dir_nofollow(Path::new(".").join(path))?, ".")?;
            self.set_owner_and_time(&folder, ".".as_ref(), modified)?;
            Ok(rustix::fs::fchmod(folder, Mode::from_raw_mode(mode))?)
        })
    }
}

/// Returns the topmost /etc/`name` that the layers have, or an empty string.
pub fn account_file(image: &Image, name: &str) -> String {
    let path = Path::new("etc").join(name);
    let layers = image.layers.iter().rev().flat_map(|layer| File::open(image.library.unpacked(layer)));
    let top = layers.map(Dir::from_std_file).find(|layer| layer.symlink_metadata(&path).is_ok());
    let mut text = Vec::new();
    if let Some(file) = top.filter(|layer| layer.is_file(&path)).and_then(|layer| layer.open(&path).ok()) {
        // An unreadable file counts as an empty one, and the lookup of the user then reports what is missing.
        let _ = file.take(MAX_ACCOUNT_FILE_BYTES).read_to_end(&mut text);
    }
    String::from_utf8_lossy(&text).into_owned()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};

    use proptest::prelude::*;
    use tar::EntryType::{self, Directory, Link, Regular, Symlink};

    use super::*;

    fn extracted(entries: &[(&str, EntryType, &str)], folder: &Path) -> io::Result<Digest> {
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        extract(&layer::raw_archive(entries)[..], folder, owner)
    }

    #[test]
    fn a_layer_becomes_what_an_overlay_expects() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().join("layer");
        let entries = [
            ("locked", Directory, ""),
            ("locked/deep/tool", Regular, "old"),
            ("locked/deep/tool", Regular, "new"),
            ("locked/.wh.gone", Regular, ""),
            ("emptied/.wh..wh..opq", Regular, ""),
            ("out", Symlink, "/etc/passwd"),
            ("same", Link, "locked/deep/tool"),
        ];
        extracted(&entries, &top).unwrap();
        let found = |path| fs::symlink_metadata(top.join(path)).unwrap();
        assert_eq!(fs::read_to_string(top.join("same")).unwrap(), "new");
        assert_eq!([found("same").mode() & 0o7777, found("locked").mode() & 0o7777], [0o555; 2]);
        assert!(found("locked/gone").file_type().is_char_device() && found("out").is_symlink());
        assert_eq!(rustix::fs::getxattr(top.join("emptied"), "user.overlay.opaque", &mut [0; 1]), Ok(1));
        crate::disk::remove(&top).unwrap();
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn no_archive_touches_anything_outside(
                entries in prop::collection::vec(
                    ("(a|b|\\.\\.|\\.wh\\.a)(/(a|b|canary)){0,2}", 0..4usize, "(\\.\\.|a|\\.\\./canary|OUT|OUT/canary)"),
                    1..6,
                ),
            ) {
                let scratch = tempfile::tempdir().unwrap();
                let top = scratch.path().join("layer");
    let canary = scratch.path().join("canary");
                fs::write(&canary, "alive").unwrap();
                let state = || fs::metadata(&canary).map(|file| (file.ctime_nsec(), file.mode(), file.nlink(), file.len())).unwrap();
                let before = state();
                let targets: Vec<_> = entries.iter().map(|entry| entry.2.replace("OUT", scratch.path().to_str().unwrap())).collect();
                let kinds = [Regular, Directory, Symlink, Link];
                let entries = entries.iter().zip(&targets).map(|((path, kind, _), target)| (&path[..], kinds[*kind], &target[..]));
                let _ = extracted(&entries.collect::<Vec<_>>(), &top);
                crate::disk::remove(&top).unwrap();
                prop_assert_eq!((state(), fs::read_dir(scratch.path()).unwrap().count()), (before, 1));
            }
        }
}
