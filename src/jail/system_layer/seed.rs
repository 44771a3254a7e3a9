//! The seed: the lower layer that makes the system writable, and gives apt and dpkg their state.
//!
//! An overlay without privileges can copy up nothing that the host's root owns. So the seed has an empty folder of the
//! sandbox's own for each folder of /usr, and copies of what is in /etc and /var. Of the host it takes only what is
//! named here, and only what every user may read.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::sources;
use crate::jail::mount::is_inaccessible;
use crate::jail::mount_point::{folder_in, path_of};
use crate::jail::overlay::open_folder;
use crate::jail::prepare::APT_CONFIG;
use crate::wire::PACKAGED;

/// The scripts and lists of the installed packages. They are too large to copy, so the seed links to [`HOST_INFO`].
pub const DPKG_INFO: &str = "/var/lib/dpkg/info";
pub const HOST_INFO: &str = "/.system-layer/dpkg-info";

/// These files, and the files in these folders, are copied as they are.
#[rustfmt::skip]
const COPIED: [&str; 13] = [
    "/var/lib/dpkg/status", "/var/lib/dpkg/arch", "/var/lib/dpkg/diversions", "/var/lib/dpkg/alternatives",
    "/var/lib/dpkg/triggers", "/var/lib/apt/extended_states", "/etc/apt/trusted.gpg", "/etc/apt/trusted.gpg.d",
    "/etc/apt/keyrings", "/etc/ca-certificates.conf", "/etc/shells", "/var/lib/shells.state", "/var/lib/ucf/hashfile",
];
/// These are copied without their secrets.
#[rustfmt::skip]
const SOURCES: [&str; 6] = [
    "/etc/apt/sources.list", "/etc/apt/sources.list.d", "/etc/apt/mirrors", "/etc/apt/apt-mirrors.txt",
    "/etc/apt/preferences", "/etc/apt/preferences.d",
];
const FOLDERS: [&str; 4] =
    ["/var/lib/apt/lists/partial", "/var/cache/apt/archives/partial", "/var/lib/dpkg/updates", "/run/lock"];
const LINKS: [(&str, &str); 2] = [("/var/run", "/run"), ("/var/lock", "/run/lock")];
/// Apt's caches would be most of the layer and of each snapshot, and dpkg's progress much of the output.
const FRUGAL_APT: &str = "APT::Keep-Downloaded-Packages \"false\";\nDir::Cache::pkgcache \"\";
Dir::Cache::srcpkgcache \"\";\nAcquire::GzipIndexes \"true\";\nAcquire::Languages \"none\";\nDpkg::Use-Pty \"false\";\n";
const SCRIPTS: [(&str, &str); 4] = [
    // The sandbox lacks some of the host's settings, and dpkg would ask about each, or take it for deleted on purpose.
    (
        "/etc/dpkg/dpkg.cfg.d/fumehood",
        "force-confmiss\nforce-confdef\nforce-confold\npre-invoke=exec /usr/bin/perl /etc/dpkg/own-files.pl\n",
    ),
    ("/etc/dpkg/own-files.pl", include_str!("own-files.pl")),
    // `adduser` asks PAM. There is only one user, so PAM has nothing to guard.
    (
        "/etc/pam.d/other",
        "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_permit.so\n",
    ),
    // No init system runs, so an install starts no service.
    ("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n"),
];

pub struct Seed<'a> {
    /// The sandbox's root, without the layer.
    pub view: &'a Path,
    pub root: &'a Path,
    pub kept_mounts: &'a [PathBuf],
}

impl Seed<'_> {
    /// Adds what the sandbox has in one folder of `/`.
    pub fn add_top(&self, top: &Path) -> io::Result<()> {
        let name = top.file_name().unwrap_or_default();
        if name == "usr" {
            return self.add_folders(top);
        }
        self.add_copy(&self.view.join(name), top)?;
        fs::create_dir_all(self.root.join(name))
    }

    fn place_of(root: &Path, at: &Path) -> PathBuf {
        root.join(at.strip_prefix("/").unwrap_or(at))
    }

    /// Adds an empty folder for each folder at or beneath `at` that the sandbox can list.
    fn add_folders(&self, at: &Path) -> io::Result<()> {
        let Ok(entries) = fs::read_dir(Self::place_of(self.view, at)) else { return Ok(()) };
        fs::create_dir(Self::place_of(self.root, at))?;
        let folders = entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let folders = Vec::from_iter(folders.map(|entry| at.join(entry.file_name())));
        folders.iter().filter(|at| !self.kept_mounts.contains(at)).try_for_each(|at| self.add_folders(at))
    }

    /// Copies a tree of the view. A mount that stays gets only its mount point.
    fn add_copy(&self, from: &Path, at: &Path) -> io::Result<()> {
        let to = Self::place_of(self.root, at);
        let is_kept = self.kept_mounts.iter().any(|kept| kept == at);
        let copied = from.symlink_metadata().and_then(|found| {
            if found.is_symlink() {
                let target = fs::read_link(from)?;
                if target.starts_with(PACKAGED) && from.parent() == Some(&self.view.join("etc")) {
                    return self.add_copy(&Self::place_of(self.view, &target), at);
                }
                symlink(target, to)
            } else if found.is_dir() {
                fs::create_dir(to)?;
                fs::read_dir(from)?
                    .flatten()
                    .filter(|_| !is_kept)
                    .try_for_each(|entry| self.add_copy(&entry.path(), &at.join(entry.file_name())))
            } else if found.is_file() && !is_kept {
                fs::copy(from, &to).and_then(|_| File::open(to)?.set_modified(found.modified()?))
            } else {
                File::create_new(to).map(drop)
            }
        });
        copied.or_else(|error| if is_inaccessible(&error) { Ok(()) } else { Err(error) })
    }

    /// Makes a folder of the seed. No link in the seed leads out of it.
    fn folder(&self, at: &Path) -> io::Result<OwnedFd> {
        folder_in(open_folder(self.root)?.as_fd(), at)
    }

    fn write(&self, at: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
        let (at, content) = (at.as_ref(), content.as_ref());
        let folder = self.folder(at.parent().unwrap_or(at))?;
        let path = path_of(&folder).join(at.file_name().unwrap_or_default());
        // The path is usually free.
        let _ = fs::remove_file(&path);
        let mode = if content.starts_with(b"#!") { 0o755 } else { 0o644 };
        File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(content)
    }

    pub fn add_package_manager(&self) -> io::Result<()> {
        self.add_installed_packages()?;
        FOLDERS.iter().try_for_each(|at| self.folder(at.as_ref()).map(drop))?;
        for (at, target) in LINKS {
            // The sandbox may have something of its own there.
            let _ = symlink(target, Self::place_of(self.root, at.as_ref()));
        }
        COPIED.into_iter().flat_map(public_files).try_for_each(|(at, content)| self.write(at, content))?;
        let is_unused = |at: &Path| {
            at.starts_with("/etc/apt/sources.list.d")
                && at.extension().is_none_or(|end| end != "list" && end != "sources")
        };
        for (at, content) in SOURCES.into_iter().flat_map(public_files).filter(|(at, _)| !is_unused(at)) {
            self.write(&at, sources::without_secrets(&String::from_utf8_lossy(&content)))?;
        }
        let settings = ["/etc/apt/apt.conf.d", "/etc/apt/apt.conf"].into_iter().flat_map(public_files);
        let settings =
            settings.map(|(_, content)| sources::plain_settings(&String::from_utf8_lossy(&content)));
        self.write("/etc/apt/apt.conf.d/00fumehood", String::from_iter(settings) + APT_CONFIG + FRUGAL_APT)?;
        SCRIPTS.into_iter().try_for_each(|(at, content)| self.write(at, content))?;
        ["passwd", "group"].into_iter().try_for_each(|name| self.add_accounts(name))
    }

    /// Adds what dpkg knows of each package, and the folders that the packages have shipped in /etc and /var.
    fn add_installed_packages(&self) -> io::Result<()> {
        let info = self.folder(DPKG_INFO.as_ref())?;
        let mut shipped = BTreeSet::new();
        for entry in fs::read_dir(DPKG_INFO)? {
            let name = PathBuf::from(entry?.file_name());
            rustix::fs::symlinkat(Path::new(HOST_INFO).join(&name), &info, &name)?;
            if name.extension().is_some_and(|extension| extension == "list") {
                let list = fs::read_to_string(Path::new(DPKG_INFO).join(name)).unwrap_or_default();
                let paths =
                    list.lines().filter(|path| path.starts_with("/etc/") || path.starts_with("/var/"));
                shipped.extend(paths.map(PathBuf::from));
            }
        }
        let is_folder = |at: &&PathBuf| at.symlink_metadata().is_ok_and(|found| found.is_dir());
        shipped.iter().filter(is_folder).try_for_each(|at| self.folder(at).map(drop))
    }

    /// Adds the users or groups that every Debian system has, which packages name.
    fn add_accounts(&self, name: &str) -> io::Result<()> {
        let at = Path::new("/etc").join(name);
        let own = fs::read_to_string(Self::place_of(self.view, &at))?;
        let usual = fs::read_to_string(format!("/usr/share/base-passwd/{name}.master")).unwrap_or_default();
        let is_new = |line: &&str| own.lines().all(|known| known.split(':').next() != line.split(':').next());
        self.write(at, own.clone() + &String::from_iter(usual.split_inclusive('\n').filter(is_new)))
    }
}

/// Reads a file of the host's, or the files in a folder, leaving out what not every user may read.
fn public_files(path: &str) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    let mut files = vec![PathBuf::from(path)];
    files.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
    files.sort();
    let is_public =
        |file: &PathBuf| file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o004 != 0);
    files.into_iter().filter(is_public).filter_map(|file| fs::read(&file).ok().map(|content| (file, content)))
}
