//! Tracks which containers are this daemon's, and removes those that an earlier daemon left.
//!
//! Each container is labelled with its state folder and its daemon's run. Before the first container starts on an
//! engine, a record of the run and the engine is written. A later daemon removes exactly what those records lead to.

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

pub struct ContainerTracker {
    state: String,
    run: String,
    records_folder: PathBuf,
    /// The records that existed before this daemon wrote any.
    stale_records: Vec<PathBuf>,
    pub(super) background: BackgroundTasks,
}

/// Says that one run of the daemon may have containers on an engine. It is stored as JSON.
#[derive(Serialize, Deserialize)]
struct EngineRecord {
    version: u32,
    run: String,
    endpoint: Endpoint,
}

impl ContainerTracker {
    pub fn new(state: &StateFolder, background: BackgroundTasks) -> io::Result<Self> {
        let records_folder = state.engines();
        let stale_records = fs::read_dir(&records_folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|record| record.path())
            .collect();
        let run = format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?);
        Ok(Self { state: state.0.to_string_lossy().into(), run, records_folder, stale_records, background })
    }

    pub(super) fn labels(&self, id: &SandboxId) -> HashMap<String, String> {
        let labels = [(STATE_LABEL, &*self.state), (RUN_LABEL, &self.run), (SANDBOX_LABEL, id)];
        labels.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Writes the record for this engine, unless it exists.
    pub(super) fn record_engine(&self, endpoint: &Endpoint) -> Result<()> {
        let path = self.records_folder.join(format!(
            "{}-{:.16}.json",
            self.run,
            blake3::hash(endpoint.address.as_bytes()).to_hex()
        ));
        let write = || {
            fs::create_dir_all(&self.records_folder)?;
            fs::write(
                &path,
                serde_json::to_vec(&EngineRecord {
                    version: 1,
                    run: self.run.clone(),
                    endpoint: endpoint.clone(),
                })?,
            )
        };
        let written: io::Result<()> = if path.exists() { Ok(()) } else { write() };
        written.map_err(|error| {
            Error::unavailable(format!("cannot write {}: {error}. Free some space there", path.display()))
        })
    }

    /// Removes, in the background, the containers that earlier daemons left.
    pub fn sweep(&self) {
        for path in self.stale_records.clone() {
            let state = self.state.clone();
            self.background.spawn(async move {
                let record = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
                // An engine that does not answer keeps its record, for a later daemon.
                if let Some(record) = record {
                    sweep(record, &state).await?;
                }
                fs::remove_file(path).ok()
            });
        }
    }
}

async fn sweep(EngineRecord { run, endpoint, .. }: EngineRecord, state: &str) -> Option<()> {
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

/// Kills and removes a container, and waits until it is gone. Returns false if the engine did not remove it. An engine
/// that has stopped removes the container when it starts again, and otherwise the next daemon does.
pub(super) async fn remove(engine: &Engine, name: &str) -> bool {
    let options = RemoveContainerOptions { force: true, v: true, ..RemoveContainerOptions::default() };
    let removal = async {
        loop {
            match engine.client.remove_container(name, Some(options.clone())).await {
                Ok(()) => return true,
                Err(error) if has_status(&error, 404) => return true,
                // The engine is already removing the container, or the container is between two states.
                Err(error) if has_status(&error, 409) || has_status(&error, 500) => {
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
