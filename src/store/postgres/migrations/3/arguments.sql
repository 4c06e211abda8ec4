-- Format 3, continued: the rows that functions take as arguments, where no table has their shape.
-- Replicas fill them in this order, so they cannot change within a format.

-- A task's new head and turn, and what the write expects to replace. A new task has no base.
CREATE TYPE a2ad_write AS (
    id uuid, agent text COLLATE "C", caller text COLLATE "C", context text COLLATE "C",
    state integer, stamp bigint, seq bigint, size bigint, attempts integer, version bigint, checksum integer,
    base_version bigint, base_state integer, has_ended boolean,
    changes_turn boolean, phase integer, due bigint, owner bigint, losses integer, is_suspect boolean,
    is_resumable boolean, last_step bigint
);

CREATE TYPE a2ad_new_link AS (
    child uuid, parent uuid, root uuid, key text, agent text, fingerprint bigint, is_detached boolean, ancestry bytea
);

CREATE TYPE a2ad_adoption AS (
    child uuid, parent uuid, root uuid, key text, agent text, fingerprint bigint, is_detached boolean, ancestry bytea,
    is_news boolean
);

-- The beginning of a wait leaves the last three fields null, and its end leaves the five before them null.
CREATE TYPE a2ad_wait_change AS (
    task uuid, awaited integer, until bigint, checksum integer, mark_news bigint, mark_questions bigint,
    woken_by integer, seen_news bigint, seen_questions bigint
);

-- What a write adds to the counts of its task's parent, if the task has one.
CREATE TYPE a2ad_change_for_parent AS (task uuid, working bigint, asking bigint, news bigint, questions bigint);

-- A dedupe key that a write frees.
CREATE TYPE a2ad_task_bytes AS (task uuid, bytes bytea);

CREATE TYPE a2ad_cursor AS (task uuid, id text COLLATE "C", version bigint, seq bigint, is_finished boolean);

CREATE TYPE a2ad_demand AS (agent text COLLATE "C", slots bigint, last_caller text COLLATE "C");

CREATE TYPE a2ad_scope AS (agent text COLLATE "C", caller text COLLATE "C");
