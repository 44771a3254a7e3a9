//! What all clusters share: this state folder's owner id, its stored routes, and the names that are not leftovers.
//!
//! The names are kept here, and not with each cluster, because two addresses may lead to one namespace.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::route::Route;
use crate::api::{Error, Result};
use crate::runtime::MachineAddress;
use crate::util::{BackgroundTasks, atomic_file};

const OWNER_ID_FILE: &str = "mark";

pub struct Inventory {
    pub background: BackgroundTasks,
    pub owned: Mutex<OwnedNames>,
    folder: PathBuf,
}

/// The names of the pods and claims that must not be deleted as leftovers.
#[derive(Default)]
pub struct OwnedNames {
    /// The pods of an earlier daemon that are wanted, until their cluster has been asked for them.
    pub awaited: HashMap<String, MachineAddress>,
    /// The pods that are followed.
    pub pods: HashSet<String>,
    pub claims: HashSet<String>,
}

impl OwnedNames {
    pub fn has_pod(&self, name: &str) -> bool {
        self.pods.contains(name) || self.awaited.contains_key(name)
    }

    /// Stops waiting for a cluster's pods once they have been listed, by whatever address. Those still awaited have
    /// ended.
    pub fn stop_awaiting(&mut self, cluster: &str) {
        self.awaited.retain(|_, address| address.cluster != cluster);
    }
}

impl Inventory {
    pub fn new(folder: PathBuf, background: BackgroundTasks) -> Self {
        Self { background, owned: Mutex::default(), folder }
    }

    fn route_file(&self, cluster: &str) -> PathBuf {
        self.folder.join(format!("{cluster}.json"))
    }

    /// Returns the ids of the clusters that have a stored route.
    pub fn recorded_clusters(&self) -> Vec<String> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        files.filter_map(|record| Some(record.file_name().to_str()?.strip_suffix(".json")?.into())).collect()
    }

    pub fn route_to(&self, cluster: &str) -> Option<Route> {
        serde_json::from_slice(&fs::read(self.route_file(cluster)).ok()?).ok()
    }

    pub fn record_route(&self, cluster: &str, route: &Route) -> Result<()> {
        let path = self.route_file(cluster);
        let record = serde_json::to_vec(route).map_err(Error::internal)?;
        if fs::read(&path).is_ok_and(|written| written == record) {
            return Ok(());
        }
        atomic_file::write(&path, &record).map_err(|error| unwritable(&path, &error))
    }

    pub fn remove_route(&self, cluster: &str) {
        // There may be no such file, and a route that stays costs a later daemon only one visit.
        let _ = fs::remove_file(self.route_file(cluster));
    }

    /// Returns the label value for this state folder's objects. It is generated once, so that the state folder may
    /// move.
    pub fn owner_id(&self) -> Result<String> {
        let path = self.folder.join(OWNER_ID_FILE);
        let read = || {
            if !path.exists() {
                // If another writer was quicker, its id stands.
                atomic_file::write_if_absent(&path, random()?.as_bytes())?;
            }
            fs::read_to_string(&path)
        };
        read().map(|owner_id| owner_id.trim().into()).map_err(|error| unwritable(&path, &error))
    }
}

fn random() -> io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::unavailable(format!("cannot write {}: {error}. Free some space there", path.display()))
}
