//! A call in progress ends when its caller's access is withdrawn.

use a2ad::proto::*;
use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::access::{alice_and_bob, with_keys};
use crate::reload::reload;
use crate::support::*;

/// Prints 32 MB for the word `file`. Otherwise it waits for the file `go`.
const AGENT: &str = r#"read -r word; [ "$word" = file ] && exec head -c 32000000 /dev/zero
    echo begun; until [ -e go ]; do sleep 0.05; done"#;

const ONLY_BOB: &str = "bob bob-s3cret\n";

/// Renames the new file into place, so that the server never reads half of it.
pub fn replace_keys(server: &Daemon, keys: &str) {
    std::fs::write(server.setup.path("new-keys"), keys).unwrap();
    std::fs::rename(server.setup.path("new-keys"), server.setup.path("keys")).unwrap();
}

/// Subscribes as Alice over REST, JSON-RPC and JSON-RPC of 0.3.
async fn subscribe_over_http(server: &Daemon, id: &str) -> Vec<reqwest::Response> {
    let call = |method: &str| {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": id}});
        http().post(server.url("/")).body(body.to_string())
    };
    let rest = http().get(server.url(&format!("/tasks/{id}:subscribe")));
    let mut streams = Vec::new();
    for request in [rest, call("SubscribeToTask"), call("tasks/resubscribe")] {
        let stream = request.header("x-api-key", "alice-s3cret").send().await.unwrap();
        assert_eq!(stream.headers()["content-type"], "text/event-stream");
        streams.push(stream);
    }
    streams
}

#[tokio::test]
async fn a_removed_key_ends_its_streams_and_blocking_sends_but_no_task_and_no_other_callers() {
    let server = with_keys(&["--exec", AGENT]).start().await;
    let [alice, bob] = alice_and_bob(&server.client());
    let id = alice.start("wait").await.id;
    let over_http = subscribe_over_http(&server, &id).await;
    let subscription = alice.subscribe(&id).await.unwrap();
    let turn = alice.stream("wait").await.unwrap();
    let bobs = bob.stream("wait").await.unwrap();

    let sends = BINDINGS.map(async |binding| {
        server.over(binding).header("x-api-key", "alice-s3cret").send("wait").await
    });
    let remove_key = async {
        let all_began = async || (alice.list(json!({})).await.ok()?.total_size == 5).then_some(());
        eventually("the sends to begin", all_began).await;
        replace_keys(&server, ONLY_BOB);
    };
    for sent in tokio::join!(join_all(sends), remove_key).0 {
        assert_eq!(sent.unwrap_err().code, Code::Unavailable);
    }
    for events in [subscription, turn] {
        assert_eq!(events.try_rest().await.unwrap_err().code, Code::Unauthenticated);
    }
    for stream in over_http {
        let text = within("the stream to end", stream.text()).await.unwrap();
        assert_has(text.split_once("event: error\n").unwrap().1, "expired or been withdrawn");
    }

    std::fs::write(server.setup.path("go"), "").unwrap();
    assert_eq!(bobs.rest().await.last().unwrap(), "Completed");
    replace_keys(&server, crate::access::KEYS);
    assert_eq!(alice.settled(&id).await.state(), TaskState::Completed);
}

#[tokio::test]
async fn a_removed_key_breaks_off_downloads_on_both_ports() {
    let flags = ["--admin-listen", "127.0.0.1:0", "--operator", "key:alice"];
    let setup = with_keys(&["--exec", AGENT, "--output-type", "application/octet-stream"]);
    let server = setup.args(&flags).start().await;
    let [alice, _] = alice_and_bob(&server.client());
    let task = alice.run("file").await;
    let artifact = &task.artifacts[0].artifact_id;
    let mut downloads = Vec::new();
    for url in [
        server.url(&format!("/tasks/{}/artifacts/{artifact}", task.id)),
        format!("http://{}/artifact?id={}&artifact={artifact}", server.admin.unwrap(), task.id),
    ] {
        let mut download = http().get(url).bearer_auth("alice-s3cret").send().await.unwrap();
        assert_eq!(download.status(), 200);
        download.chunk().await.unwrap();
        downloads.push(download);
    }
    // This call began last, so when it ends the downloads are due to be checked too.
    let later = alice.subscribe(&alice.start("wait").await.id).await.unwrap();
    replace_keys(&server, ONLY_BOB);
    later.try_rest().await.unwrap_err();
    for download in downloads {
        assert!(within("the download to end", download.bytes()).await.is_err());
    }
}

#[tokio::test]
async fn a_stream_ends_when_a_reload_takes_its_caller_off_the_agents_list() {
    let config = |caller: &str| format!("allow-caller = ['key:{caller}']");
    let setup = with_keys(&["--exec", AGENT, "--config", "a2ad.toml"]);
    let server = setup.file("a2ad.toml", config("*")).start().await;
    let [alice, _] = alice_and_bob(&server.client());
    let events = alice.stream("wait").await.unwrap();
    assert_has(&reload(&server, &config("bob")).await, "reloaded");
    assert_eq!(events.try_rest().await.unwrap_err().code, Code::PermissionDenied);
}
