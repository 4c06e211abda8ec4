//! Who can reach the admin port.

use futures_util::StreamExt;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request};

use super::*;

async fn code(mut admin: Admin) -> Code {
    admin.get_cluster(GetClusterRequest {}).await.err().map_or(Code::Ok, |status| status.code())
}

#[tokio::test]
async fn only_operators_get_in_and_only_on_the_admin_port() {
    let server = setup("memory", &[]).start().await;
    for (name, expected) in [
        ("root", Code::Ok),
        ("alice", Code::PermissionDenied),
        ("nobody", Code::Unauthenticated),
        ("", Code::Unauthenticated),
    ] {
        assert_eq!(code(admin_as(&server, name)).await, expected, "{name}");
    }
    let on_main_port = AdminServiceClient::with_interceptor(server.client().channel(), Key("root"));
    assert_eq!(code(on_main_port).await, Code::Unimplemented);

    for (address, is_offered) in [(server.admin.unwrap(), true), (server.address, false)] {
        let ask = server_reflection_request::MessageRequest::ListServices(String::new());
        let request = ServerReflectionRequest { host: String::new(), message_request: Some(ask) };
        let mut reflection =
            ServerReflectionClient::new(Client::new(address, Binding::Grpc).channel());
        let answer = reflection.server_reflection_info(tokio_stream::once(request)).await.unwrap();
        let services = format!("{:?}", answer.into_inner().next().await);
        assert_eq!(services.contains("a2ad.admin.v1.AdminService"), is_offered, "{services}");
    }
}

#[tokio::test]
async fn without_authentication_web_pages_and_foreign_hosts_are_kept_out() {
    let server = Daemon::start(&["--admin-listen", "127.0.0.1:0"]).await;
    assert_eq!(code(admin_as(&server, "")).await, Code::Ok);
    let url = format!("http://{}/", server.admin.unwrap());
    assert_eq!(http().get(&url).header("host", "evil.example").send().await.unwrap().status(), 403);
    for (name, value) in [("host", "evil.example"), ("origin", "http://evil.example")] {
        let call =
            http().post(format!("{url}a2ad.admin.v1.AdminService/GetCluster")).body(vec![0; 5]);
        let answer = call
            .header("content-type", "application/grpc")
            .header(name, value)
            .send()
            .await
            .unwrap();
        assert_eq!(answer.headers()["grpc-status"], "7", "{name}");
    }
}

#[tokio::test]
async fn settings_that_would_leave_the_port_open_or_useless_are_refused() {
    for (flags, problem) in [
        ("--admin-listen 0.0.0.0:0 --allow-anonymous", "anyone who can reach admin-listen"),
        ("--admin-listen 0 --operator key:root", "no authentication"),
        ("--admin-listen 0 --api-keys keys", "needs at least one operator"),
        ("--admin-listen 0 --api-keys keys --operator root", "with its scheme"),
        ("--admin-listen 0 --api-keys keys --operator key:*", "must be one caller"),
        ("--api-keys keys --operator key:root", "only for admin-listen"),
    ] {
        let setup = Setup::new(&Vec::from_iter(flags.split(' '))).file("keys", "root secret\n");
        let line = setup.refusal(&["check"]).await;
        assert!(line.contains(problem), "{line}");
    }
}

#[tokio::test]
async fn an_operators_watch_ends_when_the_key_is_removed() {
    let server = setup("memory", &[]).start().await;
    let id = caller(&server, "alice").start("sleep 600000").await.id;
    let request = ReadEventsRequest { id, after_sequence: 0, follow: true };
    let events = admin(&server).read_events(request).await.unwrap().into_inner();
    std::fs::write(server.setup.path("keys"), "alice alice-secret\n").unwrap();
    let last = within("the watch to end", events.collect::<Vec<_>>()).await.pop().unwrap();
    assert_eq!(last.unwrap_err().code(), Code::Unauthenticated);
}
