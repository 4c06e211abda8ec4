-- Format 3, continued: schedules.

-- How far each schedule has come, in seconds. Its last task may have been removed.
CREATE TABLE a2ad_schedules (
    name      text COLLATE "C" PRIMARY KEY,
    version   bigint NOT NULL,
    timing    text NOT NULL,
    is_paused boolean NOT NULL,
    position  bigint NOT NULL,
    last_tick bigint,
    last_task uuid
);

CREATE TYPE a2ad_tick AS (task uuid, schedule text COLLATE "C", version bigint, tick bigint, new_position bigint);
