//! How migrations are applied, and what the one to format 3 makes of each state that format 2 could hold.

use rusqlite::Connection;
use uuid::Uuid;

use super::{MIGRATIONS, format_of, migrate};
use crate::store::sqlite::{acquire, links, read, waits};
use crate::store::*;
use crate::task::{AwaitedChildren, News, Phase, WaitChange, WokenBy};

/// The tasks' keys are their numbers, and their stamps ten times that.
const FORMAT_2: &str = "
    WITH t (key, state, seq, attempt, owner, version) AS (VALUES
        (1, 2, 2, 1, 5, 9),    -- running
        (2, 2, 2, 3, 0, 9),    -- handed over by a drain, in its third attempt
        (3, 2, 2, 1, 5, -9),   -- seized for a cancel
        (4, 1, 1, 0, 5, 9),    -- queued
        (5, 2, 3, 0, 5, 9),    -- woken by its children, and queued
        (6, 2, 3, 1, NULL, 9), -- parked until any child has news, which one has
        (7, 1, 1, 0, NULL, 9), -- its child, which is queued
        (8, 6, 3, 1, NULL, 9), -- its detached child, which asks
        (9, 2, 3, 1, NULL, 9), -- asleep, and an orphan
        (10, 3, 3, 1, NULL, 9)) -- finished
    INSERT INTO tasks (key, id, scope, context, state, stamp, seq, size, attempt, owner, version, founder)
    SELECT key, unhex(format('%016x%016x', key, 0)), 'shop/a/b', '', state, key * 10, seq, 1, attempt, owner, version, 0
    FROM t;

    INSERT INTO waits (task, tenant, caller, working, asking, descendants, has_news, has_question, awaited, until,
                       was_woken_by_children)
    VALUES (5, 'shop', 'a/b', 0, 0, 1, 0, 0, NULL, NULL, 1),
           (6, 'shop', 'a/b', 1, 1, 2, 1, 1, 1, NULL, 0),
           (7, 'shop', 'a/b', 0, 0, 0, 0, 0, 0, 71, 0),
           (9, 'shop', 'a/b', 0, 0, 0, 0, 0, 0, 900, 0);
    INSERT INTO children VALUES (7, 6, 'queued', false), (8, 6, 'asks', true);
    INSERT INTO orphans VALUES (9, 'shop', 0)";

fn id(key: u64) -> Uuid {
    Uuid::from_u64_pair(key, 0)
}

fn migrated() -> Connection {
    let mut db = Connection::open_in_memory().unwrap();
    migrate(&mut db, &MIGRATIONS[..2]).unwrap();
    db.execute_batch(FORMAT_2).unwrap();
    migrate(&mut db, &MIGRATIONS).unwrap();
    db
}

#[test]
fn each_unfinished_turn_gets_its_phase_due_time_and_owner() {
    let db = migrated();
    let turn = |phase, due, owner: Option<_>| StoredTurn::new(phase, due, owner.map(ReplicaId));
    let losses = crate::task::Losses { counted: 2, ..Default::default() };
    let expected = [
        Some(turn(Phase::Running, Some(10), Some(5))),
        Some(StoredTurn { losses, ..turn(Phase::Running, Some(20), Some(0)) }),
        Some(turn(Phase::Canceling, Some(30), Some(5))),
        Some(turn(Phase::Queued, Some(40), None)),
        Some(turn(Phase::Queued, Some(50), None)),
        Some(turn(Phase::Parked, None, None)),
        Some(turn(Phase::Queued, Some(71), None)),
        None,
        Some(turn(Phase::Parked, Some(900), None)),
        None,
    ];
    for (key, expected) in (1..).zip(expected) {
        let head = read::head(&db, id(key)).unwrap().unwrap();
        assert_eq!((head.turn, head.version), (expected, Version(9)), "task {key}");
    }
}

#[test]
fn waits_keep_their_news_and_children_their_keys() {
    let db = migrated();
    let state = |key| waits::state(&db, id(key)).unwrap();
    assert_eq!((state(5).awaited, state(5).woken_by), (None, Some(WokenBy::Children)));
    let seen = News { all: 1, questions: 1 };
    assert_eq!(state(6).look(0), Some(WaitChange::End { woken_by: WokenBy::Children, seen }));
    assert_eq!(state(6).descendants, 2);
    assert_eq!(state(7), WaitState::default());
    let asleep = state(9).awaited.unwrap();
    assert_eq!((asleep.children, asleep.until), (AwaitedChildren::None, Some(900)));

    let children = links::children(&db, id(6)).unwrap();
    let names = children.iter().map(|it| (&*it.key, it.id, &*it.agent, it.fingerprint));
    assert!(names.eq([("queued", id(7), "shop", None), ("asks", id(8), "shop", None)]));
}

#[test]
fn the_first_acquire_finds_all_the_work() {
    let db = migrated();
    let acquire = |only_children_of| {
        let agent =
            AgentDemand { agent: "shop".into(), slots: 9, only_children_of, ..<_>::default() };
        let orphans_retry_at = Some(200);
        let agents = vec![agent];
        let demand =
            Demand { now: 100, agents, takes_over: true, lists_own: false, orphans_retry_at };
        let work = acquire::acquire(&db, ReplicaId(7), &demand).unwrap();
        let keys = |heads: &[Head]| Vec::from_iter(heads.iter().map(|it| it.id.as_u64_pair().0));
        [keys(&work.agents[0].turns), keys(&work.lost), keys(&work.orphans)]
    };
    assert_eq!(acquire(vec!["a/b".into()]), [vec![7], vec![2, 1, 3], vec![9]]);
    assert_eq!(acquire(Vec::new()), [vec![4, 5, 6], vec![], vec![]]);
}

fn tables(connection: &Connection) -> String {
    let sql = "SELECT group_concat(name ORDER BY name) FROM sqlite_schema";
    connection.query_row(sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn each_migration_is_applied_once_and_whole_or_not_at_all() {
    let mut connection = Connection::open_in_memory().unwrap();
    let first = "CREATE TABLE a (x)";
    let second = "CREATE TABLE b (x)";
    migrate(&mut connection, &[first]).unwrap();
    migrate(&mut connection, &[first, second, "CREATE TABLE c (x); NONSENSE"]).unwrap_err();
    assert_eq!((format_of(&connection).unwrap(), &*tables(&connection)), (2, "a,b"));
    migrate(&mut connection, &[first, second, "CREATE TABLE c (x)"]).unwrap();
    assert_eq!((format_of(&connection).unwrap(), &*tables(&connection)), (3, "a,b,c"));
}
