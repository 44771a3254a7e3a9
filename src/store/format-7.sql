-- If set, the snapshot lacks the project's dependencies that its sandbox had not changed, and this is when the
-- sandbox got them. JSON: seconds and nanoseconds.
ALTER TABLE snapshots ADD COLUMN dependencies_at TEXT;
