-- Format 3, continued: who may answer each open question, so that an approver's list can find its task.
-- The question's deadline is the due time of its parked turn.
CREATE TABLE a2ad_approvers (
    approver text COLLATE "C" NOT NULL,
    agent    text COLLATE "C" NOT NULL,
    task     uuid NOT NULL,
    PRIMARY KEY (approver, agent, task)
);

CREATE INDEX a2ad_approvers_by_task ON a2ad_approvers (task);
