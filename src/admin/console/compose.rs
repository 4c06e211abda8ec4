//! Trying an agent: the form for a message, and sending it as the operator.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body::Body as _;
use maud::{Markup, html};
use prost::Message as _;
use tonic::body::Body;

use super::fields::{Fields, SMALL_FORM_BYTES};
use super::layout::{Page, Section};
use super::reply::{self, Response};
use super::{Visit, files, links, parts, widgets};
use crate::basics::budget::MemoryWait;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Kind, Result};
use crate::proto::admin::{AnswerTaskRequest, GetClusterRequest, TaskDetails, TaskSummary};
use crate::proto::{AgentCard, Message, Part};
use crate::tasks::Sent;

const CARD_TIMEOUT: Duration = Duration::from_secs(2);

/// An upload is in memory as it arrived, as the fields of a form, and as a message.
const UPLOAD_COPIES: usize = 3;

/// Whether the task is one that the operator started, and so may refine.
pub(super) fn is_own(visit: &Visit<'_>, task: &TaskSummary) -> bool {
    task.caller == *visit.operator.name
}

pub(super) async fn page(visit: &Visit<'_>) -> Result<Response> {
    let mut agents = visit.admin.get_cluster(&visit.operator, GetClusterRequest {}).await?.agents;
    agents.retain(|agent| agent.served);
    let chosen = match visit.query.optional("agent") {
        Some(name) => {
            agents.iter().find(|it| links::agent_value(&it.name) == name).ok_or_else(|| {
                Kind::NoSuchMethod.because(format!("no agent named {name:?} is being served"))
            })?
        }
        None => {
            agents.first().ok_or_else(|| Kind::Unavailable.because("no agent is being served"))?
        }
    };
    let card = if visit.is_refresh() { None } else { card(visit, &chosen.name).await };
    let content = html! {
        div .narrow {
            div .heading { div {
                h1 { "Try an agent" }
                p .muted {
                    "This starts a real task, as the caller "
                    strong { (&*visit.operator.name) } "."
                }
            } }
            @if agents.len() > 1 {
                nav id="agents" .tabs aria-label="Agents" {
                    @for agent in &agents {
                        a href=(links::to("try", &[("agent", links::agent_value(&agent.name))]))
                            aria-current=[(agent.name == chosen.name).then_some("true")] {
                            (widgets::agent_name(&agent.name))
                        }
                    }
                }
            }
            @if chosen.paused {
                p id="waits" .warning { "This agent is paused, so the task will wait until it is resumed." }
            } @else if chosen.takes_workers && chosen.workers.is_empty() {
                p id="waits" .warning { "This agent has no worker, so the task will wait until one connects." }
            }
            (form(visit, &chosen.name, true, html! { label for="text" { "Message" } }))
            section id="card" .card .agent-card data-keep { @if let Some(card) = &card { (describe(card)) } }
        }
    };
    Ok(Page::new("Try an agent", content).within(Section::Try).render(Some(visit)))
}

/// An agent that is slow to describe itself can still be tried.
async fn card(visit: &Visit<'_>, agent: &str) -> Option<Arc<AgentCard>> {
    let agent = visit.admin.handler.tasks.agent(agent).ok()?;
    tokio::time::timeout(CARD_TIMEOUT, agent.description.card()).await.ok()?.ok()
}

fn describe(card: &AgentCard) -> Markup {
    html! {
        div { h2 { (card.name) } p .muted { (card.description) } }
        @for skill in card.skills.iter().filter(|skill| !skill.examples.is_empty()) {
            div {
                h3 { (skill.name) " " span .muted { (skill.description) } }
                div .examples {
                    @for example in &skill.examples { button .small type="button" disabled data-example { (example) } }
                }
            }
        }
    }
}

/// The form that answers `details` if it waits for its client, and otherwise refines it.
pub(super) fn follow_up(visit: &Visit<'_>, task: &TaskSummary, details: &TaskDetails) -> Markup {
    let is_answer = task.state().is_interrupted();
    let purpose = html! {
        label for="text" {
            @if is_answer { "Answer" } @else { "Refine" }
            " " span .muted { "“" (widgets::title(details)) "”" }
        }
        input type="hidden" name="context" value=(task.context_id);
        input type="hidden" name=(if is_answer { "task" } else { "reference" }) value=(task.id);
        @if let Some(question) = &details.question {
            input type="hidden" name="question" value=(question.id);
        }
    };
    form(visit, &task.agent, false, purpose)
}

fn form(visit: &Visit<'_>, agent: &str, has_focus: bool, purpose: Markup) -> Markup {
    html! {
        form id="composer" .card .composer method="post" action="send" {
            output data-keep {}
            div { (purpose) input type="hidden" name="agent" value=(agent); }
            textarea id="text" name="text" rows="2" autofocus[has_focus] data-keep
                placeholder={ "Write to the " (widgets::agent_name(agent)) " agent" } {}
            div .actions {
                input type="file" name="file" aria-label="File to send" data-limit=(visit.admin.request_size_limit());
                span .muted .hint { "Enter sends, Shift+Enter adds a line" }
                button .primary disabled { "Send" }
            }
        }
    }
}

pub(super) async fn send(visit: &Visit<'_>, body: Body) -> Result<Response> {
    let (agent, question_id, message) = receive(visit, body).await?;
    if !message.task_id.is_empty() {
        let conversation = links::context(&message.context_id);
        let id = message.task_id.clone();
        let request = AnswerTaskRequest { id, answer: Some(message), question_id };
        visit.admin.answer_task(&visit.operator, request).await?;
        return Ok(reply::go_to(&(conversation + "#text")));
    }
    Ok(match visit.admin.send(&visit.operator, &agent, message).await? {
        Sent::Task(task) => reply::go_to(&(links::context(&task.context_id) + "#text")),
        Sent::Reply(message) => {
            let parts = || parts::of_message(&message, |_, part| files::data_link(part));
            let parts = compute_if(message.encoded_len() > HEAVY_BYTES, parts).await;
            reply::html(html! {
                div .direct-reply { p .muted { "The agent replied without making a task." } (parts) }
            })
        }
    })
}

/// Reads the agent's name, the question's id and the message within the memory budget.
/// Sending makes its own reservation.
async fn receive(visit: &Visit<'_>, body: Body) -> Result<(String, String, Message)> {
    let limit = visit.admin.request_size_limit();
    let as_base64 = limit.saturating_add(limit / 3).saturating_add(SMALL_FORM_BYTES);
    let announced = body.size_hint().upper().and_then(|bytes| usize::try_from(bytes).ok());
    let expected = announced.unwrap_or(as_base64).min(as_base64);
    let mut reserved = visit.admin.handler.reserve_for(&visit.operator.name);
    reserved.resize(expected.saturating_mul(UPLOAD_COPIES), MemoryWait::Brief).await?;
    let form = Fields::from_body(visit.admin, body, as_base64).await?;
    let message = compute_if(form.text("file").len() > HEAVY_BYTES, || message(&form)).await?;
    Ok((form.text("agent").into(), form.text("question").into(), message))
}

fn message(form: &Fields) -> Result<Message> {
    let mut parts = Vec::from_iter(form.optional("text").map(Part::text));
    if let Some(filename) = form.optional("filename") {
        let bytes = BASE64_STANDARD.decode(form.text("file"));
        let bytes = bytes.map_err(|_| Error::invalid("file", "is not base64"))?;
        parts
            .push(Part::raw(bytes).with_filename(filename).with_media_type(form.text("mediaType")));
    }
    if parts.is_empty() {
        return Err(Kind::InvalidArgument.because("write a message or choose a file"));
    }
    Ok(Message {
        parts,
        context_id: form.text("context").into(),
        task_id: form.text("task").into(),
        reference_task_ids: form.optional("reference").map(Into::into).into_iter().collect(),
        ..Message::default()
    })
}
