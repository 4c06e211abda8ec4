-- Format 3, concluded: tables that nothing writes yet. They are made now, so that using them needs no new format.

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
