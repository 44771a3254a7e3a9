CREATE TABLE snapshots (
    number     INTEGER PRIMARY KEY AUTOINCREMENT,
    id         TEXT NOT NULL UNIQUE,
    project    TEXT NOT NULL,
    name       TEXT,
    template   TEXT NOT NULL,
    workspace  TEXT,
    env        TEXT NOT NULL,              -- a JSON object
    created_at TEXT NOT NULL,              -- RFC 3339
    size       INTEGER NOT NULL DEFAULT 0,
    complete   INTEGER NOT NULL DEFAULT 0, -- unfinished ones are removed at start-up
    UNIQUE (project, name)
) STRICT;

CREATE TABLE entries (
    snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    position INTEGER NOT NULL,             -- a folder comes before what it holds
    area     TEXT NOT NULL,                -- workspace, home, system
    path     BLOB NOT NULL,
    kind     TEXT NOT NULL,                -- folder, file, symlink, hardlink
    mode     INTEGER NOT NULL,
    seconds  INTEGER NOT NULL,
    nanos    INTEGER NOT NULL,
    body     BLOB NOT NULL,                -- a link's target, or a file's chunk hashes end to end
    PRIMARY KEY (snapshot, position)
) STRICT, WITHOUT ROWID;

CREATE TABLE chunks (
    hash BLOB PRIMARY KEY,                 -- BLAKE3 of the plain bytes
    data BLOB NOT NULL                     -- one zstd frame
) STRICT;

CREATE TABLE uses (
    snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    hash     BLOB NOT NULL,
    PRIMARY KEY (snapshot, hash)
) STRICT, WITHOUT ROWID;

CREATE INDEX uses_by_hash ON uses (hash);
