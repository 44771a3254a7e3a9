//! Copies the files in /etc that are still as their packages shipped them. Programs need them, and they tell nothing
//! about the user.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use md5::{Digest, Md5};

use super::recipe::RECIPE;

const DPKG_STATUS: &str = "/var/lib/dpkg/status";
const MAX_FILE: u64 = 1 << 20;
/// How long a copy stays once the packages have changed, for the sandboxes that still have it.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// Returns a folder in `cache` that has a copy of those files, unless the machine has no dpkg.
pub fn copy_in(cache: &Path) -> Option<PathBuf> {
    let status = fs::metadata(DPKG_STATUS).ok()?;
    let copy = cache.join(format!("{}-{}", status.mtime(), status.mtime_nsec()));
    if !copy.exists() {
        // Another `create` may have made the copy meanwhile. Without a copy, the sandbox only lacks these files.
        let _ = make(cache, &copy);
    }
    copy.exists().then_some(copy)
}

fn make(cache: &Path, copy: &Path) -> io::Result<()> {
    fs::create_dir_all(cache)?;
    for old in fs::read_dir(cache)?.flatten() {
        if old.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
            fs::remove_dir_all(old.path())?;
        }
    }
    let draft = tempfile::tempdir_in(cache)?;
    for (file, shipped) in conffiles(&String::from_utf8_lossy(&fs::read(DPKG_STATUS)?)) {
        let host = Path::new("/etc").join(file);
        let found = host.symlink_metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE);
        let Some((found, content)) = found.zip(fs::read(&host).ok()) else { continue };
        if Md5::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect::<String>() != shipped {
            continue;
        }
        let place = draft.path().join(file);
        fs::create_dir_all(place.parent().unwrap_or(draft.path()))?;
        fs::write(&place, content)?;
        fs::set_permissions(&place, Permissions::from_mode(0o644 | found.mode() & 0o111))?;
        for folder in place.ancestors().skip(1).take_while(|above| above.starts_with(draft.path())) {
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
    }
    fs::rename(draft.path(), copy)
}

/// Returns each wanted file's path from /etc, and its MD5 as shipped.
fn conffiles(status: &str) -> impl Iterator<Item = (&Path, &str)> {
    status.lines().filter_map(|line| {
        let (file, digest) = line.strip_prefix(" /etc/")?.split_once(' ')?;
        let is_unneeded = RECIPE.unneeded_in_etc.iter().any(|name| Path::new(file).starts_with(name));
        (digest.len() == 32 && !is_unneeded && !file.contains("..")).then_some((Path::new(file), digest))
    })
}
