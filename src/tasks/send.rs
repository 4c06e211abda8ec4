//! Sending a message, and waiting for or following the turn that it starts.

use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;
use uuid::Uuid;

use super::approver::answer_details;
use super::caller::Target;
use super::events::{Until, next_of_turn};
use super::{Caller, EventStream, Output, StreamItem, Tasks, WebhookStyle, digest, history_length};
use crate::basics::budget::{MemoryWait, Reservation};
use crate::basics::offload::HEAVY_BYTES;
use crate::error::{Error, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Role, SendMessageRequest, Struct, Update};
use crate::runtime::{
    Delivery, Follower, Intake, QuotaPermit, Read, Started, check_context, parse_task_id,
};
use crate::store::{Head, Scope};
use crate::task::{Event, REPEAT_KEY, TaskFold, TurnRequest, View, check};

/// How the server treats a message that comes again.
#[derive(Clone, Copy)]
pub(crate) struct Dedupe {
    /// Whether a client's repeat gets the earlier task or reply.
    pub(crate) recognises_repeats: bool,
    /// How long a message can be found by its key.
    pub(crate) window: Duration,
}

/// What a protocol says of a message beside its request.
pub(crate) struct SendOptions {
    /// An extra piece of the deduplication key. Equal messages are repeats only if this is equal too.
    pub(crate) key_piece: Option<Uuid>,
    /// The message counts once even on a server that does not recognise its clients' repeats.
    pub(crate) counts_once: bool,
    /// If its conversation is busy the message waits, even if the agent's would be rejected or interrupt.
    pub(crate) only_queues: bool,
    pub(crate) webhook: &'static WebhookStyle,
}

impl SendOptions {
    pub(crate) const DEFAULT: Self = Self {
        key_piece: None,
        counts_once: false,
        only_queues: false,
        webhook: &WebhookStyle::DEFAULT,
    };
}

/// The result of starting a turn, available once its first event is on disk.
#[expect(clippy::large_enum_variant, reason = "it is only returned, never kept")]
enum Opening {
    Reply(Update),
    Task(FollowedTask),
}

/// A task as the sender of a message follows it.
struct FollowedTask {
    id: Uuid,
    scope: Scope,
    /// An approver's reply counts against the approver's share of memory.
    approver: Option<Arc<str>>,
    view: View,
    /// The number of the last event that was seen.
    seq: i64,
    is_settled: bool,
    /// `None` if the task is already the whole answer.
    follower: Option<Follower>,
    /// The task so far and how much more it may take, if all its events were seen and they are small.
    /// Any other task is read from the store once it is needed.
    fold: Option<(TaskFold, usize)>,
    is_repeat: bool,
}

impl FollowedTask {
    fn apply(&mut self, event: Event) -> Result<()> {
        self.seq += 1;
        if self.fold.as_ref().is_some_and(|(_, room)| *room < event.size()) {
            self.fold = None;
        }
        let Some((fold, room)) = &mut self.fold else {
            self.is_settled = event.settles_task();
            return Ok(());
        };
        *room -= event.size();
        fold.apply(event)?;
        self.is_settled = fold.statuses.state().is_settled();
        Ok(())
    }
}

impl Tasks {
    /// Returns the agent's direct reply, or the task once it has settled, unless the request asks for it
    /// at once. `reserved` is the request's memory. Half of it goes to the turn.
    pub(crate) async fn send(
        &self,
        caller: &Caller,
        request: SendMessageRequest,
        options: &SendOptions,
        reserved: &mut Reservation,
    ) -> Result<Output> {
        let immediate = request.configuration.as_ref().is_some_and(|it| it.return_immediately);
        let delivery = if immediate { Delivery::Immediate } else { Delivery::Blocking };
        let target = self.target(caller, &request.tenant).await?;
        let mut task = match self.open(caller, target, request, options, delivery, reserved).await?
        {
            Opening::Reply(reply) => return Ok(Output::Update(reply)),
            Opening::Task(task) => task,
        };
        if let Some(mut follower) = task.follower.take().filter(|_| !immediate) {
            while !task.is_settled {
                task.apply(next_of_turn(&self.replica.reader, &mut follower).await?)?;
            }
        }
        self.reply_with(&mut task).await
    }

    /// As [`send`](Self::send), but streams the turn's events.
    pub(crate) async fn send_and_follow(
        &self,
        caller: &Caller,
        request: SendMessageRequest,
        options: &SendOptions,
        reserved: &mut Reservation,
    ) -> Result<EventStream> {
        let target = self.target(caller, &request.tenant).await?;
        target.agent.description.check_streaming()?;
        let permit = self.admit_stream(caller)?;
        let (seq, output, follower, inline_limit) =
            match self.open(caller, target, request, options, Delivery::Streaming, reserved).await?
            {
                Opening::Reply(reply) => (1, Output::Update(reply), None, None),
                Opening::Task(mut task) => {
                    let output = self.reply_with(&mut task).await?;
                    (task.seq, output, task.follower, task.view.inline_limit)
                }
            };
        let first = StreamItem { seq, output, ends_turn: follower.is_none() };
        self.stream(caller, permit, first, follower, Until::TurnEnds, inline_limit)
    }

    async fn open(
        &self,
        caller: &Caller,
        target: Target,
        request: SendMessageRequest,
        options: &SendOptions,
        delivery: Delivery,
        reserved: &mut Reservation,
    ) -> Result<Opening> {
        let length = request.configuration.as_ref().and_then(|it| it.history_length);
        let history = history_length("configuration.historyLength", length)?;
        // The permit is held until the first event, by when the webhook is stored and counted.
        let (mut request, _webhook_permit) =
            self.check_send(caller, &target, request, options.webhook).await?;
        let Target { agent, mut scope } = target;
        let mut answered = None;
        if !request.message.task_id.is_empty() {
            let id = parse_task_id(&request.message.task_id)?;
            answered = Some(Box::pin(self.task_of_agent(&scope, id)).await?);
            request.answered_by = caller.operator.as_ref().unwrap_or(&caller.name).to_string();
        }
        request.dedupe_key = Some(match options.counts_once || self.dedupe.recognises_repeats {
            true => match &answered {
                None => key_of(options, &scope, &request.message),
                Some(head) => {
                    Box::pin(self.key_of_answer(options, &scope, head, &mut request.message))
                        .await?
                }
            },
            // No other call has this key, but the server can still find its own write by it.
            false => Uuid::now_v7().into(),
        });
        let for_turn = reserved.split_off(reserved.bytes() / 2);
        // The task stays its caller's. The intake decides whether anyone else may answer.
        let owner = answered.map(|head| head.scope).filter(|owner| *owner != scope);
        let is_approver = owner.is_some();
        scope = owner.unwrap_or(scope);
        let delivery = if is_approver { Delivery::Immediate } else { delivery };
        let Started { task: id, mut seq, after, is_current, mut follower, waiting, is_repeat } =
            Intake { replica: &self.replica, agent: &agent }
                .send(
                    scope.clone(),
                    request,
                    delivery,
                    self.dedupe.window,
                    for_turn,
                    options.only_queues || is_approver,
                )
                .await?;
        if is_repeat {
            let caller = &*scope.caller;
            tracing::info!(task = %id, caller, "a message came again, and was not run again");
        }
        // The answer may have to wait for memory, which only a call that holds little may do.
        reserved.force(reserved.bytes().min(HEAVY_BYTES));
        // A client that wants an immediate answer does not count as waiting.
        let _waiting = waiting.filter(|_| delivery != Delivery::Immediate);
        if is_approver {
            // An approver sees the task up to the event that holds the answer.
            seq = after + 1;
            follower = None;
        }
        let first = match &mut follower {
            Some(follower) if !is_current => {
                Some(next_of_turn(&self.replica.reader, follower).await)
            }
            _ => None,
        };
        let first = first.transpose().map_err(|error| mark_error(error, is_repeat))?;
        let room = HEAVY_BYTES.min(self.inline_limit.unwrap_or(usize::MAX));
        let view = self.view(caller, &scope, history);
        let fold = if seq == 0 { Some((TaskFold::default(), room)) } else { None };
        let approver = is_approver.then(|| caller.name.clone());
        let mut task = FollowedTask {
            id,
            scope,
            approver,
            view,
            seq,
            is_settled: false,
            follower,
            fold,
            is_repeat,
        };
        match first {
            Some(event) if event.update.is_message() => {
                reserved.force(reserved.bytes() + 2 * event.size());
                let reply = if is_repeat { mark_reply(event.update)? } else { event.update };
                Ok(Opening::Reply(reply))
            }
            Some(event) => {
                task.apply(event)?;
                Ok(Opening::Task(task))
            }
            None => Ok(Opening::Task(task)),
        }
    }

    /// An answer has the same key with its task's `contextId` as without it.
    async fn key_of_answer(
        &self,
        options: &SendOptions,
        scope: &Scope,
        head: &Head,
        answer: &mut Message,
    ) -> Result<Vec<u8>> {
        // Nothing is said of another caller's task until its sender is known to be an approver.
        if head.scope != *scope {
            let unplaced = Message { context_id: String::new(), ..answer.clone() };
            return Ok(key_of(options, scope, &unplaced));
        }
        check_context(head, &answer.context_id)?;
        answer.context_id.clear();
        let key = key_of(options, scope, answer);
        // Release 2 left the context's id in the key, if the answer had it.
        answer.context_id.clone_from(&head.context_id);
        let old_key = key_of(options, scope, answer);
        Ok(if self.replica.store.dedupe_key(&old_key).await?.is_some() { old_key } else { key })
    }

    /// The task as far as it has been followed. Its message was accepted, so this is never refused for
    /// a brief lack of memory.
    async fn reply_with(&self, task: &mut FollowedTask) -> Result<Output> {
        let FollowedTask { id, scope, approver, view, seq, follower, fold, is_repeat, .. } = task;
        let mut packed = match fold.take() {
            Some((fold, _)) => fold.finish(view, self.replica.reader.budget.open(&scope.caller)),
            None => {
                if let Some(follower) = follower {
                    follower.release();
                }
                let read = async {
                    let (mut head, rows) = self.replica.reader.find(scope, *id).await?;
                    if let Some(approver) = approver {
                        head = head.charged_to(approver);
                    }
                    let memory_wait = MemoryWait::Unlimited;
                    self.replica
                        .reader
                        .task(Read { head: &head, seq: *seq, view, memory_wait, rows })
                        .await
                };
                // This is boxed, so that a quick task does not carry the space for it.
                Box::pin(read).await?
            }
        };
        if *is_repeat {
            packed.merge_metadata(&Struct::from_iter([(REPEAT_KEY, true)]))?;
        }
        Ok(Output::Task(packed.into()))
    }

    /// Checks a request against the rules and the card, before anything is stored.
    pub(super) async fn check_send(
        &self,
        caller: &Caller,
        target: &Target,
        request: SendMessageRequest,
        style: &WebhookStyle,
    ) -> Result<(TurnRequest, Option<QuotaPermit>)> {
        let message = request.message.ok_or_else(|| Error::invalid("message", "is required"))?;
        check_message(&message).map_err(|error| error.within("message"))?;
        check::metadata(&request.metadata)?;
        let configuration = request.configuration.unwrap_or_default();
        let (webhook, webhook_permit) = match configuration.task_push_notification_config {
            Some(config) => {
                Some(Box::pin(self.webhook_for(style, target, &message, config)).await?)
            }
            None => None,
        }
        .unzip();

        let card = target.agent.description.card().await?;
        let description = &target.agent.description;
        let check_card =
            |it: &Message| description.check_message(&card, it, caller.active_extensions());
        let answer =
            answer_details(&message, &request.metadata, caller.operator.is_some(), check_card)?;

        let scope = &target.scope;
        let is_kept = |uri: &&String| {
            target.agent.workers.is_some() && !caller.active_extensions().contains(uri)
        };
        let other_extensions = caller.extensions.iter().filter(is_kept);
        let request = TurnRequest {
            message,
            answer,
            metadata: request.metadata,
            accepted_output_modes: configuration.accepted_output_modes,
            extensions: caller.active_extensions().into(),
            trace: caller.trace.clone(),
            agent_url: webhook
                .as_ref()
                .map(|_| caller.base_url.of_agent(&scope.agent))
                .unwrap_or_default(),
            webhook,
            other_extensions: other_extensions.cloned().collect(),
            webhook_dialect: style.dialect.into(),
            ..TurnRequest::default()
        };
        Ok((request, webhook_permit))
    }
}

/// The key that all equal messages of one caller to one agent have. It is part of the stored format.
pub(super) fn key_of(options: &SendOptions, scope: &Scope, message: &Message) -> Vec<u8> {
    let encoded = message.encode_to_vec();
    let mut pieces = vec![scope.agent.as_bytes(), scope.caller.as_bytes(), &encoded];
    if let Some(piece) = &options.key_piece {
        pieces.push(piece.as_bytes());
    }
    digest(&pieces).into()
}

/// Says in an agent's error that it is the answer to an earlier copy of the message.
fn mark_error(mut error: Error, is_repeat: bool) -> Error {
    if is_repeat && !error.is_transient() {
        error.message += &format!(" ({REPEAT_KEY}: the message was not run again)");
    }
    error
}

/// Marks a direct reply as the answer to a repeat.
fn mark_reply(update: Update) -> Result<Update> {
    let Some(Payload::Message(mut reply)) = update.payload()? else { return Ok(update) };
    reply.metadata.get_or_insert_default().insert(REPEAT_KEY, true);
    Ok(Update::from(&Payload::Message(reply)))
}

fn check_message(message: &Message) -> Result<()> {
    check::required_id("messageId", &message.message_id)?;
    if message.role != i32::from(Role::User) {
        return Err(Error::invalid("role", "must be ROLE_USER"));
    }
    check::message(message)
}
