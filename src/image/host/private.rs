//! Hides the secrets that the user may have put among installed programs and packages.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::settings::read_text;
use super::view::{Builder, Part};
use crate::policy::secrets::{has_secret_name, script_holds_secret};

#[rustfmt::skip]
const PRIVATE_IN_INSTALLATION: [&str; 12] = [
    "pip.conf", "uv.toml", ".env", ".condarc", "condarc", "etc/conda", "etc/npmrc", "conda-meta/state", "conda-meta/history",
    "pkgs", "conf/settings.xml", "init.d",
];
/// People set their secrets in these scripts of a virtual environment.
const ACTIVATION_SCRIPTS: [&str; 3] = ["bin/activate", "bin/postactivate", "bin/preactivate"];

fn entries(folder: &Path) -> impl Iterator<Item = (PathBuf, bool)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir())))
}

impl Builder<'_> {
    pub(super) fn hide_private_in_installation(&mut self, prefix: &Path) {
        for name in PRIVATE_IN_INSTALLATION {
            self.hide(&prefix.join(name));
        }
        for script in ACTIVATION_SCRIPTS.map(|name| prefix.join(name)) {
            if read_text(&script).is_some_and(|text| script_holds_secret(text.as_bytes())) {
                self.hide(&script);
            }
        }
    }

    /// Hides the host's sockets. A read-only mount does not stop a connection to a socket in it, and only a recent
    /// kernel's Landlock does.
    pub(super) fn hide_sockets(&mut self) {
        let table = fs::read("/proc/net/unix").unwrap_or_default();
        let paths = table.split(|&byte| byte == b'\n').filter_map(|line| {
            let start = memchr::memmem::find(line, b" /")? + 1;
            Some(Path::new(OsStr::from_bytes(&line[start..])))
        });
        for socket in BTreeSet::from_iter(paths) {
            if matches!(self.view.part_over(socket), Some((_, Part::ReadOnly(_) | Part::Link(_)))) {
                self.hide(socket);
            }
        }
    }

    /// Hides what has the name of a secret, down to this many levels.
    pub(super) fn hide_secrets_in(&mut self, folder: &Path, levels: usize) {
        for (path, is_folder) in entries(folder) {
            if has_secret_name(&path, is_folder) || path.ends_with(".npmrc") {
                self.hide(&path);
            } else if is_folder && levels > 1 {
                self.hide_secrets_in(&path, levels - 1);
            }
        }
    }

    /// Looks for virtual environments down to this many levels, and hides what is private in each.
    pub(super) fn hide_private_in_environments(&mut self, folder: &Path, levels: usize) {
        // A Python's own `lib` and `share` are large, and hold no virtual environment.
        let may_hold =
            |inner: &Path| !["lib", "share", "include", "bin"].iter().any(|name| inner.ends_with(name));
        for (inner, _) in entries(folder).filter(|(inner, is_folder)| *is_folder && may_hold(inner)) {
            if inner.join("pyvenv.cfg").exists() {
                self.hide_private_in_installation(&inner);
            } else if levels > 1 {
                self.hide_private_in_environments(&inner, levels - 1);
            }
        }
    }
}
