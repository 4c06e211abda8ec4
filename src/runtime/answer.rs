//! Whether an answer meets the terms of its task's question.
//!
//! The answer is then stored only if the task has had no event since, so the terms cannot have changed.

use std::time::{Duration, UNIX_EPOCH};

use prost::Message as _;

use super::{LogReader, clock};
use crate::basics::offload::compute_if;
use crate::error::{Error, Kind, Result};
use crate::proto::{Struct, Value};
use crate::store::{Head, Note, Subject};
use crate::task::structured_input::{fit_answer, named_question};
use crate::task::{ANSWERS_KEY, Phase, Terms, TurnRequest};

/// Returns the question's terms, if the request's sender may answer. Whoever may not even see the task
/// learns nothing of it.
pub(super) async fn check_sender(
    reader: &LogReader,
    head: &Head,
    request: &mut TurnRequest,
) -> Result<Terms> {
    if request.answered_by.is_empty() {
        request.answered_by = head.scope.caller.to_string();
    }
    let sender = &*request.answered_by;
    let is_operator = request.answer.as_ref().is_some_and(|it| it.is_from_operator);
    if sender != &*head.scope.caller && !is_operator {
        let terms = reader.terms_for_approver(head, sender).await?;
        // The agent would look these up among the tasks of its own caller.
        if request.message.reference_task_ids.iter().any(|id| *id != request.message.task_id) {
            let problem = "must be empty in an answer to another caller's task";
            return Err(Error::invalid("message.referenceTaskIds", problem));
        }
        return Ok(terms);
    }
    let terms = reader.open_terms(head).await?;
    // A pattern does not let a caller approve their own task.
    let is_named = terms.approvers.iter().any(|approver| approver == sender);
    if !(is_operator || terms.approvers.is_empty() || is_named) {
        return Err(Kind::PermissionDenied.because("only the question's approvers may answer it"));
    }
    Ok(terms)
}

/// Checks the time and the content of an answer, and completes its request.
pub(super) async fn check_answer(
    reader: &LogReader,
    head: &Head,
    terms: &Terms,
    request: &mut TurnRequest,
) -> Result<()> {
    // The name is taken out, since it would be wrong in an answer that the agent passes on.
    let in_message = take_question_id(&mut request.message.metadata)?;
    let in_request = take_question_id(&mut request.metadata)?;
    let details = request.answer.get_or_insert_default();
    details.question_id = in_message.or(in_request).or(details.question_id.take());
    let in_data = named_question(&request.message).filter(|_| !terms.schema.is_empty());
    for named in details.question_id.iter().chain(&in_data) {
        if *named != reader.question_id(head).await? {
            return Err(Kind::UnsupportedOperation
                .because("the answer is for a question that is not the open one; get the task"));
        }
    }
    if let Some(deadline) = terms.deadline {
        // The turn may have been queued by a replica whose clock is ahead.
        if deadline <= clock() || head.turn.is_some_and(|turn| turn.phase != Phase::Parked) {
            return Err(too_late(deadline));
        }
        // Without the note the task has moved on, and the answer's write will lose.
        if let Some(body) = reader.store.note(head.id, Note::TurnRequest).await? {
            details.on_timeout = Subject::Note(head.id, Note::TurnRequest).checked(&body)?.into();
        }
    }
    if !terms.schema.is_empty() {
        return compute_if(true, || fit_answer(&mut request.message, &terms.schema)).await;
    }
    match &details.data_refusal {
        Some(refusal) => Err(Kind::ContentTypeNotSupported.because(refusal)),
        None => Ok(()),
    }
}

fn take_question_id(metadata: &mut Option<Struct>) -> Result<Option<String>> {
    let named = metadata.as_mut().and_then(|it| it.0.fields.remove(ANSWERS_KEY));
    let Some(named) = named else { return Ok(None) };
    metadata.take_if(|it| it.encoded_len() == 0);
    let problem = || Error::invalid("message.metadata", format!("{ANSWERS_KEY} must be a string"));
    Ok(Some(Value(named).to_json().as_str().ok_or_else(problem)?.into()))
}

fn too_late(deadline: i64) -> Error {
    let time = UNIX_EPOCH + Duration::from_micros(deadline.min(clock()).unsigned_abs());
    let time = humantime::format_rfc3339_seconds(time);
    Kind::UnsupportedOperation.because(format!("the question's deadline passed at {time}"))
}
