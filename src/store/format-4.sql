-- If set, the snapshot holds only an ended sandbox's unapplied files, and is deleted at this time (RFC 3339).
ALTER TABLE snapshots ADD COLUMN kept_until TEXT;
-- If set, it is what that snapshot's workspace is compared with, and no caller sees it.
ALTER TABLE snapshots ADD COLUMN base_of TEXT;
