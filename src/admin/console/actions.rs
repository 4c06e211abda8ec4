//! The changes that an operator can make: their buttons, their confirmations and their effects.

use maud::{Markup, html};

use super::fields::Fields;
use super::reply::{self, Response};
use super::{Visit, links, widgets};
use crate::error::{Kind, Result};
use crate::proto::admin::{
    Agent, ChangeTasksRequest, ChangeTasksResponse, PauseAgentRequest, ResumeAgentRequest,
    RetryWebhooksRequest, TaskDetails, TaskResult, TaskSummary, Webhook,
};

pub(super) async fn perform(visit: &Visit<'_>, action: &str, form: &Fields) -> Result<Response> {
    let Visit { admin, operator, .. } = visit;
    let id = form.text("id");
    let agent = form.text("agent").to_owned();
    let task = ChangeTasksRequest { ids: vec![id.into()], ..Default::default() };
    match action {
        "cancel" => {
            only_result(admin.cancel_tasks(operator, task).await?)?;
        }
        "retry" => {
            let result = only_result(admin.retry_tasks(operator, task).await?)?;
            return Ok(match result.new_task_id.as_str() {
                "" => reply::html(html! { p { "The agent replied without making a task." } }),
                new_id => reply::go_to(&links::task(new_id)),
            });
        }
        "delete" => {
            only_result(admin.delete_tasks(operator, task).await?)?;
            return Ok(reply::go_to("tasks"));
        }
        "pause" => {
            admin.pause_agent(operator, PauseAgentRequest { agent }).await?;
        }
        "resume" => {
            admin.resume_agent(operator, ResumeAgentRequest { agent }).await?;
        }
        "retry-webhook" => {
            let request = RetryWebhooksRequest { task_id: form.text("task").into(), id: id.into() };
            admin.retry_webhooks(operator, request).await?;
        }
        _ => return Err(Kind::NoSuchMethod.because("the console has no such action")),
    }
    Ok(reply::done())
}

fn only_result(mut response: ChangeTasksResponse) -> Result<TaskResult> {
    match response.results.pop().unwrap_or_default() {
        result if result.error.is_empty() => Ok(result),
        result => Err(Kind::UnsupportedOperation.because(result.error)),
    }
}

pub(super) fn for_task(task: &TaskSummary, details: &TaskDetails) -> Markup {
    let has_ended = task.state().is_terminal();
    let confirm = |action: &str, verb: &str, effect: &str| {
        let content = html! {
            p .subject {
                strong { (widgets::title(details)) }
                span .muted { (task.caller) " · " (widgets::agent_name(&task.agent)) }
                span .muted .id { (task.id) }
            }
            p { (effect) }
            input type="hidden" name="id" value=(task.id);
        };
        let dialog = Confirmation { id: action, action, verb, noun: "task" };
        dialog.render("", content)
    };
    html! {
        @if has_ended {
            @if details.retried_as.is_empty() {
                (confirm("retry", "Retry", "A new task of the same caller goes on from where this one stopped. Finished steps and children are kept. What the agent did outside steps may be done again."))
            } @else {
                a id="retried" .button href=(links::task(&details.retried_as)) { "Go to its retry" }
            }
            (confirm("delete", "Delete", "Its messages, artifacts and webhooks are removed. This cannot be undone."))
        } @else {
            (confirm("cancel", "Cancel", "The agent is told to stop, and the task ends as canceled, as do the children that it has not detached."))
            (confirm("delete", "Delete", "It is canceled, and then its messages, artifacts and webhooks are removed. This cannot be undone."))
        }
    }
}

pub(super) fn pause_or_resume(agent: &Agent) -> Markup {
    let (action, verb, effect) = if agent.paused {
        ("resume", "Resume", "The turns that have waited start now.")
    } else {
        ("pause", "Pause", "Its running turns finish, and all others wait until it is resumed.")
    };
    let content = html! {
        p .subject { strong { (widgets::agent_name(&agent.name)) } }
        p { (effect) }
        input type="hidden" name="agent" value=(agent.name);
    };
    let id = format!("agent-{}", agent.name);
    Confirmation { id: &id, action, verb, noun: "agent" }.render("small", content)
}

pub(super) fn retry_webhook(webhook: &Webhook) -> Markup {
    html! {
        form .actions method="post" action="retry-webhook" {
            input type="hidden" name="task" value=(webhook.task_id);
            input type="hidden" name="id" value=(webhook.id);
            output data-keep {}
            button .small disabled { "Retry" }
        }
    }
}

/// A button, and the dialog that it opens.
struct Confirmation<'a> {
    /// A refresh keeps the button, and so its focus, while this stays the same.
    id: &'a str,
    action: &'a str,
    verb: &'a str,
    noun: &'a str,
}

impl Confirmation<'_> {
    fn render(&self, button_class: &str, content: Markup) -> Markup {
        let Self { id, action, verb, noun } = *self;
        let question = format!("{verb} this {noun}?");
        let emphasis = if matches!(action, "cancel" | "delete") { "danger" } else { "primary" };
        html! {
            button id={ "open-" (id) } class=(button_class) type="button" disabled data-opens={ "confirm-" (action) "-" (id) } { (verb) }
            dialog id={ "confirm-" (action) "-" (id) } aria-label=(question) {
                form method="post" action=(action) {
                    h2 { (question) }
                    (content)
                    output data-keep {}
                    div .actions {
                        button type="button" data-closes { "Go back" }
                        button class=(emphasis) { (verb) " " (noun) }
                    }
                }
            }
        }
    }
}
