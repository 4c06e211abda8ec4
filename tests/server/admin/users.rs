//! A back end that acts for its users.

use serde_json::json;

use super::*;
use crate::reload::reload;

on_each_store!(a_back_ends_purge_covers_its_users_and_a_users_only_that_user);

const HEADER: &str = "a2a-on-behalf-of";

fn user(server: &Daemon, back_end: &str, name: &str) -> Client {
    caller(server, back_end).header(HEADER, name)
}

#[tokio::test]
async fn each_user_is_a_caller_and_the_header_is_never_ignored() {
    let args = ["--may-act-for", "key:alice,key:root", "--allow-caller", "key:alice,key:bob"];
    let server = setup("memory", &args).start().await;
    let open = Daemon::start(&[]).await;
    for binding in BINDINGS {
        let key = |name| server.over(binding).header("x-api-key", format!("{name}-secret"));
        let ann = key("alice").header(HEADER, "ann");
        let task = ann.run("hi").await;
        assert_eq!(ann.get(&task.id).await.unwrap().id, task.id);
        for other in [key("alice"), key("alice").header(HEADER, "ben")] {
            assert_eq!(other.get(&task.id).await.unwrap_err().code, Code::NotFound);
        }
        for denied in [key("bob"), key("root"), open.over(binding)] {
            let refusal = denied.header(HEADER, "ann").send("hi").await.unwrap_err();
            assert_eq!(refusal.code, Code::PermissionDenied, "{binding:?}");
        }
        for bad in ["", "ann, ben", "100%", &"a".repeat(257)] {
            let refusal = key("alice").header(HEADER, bad).send("hi").await.unwrap_err();
            assert_has(&refusal.message, "A2A-On-Behalf-Of");
        }
    }
    for path in ["/tasks", "/extendedAgentCard"] {
        let request = http().get(server.url(path)).header("x-api-key", "bob-secret");
        assert_eq!(request.header(HEADER, "ann").send().await.unwrap().status(), 403, "{path}");
    }
    let older = json!({"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"id": "a"}});
    let older =
        http().post(server.url("/")).header("x-api-key", "bob-secret").body(older.to_string());
    assert_eq!(older.header(HEADER, "ann").send().await.unwrap().status(), 403);
    let twice = http().get(server.url("/tasks")).header("x-api-key", "alice-secret");
    assert_eq!(twice.header(HEADER, "a").header(HEADER, "b").send().await.unwrap().status(), 400);

    let mut request = Request::new(ListTasksRequest::default());
    request.metadata_mut().insert(HEADER, "ann".parse().unwrap());
    assert_eq!(
        admin(&server).list_tasks(request).await.unwrap_err().code(),
        Code::PermissionDenied
    );
}

async fn a_back_ends_purge_covers_its_users_and_a_users_only_that_user(store: &str) {
    let program = r#"echo '{"memory":{"a":1}}'; echo '{"statusUpdate":{"status":{"state":"TASK_STATE_COMPLETED"}}}'"#;
    let server = setup(store, &["--may-act-for", "key:*", "--exec-json", program])
        .file("keys", "root root-secret\nalice alice-secret\nalice/b alice/b-secret\n")
        .start()
        .await;
    let kept = user(&server, "alice/b", "ann");
    let users = ["ann", "b/ann", "Zo%c3%ab"].map(|name| user(&server, "alice", name));
    for client in users.iter().chain([&kept, &caller(&server, "alice")]) {
        client.run(in_context("talk", "hi")).await;
    }
    let purge = async |caller: &str| {
        let request = PurgeRequest { caller: Some(caller.into()), ..Default::default() };
        let erased = admin(&server).purge(request).await.map_err(|it| it.message().to_owned())?;
        Ok::<_, String>((erased.get_ref().tasks, erased.get_ref().memories))
    };
    assert_has(&purge("user:key:alice/Zoë").await.unwrap_err(), "user:key:alice/Zo%C3%AB");
    assert_eq!(purge("user:key:alice/Zo%C3%AB").await, Ok((1, 1)));
    assert_eq!(purge("key:alice").await, Ok((3, 3)));
    assert_eq!(kept.list(json!({})).await.unwrap().total_size, 1);
    assert_eq!(purge("key:alice/b").await, Ok((1, 1)));
}

#[tokio::test]
async fn withdrawing_a_back_ends_key_or_its_right_ends_its_users_streams() {
    let config = |names| format!("exec = 'sleep 60'\nmay-act-for = [{names}]");
    let setup = setup("memory", &["--config", "a2ad.toml"]);
    let server = setup.file("a2ad.toml", config("'key:alice', 'key:bob'")).start().await;
    let of_alice = user(&server, "alice", "ann").stream("hi").await.unwrap();
    let of_bob = user(&server, "bob", "ann").stream("hi").await.unwrap();
    assert_has(&reload(&server, &config("'key:bob'")).await, "may-act-for");
    assert_eq!(of_alice.try_rest().await.unwrap_err().code, Code::Unauthenticated);
    crate::withdrawal::replace_keys(&server, "root root-secret\n");
    assert_eq!(of_bob.try_rest().await.unwrap_err().code, Code::Unauthenticated);
}

#[tokio::test]
async fn a_key_beside_a_trusted_header_that_names_a_user_is_refused() {
    let args =
        ["--trust-header", "x-user", "--trust-peer", "127.0.0.1", "--may-act-for", "key:bob"];
    let server = setup("memory", &args).start().await;
    let refusal = caller(&server, "alice").header("x-user", "ann").send("hi").await.unwrap_err();
    assert_eq!(refusal.code, Code::PermissionDenied);
    assert_has(&refusal.message, "--may-act-for");
    user(&server, "bob", "ann").header("x-user", "ann").run("hi").await;
}

#[tokio::test]
async fn a_user_cannot_be_listed_where_credentials_are_needed() {
    for flag in ["--operator", "--allow-worker", "--may-act-for"] {
        let refusal = setup("memory", &[flag, "user:key:alice/ann"]).refusal(&["check"]).await;
        assert_has(&refusal, "is a user of a back end");
    }
}
