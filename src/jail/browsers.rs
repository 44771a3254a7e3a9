//! Points browsers, which keep their own lists of certificate authorities, at the sandbox's authority.
//!
//! These settings are the same in every sandbox, so snapshots, volumes and images may hold them. The authority itself is
//! in [`SPOOL_FOLDER`], which none of those holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::wire::{AUTHORITY_FILE, FIREFOX_POLICIES, SPOOL_FOLDER};

const MAX_MODULE_LIST: u64 = 1 << 16;

/// Returns the policies by which Firefox trusts the authority, and opens a server's address of `0.0.0.0`.
pub fn firefox_policies() -> String {
    let certificates = format!(r#""Certificates": {{"Install": ["{SPOOL_FOLDER}/{AUTHORITY_FILE}"]}}"#);
    let preferences = r#""Preferences": {"network.socket.ip_addr_any.disabled": false}"#;
    format!("{{\"policies\": {{{certificates}, {preferences}}}}}\n")
}

/// Writes Firefox's policies, unless the image has its own.
pub fn configure_firefox() -> io::Result<()> {
    Path::new(FIREFOX_POLICIES).parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create_new(FIREFOX_POLICIES)?.write_all(firefox_policies().as_bytes())
}

/// Adds the authority's database to the modules of the user's NSS database, whose own certificates stay.
pub fn configure_chromium(home: &Path) -> io::Result<()> {
    let module = format!(
        "library=libsoftokn3.so\nname=Fumehood\n\
         parameters=configdir='sql:{SPOOL_FOLDER}' flags=readOnly,noKeyDB,noModDB tokenDescription='Fumehood'\n\n"
    );
    // Every Chromium prefers the first folder. A recent one uses the second while the first is missing.
    let [usual, recent] = [".pki/nssdb", ".local/share/pki/nssdb"].map(|folder| home.join(folder));
    let folder = if recent.is_dir() && !usual.is_dir() { recent } else { usual };
    let list = folder.join("pkcs11.txt");
    match fs::symlink_metadata(&list) {
        Err(_) => fs::create_dir_all(&folder).and_then(|()| fs::write(&list, module)),
        Ok(found) if !found.is_file() || found.len() > MAX_MODULE_LIST => Ok(()),
        Ok(_) if fs::read_to_string(&list)?.contains("\nname=Fumehood\n") => Ok(()),
        Ok(_) => File::options().append(true).open(&list)?.write_all(module.as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_own_modules_stay_and_ours_is_added_once() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join(".local/share/pki/nssdb");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("pkcs11.txt"), "name=Own\n\n").unwrap();
        for _ in 0..2 {
            configure_chromium(home.path()).unwrap();
        }
        let list = fs::read_to_string(folder.join("pkcs11.txt")).unwrap();
        assert!(list.starts_with("name=Own\n\n") && !home.path().join(".pki").exists());
        assert_eq!(list.matches("name=Fumehood").count(), 1);
    }
}
