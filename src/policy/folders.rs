//! Which host folders may be copied into a sandbox.

use std::path::{Path, PathBuf};

use super::Policy;
use crate::api::{Effect, Error, Result};

/// Folders that exist to hold credentials, wherever they are.
#[rustfmt::skip]
const CREDENTIAL_FOLDERS: &[&str] = &[
    ".ssh", ".aws", ".azure", ".gnupg", ".kube", ".password-store", ".pki", ".gcloud", ".terraform.d", ".mozilla",
    ".config/gcloud", ".config/gh", ".config/google-chrome", ".config/chromium", ".local/share/keyrings",
    "Library/Keychains",
];
/// In a home folder, these hold tokens among other things. Their own subfolders do too, unless the user
/// has opened one as a project, as people do with their editor's config.
const SETTINGS_FOLDERS: [&str; 6] =
    [".docker", ".config", ".local", ".local/share", ".local/state", "Library"];
const SYSTEM_FOLDERS: [&str; 5] = ["/etc", "/proc", "/sys", "/dev", "/boot"];
const FOLDERS_OF_HOMES: [&str; 4] = ["/home", "/Users", "/var/home", "/mnt/c/Users"];

/// The host folders that decisions depend on, with their links resolved.
#[derive(Debug, Clone)]
pub struct Places {
    pub home: PathBuf,
    pub state: PathBuf,
    pub config: PathBuf,
}

pub fn is_credential_folder(path: &Path) -> bool {
    CREDENTIAL_FOLDERS.iter().any(|name| path.ends_with(name))
}

impl Places {
    /// Some clients start their servers in `/` or the home folder. That makes nothing a project.
    pub fn usable_roots(&self, roots: &[PathBuf]) -> Vec<PathBuf> {
        roots.iter().filter(|root| self.objection(root).is_none()).cloned().collect()
    }

    /// Why no sandbox may have this folder, whatever the config says.
    pub fn objection(&self, folder: &Path) -> Option<&'static str> {
        let among = |folders: &[&str], test: &dyn Fn(&Path) -> bool| {
            folders.iter().any(|name| test(&self.home.join(name)))
        };
        if self.home.starts_with(folder)
            || folder == Path::new("/root")
            || among(&FOLDERS_OF_HOMES, &|homes| homes.starts_with(folder) || folder.parent() == Some(homes))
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

/// A folder to copy, and the roots that bear on it, all with their links resolved.
pub struct Workspace {
    pub folder: PathBuf,
    pub roots: Vec<PathBuf>,
    /// The managed file's.
    pub ceiling: Option<Vec<PathBuf>>,
    /// A user of a shared server has named it. It has not been looked at.
    pub is_remote: bool,
    /// It is the top of the repository that the caller's project is in.
    pub holds_project: bool,
}

impl Policy {
    pub fn check_workspace(&self, workspace: &Workspace, places: &Places) -> Result<Option<Effect>> {
        let Workspace { folder, roots, ceiling, is_remote, holds_project } = workspace;
        let is_within = |roots: &[PathBuf]| roots.iter().any(|root| folder.starts_with(root));
        if *is_remote {
            return Err(Error::denied(
                "a remote caller cannot name the server's folders. Create a sandbox without `workspace`, `compose` or a devcontainer, and upload your files with PUT /v1/sandboxes/ID/archive or write_file",
            ));
        } else if let Some(objection) = places.objection(folder) {
            return Err(Error::denied(format!(
                "{} is never copied: {objection}. Name a project folder",
                folder.display()
            )));
        } else if ceiling.as_deref().is_some_and(|roots| !is_within(roots)) {
            return Err(self.ceiling.refusal(folder.display(), "workspace.roots"));
        }
        // An approval may have added this very folder to the config since `roots` were resolved.
        let is_allowed = is_within(&places.usable_roots(roots)) || self.workspace.roots.contains(folder);
        Ok((!is_allowed)
            .then(|| Effect::Folder { folder: folder.display().to_string(), holds_project: *holds_project }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn allowed(folder: &str, root: &str) -> bool {
        let places =
            Places { home: "/home/u".into(), state: "/home/u/code/state".into(), config: "/c".into() };
        let workspace = Workspace {
            folder: folder.into(),
            roots: vec![root.into()],
            ceiling: None,
            is_remote: false,
            holds_project: false,
        };
        Policy::parse(&places.config, b"").unwrap().check_workspace(&workspace, &places) == Ok(None)
    }

    #[test]
    fn only_what_lies_under_a_root_is_allowed() {
        assert!(allowed("/home/u/code", "/home/u/code"));
        assert!(allowed("/home/u/code/app", "/home/u/code"));
        assert!(allowed("/home/u/.config/nvim", "/home/u/.config/nvim"));
        assert!(!allowed("/home/u/code-2", "/home/u/code"));
        assert!(!allowed("/home/u/code/state/sandboxes", "/home/u/code"));
    }

    #[test]
    fn some_folders_are_refused_even_as_the_project() {
        let folders = [
            "/",
            "/home",
            "/home/u",
            "/home/v",
            "/root",
            "/etc/ssh",
            "/home/u/.ssh",
            "/home/u/.config",
            "/home/u/.config/gh",
        ];
        for folder in folders {
            assert!(!allowed(folder, folder), "{folder}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_server_started_in_root_or_home_grants_nothing(root in "/|/home|/home/u", rest in "(/[a-z]{1,3}){1,3}") {
            prop_assert!(!allowed(&(root.clone() + &rest), &root));
        }

        #[test]
        fn nothing_in_a_credential_folder_is_allowed(before in "(/[a-z]{4}){1,2}", after in "(/[a-z]{1,3}){0,2}") {
            prop_assert!(!allowed(&(before.clone() + "/.ssh" + &after), &before));
        }
    }
}
