-- Format 3. Tables are changed in place, so that they keep their grants and their publications, and
-- so that no finished task is rewritten.

-- From this format on, the functions are those in ../../functions. Dropping the old ones shuts out a
-- replica of an older format that was frozen past its lease.
DROP TRIGGER a2ad_forget_failure ON a2ad_hooks;
DROP FUNCTION
    a2ad_backlog, a2ad_changes, a2ad_children_of, a2ad_claim_hooks, a2ad_claim_tasks, a2ad_commit, a2ad_commit_2,
    a2ad_commit_waits, a2ad_delete_tasks, a2ad_finish_purge, a2ad_forget_failure, a2ad_grant, a2ad_is_alive,
    a2ad_list, a2ad_objects, a2ad_page, a2ad_read, a2ad_read_many, a2ad_read_small, a2ad_renew, a2ad_renew_lease,
    a2ad_report, a2ad_search, a2ad_search_hooks, a2ad_sweep, a2ad_sweep_2, a2ad_sweep_memories, a2ad_take_due,
    a2ad_take_queued, a2ad_webhook_fits;

-- Nor can such a replica get another lease.
DELETE FROM a2ad_replicas;
ALTER TABLE a2ad_replicas ALTER format DROP DEFAULT, ADD CONSTRAINT a2ad_replicas_format CHECK (format >= 3);

-- The last hash is that of the installed functions, and the others are of those that they replaced.
ALTER TABLE a2ad_format DROP oldest_writer,
    ADD function_hashes text[] NOT NULL DEFAULT '{}',
    ADD functions_release integer[] NOT NULL DEFAULT '{}';

ALTER TABLE a2ad_tasks RENAME tenant TO agent;
ALTER TABLE a2ad_tasks RENAME attempt TO attempts;
ALTER TABLE a2ad_counts RENAME tenant TO agent;
ALTER TABLE a2ad_memories RENAME tenant TO agent;
ALTER TABLE a2ad_paused_agents RENAME tenant TO agent;
ALTER TABLE a2ad_events RENAME bulk TO only_chunks;

ALTER TABLE a2ad_receipts RENAME TO a2ad_dedupe_keys;
ALTER INDEX a2ad_receipts_pkey RENAME TO a2ad_dedupe_keys_pkey;
ALTER INDEX a2ad_receipts_by_stamp RENAME TO a2ad_dedupe_keys_by_stamp;
ALTER TABLE a2ad_hooks RENAME TO a2ad_webhooks;
ALTER INDEX a2ad_hooks_pkey RENAME TO a2ad_webhooks_pkey;
ALTER INDEX a2ad_hooks_by_owner RENAME TO a2ad_webhooks_by_owner;
ALTER TABLE a2ad_hook_failures RENAME TO a2ad_webhook_failures;
ALTER INDEX a2ad_hook_failures_pkey RENAME TO a2ad_webhook_failures_pkey;

-- A row has no checksum until this format writes it.
ALTER TABLE a2ad_tasks ADD checksum integer;
-- The highest number that a step of the task has had.
ALTER TABLE a2ad_tasks ADD last_step bigint NOT NULL DEFAULT 0;
ALTER TABLE a2ad_dedupe_keys ADD checksum integer;

-- The link between a parent and a child, which lasts as long as either task is stored.
ALTER TABLE a2ad_children RENAME TO a2ad_links;
ALTER INDEX a2ad_children_pkey RENAME TO a2ad_links_pkey;
ALTER INDEX a2ad_children_by_parent RENAME TO a2ad_links_by_parent;
ALTER TABLE a2ad_links RENAME call_key TO key;
ALTER TABLE a2ad_links RENAME detached TO is_detached;
ALTER TABLE a2ad_links
    ADD agent       text COLLATE "C", -- the child's
    ADD fingerprint bigint,
    ADD is_needed   boolean, -- The child is not detached, and its parent has not ended.
    ADD ancestry    bytea,
    ADD cancel_due  bigint; -- when the child is next handed out as an orphan

UPDATE a2ad_links SET is_needed = NOT is_detached, agent = coalesce((SELECT agent FROM a2ad_tasks WHERE id = child), '');
-- Format 2 forgot an orphan's parent, so its link names no task.
INSERT INTO a2ad_links (child, parent, key, is_detached, agent, is_needed, cancel_due)
SELECT task, '00000000-0000-0000-0000-000000000000', '', false, tenant, false, due FROM a2ad_orphans;
DROP TABLE a2ad_orphans;

ALTER TABLE a2ad_links ALTER agent SET NOT NULL, ALTER is_needed SET NOT NULL;
CREATE INDEX a2ad_links_by_cancel_due ON a2ad_links (agent, cancel_due) WHERE cancel_due IS NOT NULL;

-- One row for each turn that has not ended. It is queued (1), running (2), parked (3) or being canceled (4).
CREATE TABLE a2ad_turns (
    task       uuid PRIMARY KEY,
    agent      text COLLATE "C" NOT NULL,
    caller     text COLLATE "C" NOT NULL,
    phase      integer NOT NULL,
    due        bigint,
    owner      bigint,
    is_child   boolean NOT NULL, -- This is kept up only while the turn has no owner.
    -- src/task/rerun.rs says what these two mean.
    losses     integer NOT NULL DEFAULT 0,
    is_suspect boolean NOT NULL DEFAULT false,
    is_resumable boolean NOT NULL DEFAULT false
);

-- In format 2, a negative version marked a cancel, and a turn that had not started had the attempt 0.
-- Every earlier attempt counted against the limit.
INSERT INTO a2ad_turns
SELECT id, agent, caller, CASE WHEN version < 0 THEN 4 WHEN attempts = 0 THEN 1 ELSE 2 END, stamp,
       CASE WHEN version < 0 OR attempts <> 0 THEN owner END, id IN (SELECT child FROM a2ad_links), greatest(attempts - 1, 0)
FROM a2ad_tasks WHERE owner IS NOT NULL;
UPDATE a2ad_tasks SET version = -version WHERE owner IS NOT NULL AND version < 0;

-- A child in the queue was a submitted task (1) that waited for a timer before its first attempt.
INSERT INTO a2ad_turns
SELECT id, t.agent, t.caller, CASE WHEN (state, seq, awaited) = (1, 1, 0) THEN 1 ELSE 3 END, until,
       NULL, id IN (SELECT child FROM a2ad_links)
FROM a2ad_waits JOIN a2ad_tasks t ON id = task WHERE awaited IS NOT NULL AND owner IS NULL;
DELETE FROM a2ad_waits WHERE awaited IS NOT NULL AND task IN (SELECT task FROM a2ad_turns WHERE phase = 1);

ALTER TABLE a2ad_tasks DROP owner;

-- A turn is in at most one of these indexes.
CREATE INDEX a2ad_turns_by_owner ON a2ad_turns (owner) WHERE owner IS NOT NULL;
CREATE INDEX a2ad_turns_queued ON a2ad_turns (agent, caller, is_child, due, task) WHERE phase = 1 AND owner IS NULL;
CREATE INDEX a2ad_turns_parked ON a2ad_turns (due) WHERE phase = 3 AND due IS NOT NULL;

-- src/task/wake.rs says what these columns mean. A wait was ended by children (1) or by its timer (2).
ALTER TABLE a2ad_waits DROP due, DROP tenant, DROP caller,
    ADD news           bigint NOT NULL DEFAULT 0,
    ADD questions      bigint NOT NULL DEFAULT 0,
    ADD seen_news      bigint NOT NULL DEFAULT 0,
    ADD seen_questions bigint NOT NULL DEFAULT 0,
    ADD mark_news      bigint,
    ADD mark_questions bigint,
    ADD woken_by       integer,
    ADD checksum       integer;

-- A mark of 0 has been reached, so each wait for children is looked at once the store is open.
UPDATE a2ad_waits SET news = has_news::integer, questions = has_question::integer,
    mark_news = CASE WHEN awaited > 0 THEN 0 END, mark_questions = CASE WHEN awaited > 0 THEN 0 END,
    woken_by = CASE WHEN awaited IS NOT NULL THEN NULL WHEN was_woken_by_children THEN 1 ELSE 2 END;

ALTER TABLE a2ad_waits DROP has_news, DROP has_question, DROP was_woken_by_children;
CREATE INDEX a2ad_waits_at_mark ON a2ad_waits (task) WHERE news >= mark_news OR questions >= mark_questions;

-- The card that each agent's workers last declared.
CREATE TABLE a2ad_cards (
    agent text COLLATE "C" PRIMARY KEY,
    body  bytea NOT NULL
);

-- One row for each step of a task: see src/store/steps.rs.
CREATE TABLE a2ad_steps (
    task     uuid NOT NULL,
    number   bigint NOT NULL,
    position bigint NOT NULL,
    header   bytea NOT NULL,
    body     bytea NOT NULL,
    PRIMARY KEY (task, number)
);

CREATE INDEX a2ad_steps_by_position ON a2ad_steps (task, position, number);

-- The tokens that a task's calls to models have used.
CREATE TABLE a2ad_usage (
    task          uuid NOT NULL,
    stamp         bigint NOT NULL,
    agent         text COLLATE "C" NOT NULL,
    caller        text COLLATE "C" NOT NULL,
    model         text COLLATE "C" NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    PRIMARY KEY (task, stamp)
);

CREATE INDEX a2ad_usage_by_stamp ON a2ad_usage (stamp);

-- The last start that each shared limit has given out, in microseconds by the database's clock.
CREATE TABLE a2ad_limits (
    name       text COLLATE "C" PRIMARY KEY,
    last_start bigint NOT NULL
);

-- What each replica last stated of a shared limit, with the places that it was given then. The arrays say
-- since when its next callers have gone unserved.
CREATE TABLE a2ad_limit_holders (
    name         text COLLATE "C" NOT NULL,
    replica      bigint NOT NULL,
    sequence     bigint NOT NULL,
    stated       bigint NOT NULL,
    held         bigint NOT NULL,
    outer_since  bigint[] NOT NULL,
    nested_since bigint[] NOT NULL,
    PRIMARY KEY (name, replica)
);

-- The usage of removed tasks: see src/store/usage.rs. The stamp is the start of an hour.
CREATE TABLE a2ad_usage_totals (
    stamp         bigint NOT NULL,
    agent         text COLLATE "C" NOT NULL,
    caller        text COLLATE "C" NOT NULL,
    model         text COLLATE "C" NOT NULL,
    calls         bigint NOT NULL,
    input_tokens  bigint NOT NULL,
    output_tokens bigint NOT NULL,
    PRIMARY KEY (stamp, agent, caller, model)
);
