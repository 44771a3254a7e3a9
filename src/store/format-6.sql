-- The services that a sandbox from the snapshot starts, as JSON.
ALTER TABLE snapshots ADD COLUMN stack TEXT;

-- If set, no caller sees it. It is a `volume`, a persistent sandbox's `checkpoint`, or the `part` of another
-- snapshot that holds one service's files.
ALTER TABLE snapshots ADD COLUMN role TEXT;
-- The volume's name, the sandbox's id, or the service's name. Of two volumes or checkpoints, the later counts.
ALTER TABLE snapshots ADD COLUMN label TEXT;
ALTER TABLE snapshots ADD COLUMN part_of TEXT;
-- For a checkpoint, as JSON: all else that it takes to start the sandbox again.
ALTER TABLE snapshots ADD COLUMN resident TEXT;

CREATE INDEX snapshots_by_role ON snapshots (role);
CREATE INDEX snapshots_by_whole ON snapshots (part_of);
CREATE INDEX snapshots_by_base ON snapshots (base_of);
