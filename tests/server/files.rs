//! Artifacts as downloads, links in place of large parts, and files larger than one event.

mod cut_short;

use a2ad::proto::part::Content;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use a2ad::{AgentResult, Turn};
use bytes::Bytes;
use http::{HeaderMap, Method};
use rand::prelude::*;
use serde_json::{Value as Json, json};

use crate::access::{alice_and_bob, with_keys};
use crate::replicas::Database;
use crate::support::*;

const TEXT: &str = "text/plain; charset=utf-8";
const BYTES: &str = "application/octet-stream";

struct Download {
    status: u16,
    headers: HeaderMap,
    body: Bytes,
}

impl Download {
    /// The header's value, or nothing if it is absent.
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

async fn ask(method: Method, url: &str, headers: &[(&str, &str)]) -> Download {
    let request = http().request(method, url);
    let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
    let response = within(url, request.send()).await.unwrap();
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    Download { status, headers, body: within(url, response.bytes()).await.unwrap() }
}

async fn get(url: &str, headers: &[(&str, &str)]) -> Download {
    ask(Method::GET, url, headers).await
}

/// The path of a task's first artifact.
fn path(task: &Task) -> String {
    format!("/tasks/{}/artifacts/{}", task.id, task.artifacts[0].artifact_id)
}

/// A message whose parts the demo agent gives back as one artifact.
fn of_parts(parts: &[Part]) -> Message {
    Message { parts: parts.into(), ..Message::user("") }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(1).fill(&mut bytes[..]);
    bytes
}

#[track_caller]
fn link(part: &Part) -> &str {
    match &part.content {
        Some(Content::Url(url)) => url,
        _ => panic!("not a link: {:.200}", json!(part).to_string()),
    }
}

fn chunk(id: &str, part: impl Into<Part>, append: bool, last_chunk: bool) -> Json {
    let artifact = Artifact { artifact_id: id.into(), ..Artifact::new("", part) };
    json!({"artifactUpdate": {"artifact": artifact, "append": append, "lastChunk": last_chunk}})
}

/// An agent that records its input, and prints the file `events`.
const RELAY: [&str; 2] = ["--exec-json", "cat > input; cat events"];

/// Runs a turn of [`RELAY`] that writes `events`, and then asks for more.
async fn relay(server: &Daemon, message: Message, events: &[Json]) -> Task {
    let asks = json!({"statusUpdate": {"status": {"state": "TASK_STATE_INPUT_REQUIRED"}}});
    let lines: String = events.iter().chain([&asks]).map(|event| format!("{event}\n")).collect();
    std::fs::write(server.setup.path("events"), lines).unwrap();
    server.client().run(message).await
}

#[tokio::test]
async fn a_download_is_the_parts_one_after_another_and_always_an_attachment() {
    let server = Daemon::start(&["--store", "memory"]).await;
    let png = |bytes: &'static [u8]| Part::raw(bytes).with_media_type("image/png");
    let page = Part::text("<script>").with_media_type("text/html");
    let mixed = vec![
        Part::text("é"),
        png(b"\xff"),
        Part::data(json!({"a": [1]})),
        Part::url("https://files.example/a"),
    ];
    for (parts, media_type, body) in [
        (vec![Part::text("één "), Part::text("🦀")], TEXT, "één 🦀".as_bytes()),
        (vec![Part::text("")], TEXT, b""),
        (vec![png(b"\x89P"), png(b"NG")], "image/png", b"\x89PNG"),
        (vec![Part::raw(&b"\0"[..])], BYTES, b"\0"),
        (vec![page], "text/html", b"<script>"),
        (mixed, BYTES, b"\xc3\xa9\xff{\"a\":[1]}\nhttps://files.example/a\n"),
    ] {
        let url = server.url(&path(&server.client().run(of_parts(&parts)).await));
        let (got, head) = (get(&url, &[]).await, ask(Method::HEAD, &url, &[]).await);
        assert_eq!((got.status, &*got.body, head.status, &*head.body), (200, body, 200, &[][..]));
        for download in [&got, &head] {
            assert!(download.header("content-type").starts_with(media_type), "{parts:?}");
            assert!(download.header("content-disposition").starts_with("attachment"));
            assert_eq!(download.header("content-length"), body.len().to_string());
            assert_eq!(download.header("x-content-type-options"), "nosniff");
            assert_eq!(download.header("accept-ranges"), "bytes");
            assert_eq!(download.header("a2ad-artifact-complete"), "true");
        }
        assert!(got.header("etag").starts_with('"') && got.header("etag") == head.header("etag"));
    }
}

#[tokio::test]
async fn a_filename_or_a_media_type_cannot_break_out_of_its_header() {
    let server = Daemon::start(&["--store", "memory"]).await;
    let download = async |part: Part| {
        let task = server.client().run(of_parts(&[part])).await;
        let got = get(&server.url(&path(&task)), &[]).await;
        assert_eq!((got.status, &*got.body, got.header("x-extra")), (200, &b"a"[..], ""));
        got
    };
    for (filename, expected) in [("report.pdf", "report.pdf"), ("é.txt", "UTF-8''%C3%A9")] {
        let got = download(Part::text("a").with_filename(filename)).await;
        assert!(got.header("content-disposition").contains(expected), "{:?}", got.headers);
    }
    let got = download(Part::text("a").with_filename("a\"; b=\"\r\nx-extra: 1")).await;
    assert!(!got.header("content-disposition").contains("a\";"), "{:?}", got.headers);
    let got = download(Part::raw("a").with_media_type("a/b\r\nx-extra: 1")).await;
    assert_eq!(got.header("content-type"), BYTES);
}

#[tokio::test]
async fn a_long_name_loses_the_end_of_its_stem_and_keeps_its_extension() {
    let server = Daemon::start(&["--store", "memory"]).await;
    for (name, ending) in [
        (format!("{}.csv.gz", "a".repeat(300)), format!("\"{}.csv.gz\"", "a".repeat(248))),
        (format!("{}.pdf", "é".repeat(200)), format!("''{}.pdf", "%C3%A9".repeat(125))),
        (format!("v1.{}", "b".repeat(300)), format!("\"v1.{}\"", "b".repeat(252))),
    ] {
        let task = server.client().run(of_parts(&[Part::raw("a").with_filename(name)])).await;
        let got = get(&server.url(&path(&task)), &[]).await;
        assert!(got.header("content-disposition").ends_with(&ending), "{:?}", got.headers);
    }
}

#[tokio::test]
async fn the_end_of_an_empty_file_is_the_whole_file() {
    let server = Daemon::start(&["--store", "memory"]).await;
    let url = server.url(&path(&server.client().run(of_parts(&[Part::raw("")])).await));
    for (range, status) in [("bytes=-5", 200), ("bytes=-0", 416), ("bytes=0-", 416)] {
        assert_eq!(get(&url, &[("range", range)]).await.status, status, "{range}");
    }
}

#[tokio::test]
async fn a_download_has_its_tasks_access_rules() {
    let setup = with_keys(&["--config", "a2ad.toml"]);
    let server = setup.file("a2ad.toml", "demo = true\n[agents.other]\ndemo = true").start().await;
    let [alice, _] = alice_and_bob(&server.client());
    let (task, other) = (alice.run("mine").await, alice.tenant("other").run("mine").await);
    let (own, named) = (path(&task), path(&other));
    for (path, key, status) in [
        (own.clone(), "alice-s3cret", 200),
        (own.clone(), "bob-s3cret", 404),
        (format!("{own}?event=3&part=0"), "bob-s3cret", 404),
        (own.clone(), "wrong", 401),
        (own.clone(), "", 401),
        (format!("/other{named}"), "alice-s3cret", 200),
        (format!("/other{named}"), "bob-s3cret", 404),
        (format!("/other{own}"), "alice-s3cret", 404),
        (named, "alice-s3cret", 404),
        (format!("{own}x"), "alice-s3cret", 404),
        ("/tasks/none/artifacts/a".into(), "alice-s3cret", 404),
    ] {
        let headers = Vec::from_iter((!key.is_empty()).then_some(("x-api-key", key)));
        for method in [Method::GET, Method::HEAD] {
            let got = ask(method, &server.url(&path), &headers).await;
            assert_eq!(got.status, status, "{path} with {key:?}");
            assert_eq!(got.header("etag").is_empty(), status != 200);
        }
    }
}

/// Downloads a program's file, which is many times the largest event, whole and in ranges.
async fn a_large_file_downloads_in_ranges(store: &str) {
    const SIZE: usize = 1_500_001;
    let (file, program) = (noise(SIZE), r#"head -c "$(cat)" file"#);
    let server = Setup::new(&["--store", store, "--exec", program, "--output-type", "video/mp4"])
        .args(&["--max-request-size", "64KiB", "--max-task-size", "2MiB"])
        .file("file", [&file[..], &file].concat())
        .start()
        .await;
    let task = server.client().run(&*SIZE.to_string()).await;
    let part = Part::raw(file.clone()).with_media_type("video/mp4").with_filename("output.mp4");
    assert!(task.artifacts[0].parts == [part], "{:?}", task.status);
    assert!(server.over(Binding::Rest).get(&task.id).await.unwrap() == task);
    let oversize = server.client().run("3000000").await;
    assert!(said(&oversize).contains("task size limit of 2.0 MiB"), "{:?}", oversize.status);

    let etag = get(&server.url(&path(&task)), &[]).await.header("etag").to_owned();
    let server = server.crash_and_restart().await;
    let url = server.url(&path(&task));
    let whole = get(&url, &[]).await;
    assert!(whole.body == file && get(&format!("{url}?part=0"), &[]).await.body == file);
    assert_eq!([whole.header("content-type"), whole.header("etag")], ["video/mp4", &etag]);
    assert!(whole.header("content-disposition").contains("output.mp4"));

    let (last, mut rng) = (SIZE - 1, StdRng::seed_from_u64(2));
    let mut ranges = vec![
        ("0-0".to_owned(), 0, 0),
        ("0-".into(), 0, last),
        (format!("{last}-"), last, last),
        ("1400000-99999999999".into(), 1_400_000, last),
        ("-100".into(), SIZE - 100, last),
        ("-9999999".into(), 0, last),
    ];
    for _ in 0..20 {
        let from = rng.random_range(0..SIZE);
        let to = last.min(from + rng.random_range(0..200_000));
        ranges.push((format!("{from}-{to}"), from, to));
    }
    for (range, from, to) in ranges {
        let got = get(&url, &[("range", &format!("bytes={range}"))]).await;
        let expected = format!("bytes {from}-{to}/{SIZE}");
        assert_eq!((got.status, got.header("content-range")), (206, &*expected));
        assert!(got.body == file[from..=to] && got.header("etag") == etag, "{range}");
    }
    for range in [&*format!("bytes={SIZE}-"), "bytes=-0"] {
        let got = get(&url, &[("range", range)]).await;
        assert_eq!((got.status, got.header("content-range")), (416, &*format!("bytes */{SIZE}")));
    }

    let (range, several) = (("range", "bytes=0-9"), format!("\"other\", W/{etag}"));
    assert_eq!(ask(Method::HEAD, &url, &[range]).await.status, 200);
    for (headers, status, length) in [
        (&[("range", "bytes=0-1,5-6")][..], 200, SIZE),
        (&[("range", "lines=0-1")], 200, SIZE),
        (&[range, ("if-range", &etag)], 206, 10),
        (&[range, ("if-match", &etag)], 206, 10),
        (&[range, ("if-match", "\"other\"")], 412, 0),
        (&[range, ("if-range", "\"other\"")], 200, SIZE),
        (&[("if-none-match", &etag)], 304, 0),
        (&[("if-none-match", &several), range], 304, 0),
        (&[("if-none-match", "\"other\"")], 200, SIZE),
    ] {
        let got = get(&url, headers).await;
        let facts = (got.status, got.body.len(), got.header("etag"));
        assert_eq!(facts, (status, length, &*etag), "{headers:?}");
    }
}

#[tokio::test]
async fn a_programs_large_file_is_one_part_and_downloads_in_ranges() {
    a_large_file_downloads_in_ranges("sqlite:a2ad.db").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_programs_large_file_is_one_part_and_downloads_in_ranges_on_postgres() {
    let database = Database::new().await;
    a_large_file_downloads_in_ranges(&database.url).await;
}

/// Downloads an artifact after each change, in a small task and in a large one.
async fn a_download_follows_its_artifact(store: &str) {
    let server = Setup::new(&RELAY).args(&["--store", store]).start().await;
    for padding in [1, 200_000] {
        let other = || chunk("other", "x".repeat(padding), true, false);
        let mut task = relay(&server, Message::user("go"), &[other()]).await;
        let url = server.url(&format!("/tasks/{}/artifacts/a%20%2F%C3%A9", task.id));
        assert_eq!(get(&url, &[]).await.status, 404);
        let mut etags = Vec::new();
        for (text, append, last, body) in [
            ("one", false, false, "one"),
            ("twö", true, false, "onetwö"),
            ("öwteno", false, false, "öwteno"),
            ("", true, true, "öwteno"),
        ] {
            let events = [chunk("a /é", text, append, last), other()];
            task = relay(&server, answer_to(&task, "go"), &events).await;
            let got = get(&url, &[]).await;
            assert_eq!(got.body, body);
            assert_eq!(got.header("a2ad-artifact-complete"), last.to_string(), "{body}");
            assert_eq!(get(&url, &[("range", "bytes=2-")]).await.body, body.as_bytes()[2..]);
            assert!(last || !etags.contains(&got.header("etag").to_owned()), "{body}");
            etags.push(got.header("etag").to_owned());
        }
        relay(&server, answer_to(&task, "go"), &[other()]).await;
        assert_eq!(get(&url, &[("if-none-match", &etags[3])]).await.status, 304);
    }
}

#[tokio::test]
async fn an_unfinished_artifact_gives_what_is_stored_so_far() {
    a_download_follows_its_artifact("memory").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn an_unfinished_artifact_gives_what_is_stored_so_far_on_postgres() {
    let database = Database::new().await;
    a_download_follows_its_artifact(&database.url).await;
}

#[tokio::test]
async fn one_part_is_named_by_its_place_in_the_task_or_in_an_event() {
    let png = Part::raw("png").with_media_type("image/png").with_filename("a.png");
    // These are events 3 to 7.
    let events = [
        chunk("a", "replaced", false, false),
        chunk("a", "one", false, false),
        chunk("b", "other", false, false),
        chunk("a", "two", true, false),
        chunk("a", png, true, true),
    ];
    for (joins, parts) in [("false", &["one", "two", "png"][..]), ("true", &["onetwo", "png"])] {
        let server = Setup::new(&RELAY).args(&["--join-text", joins]).start().await;
        let task = relay(&server, Message::user("go"), &events).await;
        let url = server.url(&path(&task));
        let query = async |query: &str| get(&format!("{url}?{query}"), &[]).await;
        assert_eq!(task.artifacts[0].parts.len(), parts.len());
        for (index, expected) in parts.iter().enumerate() {
            let got = query(&format!("part={index}")).await;
            assert_eq!(got.body, expected);
            let is_file = *expected == "png";
            assert_eq!(got.header("content-type"), if is_file { "image/png" } else { TEXT });
            assert_eq!(got.header("content-disposition").contains("a.png"), is_file);
        }
        for (event, expected) in [(3, "replaced"), (4, "one"), (6, "two"), (7, "png")] {
            assert_eq!(query(&format!("event={event}&part=0")).await.body, expected);
        }
        let ranged = get(&format!("{url}?part=1"), &[("range", "bytes=1-")]).await;
        assert_eq!((ranged.status, &*ranged.body), (206, &parts[1].as_bytes()[1..]));
        for missing in ["part=3", "event=4&part=1", "event=5&part=0", "event=2&part=0"] {
            assert_eq!(query(missing).await.status, 404, "{missing}");
        }
        assert_eq!(query("event=99&part=0").await.status, 404);
        for invalid in ["part=-1", "part=first", "event=soon&part=0"] {
            assert_eq!(query(invalid).await.status, 400, "{invalid}");
        }
    }
}

#[tokio::test]
async fn a_part_over_the_inline_limit_is_a_link_wherever_a_client_sees_it() {
    let server = Daemon::start(&["--inline-limit", "1KiB", "--push-allow", "127.0.0.1"]).await;
    let (mut receiver, file, text) = (Receiver::start().await, noise(1025), "é".repeat(513));
    let parts = [
        Part::raw(noise(1024)),
        Part::raw(file.clone()).with_media_type("image/png").with_filename("a.png"),
        Part::data(json!({"long": text})),
        Part::text(&text).with_media_type("text/markdown"),
    ];
    let check = async |artifact: &Artifact| {
        let [at_limit, image, data, page] = &artifact.parts[..] else { panic!("{artifact:?}") };
        assert_eq!([at_limit, data], [&parts[0], &parts[2]]);
        assert_eq!([&image.filename, &image.media_type], ["a.png", "image/png"]);
        assert_eq!(page.media_type, "text/markdown");
        assert!(get(link(image), &[]).await.body == file);
        assert!(get(link(page), &[]).await.body == text);
    };
    let artifact_of = |event: Payload| match event {
        Payload::ArtifactUpdate(update) => update.artifact,
        _ => None,
    };
    for client in BINDINGS.map(|binding| server.over(binding)) {
        let task = client.run(of_parts(&parts)).await;
        assert_eq!(task.history[0].parts, parts);
        let listed = client.list(json!({"includeArtifacts": true})).await.unwrap().tasks.remove(0);
        let mut resumed = client.header("last-event-id", 3).subscribe(&task.id).await.unwrap();
        for task in [client.get(&task.id).await.unwrap(), listed, resumed.task().await, task] {
            check(&task.artifacts[0]).await;
        }
        let events = client.stream(of_parts(&parts)).await.unwrap().try_rest().await.unwrap();
        check(&events.into_iter().find_map(artifact_of).unwrap()).await;
    }

    let hook = json!({"taskPushNotificationConfig": {"url": receiver.url("/")}});
    let request = json!({"message": of_parts(&parts), "configuration": hook});
    let reply: Json = server.client().call("SendMessage", request).await.unwrap();
    let delivered = eventually("the artifact", async || {
        let event: StreamResponse = serde_json::from_value(receiver.next().await.json()).unwrap();
        artifact_of(event.payload?)
    });
    check(&delivered.await).await;

    let params = json!({"id": reply["task"]["id"]});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": params});
    let old = http().post(server.url("/")).body(call.to_string()).send().await.unwrap();
    let old: Json = serde_json::from_slice(&old.bytes().await.unwrap()).unwrap();
    let uri = old["result"]["artifacts"][0]["parts"][1]["file"]["uri"].as_str().unwrap();
    assert!(get(uri, &[]).await.body == file);
}

#[tokio::test]
async fn chunks_count_together_in_a_task_and_one_by_one_in_a_stream() {
    for joins in ["false", "true"] {
        let server = Daemon::start(&["--inline-limit", "1KiB", "--join-text", joins]).await;
        let client = server.client();
        assert_eq!(output(&client.run("stream 32").await).len(), 1024);
        for count in [33, 3000] {
            let expected: String = (0..count).map(|index| format!("{index:032}")).collect();
            let mut events = client.stream(&*format!("stream {count}")).await.unwrap();
            let id = events.task().await.id;
            assert_eq!(events.rest().await[count], format!("append {:032}", count - 1));
            let task = client.get(&id).await.unwrap();
            let [part] = &task.artifacts[0].parts[..] else { panic!("not one part") };
            assert!(get(link(part), &[]).await.body == expected, "{}", link(part));
        }
    }
}

#[tokio::test]
async fn a_link_names_the_public_url_and_the_agent_and_agents_still_get_the_content() {
    let toml = format!("[agents.relay]\nexec-json = '{}'", RELAY[1]);
    let setup = Setup::new(&["--config", "a2ad.toml", "--inline-limit", "1KiB"]);
    let setup = setup.args(&["--public-url", "https://agents.example/base"]);
    let text = "a".repeat(2000);
    let asks = json!({"statusUpdate": {"status": {"state": "TASK_STATE_INPUT_REQUIRED"}}});
    let events = format!("{}\n{asks}\n", chunk("a /é", &*text, false, true));
    let server = setup.file("a2ad.toml", toml).file("events", events).start().await;
    let client = server.client().tenant("relay");
    let (earlier, task) = (client.run("go").await, client.run("go").await);
    let path = link(&task.artifacts[0].parts[0]).strip_prefix("https://agents.example/base");
    assert!(get(&server.url(path.unwrap()), &[]).await.body == text);

    client.run(Message { reference_task_ids: vec![earlier.id], ..answer_to(&task, "go") }).await;
    let input = std::fs::read(server.setup.path("input")).unwrap();
    let input: Json = serde_json::from_slice(&input).unwrap();
    for given in [&input["task"], &input["referencedTasks"][0]] {
        assert_eq!(given["artifacts"][0]["parts"], json!([{"text": text}]));
    }
}

#[tokio::test]
async fn a_rust_agent_writes_a_file_in_pieces_of_any_size() {
    async fn agent(turn: Turn) -> AgentResult {
        let bytes = noise(turn.text().parse()?);
        let task = turn.accept();
        let mut file = task.stream_file("a.bin", BYTES);
        let (small, large) = bytes.split_at(bytes.len() / 100);
        for piece in small.chunks(7).chain([&[][..], large]) {
            file.write(piece.to_vec()).await?;
        }
        file.finish().await?;
        Ok(task.complete())
    }
    let server = Embedded::start(in_memory(agent).max_request_size(64 << 10)).await;
    for size in [0, 1000, 500_000] {
        let expected = Part::raw(noise(size)).with_media_type(BYTES).with_filename("a.bin");
        for client in BINDINGS.map(|binding| server.over(binding)) {
            let task = client.run(&*size.to_string()).await;
            assert_eq!(task.state(), TaskState::Completed, "{}", said(&task));
            assert!(task.artifacts[0].parts == std::slice::from_ref(&expected), "{size}");
            assert!(get(&server.url(&path(&task)), &[]).await.body == noise(size));
        }
    }
}
