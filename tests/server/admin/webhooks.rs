//! Seeing a stuck webhook, and starting it again.

use serde_json::{Value as Json, json};

use super::*;

on_each_store!(
    a_webhook_that_was_given_up_is_shown_without_secrets_and_can_be_retried,
    the_replacement_of_a_webhook_that_was_given_up_gets_the_ending,
);

async fn failing(server: &Daemon) -> Vec<Webhook> {
    let request = ListWebhooksRequest { only_failing: true, ..Default::default() };
    admin(server).list_webhooks(request).await.unwrap().into_inner().webhooks
}

async fn a_webhook_that_was_given_up_is_shown_without_secrets_and_can_be_retried(store: &str) {
    let server = setup(store, &["--push-attempts", "2"]).start().await;
    let (alice, mut receiver) = (caller(&server, "alice"), Receiver::start().await);
    let task = alice.run("ask").await;
    let hook = json!({"taskId": task.id, "id": "hook", "url": receiver.url("/secret?secret"), "token": "secret"});
    alice.call::<Json>("CreateTaskPushNotificationConfig", hook).await.unwrap();
    let retry = RetryWebhooksRequest { task_id: task.id.clone(), id: String::new() };
    assert_eq!(
        admin(&server).retry_webhooks(retry.clone()).await.unwrap_err().code(),
        Code::FailedPrecondition
    );

    alice.cancel(&task.id).await.unwrap();
    receiver.next().await.answer(500, "");
    let second = receiver.next().await;
    assert_eq!(failing(&server).await[0].state(), WebhookState::Failing);
    second.answer(502, "");
    let given_up =
        async || failing(&server).await.pop().filter(|it| it.state() == WebhookState::GivenUp);
    let shown = eventually("the webhook to be given up", given_up).await;
    assert_eq!((shown.lag_events, shown.failed_attempts, &shown.origin), (1, 2, &receiver.url("")));
    assert!(
        shown.last_error.contains("502") && !format!("{shown:?}").contains("secret"),
        "{shown:?}"
    );

    assert_eq!(admin(&server).retry_webhooks(retry).await.unwrap().into_inner().ids, ["hook"]);
    assert_eq!(
        receiver.next().await.json()["statusUpdate"]["status"]["state"],
        "TASK_STATE_CANCELED"
    );
    let state = async || details(&server, &task.id).await.webhooks[0].state();
    eventually("the delivery", async || (state().await == WebhookState::Finished).then_some(()))
        .await;
    assert_eq!(failing(&server).await, []);
}

async fn the_replacement_of_a_webhook_that_was_given_up_gets_the_ending(store: &str) {
    let server = setup(store, &["--push-attempts", "1"]).start().await;
    let (alice, mut receiver) = (caller(&server, "alice"), Receiver::start().await);
    let task = alice.run("ask").await;
    let hook = json!({"taskId": task.id, "id": "hook", "url": receiver.url("/")});
    alice.call::<Json>("CreateTaskPushNotificationConfig", &hook).await.unwrap();
    alice.cancel(&task.id).await.unwrap();
    receiver.next().await.answer(401, "");
    let given_up =
        async || failing(&server).await.pop().filter(|it| it.state() == WebhookState::GivenUp);
    eventually("the webhook to be given up", given_up).await;
    alice.call::<Json>("CreateTaskPushNotificationConfig", &hook).await.unwrap();
    let delivery = receiver.next().await.json();
    assert_eq!(delivery["statusUpdate"]["status"]["state"], "TASK_STATE_CANCELED");
}

#[tokio::test]
async fn a_webhook_that_was_given_up_with_no_record_of_why_can_be_retried() {
    let server = setup("sqlite:a2ad.db", &["--push-attempts", "1"]).start().await;
    let (alice, mut receiver) = (caller(&server, "alice"), Receiver::start().await);
    let task_id = alice.run("ask").await.id;
    let hook = json!({"taskId": task_id, "url": receiver.url("/")});
    alice.call::<Json>("CreateTaskPushNotificationConfig", hook).await.unwrap();
    alice.cancel(&task_id).await.unwrap();
    receiver.next().await.answer(500, "");
    let is_given_up = |it: &Webhook| it.state() == WebhookState::GivenUp;
    eventually("the webhook to be given up", async || {
        failing(&server).await.pop().filter(is_given_up)
    })
    .await;
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    store.execute("DELETE FROM webhook_failures", []).unwrap();
    assert!(is_given_up(&details(&server, &task_id).await.webhooks[0]));
    admin(&server)
        .retry_webhooks(RetryWebhooksRequest { task_id, id: String::new() })
        .await
        .unwrap();
    receiver.next().await;
}

#[tokio::test]
async fn the_chunks_that_a_webhook_of_0_3_skips_are_no_lag() {
    let agent = "echo one; until [ -e go ]; do sleep 0.05; done; echo two; sleep 60";
    let server = setup("memory", &["--exec", agent]).start().await;
    let (alice, receiver) = (caller(&server, "alice"), Receiver::start().await);
    let id = alice.start("hi").await.id;
    alice.until(&id, |task| output(task).contains("one")).await;
    let params = json!({"taskId": id, "pushNotificationConfig": {"url": receiver.url("/")}});
    let method = "tasks/pushNotificationConfig/set";
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let request = http().post(server.url("/")).header("content-type", "application/json");
    request.header("x-api-key", "alice-secret").body(call.to_string()).send().await.unwrap();

    std::fs::write(server.setup.path("go"), "").unwrap();
    alice.until(&id, |task| output(task).contains("two")).await;
    let lag = async || details(&server, &id).await.webhooks[0].lag_events;
    eventually("the lag to go", async || (lag().await == 0).then_some(())).await;
    assert!(receiver.is_idle());
}
