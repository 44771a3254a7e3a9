//! Named volumes: folders that one sandbox leaves for the project's next.
//!
//! A volume is copied in at `create` and saved at the end, so it works on every runtime, and no two sandboxes
//! share a live file. A sandbox saves only what it has changed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;

use super::sandbox::Sandbox;
use super::{Context, capture, guest};
use crate::api::{Code, Error, GuestPath, Name, Result, Volumes};
use crate::store::{Purpose, Store, VolumeBase};
use crate::util::{blocking, lock};
use crate::wire::{Area, Entry, EntryKind, Manner, Piece, Reply, Request};

const MAX_VOLUMES: usize = 8;
const PATIENCE: Duration = Duration::from_secs(120);

/// A sandbox's volumes.
pub struct Attached {
    store: Arc<Store>,
    pub volumes: Volumes,
    shared: Vec<Name>,
    bases: BTreeMap<Name, VolumeBase>,
    /// Those that this sandbox is not to save.
    held_back: Mutex<Vec<Name>>,
}

impl Attached {
    pub fn new(store: &Arc<Store>, context: &Context, volumes: Volumes) -> Result<Self> {
        if volumes.len() > MAX_VOLUMES {
            return Err(Error::limit(format!("a sandbox may have {MAX_VOLUMES} volumes. Name fewer")));
        } else if let Some((name, path)) =
            volumes.iter().find(|(_, path)| ["/", crate::api::WORKDIR].contains(&&***path))
        {
            return Err(Error::invalid(format!(
                "the volume `{name}` cannot be all of {path}. Give a folder in that"
            )));
        }
        let shared = context.policy.storage.shared_volumes.clone();
        let bases = volumes.keys().map(|name| (name.clone(), VolumeBase::default())).collect();
        Ok(Self { store: store.clone(), volumes, shared, bases, held_back: Mutex::default() })
    }

    /// A shared one has no project.
    fn project_of(&self, name: &Name, sandbox: &Sandbox) -> String {
        if self.shared.contains(name) { String::new() } else { sandbox.info.project.clone() }
    }

    pub fn save_none(&self) {
        *lock(&self.held_back) = self.volumes.keys().cloned().collect();
    }

    /// It replaces no file, and adds none to a folder that `is_restored` from a snapshot. A volume is a cache, so a
    /// failure is only a warning.
    pub async fn bring_in(&self, sandbox: &Sandbox, is_restored: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, path) in &self.volumes {
            if let Err(error) = self.fill(sandbox, name, path, is_restored).await {
                lock(&self.held_back).push(name.clone());
                warnings.push(format!(
                    "the volume `{name}` is not all at {path}, and will not be saved: {}. `fumehood gc --volume {name}` removes it",
                    error.message
                ));
            }
        }
        warnings
    }

    async fn fill(&self, sandbox: &Sandbox, name: &Name, path: &GuestPath, is_restored: bool) -> Result<()> {
        if is_restored && sandbox.guest.is_folder(path).await?.is_some() {
            return Ok(());
        }
        let (store, project) = (self.store.clone(), self.project_of(name, sandbox));
        let (label, place, base) = (name.to_string(), path.clone(), self.bases[name].clone());
        let produce = move |send: &mut dyn FnMut(Piece) -> Result<()>| {
            let mut all = store.volumes()?.into_iter();
            all.find(|one| one.label == label && one.record.info.project == project).map_or(
                Ok(()),
                |volume| {
                    store.begin_volume(&volume.record.info.snapshot_id, &base)?;
                    store.restore(&volume.record.info.snapshot_id, |piece| send(moved(piece, &place)))
                },
            )
        };
        sandbox.guest.import(Manner::Around, produce).await
    }
}

/// Returns what to say of those that could not be saved.
pub async fn put_away(sandbox: &Sandbox) -> Vec<String> {
    let mut failures = Vec::new();
    let Some(attached) = &sandbox.origin.volumes else { return failures };
    let held_back = lock(&attached.held_back).clone();
    for (name, path) in attached.volumes.iter().filter(|(name, _)| !held_back.contains(name)) {
        let (store, project) = (attached.store.clone(), attached.project_of(name, sandbox));
        let save = async {
            capture::save_path(
                &attached.store,
                sandbox,
                path,
                project,
                Purpose::Volume(name.clone(), attached.bases[name].clone()),
            )
            .await?;
            blocking(move || Ok(store.remove_replaced()?)).await
        };
        let failure = guest::within(PATIENCE, save).await.err().filter(|error| error.code != Code::NotFound);
        failures.extend(failure.map(|error| format!("the volume `{name}` was not saved: {}", error.message)));
    }
    failures
}

/// Copies a file or folder from one sandbox into another. False if it is not there.
pub async fn copy_across(
    source: &Sandbox,
    from: &GuestPath,
    target: &Sandbox,
    to: &GuestPath,
) -> Result<bool> {
    let mut channel = source.guest.open(&Request::Export(from.to_string())).await?;
    let mut reply = match guest::next(&mut channel.rx).await {
        Err(error) if error.code == Code::NotFound => return Ok(false),
        reply => reply?,
    };
    let ((pieces, mut received), to) = (mpsc::channel(16), to.clone());
    let write = target.guest.import(Manner::Over, move |send| {
        std::iter::from_fn(|| received.blocking_recv()).try_for_each(|piece| send(moved(piece, &to)))
    });
    let read = async move {
        let mut room = target.limits.disk_mb.get() << 20;
        loop {
            let Reply::Piece(piece) = reply else { return Err(guest::confused()) };
            room = room
                .checked_sub(capture::cost(&piece))
                .ok_or_else(|| Error::limit(format!("{from} is over disk_mb")))?;
            // A writer that has stopped says why.
            if piece == Piece::End || pieces.send(piece).await.is_err() {
                return Ok(());
            }
            reply = guest::next(&mut channel.rx).await?;
        }
    };
    tokio::try_join!(read, write).map(|_| true)
}

/// A piece of the tree at one path, put at another. All of it becomes the new sandbox's user's.
fn moved(piece: Piece, to: &GuestPath) -> Piece {
    let Piece::Entry(entry) = piece else { return piece };
    let to = Path::new(&**to);
    let (area, top) = to.strip_prefix("~").map_or((Area::System, to), |rest| (Area::Home, rest));
    let path = PathBuf::from_iter(top.join(OsStr::from_bytes(&entry.path)).components());
    let kind = if let EntryKind::HardLink(_) = entry.kind { EntryKind::Unchanged } else { entry.kind };
    Piece::Entry(Entry { area, path: path.as_os_str().as_bytes().into(), kind, owner: None, ..entry })
}
