//! A row that is changed behind the replicas' backs is reported as damaged, and never believed.

use super::*;
use crate::damage::verify;

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_head_with_a_changed_caller_or_state_is_served_to_nobody() {
    let database = Database::new().await;
    let setup = replica(&database.url, &["--api-keys", "keys"]);
    let keys = "alice alice-0123456789abcdef\nbob bob-0123456789abcdef\n";
    let server = setup.file("keys", keys).start().await;
    let alice = server.client().header("x-api-key", "alice-0123456789abcdef");
    let bob = server.client().header("x-api-key", "bob-0123456789abcdef");
    let whole = alice.run("hi").await;
    for change in ["caller = 'key:bob'", "state = 4"] {
        let task = alice.run("a secret").await;
        database.sql(&format!("UPDATE a2ad_tasks SET {change} WHERE id = '{}'", task.id)).await;
        for client in [&alice, &bob] {
            assert_eq!(client.get(&task.id).await.unwrap_err().code, Code::DataLoss, "{change}");
        }
        let listed = alice.list(json!({"includeArtifacts": true})).await.unwrap();
        assert_eq!(listed.tasks, std::slice::from_ref(&whole));
        assert_eq!(bob.list(json!({})).await.unwrap().tasks, []);
        assert_has(&verify(&server.setup).await.1, &format!("{}: its head", task.id));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_changed_timer_fails_its_task_and_does_not_wake_it() {
    let database = Database::new().await;
    let sleeper = r#"grep -q wokenBy || echo '{"wait":{"seconds":86400}}'"#;
    let server = replica(&database.url, &["--exec-json", sleeper]).start().await;
    let task = server.client().start("sleep").await;
    database.until("count(*) = 1 FROM a2ad_turns WHERE phase = 3").await;
    assert!(verify(&server.setup).await.0);

    database.sql("UPDATE a2ad_turns SET due = due + 1").await;
    assert_has(&verify(&server.setup).await.1, &format!("{}: its timer does not agree", task.id));
    database.sql("UPDATE a2ad_waits SET until = 1").await;
    assert_has(&verify(&server.setup).await.1, &format!("{}: its wait cannot be read", task.id));
    database.sql("UPDATE a2ad_turns SET due = 1").await;
    let task = server.client().settled(&task.id).await;
    assert_eq!(task.state(), TaskState::Failed);
    assert_has(&said(&task), "damaged");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_repeat_whose_deduplication_record_was_changed_gets_no_other_task() {
    let database = Database::new().await;
    let [first, second] = several(&replica(&database.url, &[])).await;
    let message = Message::user("pay 100");
    first.client().run(message.clone()).await;
    let other = first.client().run("pay 900").await;
    database.sql(&format!("UPDATE a2ad_dedupe_keys SET task = '{}'", other.id)).await;

    assert_has(&verify(&first.setup).await.1, "a deduplication record");
    assert_eq!(second.client().send(message).await.unwrap_err().code, Code::DataLoss);
    assert_eq!(second.client().list(json!({})).await.unwrap().total_size, 2);
}
