//! A program that speaks A2A's events as lines of JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use tokio::time::timeout;

use super::line::Line;
use super::process::{Failure, Process};
use crate::agents::forwarder::EventForwarder;
use crate::agents::process_group::TERM_TIMEOUT;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::stream_response::Payload;
use crate::proto::{JsonText, Message, Struct, Task};
use crate::{AgentResult, BoxError, Turn, WokenBy};

/// How long a program may take to exit by itself after its last event, before it gets TERM.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[expect(clippy::large_enum_variant, reason = "there is one at a time, and nearly all are lines")]
enum Output {
    Line(Line),
    /// The program has exited, or has written a line that ends the turn in failure.
    End(Option<Failure>),
}

pub(super) async fn run(command: &str, turn: Turn) -> AgentResult {
    let process = Process::spawn(command, &turn, input(&turn).await?).await?;
    let mut lines = Lines {
        process,
        scanned: 0,
        count: 0,
        limit: turn.size_limit(),
        exiting: false,
        has_warned: false,
    };
    let outcome = forward_lines(&mut lines, turn).await;
    if lines.exiting {
        let _ = timeout(EXIT_TIMEOUT, lines.process.failure()).await;
    }
    lines.process.stop().await;
    outcome
}

/// The program's input, apart from the checkpoint and the memory, which are text already. It is printed
/// straight from the tasks, since a JSON value would take many times their memory.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Input<'a> {
    message: &'a Message,
    task_id: &'a str,
    context_id: &'a str,
    referenced_tasks: Vec<Task>,
    caller: &'a str,
    attempt: u32,
    wakes: u32,
    message_position: u64,
    metadata: Struct,
    accepted_output_modes: &'a [String],
    extensions: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<&'a Task>,
    #[serde(skip_serializing_if = "Option::is_none")]
    children: Option<BTreeMap<String, Task>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    woken_by: Option<&'a str>,
}

async fn input(turn: &Turn) -> Result<Vec<u8>, BoxError> {
    let input = Input {
        message: turn.message(),
        task_id: turn.task_id(),
        context_id: turn.context_id(),
        referenced_tasks: turn.referenced_tasks().await?,
        caller: turn.caller(),
        attempt: turn.attempt(),
        wakes: turn.wakes(),
        message_position: turn.message_position(),
        metadata: turn.metadata().cloned().unwrap_or_default(),
        accepted_output_modes: turn.accepted_output_modes(),
        extensions: turn.extensions(),
        task: turn.task(),
        children: if turn.task().is_some() { Some(turn.children().await?) } else { None },
        woken_by: turn.woken_by().map(|it| match it {
            WokenBy::Children => "children",
            WokenBy::Timer => "timer",
        }),
    };
    let has_tasks =
        !input.referenced_tasks.is_empty() || input.children.iter().any(|it| !it.is_empty());
    let mut line = compute_if(has_tasks, move || serde_json::to_vec(&input)).await?;
    add_member(&mut line, "checkpoint", turn.checkpoint_text().map_or("null", JsonText::as_str));
    let memory = turn.memory_text().await?;
    add_member(&mut line, "memory", memory.as_ref().map_or("{}", JsonText::as_str));
    line.push(b'\n');
    Ok(line)
}

/// Adds a member to a printed object that has some already, and keeps the object on one line.
fn add_member(object: &mut Vec<u8>, key: &str, json: &str) {
    object.pop();
    object.extend(format!(r#","{key}":"#).bytes());
    // JSON can have a line break only between its tokens.
    object.extend(json.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    object.push(b'}');
}

async fn forward_lines(lines: &mut Lines, turn: Turn) -> AgentResult {
    // Lines that have only a memory leave the program free to reply without a task.
    let mut output = loop {
        let mut output = tokio::select! {
            output = lines.next() => output?,
            stopped = turn.stopped() => return Err(stopped.into()),
        };
        let Output::Line(line) = &mut output else { break output };
        if let Some(memory) = line.memory.take() {
            turn.remember_text(memory);
        }
        match output {
            Output::Line(Line { event: Some(Payload::Message(message)), checkpoint, .. }) => {
                if let Some(checkpoint) = checkpoint {
                    turn.checkpoint_text_next(checkpoint);
                }
                lines.exiting = true;
                return Ok(turn.reply(message));
            }
            Output::Line(Line { event: None, command: None, checkpoint: None, .. }) => {}
            output => break output,
        }
    };
    let mut forwarder = EventForwarder::new(turn.accept());
    loop {
        let Line { event, command, checkpoint, memory, .. } = match output {
            Output::Line(line) => line,
            Output::End(Some(failure)) => return Ok(failure.end(forwarder.task)),
            Output::End(None) => return Ok(forwarder.finish()),
        };
        if let Some(memory) = memory {
            forwarder.task.remember_text(memory);
        }
        if let Some(command) = command {
            if let Some(wait) = forwarder.command(command, checkpoint).await? {
                lines.exiting = true;
                return Ok(forwarder.task.wait(wait));
            }
        } else if let Some(status) = forwarder.forward_event(event, checkpoint).await? {
            lines.exiting = true;
            return Ok(forwarder.end(status));
        }
        output = forwarder.wait_for(lines.next()).await??;
    }
}

struct Lines {
    process: Process,
    /// How much of the unused output is known to hold no line break.
    scanned: usize,
    count: u64,
    limit: usize,
    /// Whether the program has sent its final event, and is expected to exit.
    exiting: bool,
    has_warned: bool,
}

impl Lines {
    async fn next(&mut self) -> std::io::Result<Output> {
        loop {
            let output = &self.process.output;
            let length = match output[self.scanned..].iter().position(|byte| *byte == b'\n') {
                Some(found) => self.scanned + found + 1,
                None if output.len() > self.limit => output.len(),
                None => {
                    self.scanned = output.len();
                    match (self.process.read().await?, self.scanned) {
                        (true, _) => continue,
                        (false, 0) => return self.process.failure().await.map(Output::End),
                        // A program that was cut short may have written only part of its last line.
                        (false, unterminated) => {
                            let is_partial = || Line::parse(&self.process.output).is_err();
                            if compute_if(unterminated > HEAVY_BYTES, is_partial).await
                                && let Ok(failure) =
                                    timeout(TERM_TIMEOUT, self.process.failure()).await
                                && let cut @ Some(Failure::CutShort(_)) = failure?
                            {
                                return Ok(Output::End(cut));
                            }
                            unterminated
                        }
                    }
                }
            };
            let line = self.process.output.split_to(length);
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
            if !line.trim_ascii().is_empty() {
                return Ok(match compute_if(length > HEAVY_BYTES, || Line::parse(&line)).await {
                    Ok(line) => self.accept(line),
                    Err(problem) => self.refuse(&line, &problem),
                });
            }
        }
    }

    /// Warns of an ignored key once in a turn, since a program may have it on every line.
    fn accept(&mut self, line: Line) -> Output {
        if let Some(key) = line.ignored_key.as_ref().filter(|_| !self.has_warned) {
            self.has_warned = true;
            let number = self.count;
            let key = format!("{key:.100}");
            tracing::warn!(number, key, "a key in the program's line is unknown, and is ignored");
        }
        Output::Line(line)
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
