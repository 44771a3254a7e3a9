//! Writes a snapshot a batch at a time, so that a slow guest never holds the database.

use rusqlite::{OptionalExtension, Transaction, params};

use super::database::{Database, Error};
use super::record::SnapshotRecord;
use super::rows::{self, INSERT_USE, find};
use super::volume::VolumeBase;
use crate::api::SnapshotId;
use crate::wire::{Area, CHUNK, Entry, EntryKind, Piece};

const COMPRESSION_LEVEL: i32 = 1;
const MAX_PATH: usize = 4096;
/// Bytes that go in with one transaction.
const BATCH: usize = 8 << 20;
const FINISH: &str = "UPDATE snapshots SET complete = 1, size = ? WHERE number = ?";
const COPY_ENTRIES: &str = "INSERT INTO entries SELECT ?1, position, area, path, kind, mode, seconds, nanos, body, uid, gid FROM entries WHERE snapshot = ?2";
const COPY_USES: &str = "INSERT INTO uses SELECT ?1, hash FROM uses WHERE snapshot = ?2";

/// A snapshot that nobody sees until it is finished. Dropped before that, it is removed.
pub struct Draft {
    database: Database,
    id: SnapshotId,
    number: i64,
    position: i64,
    size: i64,
    /// The latest entry, and the hashes of its chunks so far.
    open: Option<(Entry, Vec<u8>)>,
    /// The snapshot that a [`Piece::Reuse`] refers to.
    earlier: Option<i64>,
    volume: Option<VolumeBase>,
    finished: bool,
}

impl Draft {
    pub(super) fn begin(database: &Database, record: &SnapshotRecord) -> Result<Self, Error> {
        let number = rows::insert(&database.connection(), record)?;
        Ok(Self {
            database: database.clone(),
            id: record.id().clone(),
            number,
            position: 0,
            size: 0,
            open: None,
            earlier: None,
            volume: None,
            finished: false,
        })
    }

    /// Has a volume's draft take in, as it finishes, what other sandboxes have saved since `base`.
    pub fn merge_volume(&mut self, base: VolumeBase) {
        self.volume = Some(base);
    }

    /// Lets the files refer to those of an earlier snapshot. Returns false if that snapshot has gone.
    pub fn follow(&mut self, earlier: &SnapshotId) -> Result<bool, Error> {
        self.earlier = find(&self.database.connection(), earlier)?.map(|(number, _)| number);
        Ok(self.earlier.is_some())
    }

    /// Finishes the snapshot with the tree that `produce` sends, all but its final [`Piece::End`].
    pub fn finish_with<E: From<Error>>(
        mut self,
        produce: impl FnOnce(&mut dyn FnMut(Piece) -> Result<(), E>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut batch = Vec::new();
        let mut weight = 0;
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

    /// Finishes the snapshot with another snapshot's files. No content is copied.
    pub fn copy(&mut self, original: &SnapshotId) -> Result<(), Error> {
        let mut connection = self.database.connection();
        let transaction = connection.transaction()?;
        let (original, size) = find(&transaction, original)?.ok_or(Error::Gone)?;
        transaction.execute(COPY_ENTRIES, [self.number, original])?;
        transaction.execute(COPY_USES, [self.number, original])?;
        transaction.execute(FINISH, [size, self.number])?;
        transaction.commit()?;
        self.finished = true;
        Ok(())
    }

    /// Begins the snapshot with another snapshot's files, but for one folder at the top. No content is copied.
    pub fn copy_without(&mut self, original: &SnapshotId, folder: &[u8]) -> Result<(), Error> {
        let mut connection = self.database.connection();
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
        let database = self.database.clone();
        let mut connection = database.connection();
        let transaction = connection.transaction()?;
        let mut ended = false;
        let mut volume_files = None;
        for piece in pieces {
            match piece {
                Piece::Entry(entry) => {
                    self.close_entry(&transaction)?;
                    self.open = Some((entry, Vec::new()));
                }
                Piece::Data(bytes) => self.add_chunk(&transaction, &bytes)?,
                Piece::Reuse { entry, size } => self.add_again(&transaction, entry, size)?,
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
        transaction.prepare_cached(INSERT_USE)?.execute(params![self.number, hash])?;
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
        let mut note_use = transaction.prepare_cached(INSERT_USE)?;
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
            && let Err(error) = rows::delete(&self.database, &self.id)
        {
            tracing::warn!(snapshot = %self.id, %error, "an unfinished snapshot stays until the next start");
        }
    }
}
