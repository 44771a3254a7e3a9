use std::path::Path;

use proptest::prelude::*;
use rusqlite::Connection;

use super::database::MIGRATIONS;
use super::*;
use crate::api::{Env, SnapshotId, SnapshotInfo, SnapshotKind, Stack};
use crate::wire::{Area, Entry, EntryKind, Piece, Timestamp};

struct Store {
    database: Database,
    snapshots: SnapshotStore,
}

impl std::ops::Deref for Store {
    type Target = SnapshotStore;

    fn deref(&self) -> &SnapshotStore {
        &self.snapshots
    }
}

fn open(path: impl AsRef<Path>) -> Store {
    let database = Database::open(path.as_ref()).unwrap();
    Store { snapshots: SnapshotStore::open(database.clone()).unwrap(), database }
}

fn record(name: Option<&str>) -> SnapshotRecord {
    let info = SnapshotInfo {
        snapshot_id: SnapshotId::random().unwrap(),
        name: name.map(|name| name.parse().unwrap()),
        project: "/p".into(),
        kind: SnapshotKind::Files,
        template: "host".into(),
        size: 0,
        created_at: "2026-01-01T00:00:00Z".into(),
        kept_until: None,
        kept: None,
    };
    SnapshotRecord {
        kind: StoredKind::User,
        expires_at: None,
        basis: None,
        machine: None,
        dependencies_at: None,
        info,
        workspace: None,
        env: Env::default(),
        stack: Stack::default(),
    }
}

fn entry(path: &[u8], kind: EntryKind) -> Piece {
    let modified = Timestamp { seconds: -5, nanos: 7 };
    Piece::Entry(Entry {
        area: Area::Home,
        path: path.to_vec(),
        kind,
        mode: 0o4751,
        owner: Some((7, 8)),
        modified,
    })
}

fn file(content: &str) -> Vec<Piece> {
    vec![entry(b"a.txt", EntryKind::File), Piece::Data(content.into())]
}

fn save(store: &Store, pieces: &[Piece], batch: usize) -> SnapshotId {
    let record = record(None);
    let mut draft = store.begin(&record).unwrap();
    pieces.chunks(batch).chain([&[Piece::End][..]]).for_each(|batch| draft.add(batch.to_vec()).unwrap());
    record.info.snapshot_id
}

fn restore(store: &Store, id: &SnapshotId) -> Result<Vec<Piece>, Error> {
    let mut pieces = Vec::new();
    store.restore(id, |piece| {
        pieces.push(piece);
        Ok::<_, Error>(())
    })?;
    Ok(pieces)
}

fn chunks(store: &Store) -> u32 {
    store.database.connection().query_row("SELECT count(*) FROM chunks", [], |row| row.get(0)).unwrap()
}

#[test]
fn content_is_stored_once_and_goes_with_its_last_user() {
    let store = open(":memory:");
    let first = save(&store, &[file("shared"), file("own")].concat(), 10);
    let second = save(&store, &file("shared"), 10);
    assert_eq!(chunks(&store), 2);
    store.remove(&first).unwrap();
    assert_eq!((chunks(&store), restore(&store, &second).unwrap()), (1, file("shared")));
    assert!(matches!(restore(&store, &first), Err(Error::Gone)));
    store.remove(&second).unwrap();
    assert_eq!(chunks(&store), 0);
}

#[test]
fn a_snapshot_cut_short_by_a_crash_is_never_seen_and_is_swept() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path().join("db"));
    let mut draft = store.begin(&record(Some("n"))).unwrap();
    draft.add(file("half")).unwrap();
    std::mem::forget(draft);
    assert!(store.listed(None, None).unwrap().is_empty());
    assert!(matches!(store.begin(&record(Some("n"))), Err(Error::NameTaken(_))));

    let store = open(folder.path().join("db"));
    assert_eq!(chunks(&store), 0);
    assert!(store.begin(&record(Some("n"))).is_ok());
}

#[test]
fn a_corrupt_chunk_is_found_and_its_file_named() {
    let store = open(":memory:");
    let id = save(&store, &file("right"), 10);
    store
        .database
        .connection()
        .execute("UPDATE chunks SET data = ?", [zstd::bulk::compress(b"wrong", 1).unwrap()])
        .unwrap();
    assert!(restore(&store, &id).unwrap_err().to_string().contains("a.txt"));
}

#[test]
fn a_file_that_refers_to_an_earlier_snapshot_outlives_that() {
    let store = open(":memory:");
    let first = save(&store, &[file("one"), file("two")].concat(), 10);
    let again = |entry_number, size| {
        let record = record(None);
        let mut draft = store.begin(&record).unwrap();
        assert!(draft.follow(&first).unwrap());
        let pieces =
            vec![entry(b"a.txt", EntryKind::File), Piece::Reuse { entry: entry_number, size }, Piece::End];
        draft.add(pieces).map(|()| record.info.snapshot_id)
    };
    assert!(matches!(again(3, 3), Err(Error::Gone)) && matches!(again(2, 0), Err(Error::Malformed(_))));
    let second = again(2, 3).unwrap();
    store.remove(&first).unwrap();
    assert_eq!((chunks(&store), restore(&store, &second).unwrap()), (1, file("two")));
}

#[test]
fn a_malformed_tree_is_refused() {
    let store = open(":memory:");
    let stray = vec![entry(b"d", EntryKind::Folder), Piece::Data(vec![1])];
    let long = vec![entry(&[b'x'; 5000], EntryKind::Folder), Piece::End];
    for pieces in [stray, long] {
        assert!(matches!(store.begin(&record(None)).unwrap().add(pieces), Err(Error::Malformed(_))));
    }
}

#[test]
fn each_earlier_format_opens_whole() {
    (1..MIGRATIONS.len()).for_each(assert_opens_whole);
}

fn assert_opens_whole(format: usize) {
    let folder = tempfile::tempdir().unwrap();
    let old = Connection::open(folder.path().join("db")).unwrap();
    old.execute_batch(MIGRATIONS[0]).unwrap();
    old.execute_batch(
        "INSERT INTO snapshots VALUES (1, 'snap_0123456789ab', '/p', 'n', 'host', NULL, '{}', 'then', 0, 1);
         INSERT INTO entries VALUES (1, 1, 'home', X'61', 'symlink', 511, 1, 2, X'62');",
    )
    .unwrap();
    MIGRATIONS[1..format].iter().for_each(|step| old.execute_batch(step).unwrap());
    old.execute_batch(&format!("PRAGMA user_version = {format}")).unwrap();
    let store = open(folder.path().join("db"));
    assert!(
        ApprovalStore(store.database.clone()).approvals().unwrap().is_empty()
            && store.recording_starts().unwrap().is_empty()
    );
    let [record] = &store.listed(None, None).unwrap()[..] else { panic!("one snapshot") };
    let [Piece::Entry(entry)] = &restore(&store, &record.info.snapshot_id).unwrap()[..] else {
        panic!("one entry")
    };
    assert_eq!((&record.basis, entry.owner, &entry.kind), (&None, None, &EntryKind::Symlink(b"b".into())));
    assert_eq!(record.dependencies_at, None);
}

#[test]
fn each_snapshot_of_the_released_format_gets_its_kind_and_expiry() {
    let folder = tempfile::tempdir().unwrap();
    let old = Connection::open(folder.path().join("db")).unwrap();
    MIGRATIONS[..6].iter().for_each(|step| old.execute_batch(step).unwrap());
    old.execute_batch(
        "PRAGMA user_version = 6;
         WITH given (id, name, kept_until, base_of, recording, role, label, part_of, resident) AS (VALUES
             ('snap_1', 'setup-mine', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
             ('snap_2', 'setup-0123456789abcdef01234567', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
             ('snap_3', NULL, '2026-02-01T00:00:00Z', NULL, NULL, NULL, NULL, NULL, NULL),
             ('snap_4', NULL, '2026-02-01T00:00:00Z', 'snap_3', NULL, NULL, NULL, NULL, NULL),
             ('snap_5', NULL, NULL, NULL, 'sb_1', NULL, NULL, NULL, NULL),
             ('snap_6', NULL, NULL, NULL, NULL, 'part', 'db', 'snap_1', NULL),
             ('snap_7', NULL, NULL, NULL, NULL, 'checkpoint', 'sb_2', NULL, '{}'),
             ('snap_8', NULL, NULL, NULL, NULL, 'volume', 'npm', NULL, NULL))
         INSERT INTO snapshots (id, name, kept_until, base_of, recording, role, label, part_of, resident, project, template,
             env, created_at, complete)
         SELECT *, '/p', 'host', '{}', '2026-01-01T10:00:00Z', 1 FROM given;",
    )
    .unwrap();
    let store = open(folder.path().join("db"));
    let all = rows::select(&store.database, "1", []).unwrap();
    let found = Vec::from_iter(all.iter().map(|record| (record.kind.clone(), record.expires_at.as_deref())));
    let expected = [
        (StoredKind::User, None),
        (StoredKind::SetupCache, Some("2026-01-08T10:00:00Z")),
        (StoredKind::RescuedChanges, Some("2026-02-01T00:00:00Z")),
        (StoredKind::BaseOf("snap_3".parse().unwrap()), None),
        (StoredKind::RecordingStart("sb_1".parse().unwrap()), None),
        (StoredKind::Sidecar { of: "snap_1".parse().unwrap(), service: "db".parse().unwrap() }, None),
        (StoredKind::Checkpoint { sandbox: "sb_2".parse().unwrap(), record: "{}".into() }, None),
        (StoredKind::Volume("npm".parse().unwrap()), None),
    ];
    assert_eq!(found, expected);
    let kept_until =
        Vec::from_iter(store.listed(None, None).unwrap().into_iter().map(|record| record.info.kept_until));
    assert_eq!(kept_until, [None, None, Some("2026-02-01T00:00:00Z".into())]);
}

#[test]
fn a_later_format_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    open(folder.path().join("db")).database.connection().pragma_update(None, "user_version", 99).unwrap();
    assert!(matches!(Database::open(&folder.path().join("db")), Err(Error::TooNew(99))));
}

#[test]
fn a_tree_longer_than_a_page_comes_back_whole() {
    let store = open(":memory:");
    let pieces: Vec<_> = (0..1300).flat_map(|number| file(&number.to_string())).collect();
    assert_eq!(restore(&store, &save(&store, &pieces, 700)).unwrap(), pieces);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_tree_comes_back_as_it_went(items: Vec<(u8, Vec<u8>, Vec<u8>)>, batch in 1usize..9) {
        let pieces: Vec<_> = items.into_iter().take(12).flat_map(|(kind, path, body)| match kind % 4 {
            0 => vec![entry(&path, EntryKind::Folder)],
            1 => vec![entry(&path, EntryKind::Symlink(body))],
            2 => vec![entry(&path, EntryKind::HardLink(body))],
            _ => [entry(&path, EntryKind::File)].into_iter().chain(body.chunks(40).map(|chunk| Piece::Data(chunk.into()))).collect(),
        }).collect();
        let store = open(":memory:");
        prop_assert_eq!(restore(&store, &save(&store, &pieces, batch)).unwrap(), pieces);
    }
}
