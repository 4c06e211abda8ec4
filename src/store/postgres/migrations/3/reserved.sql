-- Format 3, concluded: a table that nothing writes yet. It is made now, so that using it needs no new format.

-- Writes that hold only chunks, in the order of their commits.
CREATE TABLE a2ad_journal (
    position bigint PRIMARY KEY,
    owner    bigint NOT NULL,
    body     bytea NOT NULL
);
