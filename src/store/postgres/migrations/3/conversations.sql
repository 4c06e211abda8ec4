-- Format 3, continued: the order in which a conversation's turns run. See src/store/conversations.rs.

CREATE TABLE a2ad_conversation_turns (
    task       uuid PRIMARY KEY,
    context    text COLLATE "C" NOT NULL,
    agent      text COLLATE "C" NOT NULL,
    caller     text COLLATE "C" NOT NULL,
    depth      integer NOT NULL,
    position   bigint NOT NULL,
    due        bigint, -- the due time that the turn gets when it is queued
    is_waiting boolean NOT NULL,
    cancel_due bigint  -- when an interrupted turn is next handed out to be canceled
);

CREATE INDEX a2ad_conversation_turns_in_order ON a2ad_conversation_turns (context, agent, caller, depth, position);
CREATE INDEX a2ad_conversation_turns_by_cancel_due ON a2ad_conversation_turns (agent, cancel_due) WHERE cancel_due IS NOT NULL;

-- A turn leaves its line (0), or enters it to claim (1), hold (2), wait (3) or interrupt (4).
CREATE TYPE a2ad_line_change AS (
    task uuid, context text COLLATE "C", agent text COLLATE "C", caller text COLLATE "C",
    kind integer, depth integer, due bigint, until bigint
);

-- What is known of each agent: see src/runtime/agents/habits.rs.
CREATE TABLE a2ad_habits (
    agent      text COLLATE "C" PRIMARY KEY,
    memory_use integer NOT NULL, -- unknown (0), unused (1) or used (2)
    overlap    integer NOT NULL
);

INSERT INTO a2ad_habits SELECT DISTINCT agent, 2, 0 FROM a2ad_memories;
