//! A project's files as read-only overlay layers, which all of its sandboxes share.
//!
//! A layer never changes while a sandbox has it. The lowest is a whole copy, and each one above holds what
//! had changed on the host by the time of a later `create`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{FileAccess, Materialized, Tree};
use crate::api::Result;

/// Each layer slows the lookup of a name a little.
const MAX_LAYERS: usize = 4;
/// A top layer with fewer changes is written anew, and not built upon.
const FEW_CHANGES: usize = 500;

#[derive(Clone, Default)]
pub struct Layers {
    /// The layers, lowest first, as are their paths.
    all: Vec<Arc<Layer>>,
    paths: Vec<PathBuf>,
}

struct Layer {
    folder: Materialized,
    /// What an overlay shows of this layer and those beneath it.
    shows: Tree,
    changes: usize,
}

impl Layers {
    /// Returns the layers' folders, lowest first.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Returns what an overlay of the layers shows.
    pub fn tree(&self) -> Tree {
        self.all.last().map(|top| top.shows.clone()).unwrap_or_default()
    }

    /// Makes the layers show `tree`. New layers go in the folder `storage`. This blocks.
    pub fn update(&mut self, tree: &Tree, storage: &Path, access: FileAccess) -> Result<()> {
        self.write(tree, storage, access)?;
        self.paths = self.all.iter().map(|layer| layer.folder.path.clone()).collect();
        Ok(())
    }

    fn write(&mut self, tree: &Tree, storage: &Path, access: FileAccess) -> Result<()> {
        if self.all.last().is_some_and(|top| top.shows.differences(tree).is_empty()) {
            return Ok(());
        }
        let is_in_use = self.all.first().is_some_and(|lowest| Arc::strong_count(lowest) > 1);
        if !is_in_use {
            // After an error there is no layer, and the next call begins afresh.
            let lowest = std::mem::take(&mut self.all).into_iter().next().and_then(Arc::into_inner);
            let mut folder =
                lowest.map_or_else(|| Materialized::new(storage, access), |lowest| Ok(lowest.folder))?;
            folder.update(tree)?;
            self.all.push(Arc::new(Layer { folder, shows: tree.clone(), changes: usize::MAX }));
            return Ok(());
        }
        if self.all.len() == MAX_LAYERS || self.all.last().is_some_and(|top| top.changes < FEW_CHANGES) {
            self.all.pop();
        }
        let beneath = self.all.last().map(|top| top.shows.clone()).unwrap_or_default();
        let differences = beneath.differences(tree);
        let mut folder = Materialized::new(storage, access)?;
        folder.write_changes(&differences, tree)?;
        self.all.push(Arc::new(Layer { folder, shows: tree.clone(), changes: differences.edits.len() }));
        Ok(())
    }

    /// Removes the layers that no sandbox uses and waits for that, which a drop does not.
    pub fn remove(self) {
        for layer in self.all.into_iter().filter_map(Arc::into_inner) {
            layer.folder.remove();
        }
    }
}
