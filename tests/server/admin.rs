//! The admin service: who may use it, and what it shows and changes.

mod access;
mod agents;
mod conversations;
mod memories;
mod purges;
mod reruns;
mod retries;
mod steps;
mod tasks;
mod users;
mod webhooks;

#[allow(dead_code, clippy::all)]
mod protocol {
    include!(concat!(env!("OUT_DIR"), "/admin_client/a2ad.admin.v1.rs"));
}

use a2ad::proto::{Task, TaskState};
use protocol::admin_service_client::AdminServiceClient;
use protocol::*;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use crate::replicas::Database;
use crate::support::*;

/// Makes a test for each store of each named function, which takes the store's setting.
macro_rules! on_each_store {
    ($($case:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $case() {
                super::$case("sqlite:a2ad.db").await;
            }
        )*}

        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
            async fn $case() {
                super::$case(&super::Database::new().await.url).await;
            }
        )*}
    };
}
pub(crate) use on_each_store;

/// Each caller's key is its name with `-secret`. `root` is the operator.
fn setup(store: &str, args: &[&str]) -> Setup {
    let access = ["--admin-listen", "127.0.0.1:0", "--api-keys", "keys", "--operator", "key:root"];
    let keys = ["root", "alice", "bob"].map(|name| format!("{name} {name}-secret\n")).concat();
    Setup::new(&access)
        .args(&["--store", store, "--push-allow", "127.0.0.1"])
        .args(args)
        .file("keys", keys)
}

fn caller(server: &Daemon, name: &str) -> Client {
    server.client().header("x-api-key", format!("{name}-secret"))
}

#[derive(Clone)]
struct Key(&'static str);

impl Interceptor for Key {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if !self.0.is_empty() {
            request
                .metadata_mut()
                .insert("authorization", format!("Bearer {}-secret", self.0).parse().unwrap());
        }
        Ok(request)
    }
}

type Admin = AdminServiceClient<InterceptedService<Channel, Key>>;

fn admin_as(server: &Daemon, name: &'static str) -> Admin {
    AdminServiceClient::with_interceptor(
        Client::new(server.admin.unwrap(), Binding::Grpc).channel(),
        Key(name),
    )
}

fn admin(server: &Daemon) -> Admin {
    admin_as(server, "root")
}

async fn listed(server: &Daemon, filter: TaskFilter) -> Vec<String> {
    let (mut request, mut ids) =
        (ListTasksRequest { filter: Some(filter), page_size: 2, ..Default::default() }, Vec::new());
    loop {
        let page = admin(server).list_tasks(request.clone()).await.unwrap().into_inner();
        ids.extend(page.tasks.into_iter().map(|task| task.id));
        if page.next_page_token.is_empty() {
            return ids;
        }
        request.page_token = page.next_page_token;
    }
}

async fn details(server: &Daemon, id: &str) -> TaskDetails {
    admin(server).get_task(GetTaskRequest { id: id.into() }).await.unwrap().into_inner()
}

fn naming(tasks: &[&Task]) -> ChangeTasksRequest {
    ChangeTasksRequest {
        ids: tasks.iter().map(|task| task.id.clone()).collect(),
        ..Default::default()
    }
}

/// The default agent remembers something, calls `demo` with the text of the file `job`, and waits for ever.
const PLANNER: &str = r#"
calls = ["demo"]
exec-json = """printf '{"memory":{"a":"b"}}\n{"call":{"key":"k","agent":"demo","message":{"parts":[{"text":"%s"}]}}}\n{"wait":{"seconds":600}}\n' "$(cat job)" """
[agents.demo]
demo = true
"#;

/// Starts a parent, and returns it with its child's id once it has parked.
async fn family(server: &Daemon, client: &Client, job: &str) -> (Task, String) {
    std::fs::write(server.setup.path("job"), job).unwrap();
    let parent = client.start("plan").await;
    let parked = async || {
        let details = details(server, &parent.id).await;
        (details.summary?.activity() == Activity::Parked)
            .then(|| details.children[0].task_id.clone())
    };
    let child = eventually("the parent to park", parked).await;
    (parent, child)
}
