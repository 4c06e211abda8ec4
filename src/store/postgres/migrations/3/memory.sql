-- Format 3, continued: a memory's body is a snapshot, which its changes follow.

ALTER TABLE a2ad_memories ADD version bigint NOT NULL DEFAULT 0, ADD change_count bigint NOT NULL DEFAULT 0;

CREATE TABLE a2ad_memory_changes (
    context text COLLATE "C" NOT NULL,
    agent   text COLLATE "C" NOT NULL,
    caller  text COLLATE "C" NOT NULL,
    number  bigint NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (context, agent, caller, number),
    FOREIGN KEY (context, agent, caller) REFERENCES a2ad_memories (context, agent, caller) ON DELETE CASCADE
);

-- Number 0 is a snapshot. A write that expects no memory has no base.
CREATE TYPE a2ad_memory_write AS (
    task uuid, context text COLLATE "C", agent text COLLATE "C", caller text COLLATE "C", stamp bigint,
    base_version bigint, version bigint, number bigint, body bytea
);
