-- Format 3, concluded: tables that nothing writes yet. They are made now, so that using them needs no new format.

-- The order in which a conversation's turns run.
CREATE TABLE a2ad_conversation_turns (
    context  text COLLATE "C" NOT NULL,
    agent    text COLLATE "C" NOT NULL,
    caller   text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    task     uuid NOT NULL,
    PRIMARY KEY (context, agent, caller, position)
);

-- What each turn changed in its conversation's memory.
CREATE TABLE a2ad_memory_changes (
    context text COLLATE "C" NOT NULL,
    agent   text COLLATE "C" NOT NULL,
    caller  text COLLATE "C" NOT NULL,
    number  bigint NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (context, agent, caller, number)
);

-- How far each schedule has come.
CREATE TABLE a2ad_schedules (
    name      text COLLATE "C" PRIMARY KEY,
    is_paused boolean NOT NULL DEFAULT false,
    last_tick bigint,
    last_task uuid
);

-- Writes that hold only chunks, in the order of their commits.
CREATE TABLE a2ad_journal (
    position bigint PRIMARY KEY,
    owner    bigint NOT NULL,
    body     bytea NOT NULL
);
