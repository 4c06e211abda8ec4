//! A task's events as entries of a timeline, in batches of bounded size.
//!
//! A page holds the first batch. `assets/timeline.js` asks for the later ones, and joins the chunks
//! of an artifact across batches as [`Output`] does within one.

use std::time::Duration;

use futures_util::TryStreamExt;
use maud::{Markup, html};
use tokio::time::Instant;

use super::fields::Fields;
use super::parts::{self, Output};
use super::reply::{self, Response};
use super::{Visit, files, links, widgets};
use crate::admin::tasks::children;
use crate::error::Result;
use crate::proto::admin::{ReadEventsRequest, TaskEvent, TaskSummary};
use crate::proto::stream_response::Payload;
use crate::proto::{Artifact, Message, Role, TaskStatus, Timestamp};

const BATCH_ENTRIES: usize = 100;
const BATCH_BYTES: usize = 512 << 10;
const BATCH_TIME: Duration = Duration::from_millis(200);

/// The link to the end of a long timeline shows this many events.
const LAST_EVENTS: i64 = 50;

/// The last event that has been shown, and the attempt that wrote it, which is 0 if it is not known.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub(super) after: i64,
    attempt: u32,
}

impl Cursor {
    pub(super) fn from_query(query: &Fields) -> Result<Self> {
        Ok(Self { after: query.number::<i64>("after")?.max(0), attempt: query.number("attempt")? })
    }

    fn link(self, page: &str, task_id: &str) -> String {
        let after = self.after.to_string();
        let attempt = self.attempt.to_string();
        links::to(page, &[("id", task_id), ("after", &after), ("attempt", &attempt)])
    }
}

/// When the reading for a page that starts now must end. The script fetches what is left.
pub(super) fn deadline() -> Instant {
    Instant::now() + BATCH_TIME
}

/// The timeline within a page. A refresh only tells the script how many events there are now.
pub(super) async fn render(
    visit: &Visit<'_>,
    task: &TaskSummary,
    cursor: Cursor,
    deadline: Instant,
) -> Markup {
    let mut batch = Batch::new(&task.id, cursor);
    if !visit.is_refresh() && Instant::now() < deadline {
        // The script asks for the rest, and shows the error if it happens again.
        batch.read(visit, deadline).await.ok();
    }
    let end = Cursor { after: (task.events - LAST_EVENTS).max(0), attempt: 0 };
    html! {
        div id={ "timeline-" (task.id) } .timeline data-events=(task.events) data-end=(end.link("task", &task.id)) {
            (batch.render())
        }
    }
}

/// The next batch, for the script.
pub(super) async fn continuation(visit: &Visit<'_>) -> Result<Response> {
    let start = Cursor::from_query(&visit.query)?;
    let mut batch = Batch::new(visit.query.text("id"), start);
    match batch.read(visit, deadline()).await {
        Err(error) if batch.cursor.after == start.after => Err(error),
        _ => Ok(reply::html(batch.render())),
    }
}

/// The child that a status announces in its metadata.
fn calls(event: &TaskEvent) -> Markup {
    let metadata = match event.update.as_ref().and_then(|update| update.payload.as_ref()) {
        Some(Payload::StatusUpdate(update)) => update.metadata.as_ref(),
        _ => None,
    };
    html! {
        @if let Some(child) = children(metadata).first() {
            span .muted { "Called " (widgets::agent_name(&child.agent)) " for " a href=(links::task(&child.task_id)) { (child.key) } }
        }
    }
}

enum Entry {
    Finished(Markup),
    Artifact(Output),
}

struct Batch<'a> {
    task_id: &'a str,
    cursor: Cursor,
    entries: Vec<Entry>,
    /// About how much content the entries have taken in.
    bytes: usize,
}

impl<'a> Batch<'a> {
    fn new(task_id: &'a str, cursor: Cursor) -> Self {
        Self { task_id, cursor, entries: Vec::new(), bytes: 0 }
    }

    async fn read(&mut self, visit: &Visit<'_>, deadline: Instant) -> Result<()> {
        let id = self.task_id.into();
        let after_sequence = self.cursor.after;
        let request = ReadEventsRequest { id, after_sequence, follow: false };
        let mut events = visit.admin.read_events(&visit.operator, request).await?;
        while let Some(event) = events.try_next().await? {
            self.add(&event);
            let is_full = self.entries.len() >= BATCH_ENTRIES || self.bytes >= BATCH_BYTES;
            if is_full || Instant::now() >= deadline {
                break;
            }
        }
        Ok(())
    }

    fn add(&mut self, event: &TaskEvent) {
        let is_known = self.cursor.after == 0 || self.cursor.attempt > 0;
        if is_known && event.attempt > self.cursor.attempt.max(1) {
            self.push(html! {
                li .attempt { div .entry { strong { "Attempt " (event.attempt) } span .muted { "The turn was started again." } } }
            });
        }
        self.cursor = Cursor { after: event.sequence, attempt: event.attempt };
        let status = files::status(event);
        let time = status.and_then(|status| status.timestamp);
        let mut messages: Vec<_> = files::messages(event).enumerate().collect();
        let remark = messages.pop_if(|_| status.is_some_and(|it| it.message.is_some()));
        for message in messages {
            self.add_message(message, &event.answered_by, time);
        }
        match event.update.as_ref().and_then(|update| update.payload.as_ref()) {
            Some(Payload::Task(task)) => {
                for artifact in &task.artifacts {
                    self.add_chunk(artifact, false);
                }
            }
            Some(Payload::ArtifactUpdate(update)) => {
                if let Some(artifact) = &update.artifact {
                    self.add_chunk(artifact, update.append);
                }
            }
            _ => {}
        }
        if let Some(status) = status {
            self.add_status(event, status, remark);
        }
    }

    fn add_message(
        &mut self,
        message: (usize, &Message),
        answered_by: &str,
        time: Option<Timestamp>,
    ) {
        let is_agent = message.1.role() == Role::Agent;
        self.push(html! {
            li .message .from-caller[!is_agent] {
                div .entry {
                    strong { @if is_agent { "Agent" } @else if answered_by.is_empty() { "Caller" } @else { "Answer" } }
                    @if !answered_by.is_empty() { span .muted { "by " (answered_by) } }
                    (self.raw_link(self.cursor.after, time))
                }
                (self.parts(message))
            }
        });
    }

    fn add_status(
        &mut self,
        event: &TaskEvent,
        status: &TaskStatus,
        remark: Option<(usize, &Message)>,
    ) {
        let cause = &event.cause;
        self.push(html! {
            li .status data-state=(widgets::state_names(status.state()).0) {
                div .entry { (widgets::state(status.state())) (calls(event)) (self.raw_link(self.cursor.after, status.timestamp)) }
                @if let Some(message) = remark { (self.parts(message)) }
                @if !cause.is_empty() { details { summary { "Cause" } div .cause { div .code { (cause) } } } }
            }
        });
    }

    fn add_chunk(&mut self, chunk: &Artifact, appends: bool) {
        let is_same =
            |entry: &Entry| matches!(entry, Entry::Artifact(it) if it.id == chunk.artifact_id);
        if !appends {
            self.entries.retain(|entry| !is_same(entry));
        }
        if !self.entries.iter().rev().any(is_same) {
            self.entries.push(Entry::Artifact(Output::new(chunk, self.cursor.after, appends)));
        }
        if let Some(Entry::Artifact(output)) = self.entries.iter_mut().rfind(|it| is_same(it)) {
            self.bytes += output.add(self.task_id, self.cursor.after, &chunk.parts);
        }
    }

    fn push(&mut self, entry: Markup) {
        self.bytes += parts::cost(&entry.0);
        self.entries.push(Entry::Finished(entry));
    }

    fn parts(&self, (index, message): (usize, &Message)) -> Markup {
        parts::of_message(message, |part, _| {
            files::part_link(self.task_id, self.cursor.after, index, part)
        })
    }

    fn raw_link(&self, event: i64, time: Option<Timestamp>) -> Markup {
        html! {
            span .when {
                @if let Some(time) = time { (widgets::clock(time)) }
                a href=(files::event_link(self.task_id, event)) aria-label={ "Event " (event) " as JSON" } title="This event as JSON" { "#" (event) }
            }
        }
    }

    fn render(&self) -> Markup {
        html! {
            ol data-keep data-after=(self.cursor.after) data-next=(self.cursor.link("timeline", self.task_id))
                data-later=(self.cursor.link("task", self.task_id)) {
                @for entry in &self.entries {
                    @match entry {
                        Entry::Finished(markup) => (markup),
                        Entry::Artifact(output) => (output.render(self.task_id, self.raw_link(output.first_event, None))),
                    }
                }
            }
        }
    }
}
