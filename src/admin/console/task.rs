//! One task: the cause of its failure, its timeline, its facts, its children and its webhooks.

use maud::{Markup, html};

use super::layout::{Page, Section};
use super::reply::Response;
use super::timeline::{self, Cursor};
use super::widgets::{self, badge, count};
use super::{Visit, actions, links, steps};
use crate::error::Result;
use crate::proto::TaskState;
use crate::proto::admin::{Child, TaskDetails, TaskSummary, Webhook, WebhookState};

const MOST_CHILDREN: usize = 200;

pub(super) async fn page(visit: &Visit<'_>) -> Result<Response> {
    let details = visit.task(visit.query.text("id")).await?;
    let task = details.summary.clone().unwrap_or_default();
    let cursor = Cursor::from_query(&visit.query)?;
    let timeline = timeline::render(visit, &task, cursor, timeline::deadline()).await;
    let steps = steps::sections(visit, &task.id).await?;
    let title = widgets::title(&details);
    let content = html! {
        div .heading {
            div {
                p .crumbs { a href="tasks" { "Tasks" } " / " span .id .whole { (task.id) } }
                h1 { span .title { (title) } span id="state" role="status" { (widgets::progress(&task)) } }
            }
            div .actions {
                @if task.state().is_interrupted() {
                    a id="answer" .button .primary href=(links::reply_to(&task.context_id, &task.id)) { "Answer" }
                }
                a id="conversation" .button href=(links::context(&task.context_id)) { "Conversation" }
                (actions::for_task(&task, &details))
            }
        }
        (widgets::pause_notice(&task, &details))
        @if task.state() == TaskState::Failed { (failure(&details)) }
        div id="task" .with-sidebar {
            div {
                section id="events" .card {
                    h2 { "Timeline" span .muted { "Times are in UTC" } }
                    @if cursor.after > 0 {
                        p .note { "This starts after event " (count(cursor.after)) ". " a href=(links::task(&task.id)) { "Go to the start" } }
                    }
                    (timeline)
                }
                (steps)
                @if !details.children.is_empty() {
                    section id="children" .card { h2 { "Children" } (child_table(&details.children)) }
                }
                @if !details.webhooks.is_empty() {
                    section id="webhooks" .card { h2 { "Webhooks" } (webhook_table(&details.webhooks)) }
                }
            }
            aside .card aria-label="Details" { (facts(&task, &details)) }
        }
    };
    let is_busy = !task.state().is_settled();
    Ok(Page::new(title, content).within(Section::Tasks).busy(is_busy).render(Some(visit)))
}

fn failure(details: &TaskDetails) -> Markup {
    html! {
        section id="failure" .card .failure {
            h2 { "Why it failed" }
            @if !details.status_text.is_empty() {
                p { span .muted { "The caller was told: " } (details.status_text) }
            }
            @if details.cause.is_empty() {
                p .muted { "No other cause was recorded." }
            } @else {
                div .cause { div .code { (details.cause) } }
                p .muted { "Only operators see this cause." }
            }
        }
    }
}

fn facts(task: &TaskSummary, details: &TaskDetails) -> Markup {
    let fact = |name: &str, value: Markup| html! { div { dt { (name) } dd { (value) } } };
    let references: Vec<_> =
        details.reference_task_ids.iter().filter(|id| **id != details.retry_of).take(20).collect();
    html! {
        dl .facts {
            (fact("Agent", widgets::agent(&task.agent)))
            (fact("Caller", widgets::caller(&task.caller)))
            (fact("Context", html! {
                a .id href=(links::context(&task.context_id)) title=(task.context_id) { (widgets::id(&task.context_id)) }
            }))
            @if !details.parent_id.is_empty() { (fact("Parent", widgets::task_link(&details.parent_id))) }
            @if !details.retry_of.is_empty() { (fact("Retry of", widgets::task_link(&details.retry_of))) }
            @if !details.retried_as.is_empty() { (fact("Retried as", widgets::task_link(&details.retried_as))) }
            @if !references.is_empty() {
                (fact("Refers to", html! { @for id in &references { div { (widgets::task_link(id)) } } }))
            }
            @if let Some(question) = &details.question {
                @if !question.approvers.is_empty() { (fact("Approvers", html! { (question.approvers.join(", ")) })) }
                @if let Some(deadline) = question.deadline { (fact("Answer by", html! { (deadline.0.to_string()) })) }
            }
            (fact("Created", widgets::ago(task.create_time)))
            (fact("Duration", html! { (widgets::lifetime(task)) }))
            (fact("Attempts", html! { (task.attempts) }))
            (fact("Events", html! { (count(task.events)) }))
            (fact("Size", html! { (widgets::size(task.size_bytes)) }))
            @if !task.replica.is_empty() {
                (fact("Replica", html! { span .id title=(task.replica) { (widgets::id(&task.replica)) } }))
            }
        }
    }
}

fn child_table(children: &[Child]) -> Markup {
    let rows = html! {
        @for child in children.iter().take(MOST_CHILDREN) {
            tr {
                td .clip { a .title href=(links::task(&child.task_id)) { (child.key) } }
                td { (widgets::state(child.state())) }
                td { (widgets::agent(&child.agent)) }
                td { (widgets::task_link(&child.task_id)) }
            }
        }
    };
    html! {
        (widgets::table("children", &["Key", "State", "Agent", "Id"], rows))
        @if children.len() > MOST_CHILDREN {
            p .note { "There are " (count(children.len())) " in all, which " code { "a2ad tasks show" } " lists." }
        }
    }
}

pub(super) fn webhook_table(webhooks: &[Webhook]) -> Markup {
    let rows = html! {
        @for webhook in webhooks {
            tr id={ "webhook-" (webhook.task_id) "-" (webhook.id) } {
                td .wrap {
                    (webhook.origin)
                    @if !webhook.last_error.is_empty() { div .muted { (webhook.last_error) } }
                }
                td {
                    @match webhook.state() {
                        WebhookState::Failing => (badge("input-required", "Failing")),
                        WebhookState::GivenUp => (badge("failed", "Given up")),
                        WebhookState::Finished => (badge("completed", "Finished")),
                        _ => (badge("working", "Delivering")),
                    }
                }
                td { (widgets::task_link(&webhook.task_id)) }
                td { (count(webhook.lag_events)) }
                td { (webhook.failed_attempts) }
                td {
                    @if matches!(webhook.state(), WebhookState::Failing | WebhookState::GivenUp) {
                        (actions::retry_webhook(webhook))
                    }
                }
            }
        }
    };
    widgets::table(
        "webhooks",
        &["Receiver", "State", "Task", "Events behind", "Failures", ""],
        rows,
    )
}
