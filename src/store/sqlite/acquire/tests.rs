//! The cost of an acquire, counted in the steps of SQLite's virtual machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::*;
use crate::store::sqlite::migrate::{MIGRATIONS, migrate};

const ME: ReplicaId = ReplicaId(7);

/// Adds ?1 turns of each kind: queued for one caller, queued for a caller of whom only children may be
/// taken, queued for a caller each, parked, and running here. Each has a wait and a link.
const FILL: &str = "
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 5 * ?1)
    INSERT INTO turns (task, agent, caller, phase, due, owner, is_child)
    SELECT n, '', CASE n % 5 WHEN 0 THEN 'a' WHEN 1 THEN 'b' ELSE 'c' || n END,
           CASE n % 5 WHEN 3 THEN 3 WHEN 4 THEN 2 ELSE 1 END, 1000, iif(n % 5 = 4, 7, NULL), false
    FROM numbers";

const FILL_REST: &str = "
    INSERT INTO waits (task, awaited, mark_news, mark_questions) SELECT task, 2, 1, 1 FROM turns;
    INSERT INTO links (child, child_id, parent, key, agent, is_detached, is_needed, cancel_due)
    SELECT task, x'', task, '', '', false, false, iif(task % 2, 1000, NULL) FROM turns;
    INSERT INTO webhooks (task, id, version, cursor, owner, body)
    SELECT randomblob(16), '', 1, 1, owner, x'' FROM turns";

fn store_with(turns: i64) -> Connection {
    let mut db = Connection::open_in_memory().unwrap();
    migrate(&mut db, &MIGRATIONS).unwrap();
    db.execute(FILL, [turns]).unwrap();
    db.execute_batch(FILL_REST).unwrap();
    db
}

fn demand(slots: i64) -> Demand {
    let agent = AgentDemand { slots, only_children_of: vec!["b".into()], ..AgentDemand::default() };
    let agents = vec![agent];
    Demand { now: 999, agents, takes_over: true, lists_own: false, orphans_retry_at: Some(2000) }
}

fn steps(mut db: Connection, work: impl FnOnce(&Connection)) -> u64 {
    let steps = Arc::new(AtomicU64::new(0));
    let counted = steps.clone();
    let count = move || {
        counted.fetch_add(1, Ordering::Relaxed);
        false
    };
    db.progress_handler(1, Some(count)).unwrap();
    work(&db);
    steps.load(Ordering::Relaxed)
}

#[test]
fn the_cost_does_not_grow_with_the_turns_that_are_left() {
    let cases: [fn(&Connection); 3] = [
        |db| assert!(if_idle(db, &demand(0)).unwrap().is_some()),
        |db| assert!(if_idle(db, &demand(8)).unwrap().is_none()),
        |db| {
            acquire(db, ME, &demand(8)).unwrap();
            let sql = "SELECT 1 FROM turns WHERE task = 5 AND owner = 7";
            assert!(db.prepare(sql).unwrap().exists([]).unwrap(), "the first caller is served");
        },
    ];
    for case in cases {
        let few = steps(store_with(200), case);
        let many = steps(store_with(4000), case);
        assert!(few > 0 && many <= few + few / 10, "{few} steps grew to {many}");
    }
}

#[test]
fn an_acquire_that_finds_nothing_writes_nothing() {
    let db = store_with(10);
    let before = db.total_changes();
    acquire(&db, ME, &Demand { lists_own: true, ..demand(0) }).unwrap();
    assert_eq!(db.total_changes(), before);
}
