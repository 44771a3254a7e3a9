//! Reads a snapshot back, with every chunk checked against its hash.

use rusqlite::{OptionalExtension, Row, params};

use super::database::{Database, Error};
use crate::api::SnapshotId;
use crate::wire::{Area, CHUNK, Entry, EntryKind, Piece, Timestamp};

/// Entries read at a time. The database is free for others while they are sent.
const PAGE: i64 = 512;

/// Gives each piece of the snapshot's tree to `send`, but for the final [`Piece::End`].
pub fn send_tree<E: From<Error>>(
    database: &Database,
    id: &SnapshotId,
    mut send: impl FnMut(Piece) -> Result<(), E>,
) -> Result<(), E> {
    for after in (0..).map(|page| page * PAGE) {
        let entries = page(database, id, after)?;
        if entries.is_empty() {
            break;
        }
        for (entry, hashes) in entries {
            let path = String::from_utf8_lossy(&entry.path).into_owned();
            send(Piece::Entry(entry))?;
            for hash in hashes.chunks(blake3::OUT_LEN) {
                send(Piece::Data(chunk(database, hash, &path)?))?;
            }
        }
    }
    Ok(())
}

fn page(database: &Database, id: &SnapshotId, after: i64) -> Result<Vec<(Entry, Vec<u8>)>, Error> {
    let connection = database.connection();
    let mut find = connection.prepare_cached("SELECT number FROM snapshots WHERE id = ? AND complete")?;
    let number: i64 = find.query_row([&**id], |row| row.get(0)).optional()?.ok_or(Error::Gone)?;
    let mut query = connection.prepare_cached(
        "SELECT area, path, kind, mode, seconds, nanos, body, uid, gid FROM entries
         WHERE snapshot = ? AND position > ? ORDER BY position LIMIT ?",
    )?;
    query.query_and_then(params![number, after, PAGE], entry)?.collect()
}

fn chunk(database: &Database, hash: &[u8], path: &str) -> Result<Vec<u8>, Error> {
    let data: Option<Vec<u8>> =
        (database.connection().prepare_cached("SELECT data FROM chunks WHERE hash = ?")?)
            .query_row([hash], |row| row.get(0))
            .optional()?;
    data.and_then(|data| zstd::bulk::decompress(&data, CHUNK).ok())
        .filter(|bytes| blake3::hash(bytes).as_bytes() == hash)
        .ok_or_else(|| Error::Damaged(format!("the content of {path:?} is missing or corrupt")))
}

/// An entry, and the hashes of its content.
fn entry(row: &Row<'_>) -> Result<(Entry, Vec<u8>), Error> {
    let unknown = |word: &str| Error::Damaged(format!("an entry is of the unknown sort {word:?}"));
    let area = match row.get::<_, String>(0)?.as_str() {
        "workspace" => Area::Workspace,
        "home" => Area::Home,
        "system" => Area::System,
        other => return Err(unknown(other)),
    };
    let body = row.get(6)?;
    let (kind, hashes) = match row.get::<_, String>(2)?.as_str() {
        "file" => (EntryKind::File, body),
        "folder" => (EntryKind::Folder, Vec::new()),
        "symlink" => (EntryKind::Symlink(body), Vec::new()),
        "hardlink" => (EntryKind::HardLink(body), Vec::new()),
        "unchanged" => (EntryKind::Unchanged, Vec::new()),
        other => return Err(unknown(other)),
    };
    let owner = row.get::<_, Option<u32>>(7)?.zip(row.get(8)?);
    let modified = Timestamp { seconds: row.get(4)?, nanos: row.get(5)? };
    Ok((Entry { area, path: row.get(1)?, kind, mode: row.get(3)?, owner, modified }, hashes))
}
