//! PostgreSQL's plans read a bounded number of pages, whatever its statistics say.

use tokio_postgres::{Client, SimpleQueryMessage};

use super::*;

/// 40,000 finished tasks, each with a webhook and a wait, and one with a long log. Half of them
/// share one context, and the rest are in contexts of 20.
const FILL: &str = "
    INSERT INTO a2ad_tasks
    SELECT lpad(n::text, 32, '0')::uuid, '', '', CASE WHEN n > 20000 THEN 'long' ELSE (n / 20)::text END,
           3 + n % 2, n, 1, 1, 1, NULL, 1, '3'::xid8
    FROM generate_series(1, 40000) n;
    INSERT INTO a2ad_events SELECT id, false, 1, 'row' FROM a2ad_tasks;
    INSERT INTO a2ad_hooks SELECT id, 'a', 1, 1, NULL, 'hook' FROM a2ad_tasks;
    INSERT INTO a2ad_events SELECT lpad('1', 32, '0')::uuid, true, n, 'row' FROM generate_series(2, 40000) n;
    INSERT INTO a2ad_waits (task, tenant, caller, working, awaited, until) SELECT id, '', '', 1, 2, 99999 FROM a2ad_tasks
    ON CONFLICT DO NOTHING;
    INSERT INTO a2ad_children SELECT id, id, 'a', false FROM a2ad_tasks WHERE state = 4;
    INSERT INTO a2ad_counts VALUES ('', '', 3, 0, 20000), ('', '', 4, 0, 20000)";

fn calls() -> Vec<String> {
    let id = format!("{:032}", 1);
    let last = Uuid::max();
    let list = |filter| format!("a2ad_list('', '', {filter}, 99999, '{last}', 10)");
    let page = |filter, stamp| format!("a2ad_page('', '', {filter}, NULL, {stamp}, '{last}', 10)");
    let search = |context, stamp| {
        format!("a2ad_search(NULL, NULL, {context}, '{{3,4}}', NULL, {stamp}, '{last}', 5)")
    };
    let none = |n| "'{}', ".repeat(n);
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
        format!("a2ad_search_hooks(NULL, true, '{id}', '', 10)"),
        format!("a2ad_search_hooks('{id}', false, '{id}', '', 10)"),
        format!("a2ad_delete_tasks('{{{:032}}}', '{{3}}', 0)", 30000),
        format!("a2ad_read('{id}', 0, 40000, true, 100, 1000)"),
        format!("a2ad_read('{id}', 0, 40000, false, 100, 1000)"),
        format!("a2ad_read_small('{{{id}}}', '{{40000}}', true, 100, 1000)"),
        format!("a2ad_read_many('{{{id}}}', '{{0}}', '{{40000}}', 100, 1000)"),
        format!("a2ad_changes(pg_current_snapshot(), '{{{id}}}')"),
        "a2ad_claim_tasks(7, 1, 500, '{\"\"}')".into(),
        "a2ad_claim_hooks(7, 1, 500)".into(),
        "a2ad_sweep_2(99999, 1, '{3}', 0)".into(),
        "a2ad_take_due(7, 1, 500, 1, '{\"\"}', '{\"\"}', 1, '{3}', '{}')".into(),
        format!("a2ad_children_of('{id}')"),
        format!(
            "a2ad_commit_waits('{{{id}}}', '{{\"\"}}', '{{\"\"}}', '{{6}}', '{{2}}', '{{2}}', '{{99999}}', {} \
             '{{{id}}}', '{{{id}}}', '{{3}}', '{{6}}')",
            none(3)
        ),
        // Its version stays, so that it wins each time.
        format!(
            "a2ad_commit_2('{{{id}}}', '{{\"\"}}', '{{\"\"}}', '{{0}}', '{{4}}', '{{1}}', '{{1}}', '{{1}}', '{{1}}', \
             '{{7}}', '{{1}}', '{{1}}', '{{2}}', {} 0, {} 1, '{{3}}', '{{6}}')",
            none(17),
            none(7)
        ),
    ]
}

async fn pages(client: &Client, call: &str) -> u64 {
    let sql = format!("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM {call}");
    // The first call may plan, and that reads the catalog.
    client.simple_query(&sql).await.unwrap();
    let answer = client.simple_query(&sql).await.unwrap();
    let SimpleQueryMessage::Row(row) = &answer[1] else { panic!("no plan for {call}") };
    let plan = &serde_json::from_str::<serde_json::Value>(row.get(0).unwrap()).unwrap()[0]["Plan"];
    ["Shared Hit Blocks", "Shared Read Blocks"].iter().map(|it| plan[it].as_u64().unwrap()).sum()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn no_function_reads_more_as_tasks_pile_up() {
    let analyze =
        "ANALYZE a2ad_tasks, a2ad_events, a2ad_hooks, a2ad_counts, a2ad_waits, a2ad_children";
    for before in ["", &format!("VACUUM {analyze}")] {
        let site = Site::postgres().await;
        site.open().await;
        let client = site.connect().await;
        for table in ["tasks", "events", "hooks", "waits", "children"] {
            let sql = format!("ALTER TABLE a2ad_{table} SET (autovacuum_enabled = off)");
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
