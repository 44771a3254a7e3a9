-- What the snapshot is for: user, setup, rescued, recording, base, part, checkpoint or volume. Callers see the first three.
ALTER TABLE snapshots ADD COLUMN kind TEXT NOT NULL DEFAULT 'user';
UPDATE snapshots SET kind = CASE
    WHEN role NOT NULL THEN role
    WHEN base_of NOT NULL THEN 'base'
    WHEN recording NOT NULL THEN 'recording'
    WHEN kept_until NOT NULL THEN 'rescued'
    WHEN name GLOB 'setup-*' AND length(name) = 30 AND substr(name, 7) NOT GLOB '*[^0-9a-fA-F]*' THEN 'setup'
    ELSE 'user'
END;

-- When the snapshot is deleted (RFC 3339). If NULL, it has no date of its own.
ALTER TABLE snapshots RENAME COLUMN kept_until TO expires_at;
UPDATE snapshots SET expires_at = NULL WHERE kind != 'rescued';
UPDATE snapshots SET expires_at = strftime('%Y-%m-%dT%H:%M:%SZ', created_at, '+7 days') WHERE kind = 'setup';

DROP INDEX snapshots_by_role;
ALTER TABLE snapshots DROP COLUMN role;
CREATE INDEX snapshots_by_kind ON snapshots (kind);
