//! `a2ad tasks show` and `a2ad tasks watch`.

use std::time::Duration;

use a2ad::BoxError;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, interval, sleep};
use tonic::{Code, Status};

use super::client::{Client, is_transient};
use super::output::{escape, indented, note, print, print_json, table, to_json};
use super::proto::{Child, GetTaskRequest, ReadEventsRequest, TaskDetails};
use super::timeline::Timeline;
use super::{steps, webhooks, words};

/// How often a watch prints the chunks that it has folded.
const PRINT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a watch pauses, in all, before it gives up on a server that it has lost.
const RECONNECT_LIMIT: Duration = Duration::from_secs(300);
/// A stream that lasted this long had a working connection, even if its task was silent.
const WORKING_STREAM: Duration = Duration::from_secs(60);

pub(super) async fn show(client: &Client, id: &str, json: bool) -> Result<(), BoxError> {
    let task = get(client, id).await?;
    let request = ReadEventsRequest { id: id.into(), after_sequence: 0, follow: false };
    if json {
        // The document is written event by event, since a task can be very large.
        let mut events = client.service().read_events(request).await?.into_inner();
        print(&format!(r#"{{"task":{},"events":["#, to_json(&task)?))?;
        let mut separator = "";
        while let Some(event) = events.message().await? {
            print(&format!("{separator}{}", to_json(&event)?))?;
            separator = ",";
        }
        return print("]}\n");
    }
    print(&overview(&task))?;
    let mut events = client.service().read_events(request).await?.into_inner();
    let mut timeline = Timeline::default();
    while let Some(event) = events.message().await? {
        print(&timeline.add(event))?;
    }
    print(&timeline.flush())
}

pub(super) async fn watch(client: &Client, id: &str, json: bool) -> Result<(), BoxError> {
    let before = get(client, id).await?;
    if json {
        return Watch { client, id, sequence: 0, timeline: None }.run().await;
    }
    print(&overview(&before))?;
    Watch { client, id, sequence: 0, timeline: Some(Timeline::default()) }.run().await?;
    let after = match get(client, id).await {
        Err(status) if status.code() == Code::NotFound => return Ok(()),
        after => after?,
    };
    let pairs = sections(&after).into_iter().zip(sections(&before));
    print(&pairs.filter_map(|(new, old)| (new != old).then_some(new)).collect::<String>())
}

struct Watch<'a> {
    client: &'a Client,
    id: &'a str,
    /// The number of the last event received.
    sequence: i64,
    /// Without one, events are printed as JSON.
    timeline: Option<Timeline>,
}

impl Watch<'_> {
    /// Follows the task to its end, over as many connections as that takes.
    async fn run(mut self) -> Result<(), BoxError> {
        let policy = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2))
            .with_total_delay(Some(RECONNECT_LIMIT))
            .with_jitter()
            .without_max_times();
        let mut pauses = None;
        loop {
            let started = Instant::now();
            let from = self.sequence;
            let followed = self.follow().await;
            self.flush()?;
            let Err(error) = followed else { return Ok(()) };
            if !error.downcast_ref().is_some_and(is_transient) {
                return Err(error);
            }
            if pauses.is_none() || self.sequence > from || started.elapsed() > WORKING_STREAM {
                note("Lost the server; reconnecting.");
                pauses = Some(policy.build());
            }
            sleep(pauses.as_mut().and_then(Iterator::next).ok_or(error)?).await;
        }
    }

    async fn follow(&mut self) -> Result<(), BoxError> {
        let request =
            ReadEventsRequest { id: self.id.into(), after_sequence: self.sequence, follow: true };
        let mut events = self.client.service().read_events(request).await?.into_inner();
        let mut ticks = interval(PRINT_INTERVAL);
        ticks.reset();
        loop {
            tokio::select! {
                event = events.message() => {
                    let Some(event) = event? else { return Ok(()) };
                    self.sequence = event.sequence;
                    match &mut self.timeline {
                        Some(timeline) => print(&timeline.add(event))?,
                        None => print_json(&event)?,
                    }
                }
                _ = ticks.tick() => {
                    self.flush()?;
                    ticks.reset();
                }
            }
        }
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        self.timeline.as_mut().map_or(Ok(()), |timeline| print(&timeline.flush()))
    }
}

async fn get(client: &Client, id: &str) -> Result<TaskDetails, Status> {
    Ok(client.service().get_task(GetTaskRequest { id: id.into() }).await?.into_inner())
}

/// All that comes before the timeline's first line.
fn overview(details: &TaskDetails) -> String {
    let task = details.summary.clone().unwrap_or_default();
    let time = |time| format!("{} ({})", words::time(time), words::age(time));
    let mut activity = words::activity(task.activity());
    if !details.waits_for_task_id.is_empty() {
        activity += &format!("; its conversation is busy with {}", details.waits_for_task_id);
    }
    if details.waits_for_resume {
        let agent = if task.agent.is_empty() { "'(default)'" } else { &task.agent };
        activity += &format!("; its agent is paused until `a2ad agents resume {agent}`");
    }
    let question = details.question.clone().unwrap_or_default();
    let fields = [
        ("Task", task.id.clone()),
        ("Title", details.title.clone()),
        ("State", words::state(task.state())),
        ("Activity", activity),
        ("Status", details.status_text.clone()),
        ("Question", question.id),
        ("Approvers", question.approvers.join(", ")),
        ("Answer by", question.deadline.map(|it| words::time(Some(it))).unwrap_or_default()),
        ("Schema", question.schema),
        ("Agent", words::agent(&task.agent)),
        ("Caller", task.caller),
        ("Context", task.context_id),
        ("Created", time(task.create_time)),
        ("Updated", time(task.update_time)),
        ("Attempts", task.attempts.to_string()),
        (
            "Size",
            format!("{} in {}", words::size(task.size_bytes), words::count(task.events, "event")),
        ),
        ("Replica", task.replica),
        ("Parent", details.parent_id.clone()),
        ("Retry of", details.retry_of.clone()),
        ("Retried as", details.retried_as.clone()),
        ("Refers to", details.reference_task_ids.join(", ")),
    ];
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let lines = given.map(|(name, value)| format!("{name:10} {}\n", escape(value.trim())));
    lines.chain(sections(details)).collect::<String>() + "\nTimeline\n"
}

/// The cause, the steps, the usage, the children and the webhooks. Each is empty if the task has none.
fn sections(task: &TaskDetails) -> [String; 5] {
    let child = |child: &Child| {
        let agent = words::agent(&child.agent);
        let state = words::state(child.state());
        [child.key.clone(), child.task_id.clone(), agent, state]
    };
    let children = table("  ", ["KEY", "TASK", "AGENT", "STATE"], task.children.iter().map(child));
    let summary = task.steps.clone().unwrap_or_default();
    [
        ("Cause", task.cause.is_empty(), format!("  {}\n", indented(task.cause.trim_end(), 2))),
        ("Steps", summary.count == 0, steps::summary_lines(&summary)),
        ("Usage", summary.usage_with_descendants.is_empty(), steps::usage_table(&summary)),
        ("Children", task.children.is_empty(), children),
        ("Webhooks", task.webhooks.is_empty(), webhooks::to_table("  ", &task.webhooks)),
    ]
    .map(
        |(name, is_empty, body)| if is_empty { String::new() } else { format!("\n{name}\n{body}") },
    )
}
