//! What all clusters share: this state folder's mark, its notes of routes, and the names that are not leftovers.
//!
//! Those are kept here, and not with each cluster, because two addresses may lead to one namespace.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::route::Route;
use crate::api::{Error, Result};
use crate::runtime::Berth;
use crate::util::BackgroundTasks;

const MARK: &str = "mark";

pub struct Home {
    pub chores: BackgroundTasks,
    pub held: Mutex<Holdings>,
    folder: PathBuf,
}

/// By name.
#[derive(Default)]
pub struct Holdings {
    /// The pods of an earlier daemon that are wanted, until their cluster has been asked for them.
    pub awaited: HashMap<String, Berth>,
    /// Those that are followed.
    pub pods: HashSet<String>,
    pub claims: HashSet<String>,
}

impl Holdings {
    pub fn has_pod(&self, name: &str) -> bool {
        self.pods.contains(name) || self.awaited.contains_key(name)
    }

    /// For when that cluster's pods have been listed, by whatever address. The rest have ended.
    pub fn stop_awaiting(&mut self, cluster: &str) {
        self.awaited.retain(|_, berth| berth.cluster != cluster);
    }
}

impl Home {
    pub fn new(folder: PathBuf, chores: BackgroundTasks) -> Self {
        Self { chores, held: Mutex::default(), folder }
    }

    fn note(&self, cluster: &str) -> PathBuf {
        self.folder.join(format!("{cluster}.json"))
    }

    /// The clusters that have a note.
    pub fn enlisted(&self) -> Vec<String> {
        let notes = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        notes.filter_map(|note| Some(note.file_name().to_str()?.strip_suffix(".json")?.into())).collect()
    }

    pub fn route_to(&self, cluster: &str) -> Option<Route> {
        serde_json::from_slice(&fs::read(self.note(cluster)).ok()?).ok()
    }

    pub fn enlist(&self, cluster: &str, route: &Route) -> Result<()> {
        let (path, note) = (self.note(cluster), serde_json::to_vec(route).map_err(Error::internal)?);
        if fs::read(&path).is_ok_and(|written| written == note) {
            return Ok(());
        }
        self.draft(&note)
            .and_then(|draft| Ok(draft.persist(&path).map(drop)?))
            .map_err(|error| unwritable(&path, &error))
    }

    pub fn strike_off(&self, cluster: &str) {
        let _ = fs::remove_file(self.note(cluster));
    }

    /// It is made once, so that the state folder may move.
    pub fn mark(&self) -> Result<String> {
        let path = self.folder.join(MARK);
        let read = || {
            if !path.exists() {
                // If another was quicker, that one stands.
                let _ = self.draft(random()?.as_bytes())?.persist_noclobber(&path);
            }
            fs::read_to_string(&path)
        };
        read().map(|mark| mark.trim().into()).map_err(|error| unwritable(&path, &error))
    }

    fn draft(&self, content: &[u8]) -> io::Result<tempfile::NamedTempFile> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(content).and_then(|()| file.as_file().sync_all()).map(|()| file)
    }
}

fn random() -> io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::unavailable(format!("cannot write {}: {error}. Free some space there", path.display()))
}
