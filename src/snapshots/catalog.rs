//! Finds, loads and removes the snapshots and volumes that a caller may see.

use std::sync::Arc;
use std::time::SystemTime;

use super::forks::ForkCache;
use super::memory::MemorySnapshots;
use super::retention::{self, AgeLimits};
use crate::api::{Error, Name, Reference, Result, SnapshotId};
use crate::gate::{AuditLog, CallContext};
use crate::store::{SnapshotRecord, SnapshotStore, StateFolder, StoredKind};
use crate::util::blocking;
use crate::workspace::{Mirrors, Tree};

pub struct Snapshots {
    pub store: SnapshotStore,
    pub memory: MemorySnapshots,
    pub forks: Arc<ForkCache>,
    /// It has the space for the content of loaded trees.
    mirrors: Arc<Mirrors>,
    audit_log: Arc<AuditLog>,
}

impl Snapshots {
    pub fn open(
        state: &StateFolder,
        store: SnapshotStore,
        mirrors: Arc<Mirrors>,
        audit_log: Arc<AuditLog>,
    ) -> Result<Self> {
        Ok(Self {
            memory: MemorySnapshots::open(state.machines(), &store)?,
            forks: Arc::default(),
            store,
            mirrors,
            audit_log,
        })
    }

    /// Runs work on the store, off the threads that serve calls.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&SnapshotStore) -> std::result::Result<T, crate::store::Error> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        blocking(move || Ok(work(&store)?)).await
    }

    /// Returns the caller's snapshots, oldest first.
    pub async fn list(&self, context: &CallContext) -> Result<Vec<SnapshotRecord>> {
        self.select(context, None).await
    }

    /// Notes that the caller is being told of these snapshots, and gives each the expiry that it then has.
    pub async fn announce(&self, records: &mut [SnapshotRecord]) {
        let earliest = retention::expiry_after_notice();
        for record in records.iter_mut().filter(|record| retention::is_unannounced(record)) {
            record.info.kept_until = record.info.kept_until.take().map(|until| until.max(earliest.clone()));
            let (id, earliest) = (record.id().clone(), earliest.clone());
            // If this fails, the work stays for longer.
            self.with_store(move |store| store.announce(&id, &earliest)).await.ok();
        }
    }

    pub async fn find(&self, context: &CallContext, reference: &Reference) -> Result<SnapshotRecord> {
        let found = self.select(context, Some(reference.clone())).await?;
        context.pick(reference, found, |record| &record.info.project)?.ok_or_else(|| {
            Error::not_found(format!("there is no snapshot `{reference}`. List the ones that exist"))
        })
    }

    /// A snapshot that is past its own date is left out.
    async fn select(
        &self,
        context: &CallContext,
        reference: Option<Reference>,
    ) -> Result<Vec<SnapshotRecord>> {
        let project = context.confinement();
        let (own, identity) = (context.project_name(), context.project_identity());
        self.with_store(move |store| {
            let mut records = store.listed(project.as_deref(), reference.as_deref())?;
            let moved = identity.map(|identity| store.kept_before_rename(&own, &identity)).transpose()?;
            for record in moved.into_iter().flatten() {
                records.retain(|other| other.id() != record.id());
                records.extend(reference.as_deref().is_none_or(|id| id == &**record.id()).then_some(record));
            }
            records.retain(|record| !retention::is_past_its_date(record));
            Ok(records)
        })
        .await
    }

    /// Returns the set-up result of this name, and removes those of the project's results that are too old or too many.
    pub async fn find_setup(&self, project: String, name: Name) -> Result<Option<SnapshotRecord>> {
        self.with_store(move |store| {
            let results = store
                .listed(Some(&project), None)?
                .into_iter()
                .filter(|record| record.kind == StoredKind::SetupCache);
            let mut found = None;
            for (newer, record) in results.rev().enumerate() {
                if retention::is_setup_spent(&record, newer) {
                    store.remove(record.id())?;
                } else if record.info.name.as_ref() == Some(&name) {
                    found = Some(record);
                }
            }
            Ok(found)
        })
        .await
    }

    /// Returns the volumes that the caller may see.
    pub async fn volumes(&self, context: &CallContext) -> Result<Vec<SnapshotRecord>> {
        let mut all = self.with_store(SnapshotStore::volumes).await?;
        all.retain(|volume| volume.info.project.is_empty() || context.may_see(&volume.info.project));
        Ok(all)
    }

    /// Returns a snapshot's size in bytes, with any memory.
    pub fn size_of(&self, record: &SnapshotRecord) -> u64 {
        record.info.size + record.machine.map_or(0, |_| self.memory.size_of(record.id()))
    }

    /// Removes a snapshot or a volume, and returns the name that a caller knows it by.
    pub async fn remove(&self, record: &SnapshotRecord) -> Result<String> {
        let id = record.id().clone();
        self.with_store(move |store| store.remove(&id)).await?;
        self.memory.remove(record.id()).await;
        Ok(record.kind.label().unwrap_or(record.id()).into())
    }

    /// Does as [`Self::remove`], and puts the removal of kept work on record.
    pub async fn remove_unasked(&self, record: SnapshotRecord, cause: &'static str) -> Result<String> {
        let (audit_log, gone) = (self.audit_log.clone(), record.clone());
        self.with_store(move |store| retention::remove(store, &audit_log, &gone, cause)).await?;
        self.remove(&record).await
    }

    /// Removes those of the caller's snapshots and volumes that have reached an age limit, and returns their names.
    pub async fn expire(&self, context: &CallContext, limits: AgeLimits) -> Result<Vec<String>> {
        let mut removed = Vec::new();
        let project = context.confinement();
        let snapshots = self.with_store(move |store| store.listed(project.as_deref(), None)).await?;
        for record in [snapshots, self.volumes(context).await?].concat() {
            if retention::is_expired(&record, limits, SystemTime::now()) {
                removed.push(self.remove_unasked(record, retention::EXPIRED).await?);
            }
        }
        Ok(removed)
    }

    /// Removes the shared lower layers that no fork uses.
    pub async fn remove_unused_layers(&self) -> Result<()> {
        let forks = self.forks.clone();
        blocking(move || {
            forks.remove_unused();
            Ok(())
        })
        .await
    }

    /// Loads the tree that a snapshot's workspace is compared with.
    pub async fn load_base(&self, id: &SnapshotId) -> Result<Option<Tree>> {
        let id = id.clone();
        match self.with_store(move |store| store.base_of(&id)).await? {
            Some(base) => self.load_tree(base).await.map(Some),
            None => Ok(None),
        }
    }

    /// Loads a snapshot that the host itself has stored from a tree, so that its paths have been checked.
    pub async fn load_tree(&self, id: SnapshotId) -> Result<Tree> {
        let store = self.store.clone();
        let blob_writer = self.mirrors.blob_writer();
        blocking(move || Tree::receive(blob_writer, |send| store.restore(&id, send))).await
    }
}
