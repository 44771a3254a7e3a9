//! Recognises the host folders that no sandbox may have, whatever the config says.

use std::path::{Path, PathBuf};

/// These folders exist to hold credentials, wherever they are.
#[rustfmt::skip]
const CREDENTIAL_FOLDERS: &[&str] = &[
    ".ssh", ".aws", ".azure", ".gnupg", ".kube", ".password-store", ".pki", ".gcloud", ".terraform.d", ".mozilla",
    ".config/gcloud", ".config/gh", ".config/google-chrome", ".config/chromium", ".local/share/keyrings",
    "Library/Keychains",
];
/// In a home folder, these folders hold tokens among other things. Their subfolders do too, unless the user has opened
/// a subfolder as a project, as people do with their editor's config.
const SETTINGS_FOLDERS: [&str; 6] =
    [".docker", ".config", ".local", ".local/share", ".local/state", "Library"];
const SYSTEM_FOLDERS: [&str; 5] = ["/etc", "/proc", "/sys", "/dev", "/boot"];
const HOME_PARENTS: [&str; 4] = ["/home", "/Users", "/var/home", "/mnt/c/Users"];

/// The host folders that decisions depend on, with their links resolved.
#[derive(Debug, Clone)]
pub struct HostPaths {
    pub home: PathBuf,
    pub state: PathBuf,
    pub config: PathBuf,
}

pub fn is_credential_folder(path: &Path) -> bool {
    CREDENTIAL_FOLDERS.iter().any(|name| path.ends_with(name))
}

impl HostPaths {
    /// Returns the roots that can be projects. Some clients start their servers in `/` or the home folder, which must
    /// not make everything beneath it a project.
    pub fn usable_roots(&self, roots: &[PathBuf]) -> Vec<PathBuf> {
        roots.iter().filter(|root| self.refusal_reason(root).is_none()).cloned().collect()
    }

    /// Returns why no sandbox may have this folder, whatever the config says, or `None` if there is no such reason.
    pub fn refusal_reason(&self, folder: &Path) -> Option<&'static str> {
        let among = |folders: &[&str], test: &dyn Fn(&Path) -> bool| {
            folders.iter().any(|name| test(&self.home.join(name)))
        };
        if self.home.starts_with(folder)
            || folder == Path::new("/root")
            || among(&HOME_PARENTS, &|homes| homes.starts_with(folder) || folder.parent() == Some(homes))
        {
            Some("it is a whole home folder, or holds one")
        } else if folder.ancestors().any(is_credential_folder)
            || among(&SETTINGS_FOLDERS, &|settings| folder == settings)
        {
            Some("it holds credentials")
        } else if among(&SYSTEM_FOLDERS, &|system| folder.starts_with(system)) {
            Some("it belongs to the system")
        } else if folder.starts_with(&self.state) {
            Some("it is Fumehood's own state")
        } else {
            None
        }
    }
}
