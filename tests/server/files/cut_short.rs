//! A file whose writing was cut short is never served as whole.

use super::*;

const NOTE: &str = "This file is incomplete, so its content was removed.";

/// Checks the task as it was returned and as it is read, and the download of its first artifact.
async fn assert_cut_short(client: &Client, base: &str, task: &Task, written: usize) {
    for task in [task, &client.get(&task.id).await.unwrap()] {
        assert!(task.artifacts[0].parts == [Part::text(NOTE)], "{:?}", task.state());
    }
    let url = format!("{base}{}", path(task));
    for (query, headers) in [("", &[][..]), ("?part=0", &[]), ("", &[("range", "bytes=0-1")])] {
        let refusal = get(&format!("{url}{query}"), headers).await;
        assert_eq!(refusal.status, 400);
        assert_has(&String::from_utf8_lossy(&refusal.body), "partial=true");
    }
    let partial = get(&format!("{url}?partial=true"), &[]).await;
    assert_eq!((partial.body.len(), partial.header("a2ad-artifact-complete")), (written, "false"));
}

async fn assert_removed(url: &str) {
    for query in ["", "?part=0", "?partial=true"] {
        let refusal = get(&format!("{url}{query}"), &[]).await;
        assert_eq!(refusal.status, 400);
        assert_has(&String::from_utf8_lossy(&refusal.body), "the file is incomplete");
    }
}

#[tokio::test]
async fn an_upstreams_incomplete_file_is_refused_too() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.stream_file("cut.csv", "text/csv").write("a,b").await?;
        Ok(if task.text() == "fail" { task.fail("No.") } else { task.complete() })
    }
    let (upstream, _) = Embedded::of(agent).await;
    let (front, client) =
        Embedded::of(a2ad::agents::Upstream::new(&upstream.url("")).unwrap()).await;
    for ending in ["fail", "complete"] {
        let task = client.run(ending).await;
        assert_eq!(output(&task), NOTE);
        assert_removed(&front.url(&path(&task))).await;
    }
}

#[tokio::test]
async fn another_text_as_long_as_the_note_is_served() {
    let (server, client) = Embedded::of(a2ad::agents::Demo::default()).await;
    let text = "x".repeat(NOTE.len());
    assert_eq!(get(&server.url(&path(&client.run(&*text).await)), &[]).await.body, text);
}

#[tokio::test]
async fn a_failed_programs_file_is_shown_neither_inline_nor_as_a_link() {
    let program = ["--exec", "read n; head -c $n /dev/zero; exit 1", "--output-type", "image/png"];
    for limit in ["1KiB", "100MiB"] {
        let limits = ["--max-request-size", "64KiB", "--inline-limit", limit];
        let server = Setup::new(&program).args(&limits).start().await;
        for size in [10, 5000, 300_000] {
            let task = server.client().run(&*size.to_string()).await;
            assert_eq!(task.state(), TaskState::Failed);
            assert_cut_short(&server.client(), &server.url(""), &task, size).await;
        }
    }
}

#[tokio::test]
async fn appended_chunks_are_cut_short_by_a_cancel_or_a_crash_and_whole_files_are_not() {
    let file = || Part::raw("abc").with_filename("a.bin");
    let events = [
        chunk("cut", file(), false, false),
        chunk("cut", file(), true, false),
        chunk("whole", file(), false, false),
    ];
    let events: String = events.iter().map(|event| format!("{event}\n")).collect();
    let program = r#"grep -q '"attempt":2' || { cat events; sleep 600; }"#;
    for (attempts, ending) in
        [("1", TaskState::Canceled), ("1", TaskState::Failed), ("2", TaskState::Completed)]
    {
        let setup = Setup::new(&["--exec-json", program, "--max-attempts", attempts]);
        let mut server = setup.file("events", &events).start().await;
        let id = server.client().start("go").await.id;
        let working = server.client().until(&id, |task| task.artifacts.len() == 2).await;
        assert_eq!(get(&server.url(&path(&working)), &[]).await.body, "abcabc");
        if ending == TaskState::Canceled {
            server.client().cancel(&id).await.unwrap();
        } else {
            server = server.crash_and_restart().await;
        }
        let task = server.client().settled(&id).await;
        assert_eq!((task.state(), &task.artifacts[1].parts), (ending, &vec![file()]));
        assert_cut_short(&server.client(), &server.url(""), &task, 6).await;
    }
}

#[tokio::test]
async fn a_rust_agent_that_carries_on_without_finishing_its_file_leaves_a_note() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.stream_file("cut.csv", "text/csv").write("a,b").await?;
        let mut whole = task.stream_file("whole.csv", "text/csv");
        whole.write("c,d").await?;
        whole.finish().await?;
        Ok(if task.text() == "ask" { task.input_required("Again?") } else { task.complete() })
    }
    let (server, client) = Embedded::of(agent).await;
    let events = client.stream("go").await.unwrap().rest().await;
    assert_eq!(events[events.len() - 2..], [format!("artifact {NOTE}"), "Completed".into()]);
    let task = client.run("go").await;
    assert_eq!(output(&task), NOTE);
    assert_removed(&server.url(&path(&task))).await;
    assert_cut_short(&client, &server.url(""), &client.run("ask").await, 3).await;
}
