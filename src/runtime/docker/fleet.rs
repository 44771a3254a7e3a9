//! Which containers are this daemon's, and removing them.
//!
//! Each carries its state folder and its daemon's run as labels. Before the first one starts on an engine,
//! a note of both is written, and a later daemon removes exactly what those notes lead to.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};
use serde::{Deserialize, Serialize};

use super::Engine;
use super::endpoint::Endpoint;
use super::engine::has_status;
use crate::api::{Error, Result, SandboxId};
use crate::store::StateFolder;
use crate::util::BackgroundTasks;

const STATE_LABEL: &str = "fumehood.state";
const RUN_LABEL: &str = "fumehood.run";
const SANDBOX_LABEL: &str = "fumehood.sandbox";
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
const REMOVAL_POLL: Duration = Duration::from_millis(20);

pub struct Fleet {
    state: String,
    run: String,
    notes: PathBuf,
    /// The notes that were there before this daemon wrote any.
    leftovers: Vec<PathBuf>,
    pub(super) chores: BackgroundTasks,
}

#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    run: String,
    endpoint: Endpoint,
}

impl Fleet {
    pub fn new(state: &StateFolder, chores: BackgroundTasks) -> io::Result<Self> {
        let notes = state.engines();
        let leftovers =
            fs::read_dir(&notes).into_iter().flatten().flatten().map(|note| note.path()).collect();
        let run = format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        Ok(Self { state: state.0.to_string_lossy().into(), run, notes, leftovers, chores })
    }

    pub(super) fn labels(&self, id: &SandboxId) -> HashMap<String, String> {
        let labels = [(STATE_LABEL, &*self.state), (RUN_LABEL, &self.run), (SANDBOX_LABEL, id)];
        labels.map(|(name, value)| (name.into(), value.into())).into()
    }

    pub(super) fn enlist(&self, endpoint: &Endpoint) -> Result<()> {
        let path = self.notes.join(format!(
            "{}-{:.16}.json",
            self.run,
            blake3::hash(endpoint.address.as_bytes()).to_hex()
        ));
        let write = || {
            fs::create_dir_all(&self.notes)?;
            fs::write(
                &path,
                serde_json::to_vec(&Note { version: 1, run: self.run.clone(), endpoint: endpoint.clone() })?,
            )
        };
        let written: io::Result<()> = if path.exists() { Ok(()) } else { write() };
        written.map_err(|error| {
            Error::unavailable(format!("cannot write {}: {error}. Free some space there", path.display()))
        })
    }

    pub fn sweep(&self) {
        for path in self.leftovers.clone() {
            let state = self.state.clone();
            self.chores.spawn(async move {
                let note = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
                // An engine that does not answer keeps its note, for a later daemon.
                if let Some(note) = note {
                    sweep(note, &state).await?;
                }
                fs::remove_file(path).ok()
            });
        }
    }
}

async fn sweep(Note { run, endpoint, .. }: Note, state: &str) -> Option<()> {
    let engine = Engine::connect(endpoint).await.ok()?;
    let labels = [(STATE_LABEL, state), (RUN_LABEL, &run)];
    let filters = [("label".into(), labels.map(|(name, value)| format!("{name}={value}")).into())].into();
    let options =
        ListContainersOptions { all: true, filters: Some(filters), ..ListContainersOptions::default() };
    for container in engine.client.list_containers(Some(options)).await.ok()? {
        // An engine that ignored the filter must not cost anyone their containers.
        let found = container.labels.unwrap_or_default();
        if labels.iter().all(|(name, value)| found.get(*name).is_some_and(|found| found == value)) {
            remove(&engine, &container.id?).await.then_some(())?;
        }
    }
    Some(())
}

/// Kills and removes a container, and waits until it is gone. False if the engine did not see to that: an
/// engine that has stopped removes it as it starts again, and else the next daemon does.
pub(super) async fn remove(engine: &Engine, name: &str) -> bool {
    let options = RemoveContainerOptions { force: true, v: true, ..RemoveContainerOptions::default() };
    let removal = async {
        loop {
            match engine.client.remove_container(name, Some(options.clone())).await {
                Ok(()) => return true,
                Err(fault) if has_status(&fault, 404) => return true,
                // The engine is removing it by itself, or it is between two states.
                Err(fault) if has_status(&fault, 409) || has_status(&fault, 500) => {
                    tokio::time::sleep(REMOVAL_POLL).await
                }
                Err(_) => return false,
            }
        }
    };
    tokio::time::timeout(REMOVAL_TIMEOUT, removal).await.unwrap_or_else(|_| {
        tracing::warn!(container = name, "a container stays until the next start");
        false
    })
}
