//! A context: its tasks as a graph, and as a conversation.

use maud::{Markup, html};

use super::layout::{Page, Section};
use super::reply::Response;
use super::timeline::{self, Cursor};
use super::{Visit, compose, graph, links, widgets};
use crate::error::{Kind, Result};
use crate::proto::admin::{ListTasksRequest, TaskDetails, TaskFilter, TaskSummary};

const PAGE_SIZE: u32 = 20;

pub(super) async fn page(visit: &Visit<'_>) -> Result<Response> {
    let id = visit.query.text("id");
    let page_token = visit.query.text("page");
    let filter = Some(TaskFilter { context_id: Some(id.into()), ..TaskFilter::default() });
    let request = ListTasksRequest { filter, page_size: PAGE_SIZE, page_token: page_token.into() };
    let page = visit.admin.list_tasks(&visit.operator, request).await?;
    let mut tasks = Vec::new();
    for task in page.tasks {
        let details = visit.outline(&task.id).await?.unwrap_or_default();
        tasks.push((task, details));
    }
    tasks.sort_by_key(|(task, _)| {
        (task.create_time.and_then(|time| time.to_system_time()), task.id.clone())
    });
    let Some((_, opening)) = tasks.first() else {
        return Err(Kind::TaskNotFound.because("no task has this context"));
    };

    let deadline = timeline::deadline();
    let mut exchanges = Vec::new();
    for (task, details) in &tasks {
        let timeline = timeline::render(visit, task, Cursor::default(), deadline).await;
        exchanges.push(exchange(visit, task, details, timeline));
    }
    let graph = graph::render(visit, &tasks).await?;
    let title = widgets::title(opening);
    let content = html! {
        div .heading {
            div {
                p .crumbs { "Context / " span .id .whole { (id) } }
                h1 { span .title { (title) } }
            }
            a .button href=(links::to("tasks", &[("context", id)])) { "List its tasks" }
        }
        (graph)
        div id="conversation" .conversation .narrow {
            @if !page.next_page_token.is_empty() {
                a id="earlier" .button href=(links::to("context", &[("id", id), ("page", &page.next_page_token)])) { "Earlier tasks" }
            }
            @for exchange in &exchanges { (exchange) }
            @if !page_token.is_empty() {
                a id="latest" .button href=(links::context(id)) { "Latest tasks" }
            }
            @if let Some((task, details)) = task_to_follow_up(visit, &tasks) {
                (compose::follow_up(visit, task, details))
            } @else {
                p id="read-only" .note { "Only its own caller can add to this conversation. " a href="try" { "Start your own" } }
            }
        }
    };
    let is_busy = tasks.iter().any(|(task, _)| !task.state().is_settled());
    Ok(Page::new(title, content).within(Section::Tasks).busy(is_busy).render(Some(visit)))
}

/// The task that the URL names, if it asks or is the operator's, or else their latest that is not a child.
fn task_to_follow_up<'a>(
    visit: &Visit<'_>,
    tasks: &'a [(TaskSummary, TaskDetails)],
) -> Option<&'a (TaskSummary, TaskDetails)> {
    let own = || tasks.iter().rev().filter(|(task, _)| compose::is_own(visit, task));
    let asking = tasks.iter().filter(|(task, _)| task.state().is_interrupted());
    let named = own().chain(asking).find(|(task, _)| task.id == visit.query.text("task"));
    named.or_else(|| own().find(|(_, details)| details.parent_id.is_empty())).or(own().next())
}

fn exchange(
    visit: &Visit<'_>,
    task: &TaskSummary,
    details: &TaskDetails,
    timeline: Markup,
) -> Markup {
    html! {
        section id={ "task-" (task.id) } .exchange {
            header {
                (widgets::task_link(&task.id))
                span .muted { (task.caller) " to " (widgets::agent_name(&task.agent)) " · " (widgets::ago(task.create_time)) }
                span .rule {}
                @if task.state().is_interrupted() || (compose::is_own(visit, task) && task.state().is_settled()) {
                    a href=(links::reply_to(&task.context_id, &task.id)) {
                        @if task.state().is_interrupted() { "Answer" } @else { "Refine" }
                    }
                }
                span id={ "state-" (task.id) } { (widgets::progress(task)) }
            }
            (timeline)
            (widgets::pause_notice(task, details))
        }
    }
}
