-- If set, the snapshot has memory and processes too, in a folder named by its id. JSON: its runtime and limits.
ALTER TABLE snapshots ADD COLUMN machine TEXT;
