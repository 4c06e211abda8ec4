//! ListTasks: filters, order, paging and totals.

use a2ad::agents::Demo;
use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::support::*;

/// The ids on all pages, each of which must give the same total.
async fn all_pages(client: &Client, mut request: Json) -> Vec<String> {
    let (mut ids, mut totals) = (Vec::new(), Vec::new());
    loop {
        let page = client.list(request.clone()).await.unwrap();
        ids.extend(page.tasks.into_iter().map(|task| task.id));
        totals.push(page.total_size as usize);
        if page.next_page_token.is_empty() {
            assert!(
                totals.iter().all(|total| *total == ids.len()),
                "{totals:?} for {} tasks",
                ids.len()
            );
            return ids;
        }
        request["pageToken"] = page.next_page_token.into();
    }
}

#[tokio::test]
async fn every_filter_pages_newest_status_first_with_an_exact_total() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let mut tasks = Vec::new();
    for n in 0..24 {
        tasks.push(client.run(in_context(["a", "b"][n % 2], ["echo", "fail", "ask"][n % 3])).await);
    }
    // An old task with a new status moves to the front.
    let moved = tasks.remove(2);
    tasks.push(client.cancel(&moved.id).await.unwrap());
    tasks.reverse();

    let time = |task: &Task| {
        json!(task)["status"]["timestamp"]
            .as_str()
            .unwrap()
            .parse::<prost_types::Timestamp>()
            .unwrap()
    };
    let key = |task: &Task| (time(task).seconds, time(task).nanos);
    for context in [None, Some("a"), Some("none")] {
        for state in [None, Some(TaskState::Failed), Some(TaskState::InputRequired)] {
            for since in [None, Some(&tasks[10])] {
                let mut request = json!({"pageSize": 4, "contextId": context, "status": state, "statusTimestampAfter": since.map(|it| time(it).to_string())});
                request.as_object_mut().unwrap().retain(|_, value| !value.is_null());
                let matches = |task: &&Task| {
                    context.is_none_or(|it| it == task.context_id)
                        && state.is_none_or(|it| it == task.state())
                        && since.is_none_or(|it| key(task) >= key(it))
                };
                let expected: Vec<_> =
                    tasks.iter().filter(matches).map(|task| task.id.clone()).collect();
                assert_eq!(all_pages(&client, request.clone()).await, expected, "{request}");
            }
        }
    }
}

#[tokio::test]
async fn a_context_that_the_server_named_lists_its_first_task_and_the_later_ones() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let (first, elsewhere) = (client.run("one").await, client.run("two").await);
    let later = client.run(in_context(&first.context_id, "three")).await;
    assert_ne!(first.context_id, first.id);
    assert_eq!(first.context_id.parse::<uuid::Uuid>().unwrap().get_version_num(), 7);

    let of = |task: &Task| all_pages(&client, json!({"contextId": task.context_id, "pageSize": 1}));
    assert_eq!(of(&first).await, [&*later.id, &*first.id]);
    assert_eq!(of(&elsewhere).await, [&*elsewhere.id]);
}

#[tokio::test]
async fn artifacts_come_only_on_request() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let tasks = [client.run("stream 500").await, client.run("small").await];
    let page = client.list(json!({})).await.unwrap();
    assert_eq!(page.page_size, 50);
    assert!(
        page.tasks.iter().rev().eq(&tasks.clone().map(|task| Task { artifacts: vec![], ..task }))
    );
    let page = client.list(json!({"includeArtifacts": true, "historyLength": 0})).await.unwrap();
    assert!(page.tasks.iter().rev().eq(&tasks.map(|task| Task { history: vec![], ..task })));
}

#[tokio::test]
async fn paging_repeats_nothing_while_tasks_change_and_a_token_fits_only_its_filter() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let tasks = [client.run("ask").await, client.run("ask").await, client.run("ask").await];
    let first = client.list(json!({"pageSize": 1})).await.unwrap();
    client.cancel(&tasks[2].id).await.unwrap();
    client.run("new").await;
    let token = first.next_page_token;
    let rest = client.list(json!({"pageToken": token})).await.unwrap();
    assert_eq!(rest.tasks, [tasks[1].clone(), tasks[0].clone()]);

    for request in [
        json!({"pageToken": token, "contextId": "c"}),
        json!({"pageToken": token[1..]}),
        json!({"pageToken": "가"}),
    ] {
        assert_eq!(client.list(request).await.unwrap_err().field, "pageToken");
    }
}

#[tokio::test]
async fn pages_of_large_tasks_fit_a_default_grpc_client() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    for _ in 0..2 {
        client
            .run(Message {
                parts: vec!["fail".into(), "x".repeat(3_000_000).into()],
                ..Message::user("")
            })
            .await;
    }
    let first = client.grpc().list_tasks(ListTasksRequest::default()).await.unwrap().into_inner();
    let request = ListTasksRequest { page_token: first.next_page_token, ..Default::default() };
    let second = client.grpc().list_tasks(request).await.unwrap().into_inner();
    assert_eq!((first.tasks.len(), second.tasks.len(), &*second.next_page_token), (1, 1, ""));
    assert_ne!(first.tasks[0].id, second.tasks[0].id);
}
