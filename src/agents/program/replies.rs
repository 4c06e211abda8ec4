//! Tells a JSON program of its steps, with one line on its descriptor 3 for each reply.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::async_trait;

use super::json::add_member;
use super::reply_channel::ReplyWriter;
use super::step_lines::NO_ID;
use crate::BoxError;
use crate::agents::reports::{Action, Found, Recipient, StepEnd, StepReply};
use crate::proto::Task;

const NO_TRY: &str = "stepResult: no step without an id is running; \
                      wait for the reply that says run, and repeat the step's id if it has one";

pub(super) struct Replies {
    lines: mpsc::Sender<Vec<u8>>,
    /// The number of the step without an id whose try is running, or 0.
    running: AtomicU32,
}

impl Replies {
    /// Lines are written until the handle is dropped. They have a task of their own, so that a reply that
    /// is given up leaves no half of a line, and a program that does not read holds up only its replies.
    pub(super) fn start(mut writer: ReplyWriter) -> (Self, AbortOnDropHandle<()>) {
        let (lines, mut unwritten) = mpsc::channel::<Vec<u8>>(1);
        let writing = tokio::spawn(async move {
            while let Some(line) = unwritten.recv().await
                && writer.write_all(&line).await.is_ok()
            {}
        });
        (Self { lines, running: AtomicU32::new(0) }, AbortOnDropHandle::new(writing))
    }

    /// Relates a line to the step without an id. Usage that names no step belongs to its running try.
    pub(super) fn relate(&self, action: &mut Action) -> Result<(), &'static str> {
        match action {
            Action::Usage(_, step @ 0) => *step = self.running.load(Ordering::SeqCst),
            Action::EndStep(NO_ID, end) => {
                let was_running = self.running.swap(0, Ordering::SeqCst) != 0;
                if !was_running && matches!(end, StepEnd::Tried { .. }) {
                    return Err(NO_TRY);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

#[async_trait]
impl Recipient for Replies {
    /// No line makes a query, since a program's input has all that it could ask for.
    async fn answer(&self, _: Result<Found, BoxError>) {}

    /// No line awaits a child in place.
    async fn child_settled(&self, _: String, _: Task) {}

    async fn step_reply(&self, call: u64, number: u32, reply: StepReply) {
        let Ok(place) = self.lines.reserve().await else { return };
        if call == NO_ID && matches!(reply, StepReply::Run { .. }) {
            self.running.store(number, Ordering::SeqCst);
        }
        place.send(encode(call, number, reply));
    }
}

fn encode(call: u64, number: u32, reply: StepReply) -> Vec<u8> {
    let mut line = format!(r#"{{"step":{number}}}"#).into_bytes();
    let mut add = |key, json: &str| add_member(&mut line, key, json);
    if call != NO_ID {
        add("id", &call.to_string());
    }
    match reply {
        StepReply::Run { idempotency_key, try_number, trace } => {
            let trace = BTreeMap::from_iter(trace.headers());
            let run = json!({"idempotencyKey": idempotency_key, "trace": trace, "try": try_number});
            add("run", &run.to_string());
        }
        StepReply::Recorded => add("recorded", "true"),
        StepReply::Replayed(Ok(output)) => add("output", &output),
        StepReply::Replayed(Err(failure)) => {
            add("error", &json!(failure.message).to_string());
            add("errorType", &json!(failure.error_type).to_string());
        }
    }
    line.push(b'\n');
    line
}
