//! A large task reads exactly as a small one does. Random tasks are held to a simple model.

use a2ad::proto::part::Content;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Server, Turn};
use rand::prelude::*;
use serde_json::{Value as Json, json};

use crate::replicas::Database;
use crate::support::*;

/// A task above this size is read through an index.
const LARGE: usize = 128 << 10;

enum Step {
    Chunk(TaskArtifactUpdateEvent),
    Progress(Message),
    Metadata(Struct),
}

/// Makes up what an agent does.
struct Dice {
    rng: StdRng,
    /// The bytes of text and files so far.
    spent: usize,
    said: Option<Message>,
}

impl Dice {
    fn one_in(&mut self, count: u32) -> bool {
        self.rng.random_ratio(1, count)
    }

    fn length(&mut self) -> usize {
        let most = match self.rng.random_range(0..100) {
            0 => 90_000,
            1..12 => 6000,
            _ => 40,
        };
        let length = self.rng.random_range(0..most);
        self.spent += length + 20;
        length
    }

    fn text(&mut self) -> String {
        let pieces =
            ["word ", "é", "語", "🦀", "\"", "\\", "\n", "\u{1}", "\u{2028}", "0123456789"];
        let (length, mut text) = (self.length(), String::new());
        while text.len() < length {
            text += pieces.choose(&mut self.rng).unwrap();
        }
        text
    }

    fn metadata(&mut self) -> Struct {
        let (key, number) = (self.rng.random_range(0..4), self.rng.random_range(0..99));
        Struct::from_iter([(format!("k{key}"), json!({format!("n{number}"): [0.5, null, "é"]}))])
    }

    fn part(&mut self) -> Part {
        let mut part = match self.rng.random_range(0..12) {
            0 | 1 => {
                let mut bytes = vec![0; self.length()];
                self.rng.fill(&mut bytes[..]);
                Part::raw(bytes)
            }
            2 => Part::url("https://files.example/é?a=1"),
            3 => Part::data(json!({"text": self.text(), "parts": [1, {"raw": true}]})),
            4 => Part::data(json!([self.text()])),
            _ => Part::text(self.text()),
        };
        match self.rng.random_range(0..16) {
            0 => part.media_type = "text/markdown".into(),
            1 => part.filename = "naïve \"name\".txt".into(),
            2 => part.metadata = Some(self.metadata()),
            _ => {}
        }
        part
    }

    fn parts(&mut self) -> Vec<Part> {
        (0..if self.one_in(5) { 3 } else { 1 }).map(|_| self.part()).collect()
    }

    fn step(&mut self) -> Step {
        match self.rng.random_range(0..20) {
            0 => Step::Metadata(self.metadata()),
            1..5 => {
                // A message that is repeated, id and all, is in the history once.
                if self.said.is_none() || !self.one_in(4) {
                    let message_id = format!("m{}", self.spent);
                    let metadata = self.one_in(4).then(|| self.metadata());
                    let parts = self.parts();
                    self.said = Some(Message { message_id, parts, metadata, ..Default::default() });
                }
                Step::Progress(self.said.clone().unwrap())
            }
            kind => {
                let closes = kind == 5;
                let artifact = Artifact {
                    artifact_id: ["a", "a", "a", "b", "é", "d"][self.rng.random_range(0..6)].into(),
                    name: format!("name {}", self.spent),
                    description: if self.one_in(2) { "about".into() } else { String::new() },
                    parts: if closes { vec![Part::text("")] } else { self.parts() },
                    metadata: self.one_in(8).then(|| self.metadata()),
                    extensions: Vec::from_iter(self.one_in(4).then(|| "urn:example".into())),
                };
                Step::Chunk(TaskArtifactUpdateEvent {
                    artifact: Some(artifact),
                    append: !self.one_in(25),
                    last_chunk: closes || self.one_in(20),
                    metadata: self.one_in(20).then(|| self.metadata()),
                    ..Default::default()
                })
            }
        }
    }
}

/// Given `SEED BYTES`, writes about that much, and ends the task on its second turn.
async fn random(turn: Turn) -> AgentResult {
    let (text, is_first) = (turn.text(), turn.message().task_id.is_empty());
    let (seed, bytes) = text.split_once(' ').unwrap();
    let mut dice = Dice { rng: StdRng::seed_from_u64(seed.parse()?), spent: 0, said: None };
    let task = turn.accept();
    while dice.spent < bytes.parse()? {
        match dice.step() {
            Step::Chunk(update) => task.update_artifact(update).await?,
            Step::Progress(message) => task.progress(message).await?,
            Step::Metadata(metadata) => task.set_metadata(metadata).await?,
        }
    }
    Ok(if is_first { task.input_required("More?") } else { task.complete() })
}

/// A task as the events that its sender saw, and what they add up to.
struct Model {
    events: Vec<Payload>,
    /// The client's answer, and the index of the event that it caused.
    answer: Option<(usize, Message)>,
    joins_text: bool,
}

impl Model {
    fn after(&self, count: usize) -> Task {
        let mut task = Task::default();
        for (index, event) in self.events[..count].iter().cloned().enumerate() {
            task.history
                .extend(self.answer.iter().filter(|it| it.0 == index).map(|it| it.1.clone()));
            match event {
                Payload::Task(first) => task = first,
                Payload::StatusUpdate(update) => {
                    let said = update.status.clone().unwrap().message;
                    if said.as_ref() != task.history.last() {
                        task.history.extend(said);
                    }
                    task.status = update.status;
                    merge(&mut task.metadata, update.metadata);
                }
                Payload::ArtifactUpdate(update) => self.put(&mut task.artifacts, update),
                other => panic!("not of a task: {other:?}"),
            }
        }
        task
    }

    fn put(&self, artifacts: &mut Vec<Artifact>, update: TaskArtifactUpdateEvent) {
        let new = update.artifact.unwrap();
        let known = match artifacts.iter_mut().find(|it| it.artifact_id == new.artifact_id) {
            None => return artifacts.push(new),
            Some(known) if !update.append => return *known = new,
            Some(known) => known,
        };
        merge(&mut known.metadata, new.metadata);
        if update.last_chunk && new.parts == [Part::text("")] {
            return;
        }
        for part in new.parts {
            let last = known.parts.last_mut().unwrap();
            let is_alike = (&last.media_type, &last.filename, &last.metadata)
                == (&part.media_type, &part.filename, &part.metadata);
            match (&mut last.content, part.as_text()) {
                (Some(Content::Text(text)), Some(more)) if self.joins_text && is_alike => {
                    *text += more;
                }
                _ => known.parts.push(part),
            }
        }
    }

    fn now(&self) -> Task {
        self.after(self.events.len())
    }
}

fn merge(into: &mut Option<Struct>, from: Option<Struct>) {
    for (key, value) in from.iter().flat_map(|it| it.to_json().as_object().cloned()).flatten() {
        into.get_or_insert_default().insert(key, value);
    }
}

fn with_history(mut task: Task, length: usize) -> Task {
    task.history.drain(..task.history.len().saturating_sub(length));
    task
}

/// The task as A2A 0.3 prints it.
fn in_v0_3(task: &Task) -> Json {
    fn parts(holder: &mut Json) {
        for part in holder["parts"].as_array_mut().unwrap() {
            let names =
                [("raw", "bytes"), ("url", "uri"), ("mediaType", "mimeType"), ("filename", "name")];
            let fields = part.as_object_mut().unwrap();
            let file = names.iter().filter_map(|(new, old)| Some((*old, fields.remove(*new)?)));
            let file = Json::from_iter(file);
            let kind = ["text", "data"].into_iter().find(|key| fields.contains_key(*key));
            part["kind"] = json!(kind.unwrap_or("file"));
            if kind.is_none() {
                part["file"] = file;
            } else if part.get("data").is_some_and(Json::is_array) {
                part["data"] = json!({"value": part["data"]});
                part["metadata"]["data_part_compat"] = json!(true);
            }
        }
    }
    fn message(message: &mut Json) {
        message["role"] = json!(if message["role"] == "ROLE_USER" { "user" } else { "agent" });
        message["kind"] = json!("message");
        parts(message);
    }
    let mut old = json!(task);
    old["kind"] = json!("task");
    let state = task.state().as_str_name().replace("TASK_STATE_", "");
    old["status"]["state"] = json!(state.to_lowercase().replace('_', "-"));
    old["status"].get_mut("message").into_iter().for_each(message);
    old["history"].as_array_mut().unwrap().iter_mut().for_each(message);
    old.get_mut("artifacts").and_then(Json::as_array_mut).into_iter().flatten().for_each(parts);
    old
}

/// Names the first place where two values differ, since they are too long to print.
#[track_caller]
fn assert_same(place: &str, got: &Json, expected: &Json) {
    match (got, expected) {
        _ if got == expected => return,
        (Json::Object(got), Json::Object(expected)) => {
            for (key, value) in expected {
                assert_same(&format!("{place}.{key}"), got.get(key).unwrap_or(&Json::Null), value);
            }
            assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(expected.keys()), "{place}");
        }
        (Json::Array(got), Json::Array(expected)) => {
            for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
                assert_same(&format!("{place}[{index}]"), got, expected);
            }
            assert_eq!(got.len(), expected.len(), "the length of {place}");
        }
        _ => {}
    }
    panic!("{place} is {:.300}, not {:.300}", got.to_string(), expected.to_string());
}

/// The result of a call in A2A 0.3, or that of the first event of its stream.
async fn call_v0_3(url: &str, method: &str, params: Json) -> Json {
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let response = http().post(url).body(body.to_string()).send().await.unwrap();
    let text = within(method, response.text()).await.unwrap();
    let answer = text.lines().find_map(|line| line.strip_prefix("data: ")).unwrap_or(&text);
    serde_json::from_str::<Json>(answer).unwrap()["result"].take()
}

/// Runs a random task of two turns on `binding`, and reads it in every way while it waits.
async fn compare(server: &Embedded, binding: Binding, seed: u64, bytes: usize) -> Model {
    let (joins_text, mut rng) = (seed % 2 == 1, StdRng::seed_from_u64(seed));
    let tenant = if joins_text { "joined" } else { "plain" };
    let (client, context) = (server.over(binding).tenant(tenant), format!("c{seed}"));
    let stream = client.stream(in_context(&context, &format!("{seed} {bytes}"))).await.unwrap();
    let mut model = Model { events: stream.try_rest().await.unwrap(), answer: None, joins_text };
    let (task, count) = (model.now(), model.events.len());
    let (id, whole) = (&task.id, json!(task));
    assert_eq!(task.state(), TaskState::InputRequired, "{}", said(&task));

    for binding in BINDINGS {
        let client = server.over(binding).tenant(tenant);
        let place = |what: &str| format!("seed {seed} over {binding:?}: {what}");
        let get = async |request| client.call::<Json>("GetTask", request).await.unwrap();
        assert_same(&place("task"), &get(json!({"id": id})).await, &whole);
        let length = [0, 1, rng.random_range(2..40)][(seed as usize + binding as usize) % 3];
        let trimmed = with_history(task.clone(), length);
        let got = get(json!({"id": id, "historyLength": length})).await;
        assert_same(&place("trimmed task"), &got, &json!(trimmed));

        let bare = Task { artifacts: Vec::new(), ..trimmed.clone() };
        for (includes, expected) in [(true, trimmed), (false, bare)] {
            let request = json!({"contextId": context, "includeArtifacts": includes, "historyLength": length});
            let listed = client.list(request).await.unwrap().tasks;
            assert_same(&place("list"), &json!(listed), &json!([expected]));
        }

        let snapshot = client.subscribe(id).await.unwrap().task().await;
        assert_same(&place("snapshot"), &json!(snapshot), &whole);
        let seen = rng.random_range(count / 3..count);
        let mut resumed = client.header("last-event-id", seen).subscribe(id).await.unwrap();
        let what = place(&format!("snapshot after event {seen}"));
        assert_same(&what, &json!(resumed.task().await), &json!(model.after(seen)));
        for event in &model.events[seen..] {
            assert!(resumed.next().await == *event, "{what}: a later event differs");
        }
    }
    let (url, old) = (server.url(&format!("/{tenant}")), in_v0_3(&task));
    for method in ["tasks/get", "tasks/resubscribe"] {
        let got = call_v0_3(&url, method, json!({"id": id})).await;
        assert_same(&format!("seed {seed}: {method}"), &got, &old);
    }

    let mut events = client.subscribe(id).await.unwrap();
    events.task().await;
    let answer = answer_to(&task, &format!("{} {}", seed + 1000, bytes / 4));
    let answer = Message { context_id: context, ..answer };
    let reply = client.run(answer.clone()).await;
    model.events.extend(events.try_rest().await.unwrap());
    model.answer = Some((count, answer));
    assert_same(&format!("seed {seed}: reply"), &json!(reply), &json!(model.now()));
    model
}

async fn random_tasks_match_the_model(store: &str) {
    let start = async || {
        let agent = |tenant| AgentConfig::new(random).tenant(tenant);
        let builder = Server::builder()
            .storage(store.parse().unwrap())
            .agent(agent("plain").join_text(false));
        Embedded::start(builder.agent(agent("joined"))).await
    };
    let (server, mut models) = (start().await, Vec::new());
    // The small tasks show that the model is right, and the next becomes large in its second turn.
    let sizes = [LARGE / 16, LARGE / 16, LARGE * 3 / 4, LARGE * 3 / 2, LARGE * 2, LARGE * 2];
    for (seed, bytes) in sizes.into_iter().enumerate() {
        models.push(compare(&server, BINDINGS[seed % 3], seed as u64, bytes).await);
    }
    server.shutdown().await;

    // A page holds small and large tasks together, newest first.
    let server = start().await;
    for (tenant, joins_text) in [("plain", false), ("joined", true)] {
        let tasks = models.iter().rev().filter(|it| it.joins_text == joins_text).map(Model::now);
        let tasks = Vec::from_iter(tasks.map(|task| with_history(task, 3)));
        let client = server.over(if joins_text { Binding::Grpc } else { Binding::Rest });
        let request = json!({"includeArtifacts": true, "historyLength": 3});
        let page = client.tenant(tenant).list(request).await.unwrap();
        assert_same(tenant, &json!(page.tasks), &json!(tasks));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_tasks_read_as_their_events_add_up() {
    let folder = tempfile::tempdir().unwrap();
    random_tasks_match_the_model(&format!("sqlite:{}/tasks.db", folder.path().display())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn random_tasks_read_as_their_events_add_up_on_postgres() {
    let database = Database::new().await;
    random_tasks_match_the_model(&database.url).await;
}

#[tokio::test]
async fn a_task_that_is_one_large_message_reads_back_from_a_send_and_a_cancel() {
    let server = Daemon::start(&["--store", "memory"]).await;
    let parts = vec![Part::text("é\"🦀".repeat(LARGE / 6)), Part::raw(vec![0xfb; LARGE + 1])];
    for client in BINDINGS.map(|binding| server.over(binding)) {
        let task = client.run(Message { parts: parts.clone(), ..Message::user("") }).await;
        assert!(task.artifacts[0].parts == parts && task.history[0].parts == parts);

        let mut sleeper = Message::user("sleep 600000");
        sleeper.parts.extend(parts.clone());
        let mut events = client.stream(sleeper.clone()).await.unwrap();
        let first = events.task().await;
        let canceled = client.cancel(&first.id).await.unwrap();
        assert!(first.history[0].parts == sleeper.parts && canceled.history == first.history);
        assert_eq!(canceled.state(), TaskState::Canceled);
    }

    let part = json!({"kind": "text", "text": parts[0].as_text()});
    let message = json!({"kind": "message", "messageId": "m", "role": "user", "parts": [part]});
    let old = call_v0_3(&server.url("/"), "message/send", json!({"message": message})).await;
    let task = server.client().get(old["id"].as_str().unwrap()).await.unwrap();
    assert_same("message/send", &old, &in_v0_3(&task));
}

#[tokio::test]
async fn the_task_that_an_agent_is_given_can_be_trimmed() {
    let whole = ["one", "More?", "two", "More?", "three"];
    for (flags, messages, has_artifacts) in [
        (&[][..], 5, true),
        (&["--input-history", "2"], 2, true),
        (&["--input-artifacts", "false"], 5, false),
        (&["--input-history", "0", "--input-artifacts", "false"], 0, false),
    ] {
        for size in [1, LARGE] {
            let artifact = json!({"artifactId": "out", "parts": [{"text": "a".repeat(size)}]});
            let chunk = json!({"artifactUpdate": {"artifact": artifact, "append": true}});
            let status = json!({"state": "TASK_STATE_INPUT_REQUIRED", "message": {"parts": [{"text": "More?"}]}});
            let events = format!("{chunk}\n{}\n", json!({"statusUpdate": {"status": status}}));
            let setup =
                Setup::new(&["--store", "memory", "--exec-json", "cat > input; cat events"]);
            let server = setup.args(flags).file("events", events).start().await;
            let mut task = server.client().run("one").await;
            for text in ["two", "three"] {
                task = server.client().run(answer_to(&task, text)).await;
            }
            assert_eq!((task.history.len(), output(&task).len()), (6, 3 * size), "{flags:?}");

            let input = std::fs::read(server.setup.path("input")).unwrap();
            let mut input: Json = serde_json::from_slice(&input).unwrap();
            assert_eq!(input["message"]["parts"][0]["text"], "three");
            let given: Task = serde_json::from_value(input["task"].take()).unwrap();
            assert_eq!((&given.id, given.state()), (&task.id, TaskState::Working));
            assert_eq!(history(&given), whole[5 - messages..], "{flags:?}");
            assert_eq!(output(&given).len(), if has_artifacts { 2 * size } else { 0 }, "{flags:?}");
        }
    }
}
