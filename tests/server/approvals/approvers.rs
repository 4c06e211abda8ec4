//! Who may find, read and answer a task that asks.

use super::*;
use crate::access::refusals;

on_each_store!(
    an_approver_reads_and_answers_a_task_only_while_it_asks,
    an_approvers_list_pages_through_their_own_tasks_and_the_questions,
    an_operator_answers_any_question_within_its_schema,
);

const NO_TASK: &str = "01900000-0000-7000-8000-000000000000";
const HOOK: &str = "http://127.0.0.1:1/";

async fn an_approver_reads_and_answers_a_task_only_while_it_asks(store: &str) {
    let site = Site::start(store, &[]).await;
    let [alice, bob, eve] = ["alice", "bob", "eve"].map(|name| site.caller(name));
    let other = site.ask(json!({})).await;
    let task = site.ask(json!({"approvers": ["key:bob"]})).await;
    let unknown = refusals(&eve, NO_TASK, HOOK).await;
    assert_eq!(refusals(&eve, &task.id, HOOK).await, unknown);
    assert_eq!(refusals(&bob, &other.id, HOOK).await, unknown);
    let refusal = alice.try_run(answer_to(&task, "yes")).await.unwrap_err();
    assert_eq!(refusal.code, Code::PermissionDenied);

    assert_eq!(bob.get(&task.id).await.unwrap(), task);
    let url = site.servers[0].url(&format!("/tasks/{}/artifacts/bill", task.id));
    let download = async || http().get(&url).header("x-api-key", "bob-key").send().await.unwrap();
    assert_eq!(download().await.text().await.unwrap(), "40");
    assert_eq!(bob.cancel(&task.id).await.unwrap_err().code, Code::NotFound);
    let hooks = bob.call::<Json>("ListTaskPushNotificationConfigs", json!({"taskId": task.id}));
    assert_eq!(hooks.await.unwrap_err().code, Code::NotFound);
    let prying = Message { reference_task_ids: vec![other.id], ..answer_to(&task, "yes") };
    assert_eq!(bob.try_run(prying).await.unwrap_err().field, "message.referenceTaskIds");

    let mut events = bob.subscribe(&task.id).await.unwrap();
    assert_eq!(events.task().await, task);
    let mut answer = naming(&task, "yes");
    answer.metadata.as_mut().unwrap().insert("answeredBy", "key:olga");
    let reply = bob.run(answer.clone()).await;
    assert!(!reply.state().is_settled());
    assert_eq!(history(&reply).last().unwrap(), "yes");
    assert_eq!(events.try_next().await.unwrap_err().code, Code::NotFound);
    let given = site.outcome(&task.id).await;
    assert_eq!((&given["answeredBy"], &given["caller"]), (&json!("key:bob"), &json!("key:alice")));

    let repeat = bob.run(answer.clone()).await;
    assert_eq!((&repeat.status, &repeat.history), (&reply.status, &reply.history));
    assert_eq!(repeat.metadata.unwrap().to_json()["a2ad/repeat"], true);
    assert_eq!(bob.stream(answer).await.unwrap().rest().await.len(), 1);
    assert_eq!(refusals(&bob, &task.id, HOOK).await, unknown);
    assert_eq!(download().await.status(), 404);
    assert_eq!(bob.list(json!({})).await.unwrap().total_size, 0);
}

async fn an_approvers_list_pages_through_their_own_tasks_and_the_questions(store: &str) {
    let site = Site::start(store, &[]).await;
    let bob = site.caller("bob");
    let mut expected = Vec::new();
    for _ in 0..2 {
        expected.push(site.ask(json!({"approvers": ["key:bob", "key:*"]})).await);
        expected.push(bob.run(r#"{"approvers":["key:bob"]}"#).await);
        site.ask(json!({"approvers": ["key:eve"]})).await;
        expected.push(site.ask(json!({"approvers": ["key:*"]})).await);
    }
    expected.reverse();
    let mut listed = Vec::new();
    let mut token = String::new();
    for _ in 0..3 {
        let page = bob.list(json!({"pageSize": 2, "pageToken": token})).await.unwrap();
        assert_eq!(page.total_size, 6);
        listed.extend(page.tasks.into_iter().map(|task| task.id));
        token = page.next_page_token;
    }
    assert_eq!(token, "");
    assert_eq!(listed, Vec::from_iter(expected.iter().map(|task| task.id.clone())));
    let time = expected[2].status.as_ref().unwrap().timestamp;
    for (filter, total) in [
        (json!({"contextId": expected[0].context_id}), 1),
        (json!({"status": "TASK_STATE_INPUT_REQUIRED"}), 6),
        (json!({"status": "TASK_STATE_WORKING"}), 0),
        (json!({"statusTimestampAfter": time}), 3),
    ] {
        let page = bob.list(filter).await.unwrap();
        assert_eq!((page.total_size, page.tasks.len()), (total, total as usize));
    }
}

async fn an_operator_answers_any_question_within_its_schema(store: &str) {
    let site =
        Site::start(store, &["--allow-caller", "key:alice", "--allow-caller", "key:bob"]).await;
    let schema = json!({"type": "object", "required": ["ok"]});
    let task =
        site.ask(json!({"approvers": ["key:bob"], "timeoutSeconds": 3600, "schema": schema})).await;
    let show = format!("tasks show {}", task.id);
    let shown = site.operator.run(&show).await;
    assert_has(&shown, "Approvers  key:bob");
    assert_has(&shown, "Answer by  2");
    let answer = format!("tasks answer {}", task.id);
    assert_has(&site.operator.refusal(&format!("{answer} yes")).await, "schema");
    let answer = format!(r#"{answer} --data {{"ok":true}}"#);
    assert_has(&site.operator.refusal(&format!("{answer} --question old")).await, "open one");
    assert_eq!(site.operator.run(&answer).await, "Answered: Refund?\n");
    let given = site.outcome(&task.id).await;
    assert_eq!(
        (&given["answeredBy"], &given["data"]),
        (&json!("key:olga"), &json!([{"ok": true}]))
    );
    assert_has(&site.operator.run(&show).await, "answered by     key:olga");
}

#[tokio::test]
async fn terms_that_nobody_could_meet_fail_the_turn() {
    let site = Site::start("memory", &["--allow-caller", "key:alice"]).await;
    for (terms, reason) in [
        (json!({"approvers": ["bob"]}), "must start with its scheme"),
        (json!({"approvers": ["cert:bob"]}), "a scheme that the server does not use"),
        (json!({"approvers": ["key:bob"]}), "allow-caller does not admit"),
        (json!({"approvers": []}), "from 1 to 100"),
        (json!({"schema": {"type": "money"}}), "schema"),
        (json!({"approver": ["key:alice"]}), "not a valid event"),
    ] {
        let task = site.caller("alice").run(&*terms.to_string()).await;
        assert_eq!(task.state(), TaskState::Failed);
        assert_has(&said(&task), reason);
    }
}

#[tokio::test]
async fn an_approvers_answer_neither_interrupts_nor_names_the_callers_other_task() {
    for overlap in ["interrupt", "reject"] {
        let program = format!("import time\n{PROGRAM}").replace(
            "if \"task\" not in turn or",
            "if parts[0].get('text') == 'hold': time.sleep(600)\nif \"task\" not in turn or",
        );
        let setup =
            Setup::new(&["--api-keys", "keys", "--operator", "key:olga", "--overlap", overlap])
                .args(&["--exec-json", "python3 -S agent.py"]);
        let site = Site::of(setup.file("keys", KEYS).file("agent.py", program)).await;
        let (alice, asking) =
            (site.caller("alice"), site.ask(json!({"approvers": ["key:bob"]})).await);
        let other = alice.start(in_context(&asking.context_id, "hold")).await;
        site.caller("bob").send(answer_to(&asking, "yes")).await.unwrap();
        assert_eq!(alice.get(&asking.id).await.unwrap().state(), TaskState::Submitted);
        alice.cancel(&other.id).await.unwrap();
        assert_eq!(site.outcome(&asking.id).await["answeredBy"], "key:bob");
    }
}

#[tokio::test]
async fn a_pattern_does_not_let_a_caller_approve_their_own_task() {
    let site = Site::start("sqlite:a2ad.db", &[]).await;
    let asking = site.ask(json!({"approvers": ["key:*"]})).await;
    let refusal = site.caller("alice").send(answer_to(&asking, "yes")).await.unwrap_err();
    assert_has(&refusal.message, "only the question's approvers");
    site.caller("bob").send(answer_to(&asking, "yes")).await.unwrap();
    assert_eq!(site.outcome(&asking.id).await["answeredBy"], "key:bob");
}
