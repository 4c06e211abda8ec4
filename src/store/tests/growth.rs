//! PostgreSQL's plans read a bounded number of pages, whatever its statistics say.

use tokio_postgres::{Client, SimpleQueryMessage};

use super::*;

/// 40,000 finished tasks, each with a webhook, a wait and a link, and one with a long log. Half of them
/// share one context, and the rest are in contexts of 20. Another agent has 30,000 turns, of which
/// a third each are queued, running and parked, and all are in one line.
const FILL: &str = "
    INSERT INTO a2ad_tasks
    SELECT lpad(n::text, 32, '0')::uuid, '', '', CASE WHEN n > 20000 THEN 'long' ELSE (n / 20)::text END,
           3 + n % 2, n, 1, 1, 1, 1, '3'::xid8
    FROM generate_series(1, 40000) n;
    INSERT INTO a2ad_events SELECT id, false, 1, 'row' FROM a2ad_tasks;
    INSERT INTO a2ad_webhooks SELECT id, 'a', 1, 1, NULL, 'hook' FROM a2ad_tasks ON CONFLICT DO NOTHING;
    INSERT INTO a2ad_dedupe_keys SELECT uuid_send(id), id, 0, 1 FROM a2ad_tasks;
    INSERT INTO a2ad_events SELECT lpad('1', 32, '0')::uuid, true, n, 'row' FROM generate_series(2, 40000) n;
    INSERT INTO a2ad_waits (task, working, awaited, mark_news) SELECT id, 1, 2, 9999 FROM a2ad_tasks ON CONFLICT DO NOTHING;
    INSERT INTO a2ad_links (child, parent, key, is_detached, agent, is_needed, cancel_due)
    SELECT id, id, 'a', false, 'busy', state = 4, 99999 FROM a2ad_tasks;
    INSERT INTO a2ad_counts VALUES ('', '', 3, 0, 20000), ('', '', 4, 0, 20000);
    INSERT INTO a2ad_tasks SELECT lpad(n::text, 32, '0')::uuid, 'busy', (n % 100)::text, '', 2, n, 1, 1, 1, 1
    FROM generate_series(50001, 80000) n;
    INSERT INTO a2ad_turns SELECT id, agent, caller, 1 + stamp % 3, stamp, CASE WHEN stamp % 3 = 1 THEN 8 END, false
    FROM a2ad_tasks WHERE agent = 'busy';
    INSERT INTO a2ad_conversation_turns SELECT task, 'talk', 'busy', '', 0, due, due, true FROM a2ad_turns
    ON CONFLICT DO NOTHING;
    INSERT INTO a2ad_replicas VALUES (8, now() + '1 hour', 3)";

const TABLES: [&str; 9] = [
    "tasks",
    "events",
    "webhooks",
    "dedupe_keys",
    "counts",
    "waits",
    "links",
    "turns",
    "conversation_turns",
];

fn calls() -> Vec<String> {
    let id = format!("{:032}", 1);
    let last = Uuid::max();
    let list = |filter| format!("a2ad_list('', '', {filter}, 99999, '{last}', 10)");
    let page = |filter, stamp| format!("a2ad_page('', '', {filter}, NULL, {stamp}, '{last}', 10)");
    let search = |context, stamp| {
        format!("a2ad_search(NULL, NULL, {context}, '{{3,4}}', NULL, {stamp}, '{last}', 5)")
    };
    let write = format!(
        "ARRAY[ROW('{id}', '', '', '0', 4, 1, 1, 1, 1, 1, 0, 1, 2, true, true, NULL, NULL, NULL, NULL, NULL, NULL, 0)::a2ad_write]"
    );
    let line_change = |kind| {
        format!("ROW('{:032}', 'talk', 'busy', '', {kind}, 0, 1, NULL)::a2ad_line_change", 50004)
    };
    vec![
        list("NULL, '{1,2,3,4,5,6,7,8}', NULL"),
        list("NULL, '{4}', NULL"),
        list("NULL, '{3,4}', 39990"),
        list("'7', '{1,2,3,4,5,6,7,8}', NULL"),
        list("'7', '{4}', NULL"),
        page("NULL, '{1,2,3,4,5,6,7,8}'", 99999),
        page("'long', '{1,2,3,4,5,6,7,8}'", 99999),
        page("'long', '{1,2,3,4,5,6,7,8}'", 25000),
        search("NULL", 99999),
        search("NULL", 25000),
        search("'long'", 25000),
        format!("a2ad_heads('{{{id}}}')"),
        format!("a2ad_search_webhooks(NULL, true, '{id}', '', 10)"),
        format!("a2ad_search_webhooks('{id}', false, '{id}', '', 10)"),
        format!("a2ad_put_webhook(ROW('{id}', 'a', 1, 1, NULL, ''), 16)"),
        format!("a2ad_delete_webhook('{id}', 'b')"),
        format!("a2ad_delete_tasks('{{{:032}}}', '{{3}}', 0)", 30000),
        format!("a2ad_read('{id}', 0, 40000, true, 100, 1000)"),
        format!("a2ad_read('{id}', 0, 40000, false, 100, 1000)"),
        format!("a2ad_read_small('{{{id}}}', '{{40000}}', true, 100, 1000)"),
        format!("a2ad_read_many('{{{id}}}', '{{0}}', '{{40000}}', 100, 1000)"),
        format!("a2ad_changes(pg_current_snapshot(), '{{{id}}}')"),
        "a2ad_sweep_tasks(99999, 1, '{3}', 0)".into(),
        format!("a2ad_children('{id}')"),
        format!("a2ad_seize('{:032}', 8, 1, NULL)", 50002),
        "a2ad_acquire(7, 1, 1, 500, 10, true, true, 1, '{3}', ARRAY[ROW('busy', 0, '')::a2ad_demand])".into(),
        "a2ad_queue_parked(99999, 1)".into(),
        format!("a2ad_lock_lines(ARRAY[{}])", line_change(1)),
        format!("a2ad_store_lines(ARRAY[{}, {}])", line_change(0), line_change(3)),
        "a2ad_next_in_queue('busy', 2, '98', '{99}')".into(),
        "a2ad_take_orphans('{busy}', 99999, 999999, '{3}', 1)".into(),
        format!(
            "a2ad_store_waits('{{}}', ARRAY[ROW('{id}', 2, 1, 0, 9999, 9999, NULL, NULL, NULL)::a2ad_wait_change],
                 ARRAY[ROW('{id}', 0, 0, 0, 0)::a2ad_change_for_parent], '{{}}', '{{{id}}}', ARRAY[3])"
        ),
        // Its version stays, so that it wins each time.
        format!(
            "a2ad_commit(7, 0, 16, ARRAY[3], writes => {write}, freed_keys => ARRAY[ROW('{id}', 'key')::a2ad_task_bytes],
                 cursors => ARRAY[ROW('{id}', 'a', 1, 1, false)::a2ad_cursor])"
        ),
    ]
}

/// A call that has to plan reads the catalog too. The first does, and so does one that comes just after
/// another test has made its schema. So this returns the best of several.
async fn pages(client: &Client, call: &str) -> u64 {
    let mut fewest = u64::MAX;
    for _ in 0..4 {
        fewest = fewest.min(pages_of_one_call(client, call).await);
    }
    fewest
}

async fn pages_of_one_call(client: &Client, call: &str) -> u64 {
    let sql = format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM {call}");
    let answer = client.simple_query(&sql).await.unwrap();
    let SimpleQueryMessage::Row(row) = &answer[1] else { panic!("no plan for {call}") };
    let plan = &serde_json::from_str::<serde_json::Value>(row.get(0).unwrap()).unwrap()[0]["Plan"];
    ["Shared Hit Blocks", "Shared Read Blocks"].iter().map(|it| plan[it].as_u64().unwrap()).sum()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn no_function_reads_more_as_tasks_pile_up() {
    let tables = TABLES.map(|table| format!("a2ad_{table}"));
    let analyze = &*format!("ANALYZE {}", tables.join(", "));
    for before in ["", &format!("VACUUM {analyze}")] {
        let site = Site::postgres().await;
        site.open().await;
        let client = site.connect().await;
        for table in &tables {
            let sql = format!("ALTER TABLE {table} SET (autovacuum_enabled = off)");
            client.batch_execute(&sql).await.unwrap();
        }
        // The plans that are made for empty tables last until the next ANALYZE.
        for step in [before, FILL, analyze] {
            client.batch_execute(step).await.unwrap();
            for call in calls() {
                let pages = pages(&client, &call).await;
                assert!(pages < 100, "{pages} pages for {call} after {before:?} and {step:.20}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn an_acquire_that_finds_nothing_to_do_writes_nothing() {
    let site = Site::postgres().await;
    site.open().await;
    let client = site.connect().await;
    client.batch_execute(FILL).await.unwrap();
    let idle = "BEGIN; SELECT a2ad_acquire(7, 1, 1, 500, 100, true, true, 1, '{3}',
                    ARRAY[ROW('busy', 0, '')::a2ad_demand, ROW('', 5, '')::a2ad_demand])";
    client.batch_execute(idle).await.unwrap();
    let written = client.query_one("SELECT pg_current_xact_id_if_assigned()::text", &[]).await;
    assert_eq!(written.unwrap().get::<_, Option<&str>>(0), None);
}
