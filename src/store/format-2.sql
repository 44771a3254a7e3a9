-- The id of the image that the snapshot's files lie over. NULL for the host template.
ALTER TABLE snapshots ADD COLUMN image TEXT;
-- The template's own `user`, and its `env` as a JSON object.
ALTER TABLE snapshots ADD COLUMN image_user TEXT;
ALTER TABLE snapshots ADD COLUMN image_env TEXT;

-- NULL for the user that commands run as. An entry's kind may now be `unchanged`: as the template has it.
ALTER TABLE entries ADD COLUMN uid INTEGER;
ALTER TABLE entries ADD COLUMN gid INTEGER;
