//! A player's calls. Each try goes to any replica over any binding, and is recorded.

use std::time::Duration;

use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::{Message, SendMessageRequest, TaskPushNotificationConfig};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Code;

use super::Player;
use crate::cluster::SEQUENCE;
use crate::conversations::CHAT;
use crate::history::{Call, End, Op, Sent};
use crate::support::{Client, Events, Failure, Reply};

impl Player {
    /// Sends a message until it is answered, and now and then once more, as after a double click.
    pub(super) async fn send(&self, op: Op, request: SendMessageRequest) -> Call {
        let id = request.message.as_ref().unwrap().message_id.clone();
        let call = self.send_until_answered(op.clone(), request.clone()).await;
        if self.one_in(8) {
            self.send_until_answered(op, request).await;
        }
        let messages = &mut self.story.lock().messages;
        messages.push(Sent { id, was_acknowledged: call.task.is_some(), ..Sent::default() });
        call
    }

    /// Blocking, immediate or streaming. A stream is not sent again once it has shown its task.
    async fn send_until_answered(&self, op: Op, mut request: SendMessageRequest) -> Call {
        let manner = self.pick(0..3);
        request.configuration.get_or_insert_default().return_immediately = manner == 0;
        loop {
            let (client, mut call) = self.begin(op.clone()).await;
            let work = async {
                if manner == 1 {
                    let stay = if self.one_in(4) { self.pick(0..4) } else { usize::MAX };
                    return read(client.stream(request.clone()).await?, &mut call, stay).await;
                }
                match client.send(request.clone()).await? {
                    Answer::Task(task) => call.task = Some(task.into()),
                    Answer::Message(message) => call.reply = Some(reply(&message)),
                    other => panic!("unknown: {other:?}"),
                }
                Ok(End::Done)
            };
            let end = self.await_end(work).await;
            let call = self.record(call, end);
            if call.end != End::Unknown || call.task.is_some() {
                return call;
            }
            self.back_off().await;
        }
    }

    /// One try, which leaves after `stay` events.
    pub(super) async fn subscribe(&self, id: &str, after: Option<i64>, stay: usize) -> Call {
        let (client, mut call) = self.begin(after.map_or(Op::Subscribe, Op::Resume)).await;
        let client = after.iter().fold(client, |client, seq| client.header("last-event-id", seq));
        let work = async { read(client.subscribe(id).await?, &mut call, stay).await };
        let end = self.await_end(work).await;
        self.record(call, end)
    }

    pub(super) async fn get(&self, id: &str) -> Call {
        self.insist(|| self.unary(Op::Get, id)).await
    }

    pub(super) async fn cancel(&self, id: &str) -> Call {
        self.insist(|| self.unary(Op::Cancel, id)).await
    }

    pub(super) async fn register(&self, id: &str) -> Call {
        self.insist(|| self.unary(Op::Register, id)).await
    }

    async fn unary(&self, op: Op, id: &str) -> Call {
        let (client, mut call) = self.begin(op).await;
        let work = async {
            match call.op {
                Op::Get => call.task = Some(client.get(id).await?.into()),
                Op::Cancel => call.task = Some(client.cancel(id).await?.into()),
                _ => {
                    let config = self.world.webhooks.config(self.number, id);
                    let _: TaskPushNotificationConfig =
                        client.call("CreateTaskPushNotificationConfig", config).await?;
                }
            }
            Ok(End::Done)
        };
        let end = self.await_end(work).await;
        self.record(call, end)
    }

    pub(super) async fn insist<F: Future<Output = Call>>(&self, attempt: impl Fn() -> F) -> Call {
        loop {
            match attempt().await {
                Call { end: End::Unknown, .. } => self.back_off().await,
                call => return call,
            }
        }
    }

    pub(super) async fn back_off(&self) {
        sleep(Duration::from_millis(self.pick(10..400))).await;
    }

    async fn begin(&self, op: Op) -> (Client, Call) {
        let replicas = &self.world.cluster.replicas;
        loop {
            let replica = &replicas[self.pick(0..replicas.len())];
            match replica.client(self.pick(0..3)) {
                Some(client) => {
                    let agent = if self.opening.context_id.is_empty() { "" } else { CHAT };
                    let client = client.tenant(agent);
                    let began = self.world.started.elapsed();
                    return (client, Call { op, began, ..Call::default() });
                }
                None => self.back_off().await,
            }
        }
    }

    async fn await_end(&self, work: impl Future<Output = Reply<End>>) -> End {
        match timeout_at(self.deadline, work).await {
            _ if Instant::now() >= self.deadline => End::Hung,
            Err(_) => End::Hung,
            Ok(Ok(end)) => end,
            Ok(Err(Failure { code: Code::Unavailable | Code::Unknown, .. })) => End::Unknown,
            Ok(Err(failure)) if failure.reason.is_empty() => End::Refused(format!("{failure:?}")),
            Ok(Err(failure)) => End::Refused(failure.reason),
        }
    }

    fn record(&self, call: Call, end: End) -> Call {
        let call = Call { end, ended: self.world.started.elapsed(), ..call };
        self.story.lock().calls.push(call.clone());
        call
    }
}

fn reply(message: &Message) -> String {
    format!("{} {}", message.message_id, message.text())
}

async fn read(mut events: Events, call: &mut Call, stay: usize) -> Reply<End> {
    while let Some((id, item)) = events.try_next().await? {
        // Only SSE has ids; over gRPC the sequence extension stands in.
        let seq = id.or_else(|| numbered(&item));
        match item {
            Payload::Message(message) => call.reply = Some(reply(&message)),
            Payload::Task(task) if call.task.is_none() => {
                (call.task, call.seq) = (Some(task.into()), Some(seq.unwrap()));
            }
            event => call.events.push((seq.unwrap(), event.into())),
        }
        if call.events.len() >= stay && !call.state().is_terminal() {
            return Ok(End::Left);
        }
    }
    Ok(End::Done)
}

fn numbered(item: &Payload) -> Option<i64> {
    let metadata = match item {
        Payload::Task(task) => &task.metadata,
        Payload::StatusUpdate(update) => &update.metadata,
        Payload::ArtifactUpdate(update) => &update.metadata,
        Payload::Message(_) => return None,
        other => panic!("unknown: {other:?}"),
    };
    metadata.as_ref()?.to_json()[SEQUENCE].as_i64()
}
