//! A program that speaks A2A's events as lines of JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use tokio::time::timeout;

use super::line::Line;
use super::process::{COPIES, Failure, Process};
use super::replies::Replies;
use crate::agents::process_group::TERM_TIMEOUT;
use crate::agents::reports::{self, Recipient, Report, Reporter, TurnEnd, TurnInput};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::Task;
use crate::task::Interruption;
use crate::{AgentResult, BoxError, Incoming, JsonText, Turn};

/// How long a program may take to exit by itself after its last event, before it gets TERM.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[expect(clippy::large_enum_variant, reason = "there is one at a time, and nearly all are lines")]
enum Output {
    Line(Report),
    /// The program has exited, or has written a line that ends the turn in failure.
    End(Option<Failure>),
}

pub(super) async fn run(command: &str, turn: Turn) -> AgentResult {
    let (process, writer) = Process::spawn(command, &turn, input_line(&turn).await?, true).await?;
    let (replies, _writing) = Replies::start(writer.ok_or("the program cannot be sent replies")?);
    let mut lines = Lines {
        process,
        replies: replies.into(),
        scanned: 0,
        count: 0,
        limit: turn.size_limit(),
        has_ended: false,
        has_warned: false,
    };
    let outcome = reports::apply(turn, &mut lines).await;
    // A program whose own line has ended the turn is expected to exit.
    if outcome.is_ok() && !lines.has_ended {
        let _ = timeout(EXIT_TIMEOUT, lines.process.failure()).await;
    }
    lines.process.stop().await;
    outcome
}

/// The turn's input, with the tasks that a program has no way to ask for. It is printed straight from
/// the tasks, since a JSON value would take many times their memory.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InputLine<'a> {
    #[serde(flatten)]
    turn: &'a TurnInput<'a>,
    referenced_tasks: Vec<Task>,
    #[serde(skip_serializing_if = "Option::is_none")]
    children: Option<BTreeMap<String, Task>>,
}

async fn input_line(turn: &Turn) -> Result<Vec<u8>, BoxError> {
    let referenced_tasks = turn.referenced_tasks().await?;
    let children = if turn.task().is_some() { Some(turn.children().await?) } else { None };
    let has_tasks = !referenced_tasks.is_empty() || children.iter().any(|it| !it.is_empty());
    let input = TurnInput::read(turn).await?;
    let line = InputLine { turn: &input, referenced_tasks, children };
    let mut line = compute_if(has_tasks, move || serde_json::to_vec(&line)).await?;
    add_member(&mut line, "checkpoint", input.checkpoint.map_or("null", JsonText::as_str));
    add_member(&mut line, "memory", input.memory.as_ref().map_or("{}", JsonText::as_str));
    line.push(b'\n');
    Ok(line)
}

/// Adds a member to a printed object that has some already, and keeps the object on one line.
pub(super) fn add_member(object: &mut Vec<u8>, key: &str, json: &str) {
    object.pop();
    object.extend(format!(r#","{key}":"#).bytes());
    // JSON can have a line break only between its tokens.
    object.extend(json.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    object.push(b'}');
}

struct Lines {
    process: Process,
    replies: Arc<Replies>,
    /// How much of the unused output is known to hold no line break.
    scanned: usize,
    count: u64,
    limit: usize,
    /// Whether the program has exited, or has written a bad line.
    has_ended: bool,
    has_warned: bool,
}

impl Reporter for Lines {
    async fn next(&mut self, turn: &Incoming) -> Result<Report, BoxError> {
        let end = match self.read().await? {
            Output::Line(report) => return Ok(report),
            Output::End(None) => TurnEnd::Finished,
            Output::End(Some(Failure::Killed(reason))) if turn.is_resumable() => {
                TurnEnd::CutShort(reason, Interruption::Crash)
            }
            Output::End(Some(Failure::Own(reason) | Failure::Killed(reason))) => {
                TurnEnd::Failed(reason)
            }
            Output::End(Some(Failure::CutShort(reason))) => {
                TurnEnd::CutShort(reason, Interruption::Crash)
            }
        };
        self.has_ended = true;
        Ok(end.into())
    }

    fn recipient(&self) -> Option<Arc<dyn Recipient>> {
        Some(self.replies.clone())
    }
}

impl Lines {
    async fn read(&mut self) -> std::io::Result<Output> {
        loop {
            let output = &self.process.output;
            let length = match output[self.scanned..].iter().position(|byte| *byte == b'\n') {
                Some(found) => self.scanned + found + 1,
                None if output.len() > self.limit => output.len(),
                None => {
                    self.scanned = output.len();
                    self.process.charge(1).await?;
                    match (self.process.read().await?, self.scanned) {
                        (true, _) => continue,
                        (false, 0) => return self.process.failure().await.map(Output::End),
                        // A program that was stopped may have written only part of its last line.
                        (false, unterminated) => {
                            self.process.charge(COPIES).await?;
                            let is_partial = || Line::parse(&self.process.output).is_err();
                            if compute_if(unterminated > HEAVY_BYTES, is_partial).await
                                && let Ok(failure) =
                                    timeout(TERM_TIMEOUT, self.process.failure()).await
                                && let cut @ Some(Failure::CutShort(_) | Failure::Killed(_)) =
                                    failure?
                            {
                                return Ok(Output::End(cut));
                            }
                            unterminated
                        }
                    }
                }
            };
            self.scanned = 0;
            self.count += 1;
            if length > self.limit {
                let count = self.count;
                let limit = ByteSize(self.limit as u64);
                let reason = format!(
                    "Line {count} of the program's output is over the request size limit of {limit}."
                );
                return Ok(Output::End(Some(Failure::Own(reason))));
            }
            self.process.charge(COPIES).await?;
            let line = self.process.output.split_to(length);
            if !line.trim_ascii().is_empty() {
                let parsed = compute_if(length > HEAVY_BYTES, || Line::parse(&line)).await;
                let accepted = parsed.and_then(|parsed| self.accept(parsed));
                return Ok(accepted.unwrap_or_else(|problem| self.refuse(&line, &problem)));
            }
        }
    }

    /// Warns of an ignored key once in a turn, since a program may have it on every line.
    fn accept(&mut self, mut line: Line) -> Result<Output, String> {
        if let Some(action) = &mut line.report.action {
            self.replies.relate(action)?;
        }
        if let Some(key) = line.ignored_key.as_ref().filter(|_| !self.has_warned) {
            self.has_warned = true;
            let number = self.count;
            let key = format!("{key:.100}");
            tracing::warn!(number, key, "a key in the program's line is unknown, and is ignored");
        }
        Ok(Output::Line(line.report))
    }

    /// Reports an invalid line. Only the log quotes it, since it was not meant for clients.
    fn refuse(&self, line: &[u8], problem: &str) -> Output {
        let line = format!("{:.1000}", String::from_utf8_lossy(line).trim_end());
        tracing::error!(
            number = self.count,
            line,
            problem = format!("{problem:.500}"),
            "the program wrote a bad line"
        );
        Output::End(Some(Failure::Own(format!(
            "Line {} of the program's output is not a valid event. The server's log says why.",
            self.count
        ))))
    }
}
