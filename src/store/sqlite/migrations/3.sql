-- Format 3. Its new tables name tasks by their keys.

-- Tables and columns get the names that the code has for them.
DROP TRIGGER hook_replaced;
DROP TRIGGER hook_deleted;
DROP INDEX hooks_by_owner;
DROP INDEX receipts_by_stamp;

ALTER TABLE hooks RENAME TO webhooks;
ALTER TABLE hook_failures RENAME TO webhook_failures;
ALTER TABLE receipts RENAME TO dedupe_keys;
ALTER TABLE events RENAME bulk TO only_chunks;
ALTER TABLE paused_agents RENAME tenant TO agent;
ALTER TABLE tasks RENAME attempt TO attempts;

CREATE INDEX webhooks_by_owner ON webhooks (owner) WHERE owner IS NOT NULL;
CREATE INDEX dedupe_keys_by_stamp ON dedupe_keys (stamp);

-- Only a replacement sets the body.
CREATE TRIGGER webhook_replaced AFTER UPDATE OF body ON webhooks BEGIN
    DELETE FROM webhook_failures WHERE task = old.task AND id = old.id;
END;

CREATE TRIGGER webhook_deleted AFTER DELETE ON webhooks BEGIN
    DELETE FROM webhook_failures WHERE task = old.task AND id = old.id;
END;

-- See checksum.rs. A key from an earlier format has none.
ALTER TABLE dedupe_keys ADD checksum INTEGER;

-- The card that an agent's workers last declared.
CREATE TABLE cards (
    agent TEXT PRIMARY KEY,
    body  BLOB NOT NULL
) STRICT;

-- One row for each turn that has not ended: see src/store/turns.rs.
CREATE TABLE turns (
    task       INTEGER PRIMARY KEY,
    agent      TEXT NOT NULL,
    caller     TEXT NOT NULL,
    phase      INTEGER NOT NULL, -- queued (1), running (2), parked (3) or canceling (4)
    due        INTEGER,
    owner      INTEGER,
    is_child   INTEGER NOT NULL, -- this is worked out only for a turn that is stored with no owner
    -- See src/task/rerun.rs.
    losses     INTEGER NOT NULL DEFAULT 0,
    is_suspect INTEGER NOT NULL DEFAULT 0,
    is_resumable INTEGER NOT NULL DEFAULT 0
) STRICT;

-- A turn is in at most one of these indexes.
CREATE INDEX turns_by_owner ON turns (owner) WHERE owner IS NOT NULL;
CREATE INDEX turns_queued ON turns (agent, caller, is_child, due) WHERE phase = 1 AND owner IS NULL;
CREATE INDEX turns_parked ON turns (due) WHERE phase = 3 AND due IS NOT NULL;

ALTER TABLE waits RENAME TO old_waits;

-- One row for each unfinished task that has parked or has children: see src/task/wake.rs. Each commit
-- of a child updates its parent's row, so a wait costs the same however many children there are. The row
-- of a tree's root stays until that task is removed, since detached descendants still count against it.
CREATE TABLE waits (
    task           INTEGER PRIMARY KEY,
    working        INTEGER NOT NULL DEFAULT 0,
    asking         INTEGER NOT NULL DEFAULT 0,
    news           INTEGER NOT NULL DEFAULT 0,
    questions      INTEGER NOT NULL DEFAULT 0,
    descendants    INTEGER NOT NULL DEFAULT 0,
    seen_news      INTEGER NOT NULL DEFAULT 0,
    seen_questions INTEGER NOT NULL DEFAULT 0,
    -- These five are set only while a wait is open. It is for no child (0), any (1) or all (2).
    awaited        INTEGER,
    until          INTEGER,
    checksum       INTEGER,
    mark_news      INTEGER,
    mark_questions INTEGER,
    -- What ended the last wait: the children (1) or the timer (2).
    woken_by       INTEGER
) STRICT;

CREATE INDEX waits_at_mark ON waits (task) WHERE news >= mark_news OR questions >= mark_questions;

-- The link between a parent and a child. It is deleted with the second of the two tasks.
CREATE TABLE links (
    child       INTEGER PRIMARY KEY,
    child_id    BLOB NOT NULL,
    parent      INTEGER NOT NULL,
    key         TEXT NOT NULL,
    agent       TEXT NOT NULL,    -- the child's
    fingerprint INTEGER,
    is_detached INTEGER NOT NULL,
    is_needed   INTEGER NOT NULL, -- the child is not detached, and the parent has not ended
    cancel_due  INTEGER,          -- when the child is next handed out as an orphan
    ancestry    BLOB
) STRICT;

CREATE INDEX links_by_parent ON links (parent);
CREATE INDEX links_by_cancel_due ON links (agent, cancel_due) WHERE cancel_due IS NOT NULL;

-- Format 2 forgot an orphan's parent, so its link names the key 0, which no task has.
INSERT INTO links (child, child_id, parent, key, agent, is_detached, is_needed, cancel_due)
SELECT t.key, t.id, 0, '', o.tenant, false, false, o.due
FROM orphans o CROSS JOIN tasks t ON t.key = o.task;

INSERT OR IGNORE INTO links (child, child_id, parent, key, agent, is_detached, is_needed)
SELECT t.key, t.id, c.parent, c.call_key, substr(t.scope, 1, instr(t.scope, '/') - 1), c.detached, NOT c.detached
FROM children c CROSS JOIN tasks t ON t.key = c.child;

-- In format 2, a negative version meant a cancel, and a turn with no attempt was queued in its owner's memory.
-- Every earlier attempt counted against the limit.
INSERT INTO turns (task, agent, caller, phase, due, owner, is_child, losses)
SELECT t.key, substr(scope, 1, instr(scope, '/') - 1), substr(scope, instr(scope, '/') + 1),
       CASE WHEN version < 0 THEN 4 WHEN attempts = 0 THEN 1 ELSE 2 END,
       stamp,
       CASE WHEN version < 0 OR attempts <> 0 THEN owner END,
       t.key IN (SELECT child FROM links),
       max(attempts - 1, 0)
FROM tasks t WHERE owner IS NOT NULL;

UPDATE tasks SET version = -version WHERE owner IS NOT NULL AND version < 0;

-- In format 2, a new child waited for its first turn as a timer that was already due.
INSERT INTO turns (task, agent, caller, phase, due, is_child)
SELECT t.key, w.tenant, w.caller,
       CASE WHEN t.state = 1 AND t.seq = 1 AND w.awaited = 0 THEN 1 ELSE 3 END,
       w.until,
       t.key IN (SELECT child FROM links)
FROM old_waits w CROSS JOIN tasks t ON t.key = w.task WHERE w.awaited IS NOT NULL AND t.owner IS NULL;

DELETE FROM old_waits WHERE awaited = 0 AND task IN (SELECT task FROM turns WHERE phase = 1);

-- Marks of 0 are reached at once, so the server looks at each wait for children.
INSERT INTO waits (task, working, asking, news, questions, descendants, awaited, until, mark_news, mark_questions, woken_by)
SELECT task, working, asking, has_news, has_question, descendants, awaited, until,
       CASE WHEN awaited > 0 THEN 0 END,
       CASE WHEN awaited > 0 THEN 0 END,
       CASE WHEN awaited IS NOT NULL THEN NULL WHEN was_woken_by_children THEN 1 ELSE 2 END
FROM old_waits;

DROP TABLE old_waits;
DROP TABLE children;
DROP TABLE orphans;
DROP INDEX tasks_by_owner;
ALTER TABLE tasks DROP owner;

-- The highest number that a step of the task has had.
ALTER TABLE tasks ADD last_step INTEGER NOT NULL DEFAULT 0;

-- One row for each step of a task: see src/store/steps.rs. The body is packed, as a log's rows are.
CREATE TABLE steps (
    task     INTEGER NOT NULL,
    number   INTEGER NOT NULL,
    position INTEGER NOT NULL,
    header   BLOB NOT NULL,
    body     BLOB NOT NULL,
    PRIMARY KEY (task, number)
) STRICT;

CREATE INDEX steps_by_position ON steps (task, position, number);

-- The tokens that a task's calls to models have used.
CREATE TABLE usage (
    task          INTEGER NOT NULL,
    stamp         INTEGER NOT NULL,
    agent         TEXT NOT NULL,
    caller        TEXT NOT NULL,
    model         TEXT NOT NULL,
    input_tokens  INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    PRIMARY KEY (task, stamp)
) STRICT, WITHOUT ROWID;

CREATE INDEX usage_by_stamp ON usage (stamp);

-- The usage of removed tasks: see src/store/usage.rs. The stamp is the start of an hour.
CREATE TABLE usage_totals (
    stamp         INTEGER NOT NULL,
    agent         TEXT NOT NULL,
    caller        TEXT NOT NULL,
    model         TEXT NOT NULL,
    calls         INTEGER NOT NULL,
    input_tokens  INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    PRIMARY KEY (stamp, agent, caller, model)
) STRICT, WITHOUT ROWID;

-- The last start that each shared limit's rate has given out.
CREATE TABLE limits (
    name       TEXT PRIMARY KEY,
    last_start INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The order in which a conversation's turns run: see src/store/conversations.rs.
CREATE TABLE conversation_turns (
    task       INTEGER PRIMARY KEY,
    context    TEXT NOT NULL,
    scope      TEXT NOT NULL,
    depth      INTEGER NOT NULL,
    position   INTEGER NOT NULL,
    agent      TEXT NOT NULL,
    due        INTEGER,          -- the due time that the turn gets when it is queued
    is_waiting INTEGER NOT NULL,
    cancel_due INTEGER           -- when an interrupted turn is next handed out to be canceled
) STRICT;

CREATE INDEX conversation_turns_in_order ON conversation_turns (context, scope, depth, position);
CREATE INDEX conversation_turns_by_cancel_due ON conversation_turns (agent, cancel_due) WHERE cancel_due IS NOT NULL;

-- What is known of each agent: see src/runtime/agents/habits.rs.
CREATE TABLE habits (
    agent      TEXT PRIMARY KEY,
    memory_use INTEGER NOT NULL, -- unknown (0), unused (1) or used (2)
    overlap    INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

INSERT INTO habits SELECT DISTINCT substr(scope, 1, instr(scope, '/') - 1), 2, 0 FROM memories;

-- A memory's body is a snapshot, which these changes follow.
ALTER TABLE memories ADD version INTEGER NOT NULL DEFAULT 0;
ALTER TABLE memories ADD change_count INTEGER NOT NULL DEFAULT 0;

-- What each turn changed in its conversation's memory.
CREATE TABLE memory_changes (
    context TEXT NOT NULL,
    scope   TEXT NOT NULL,
    number  INTEGER NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (context, scope, number)
) STRICT;

CREATE TRIGGER remove_memory_changes AFTER DELETE ON memories BEGIN
    DELETE FROM memory_changes WHERE context = old.context AND scope = old.scope;
END;

-- Who may answer a task's question. The question's deadline is the due time of its parked turn.
CREATE TABLE approvers (
    approver TEXT NOT NULL,
    agent    TEXT NOT NULL,
    task     INTEGER NOT NULL,
    PRIMARY KEY (approver, agent, task)
) STRICT, WITHOUT ROWID;

CREATE INDEX approvers_by_task ON approvers (task);

-- How far each schedule has come, in seconds. Its last task is named by its id, since that task may have been removed.
CREATE TABLE schedules (
    name      TEXT PRIMARY KEY,
    version   INTEGER NOT NULL,
    timing    TEXT NOT NULL,
    is_paused INTEGER NOT NULL,
    position  INTEGER NOT NULL,
    last_tick INTEGER,
    last_task BLOB
) STRICT, WITHOUT ROWID;

-- Writes of chunks, in commit order.
CREATE TABLE journal (
    position INTEGER PRIMARY KEY,
    owner    INTEGER NOT NULL,
    body     BLOB NOT NULL
) STRICT;
