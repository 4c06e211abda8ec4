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

-- Who may answer a task's question.
CREATE TABLE a2ad_approvers (
    approver text COLLATE "C" NOT NULL,
    task     uuid NOT NULL,
    PRIMARY KEY (approver, task)
);

CREATE INDEX a2ad_approvers_by_task ON a2ad_approvers (task);

-- Writes that hold only chunks, in the order of their commits.
CREATE TABLE a2ad_journal (
    position bigint PRIMARY KEY,
    owner    bigint NOT NULL,
    body     bytea NOT NULL
);
