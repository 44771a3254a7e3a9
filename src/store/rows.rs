//! Inserts, reads and deletes the rows of the `snapshots` table.

use rusqlite::{Connection, OptionalExtension, Row, named_params};

use super::database::{Database, Error, empty_log, json, parsed, unreadable};
use super::record::{Basis, SnapshotRecord, StoredKind};
use crate::api::{KeptWork, SnapshotId, SnapshotInfo, SnapshotKind};

/// Notes that a snapshot, given by its number, uses a chunk.
pub const INSERT_USE: &str = "INSERT OR IGNORE INTO uses VALUES (?, ?)";

/// The column `resident` of kept work, in JSON.
#[derive(serde::Serialize, serde::Deserialize)]
struct Kept {
    #[serde(flatten)]
    work: KeptWork,
    project_identity: Option<String>,
    #[serde(default)]
    is_unannounced: bool,
}

/// Inserts an unfinished snapshot, and returns its number.
pub fn insert(connection: &Connection, record: &SnapshotRecord) -> Result<i64, Error> {
    let SnapshotRecord { info, kind, .. } = record;
    let basis = record.basis.as_ref();
    let added = connection.execute(
        "INSERT INTO snapshots (id, kind, expires_at, project, name, template, workspace, env, created_at, image, image_user,
             image_env, machine, stack, dependencies_at, label, recording, base_of, part_of, resident)
         VALUES (:id, :kind, :expires_at, :project, :name, :template, :workspace, :env, :created_at, :image, :image_user,
             :image_env, :machine, :stack, :dependencies_at, :label, :recording, :base_of, :part_of, :resident)
         ON CONFLICT (project, name) DO NOTHING",
        named_params! {
            ":id": &*info.snapshot_id,
            ":kind": name_of(kind),
            ":expires_at": record.expires_at,
            ":project": info.project,
            ":name": info.name.as_deref(),
            ":template": info.template,
            ":workspace": record.workspace,
            ":env": to_json(&record.env)?,
            ":created_at": info.created_at,
            ":image": basis.map(|basis| &*basis.image),
            ":image_user": basis.and_then(|basis| basis.user.as_ref()),
            ":image_env": basis.map(|basis| to_json(&basis.env)).transpose()?,
            ":machine": record.machine.as_ref().map(to_json).transpose()?,
            ":stack": to_json(&record.stack)?,
            ":dependencies_at": record.dependencies_at.as_ref().map(to_json).transpose()?,
            ":label": kind.label(),
            ":recording": if let StoredKind::RecordingStart(id) = kind { Some(&**id) } else { None },
            ":base_of": if let StoredKind::BaseOf(id) = kind { Some(&**id) } else { None },
            ":part_of": if let StoredKind::Sidecar { of, .. } = kind { Some(&**of) } else { None },
            ":resident": match kind {
                StoredKind::Checkpoint { record, .. } => Some(record.clone()),
                _ => info.kept.clone().map(|work| to_json(&Kept { project_identity: work.project_identity.clone(), is_unannounced: work.is_unannounced, work })).transpose()?,
            },
        },
    )?;
    if added == 0 {
        return Err(Error::NameTaken(info.name.as_deref().unwrap_or_default().to_owned()));
    }
    Ok(connection.last_insert_rowid())
}

fn name_of(kind: &StoredKind) -> &'static str {
    match kind {
        StoredKind::User => "user",
        StoredKind::SetupCache => "setup",
        StoredKind::RescuedChanges => "rescued",
        StoredKind::Autosave(_) => "autosave",
        StoredKind::RecordingStart(_) => "recording",
        StoredKind::BaseOf(_) => "base",
        StoredKind::Sidecar { .. } => "part",
        StoredKind::Checkpoint { .. } => "checkpoint",
        StoredKind::Volume(_) => "volume",
    }
}

fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

/// Returns the complete snapshots that meet a condition, oldest first. A damaged row stays, and is left out.
pub fn select(
    database: &Database,
    condition: &'static str,
    values: impl rusqlite::Params,
) -> Result<Vec<SnapshotRecord>, Error> {
    let connection = database.connection();
    let mut query = connection.prepare_cached(&format!(
        "SELECT id, name, project, template, size, created_at, workspace, env, image, image_user, image_env, expires_at,
                machine, stack, dependencies_at, kind, label, coalesce(recording, base_of, part_of, resident)
         FROM snapshots WHERE complete AND {condition} ORDER BY number"
    ))?;
    let readable = |row: &Row<'_>| {
        Ok(record_in(row)
            .inspect_err(|error| tracing::warn!(%error, "a damaged snapshot is passed over"))
            .ok())
    };
    Ok(query.query_map(values, readable)?.filter_map(Result::transpose).collect::<Result<_, _>>()?)
}

fn record_in(row: &Row<'_>) -> rusqlite::Result<SnapshotRecord> {
    let kind = match row.get::<_, String>(15)?.as_str() {
        "user" => StoredKind::User,
        "setup" => StoredKind::SetupCache,
        "rescued" => StoredKind::RescuedChanges,
        "autosave" => StoredKind::Autosave(parsed(row, 16)?),
        "recording" => StoredKind::RecordingStart(parsed(row, 17)?),
        "base" => StoredKind::BaseOf(parsed(row, 17)?),
        "part" => StoredKind::Sidecar { of: parsed(row, 17)?, service: parsed(row, 16)? },
        "checkpoint" => StoredKind::Checkpoint { sandbox: parsed(row, 16)?, record: row.get(17)? },
        "volume" => StoredKind::Volume(parsed(row, 16)?),
        other => return Err(unreadable(15, format!("`{other}` is no kind of snapshot"))),
    };
    let machine = json(row, 12)?;
    let expires_at: Option<String> = row.get(11)?;
    let info = SnapshotInfo {
        snapshot_id: parsed(row, 0)?,
        name: row.get::<_, Option<String>>(1)?.and_then(|name| name.parse().ok()),
        project: row.get(2)?,
        kind: if machine.is_some() { SnapshotKind::Machine } else { SnapshotKind::Files },
        template: row.get(3)?,
        size: row.get::<_, i64>(4)?.cast_unsigned(),
        created_at: row.get(5)?,
        kept_until: expires_at.clone().filter(|_| kind != StoredKind::SetupCache),
        kept: match kind {
            StoredKind::User | StoredKind::RescuedChanges | StoredKind::Autosave(_) => {
                json(row, 17).unwrap_or_default().map(|Kept { work, project_identity, is_unannounced }| {
                    KeptWork { project_identity, is_unannounced, ..work }
                })
            }
            _ => None,
        },
    };
    let basis = match row.get::<_, Option<String>>(8)? {
        Some(_) => {
            Some(Basis { image: parsed(row, 8)?, user: row.get(9)?, env: json(row, 10)?.unwrap_or_default() })
        }
        None => None,
    };
    Ok(SnapshotRecord {
        info,
        kind,
        expires_at,
        workspace: row.get(6)?,
        env: json(row, 7)?.unwrap_or_default(),
        basis,
        machine,
        stack: json(row, 13)?.unwrap_or_default(),
        dependencies_at: json(row, 14)?,
    })
}

/// Returns the number and the size of a complete snapshot.
pub fn find(connection: &Connection, id: &SnapshotId) -> rusqlite::Result<Option<(i64, i64)>> {
    let query = "SELECT number, size FROM snapshots WHERE id = ? AND complete";
    connection.query_row(query, [&**id], |row| Ok((row.get(0)?, row.get(1)?))).optional()
}

/// Deletes a snapshot with its base and its sidecars' files, and the chunks that no other snapshot uses.
pub fn delete(database: &Database, id: &SnapshotId) -> Result<(), Error> {
    delete_one(database, id)?;
    let dependents = select(database, "(base_of = ?1 OR part_of = ?1)", [&**id])?;
    dependents.iter().try_for_each(|record| delete_one(database, record.id()))
}

fn delete_one(database: &Database, id: &SnapshotId) -> Result<(), Error> {
    database.delete_with(|connection| {
    let transaction = connection.transaction()?;
    transaction.execute(
        "DELETE FROM chunks WHERE hash IN (
             SELECT hash FROM uses AS mine JOIN snapshots ON number = mine.snapshot
             WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM uses WHERE hash = mine.hash AND snapshot != mine.snapshot))",
        [&**id],
    )?;
    let is_last_with_its_variables = transaction.query_row(
        "SELECT EXISTS (SELECT 1 FROM snapshots AS mine WHERE id = ?1 AND NOT EXISTS (
             SELECT 1 FROM snapshots WHERE id != ?1 AND env = mine.env AND stack IS mine.stack))",
        [&**id],
        |row| row.get(0),
    )?;
    let is_draft = transaction.prepare("SELECT 1 FROM snapshots WHERE id = ? AND NOT complete")?.exists([&**id])?;
    transaction.execute("DELETE FROM snapshots WHERE id = ?1", [&**id])?;
    transaction.commit()?;
    // The write-ahead log still has their values, or the pages of a draft that has filled the disk.
    if is_last_with_its_variables || is_draft {
        empty_log(connection);
    }
    Ok(())
    })
}
