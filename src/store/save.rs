//! Writing a snapshot, a batch at a time, so that a slow guest never holds the database.

use std::sync::Arc;

use rusqlite::{OptionalExtension, Transaction, params};

use super::{Error, SnapshotRecord, Store, VolumeBase};
use crate::api::{Name, SandboxId, SnapshotId};
use crate::wire::{Area, CHUNK, Entry, EntryKind, Piece};

const COMPRESSION_LEVEL: i32 = 1;
const MAX_PATH: usize = 4096;
/// Bytes that go in with one transaction.
const BATCH: usize = 8 << 20;
const FINISH: &str = "UPDATE snapshots SET complete = 1, size = ? WHERE number = ?";
const COPY_ENTRIES: &str = "INSERT INTO entries SELECT ?1, position, area, path, kind, mode, seconds, nanos, body, uid, gid FROM entries WHERE snapshot = ?2";
const COPY_USES: &str = "INSERT INTO uses SELECT ?1, hash FROM uses WHERE snapshot = ?2";
pub(super) const USE: &str = "INSERT OR IGNORE INTO uses VALUES (?, ?)";

/// Callers see only the listed ones.
#[derive(Clone)]
pub enum Purpose {
    Listed,
    /// What this sandbox's recording begins from.
    StartOf(SandboxId),
    BaseOf(SnapshotId),
    /// The files of that snapshot's service.
    PartOf(SnapshotId, Name),
    /// Of a persistent sandbox, with the JSON that starts it again.
    Checkpoint(SandboxId, String),
    Volume(Name, VolumeBase),
}

/// A snapshot that nobody sees until it is finished. Dropped before that, it is removed.
pub struct Draft {
    store: Arc<Store>,
    id: SnapshotId,
    number: i64,
    position: i64,
    size: i64,
    /// The latest entry, and the hashes of its chunks so far.
    open: Option<(Entry, Vec<u8>)>,
    /// The snapshot that a [`Piece::Again`] refers to.
    earlier: Option<i64>,
    volume: Option<VolumeBase>,
    finished: bool,
}

impl Store {
    /// Saves the tree that `produce` sends, all but its final [`Piece::End`].
    pub fn save<E: From<Error>>(
        self: &Arc<Self>,
        purpose: &Purpose,
        record: &SnapshotRecord,
        produce: impl FnOnce(&mut dyn FnMut(Piece) -> Result<(), E>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.begin_for(purpose, record)?.finish_with(produce)
    }

    pub fn begin_for(self: &Arc<Self>, purpose: &Purpose, record: &SnapshotRecord) -> Result<Draft, Error> {
        let record = match purpose {
            Purpose::Checkpoint(..) => record,
            Purpose::Listed if record.info.kept_until.is_none() => record,
            _ => &record.without_secrets(),
        };
        let (info, basis) = (&record.info, record.basis.as_ref());
        let (role, label) = match purpose {
            Purpose::Listed | Purpose::StartOf(_) | Purpose::BaseOf(_) => (None, None),
            Purpose::PartOf(_, service) => (Some("part"), Some(&**service)),
            Purpose::Checkpoint(sandbox, _) => (Some("checkpoint"), Some(&**sandbox)),
            Purpose::Volume(name, _) => (Some("volume"), Some(&**name)),
        };
        let connection = self.connection();
        let added = connection.execute(
            "INSERT INTO snapshots (id, project, name, template, workspace, env, created_at, image, image_user, image_env, recording, base_of, kept_until, machine, stack, role, label, part_of, resident, dependencies_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (project, name) DO NOTHING",
            params![
                &*info.snapshot_id,
                info.project,
                info.name.as_deref(),
                info.template,
                record.workspace,
                json(&record.env)?,
                info.created_at,
                basis.map(|basis| &*basis.image), basis.and_then(|basis| basis.user.as_ref()), basis.map(|basis| json(&basis.env)).transpose()?,
                if let Purpose::StartOf(id) = purpose { Some(&**id) } else { None },
                if let Purpose::BaseOf(id) = purpose { Some(&**id) } else { None },
                info.kept_until,
                record.machine.as_ref().map(json).transpose()?,
                json(&record.stack)?,
                role,
                label,
                if let Purpose::PartOf(id, _) = purpose { Some(&**id) } else { None },
                if let Purpose::Checkpoint(_, resident) = purpose { Some(resident) } else { None },
                record.dependencies_at.as_ref().map(json).transpose()?,
            ],
        )?;
        if added == 0 {
            return Err(Error::NameTaken(info.name.as_deref().unwrap_or_default().to_owned()));
        }
        let (id, number) = (info.snapshot_id.clone(), connection.last_insert_rowid());
        Ok(Draft {
            store: self.clone(),
            id,
            number,
            position: 0,
            size: 0,
            open: None,
            earlier: None,
            volume: if let Purpose::Volume(_, base) = purpose { Some(base.clone()) } else { None },
            finished: false,
        })
    }
}

fn json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

/// The number and size of a complete snapshot.
pub(super) fn find(
    connection: &rusqlite::Connection,
    id: &SnapshotId,
) -> rusqlite::Result<Option<(i64, i64)>> {
    let query = "SELECT number, size FROM snapshots WHERE id = ? AND complete";
    connection.query_row(query, [&**id], |row| Ok((row.get(0)?, row.get(1)?))).optional()
}

impl Draft {
    /// Lets its files refer to those of an earlier snapshot. False if that has gone.
    pub fn follow(&mut self, earlier: &SnapshotId) -> Result<bool, Error> {
        self.earlier = find(&self.store.connection(), earlier)?.map(|(number, _)| number);
        Ok(self.earlier.is_some())
    }

    /// Finishes it with the tree that `produce` sends, all but its final [`Piece::End`].
    pub fn finish_with<E: From<Error>>(
        mut self,
        produce: impl FnOnce(&mut dyn FnMut(Piece) -> Result<(), E>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut batch, mut weight) = (Vec::new(), 0);
        produce(&mut |piece| {
            weight += if let Piece::Data(bytes) = &piece { bytes.len() } else { 1024 };
            batch.push(piece);
            if weight >= BATCH {
                weight = 0;
                self.add(std::mem::take(&mut batch))?;
            }
            Ok(())
        })?;
        batch.push(Piece::End);
        Ok(self.add(batch)?)
    }

    /// Finishes it with another's files. No content is copied.
    pub fn copy(&mut self, original: &SnapshotId) -> Result<(), Error> {
        let mut connection = self.store.connection();
        let transaction = connection.transaction()?;
        let (original, size) = find(&transaction, original)?.ok_or(Error::Gone)?;
        transaction.execute(COPY_ENTRIES, [self.number, original])?;
        transaction.execute(COPY_USES, [self.number, original])?;
        transaction.execute(FINISH, [size, self.number])?;
        transaction.commit()?;
        self.finished = true;
        Ok(())
    }

    /// Begins it with another's files, but for one folder at the top. No content is copied.
    pub fn copy_without(&mut self, original: &SnapshotId, folder: &[u8]) -> Result<(), Error> {
        let mut connection = self.store.connection();
        let transaction = connection.transaction()?;
        let (original, size) = find(&transaction, original)?.ok_or(Error::Gone)?;
        transaction.execute(
            &format!("{COPY_ENTRIES} AND path != ?3 AND substr(path, 1, length(?4)) != ?4"),
            params![self.number, original, folder, [folder, b"/"].concat()],
        )?;
        transaction.execute(COPY_USES, [self.number, original])?;
        let next = "SELECT coalesce(max(position) + 1, 0) FROM entries WHERE snapshot = ?";
        self.position = transaction.query_row(next, [self.number], |row| row.get(0))?;
        self.size = size;
        Ok(transaction.commit()?)
    }

    /// Adds the next pieces of the tree. [`Piece::End`] finishes the snapshot.
    pub fn add(&mut self, pieces: Vec<Piece>) -> Result<(), Error> {
        let store = self.store.clone();
        let mut connection = store.connection();
        let transaction = connection.transaction()?;
        let (mut ended, mut volume_files) = (false, None);
        for piece in pieces {
            match piece {
                Piece::Entry(entry) => {
                    self.close_entry(&transaction)?;
                    self.open = Some((entry, Vec::new()));
                }
                Piece::Data(bytes) => self.add_chunk(&transaction, &bytes)?,
                Piece::Again { entry, size } => self.add_again(&transaction, entry, size)?,
                Piece::Omitted(_) => {}
                Piece::End => {
                    self.close_entry(&transaction)?;
                    if let Some(base) = &self.volume {
                        volume_files = Some(base.merge(&transaction, self.number, &mut self.size)?);
                    }
                    transaction.execute(FINISH, [self.size, self.number])?;
                    ended = true;
                }
            }
        }
        transaction.commit()?;
        self.volume.iter().zip(volume_files).for_each(|(base, files)| base.set(files));
        self.finished = ended;
        Ok(())
    }

    fn add_chunk(&mut self, transaction: &Transaction<'_>, bytes: &[u8]) -> Result<(), Error> {
        let Some((Entry { kind: EntryKind::File, .. }, hashes)) = &mut self.open else {
            return Err(Error::Malformed("data that belongs to no file"));
        };
        if bytes.len() > CHUNK {
            return Err(Error::Malformed("an oversized chunk"));
        }
        let hash = *blake3::hash(bytes).as_bytes();
        hashes.extend(hash);
        self.size += (bytes.len() as u64).cast_signed();
        transaction.prepare_cached(USE)?.execute(params![self.number, hash])?;
        if !transaction.prepare_cached("SELECT 1 FROM chunks WHERE hash = ?")?.exists([hash])? {
            let data = zstd::bulk::compress(bytes, COMPRESSION_LEVEL)
                .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
            transaction.prepare_cached("INSERT INTO chunks VALUES (?, ?)")?.execute(params![hash, data])?;
        }
        Ok(())
    }

    fn add_again(&mut self, transaction: &Transaction<'_>, entry: u32, size: u64) -> Result<(), Error> {
        let (Some((Entry { kind: EntryKind::File, .. }, hashes)), Some(earlier)) =
            (&mut self.open, self.earlier)
        else {
            return Err(Error::Malformed("a reference to no file"));
        };
        let mut query = transaction.prepare_cached(
            "SELECT body FROM entries WHERE snapshot = ? AND position = ? AND kind = 'file'",
        )?;
        let known: Vec<u8> =
            query.query_row([earlier, entry.into()], |row| row.get(0)).optional()?.ok_or(Error::Gone)?;
        // The size is what it counts for against the disk limit.
        if (known.len() / blake3::OUT_LEN) as u64 != size.div_ceil(CHUNK as u64) {
            return Err(Error::Malformed("a reference to a file of another size"));
        }
        let mut note_use = transaction.prepare_cached(USE)?;
        known
            .chunks(blake3::OUT_LEN)
            .try_for_each(|hash| note_use.execute(params![self.number, hash]).map(drop))?;
        hashes.extend(known);
        self.size += size.cast_signed();
        Ok(())
    }

    fn close_entry(&mut self, transaction: &Transaction<'_>) -> Result<(), Error> {
        let Some((entry, hashes)) = self.open.take() else { return Ok(()) };
        let area = match entry.area {
            Area::Workspace => "workspace",
            Area::Home => "home",
            Area::System => "system",
        };
        let (kind, body) = match entry.kind {
            EntryKind::Folder => ("folder", Vec::new()),
            EntryKind::File => ("file", hashes),
            EntryKind::Symlink(target) => ("symlink", target),
            EntryKind::HardLink(original) => ("hardlink", original),
            EntryKind::Unchanged => ("unchanged", Vec::new()),
        };
        if entry.path.len() > MAX_PATH || (kind != "file" && body.len() > MAX_PATH) {
            return Err(Error::Malformed("an oversized path"));
        }
        self.position += 1;
        let time = entry.modified;
        transaction.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
            params![
                self.number,
                self.position,
                area,
                entry.path,
                kind,
                entry.mode,
                time.seconds,
                time.nanos,
                body,
                entry.owner.map(|(user, _)| user),
                entry.owner.map(|(_, group)| group)
            ],
        )?;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.finished
            && let Err(error) = self.store.remove(&self.id)
        {
            tracing::warn!(snapshot = %self.id, %error, "an unfinished snapshot stays until the next start");
        }
    }
}
