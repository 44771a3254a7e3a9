//! Which content of each project's config file the user has trusted.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::api::{Digest, Result};
use crate::store::TrustStore;
use crate::util::lock;
use crate::workspace::worktree::WorktreeFolder;

pub struct TrustedProjects {
    store: TrustStore,
    digests: Mutex<HashMap<String, Digest>>,
}

impl TrustedProjects {
    pub fn open(store: TrustStore) -> Result<Self> {
        Ok(Self { digests: store.trusted()?.into(), store })
    }

    /// A folder of a linked worktree shares the trust in the same folder of its repository's other working trees.
    pub fn is_trusted(&self, folder: &Path, content: &Digest) -> bool {
        let with_content = Vec::from_iter(
            lock(&self.digests)
                .iter()
                .filter(|(_, trusted)| *trusted == content)
                .map(|(project, _)| PathBuf::from(project)),
        );
        let is_shared = || {
            let own = WorktreeFolder::of(folder).filter(|own| own.is_in_linked_worktree);
            own.is_some_and(|own| with_content.iter().any(|project| own.corresponds_to(project)))
        };
        with_content.iter().any(|project| project == folder) || !with_content.is_empty() && is_shared()
    }

    pub fn trust(&self, folder: &Path, content: &Digest) -> Result<()> {
        self.store.trust(&folder.to_string_lossy(), Some(content))?;
        self.reload()
    }

    /// Ends the trust in this folder of every working tree, or a linked worktree would go on sharing another's.
    pub fn distrust(&self, folder: &Path) -> Result<()> {
        self.store.trust(&folder.to_string_lossy(), None)?;
        if let Some(own) = WorktreeFolder::of(folder) {
            let trusted = Vec::from_iter(lock(&self.digests).keys().cloned());
            for project in trusted.iter().filter(|project| own.corresponds_to(project.as_ref())) {
                self.store.trust(project, None)?;
            }
        }
        self.reload()
    }

    fn reload(&self) -> Result<()> {
        *lock(&self.digests) = self.store.trusted()?;
        Ok(())
    }
}
