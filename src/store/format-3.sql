CREATE TABLE approvals (
    number  INTEGER PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    request TEXT NOT NULL                  -- JSON: what was asked, and the answer so far
) STRICT;

CREATE TABLE trusted (
    project TEXT PRIMARY KEY,
    digest  TEXT NOT NULL                  -- SHA-256 of its .fumehood.toml
) STRICT;

-- If set, the snapshot is the starting state of that sandbox's recording, and no caller sees it.
ALTER TABLE snapshots ADD COLUMN recording TEXT;
