//! Translates between the messages of `proto/worker.proto` and a turn's input, reports and answers.

use std::fmt::Display;

use prost::Message as _;
use tonic::Code;

use super::step_frames;
use crate::agents::reports::{
    Action, Found, Query, Report, TurnEnd, TurnInput, check_event, check_question, check_wait,
    check_weight,
};
use crate::error::{Error, chain};
use crate::proto::stream_response::Payload;
use crate::proto::worker::query::Subject;
use crate::proto::worker::report::Action as Frame;
use crate::proto::worker::{self, Refusal, wait};
use crate::proto::{Message, Update};
use crate::task::{Interruption, Shape, Weight};
use crate::{BoxError, Call, JsonText, ProtocolError, StopReason, Stopped, Wait, WokenBy};

/// Encodes a turn, apart from its number and what depends on its worker.
pub(super) fn encode_turn(input: TurnInput<'_>) -> worker::Turn {
    let TurnInput {
        message,
        task_id,
        // The message has it.
        context_id: _,
        caller,
        answered_by,
        attempt,
        wakes,
        message_position,
        metadata,
        accepted_output_modes,
        extensions,
        task,
        woken_by,
        checkpoint,
        memory,
    } = input;
    let woken_by = match woken_by {
        None => worker::WokenBy::Unspecified,
        Some(WokenBy::Children) => worker::WokenBy::Children,
        Some(WokenBy::Timer) => worker::WokenBy::Timer,
        Some(WokenBy::Timeout) => worker::WokenBy::Timeout,
    };
    worker::Turn {
        message: Some(message.clone()),
        task_id: task_id.into(),
        task: task.cloned(),
        caller: caller.into(),
        answered_by: answered_by.unwrap_or_default().into(),
        attempt,
        checkpoint: checkpoint.map(|it| it.as_str().into()).unwrap_or_default(),
        memory: memory.map(String::from).filter(|text| text != "{}").unwrap_or_default(),
        metadata: metadata.map(|metadata| metadata.0.clone()),
        accepted_output_modes: accepted_output_modes.into(),
        extensions: extensions.into(),
        woken_by: woken_by.into(),
        wakes,
        message_position,
        ..Default::default()
    }
}

/// Decodes and checks a report. The error says what is wrong.
pub(super) fn decode_report(report: worker::Report) -> Result<Report, String> {
    let worker::Report {
        turn: _, checkpoint, memory, refusal, failed_step, action, question, ..
    } = report;
    let memory = non_empty(memory).map(JsonText::object).transpose().map_err(bad("memory"))?;
    let checkpoint =
        non_empty(checkpoint).map(JsonText::new).transpose().map_err(bad("checkpoint"))?;
    let mut action = action.map(|it| decode_action(it, refusal, failed_step)).transpose()?;
    if let Some(question) = question {
        action = Some(decode_question(action, question).map_err(bad("question"))?);
    }
    Ok(Report { action, checkpoint, memory })
}

fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|it| !it.is_empty())
}

fn bad<E: Display>(part: &str) -> impl Fn(E) -> String {
    move |cause| format!("the worker sent a bad {part}: {cause}")
}

fn decode_action(
    action: Frame,
    refusal: Option<Refusal>,
    failed_step: Option<u32>,
) -> Result<Action, String> {
    Ok(match action {
        Frame::Event(event) => Action::Event(decode_event(event).map_err(bad("event"))?),
        Frame::Call(worker::Call { key, agent, message, detached }) => {
            let call = Call::new(key, agent, decode_message(&message).map_err(bad("call"))?);
            Action::Call(Box::new(if detached { call.detached() } else { call }))
        }
        Frame::AnswerChild(worker::ChildAnswer { key, message }) => {
            let message = decode_message(&message).map_err(bad("answer"))?.into();
            Action::AnswerChild { key, message }
        }
        Frame::RetryChild(worker::RetryChild { key, new_key }) => {
            Action::RetryChild { key, new_key }
        }
        Frame::AwaitChild(key) => Action::AwaitChild(key),
        Frame::Query(query) => Action::Query(decode_query(query)),
        Frame::BeginStep(begin) => step_frames::decode_begin(begin).map_err(bad("step"))?,
        Frame::EndStep(end) => step_frames::decode_end(end).map_err(bad("end of a step"))?,
        Frame::Usage(usage) => step_frames::decode_usage(usage),
        Frame::Wait(wait) => Action::End(TurnEnd::Wait(decode_wait(wait).map_err(bad("wait"))?)),
        Frame::Finished(_) => Action::End(TurnEnd::Finished),
        Frame::CutShort(reason) => Action::End(TurnEnd::CutShort(reason, Interruption::Crash)),
        Frame::Unavailable(reason) => Action::End(TurnEnd::Unavailable(reason)),
        Frame::Error(cause) => Action::End(match refusal {
            Some(Refusal { code, text }) => {
                let error = ProtocolError::from_json_rpc(code);
                TurnEnd::Refused { error, text: format!("{text:.16000}"), cause }
            }
            None => TurnEnd::Broke { cause: format!("{cause:.65000}"), failed_step },
        }),
    })
}

fn decode_event(event: Update) -> Result<Payload, String> {
    let weigh = || Weight::of_protobuf(Shape::StreamResponse, &event.encode_to_vec());
    check_weight(event.len(), weigh)?;
    let mut event = event.payload().map_err(|cause| cause.to_string())?.ok_or("it is empty")?;
    check_event(&mut event)?;
    Ok(event)
}

fn decode_message(message: &[u8]) -> Result<Message, String> {
    check_weight(message.len(), || Weight::of_protobuf(Shape::Message, message))?;
    Message::decode(message).map_err(|cause| cause.to_string())
}

fn decode_question(action: Option<Action>, question: worker::Question) -> Result<Action, String> {
    let worker::Question { timeout_seconds, approvers, schema } = question;
    check_weight(schema.len(), || Weight::of_json(schema.as_bytes()))?;
    let schema = non_empty(schema).map(|it| serde_json::from_str(&it)).transpose();
    let schema = schema.map_err(|cause| format!("its schema is not JSON: {cause}"))?;
    check_question(action, timeout_seconds, Some(approvers).filter(|it| !it.is_empty()), schema)
}

fn decode_wait(wait: worker::Wait) -> Result<Wait, String> {
    let for_children = match wait::Children::try_from(wait.children).map_err(|it| it.to_string())? {
        wait::Children::Unspecified => None,
        wait::Children::Any => Some(Wait::any_child()),
        wait::Children::All => Some(Wait::all_children()),
    };
    check_wait(for_children, wait.seconds)
}

fn decode_query(query: worker::Query) -> Query {
    match query.subject {
        None => Query::Nothing,
        Some(Subject::TaskId(id)) => Query::Task(id),
        Some(Subject::ReferencedTasks(_)) => Query::ReferencedTasks,
        Some(Subject::ContextTasks(limit)) => Query::ContextTasks { limit: limit as usize },
        Some(Subject::ArtifactsNamed(name)) => Query::ArtifactsNamed(name),
        Some(Subject::Children(_)) => Query::Children,
        Some(Subject::History(limit)) => Query::History { limit: limit as usize },
    }
}

pub(super) fn encode_answer(turn: u64, found: Result<Found, BoxError>) -> worker::Answer {
    match found {
        Ok(Found { tasks, checkpoint, children }) => worker::Answer {
            turn,
            tasks,
            checkpoint: checkpoint.map(String::from).unwrap_or_default(),
            children: children.into_iter().collect(),
            ..Default::default()
        },
        Err(cause) => {
            let code = match cause.downcast_ref::<Error>() {
                Some(error) => error.kind.mapping().grpc,
                None if cause.is::<Stopped>() => Code::Aborted,
                None => Code::Internal,
            };
            let error = chain(&*cause);
            worker::Answer { turn, error, error_code: code.into(), ..Default::default() }
        }
    }
}

pub(super) fn encode_stop(turn: u64, reason: StopReason) -> worker::Stop {
    let reason = match reason {
        StopReason::Canceled => worker::StopReason::Canceled,
        StopReason::TimedOut => worker::StopReason::TimedOut,
        StopReason::Superseded => worker::StopReason::Superseded,
        StopReason::Draining => worker::StopReason::Draining,
        StopReason::OverLimit => worker::StopReason::OverLimit,
        StopReason::Failed | StopReason::Ended => worker::StopReason::Failed,
    };
    worker::Stop { turn, reason: reason.into() }
}
