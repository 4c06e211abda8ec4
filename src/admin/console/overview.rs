//! The first page: tasks by state, agents, recent failures, workers and replicas.

use maud::{Markup, html};

use super::layout::{Page, Section};
use super::reply::Response;
use super::widgets::{self, badge, count};
use super::{Visit, actions, links, list, task};
use crate::error::Result;
use crate::proto::TaskState;
use crate::proto::admin::{
    Agent, Cluster, GetClusterRequest, ListWebhooksRequest, Replica, TaskFilter,
};

const RECENT: u32 = 5;

pub(super) async fn page(visit: &Visit<'_>) -> Result<Response> {
    let Visit { admin, operator, .. } = visit;
    let Cluster { agents, replicas } = admin.get_cluster(operator, GetClusterRequest {}).await?;
    let failed = TaskFilter { states: vec![TaskState::Failed.into()], ..TaskFilter::default() };
    let (failures, _) = list::read(visit, failed, RECENT, "").await?;
    let (latest, _) = list::read(visit, TaskFilter::default(), RECENT, "").await?;
    let failing =
        ListWebhooksRequest { only_failing: true, page_size: RECENT, page_token: String::new() };
    let webhooks = admin.list_webhooks(operator, failing).await?;

    let content = html! {
        div .heading { h1 { "Overview" } }
        @if latest.is_empty() {
            section id="welcome" .card .empty {
                h2 { "No tasks yet" }
                p { "Each task that a client starts appears here as it happens. Send the first one yourself." }
                a .button .primary href="try" { "Try an agent" }
            }
        } @else {
            (totals(&agents))
        }
        section id="agents" .card { h2 { "Agents" } (agent_table(&agents)) }
        @if !latest.is_empty() {
            div id="recent" .columns {
                section id="latest" .card {
                    h2 { "Latest tasks" a href="tasks" { "All tasks" } }
                    (recent(&latest))
                }
                section id="failures" .card {
                    h2 { "Recent failures" a href="tasks?state=failed" { "All failures" } }
                    @if failures.is_empty() { p .note { "No stored task has failed." } }
                    (recent(&failures))
                }
            }
        }
        @if !webhooks.webhooks.is_empty() {
            section id="webhooks" .card {
                h2 { "Failing webhooks" }
                (task::webhook_table(&webhooks.webhooks))
                @if !webhooks.next_page_token.is_empty() {
                    p .note { "There are more, which " code { "a2ad webhooks list" } " shows." }
                }
            }
        }
        div id="processes" .columns {
            section id="workers" .card { h2 { "Workers" } (worker_table(&agents)) }
            section id="replicas" .card { h2 { "Replicas" } (replica_table(&replicas)) }
        }
    };
    Ok(Page::new("Overview", content).within(Section::Overview).render(Some(visit)))
}

fn tasks_in(agent: &Agent, state: TaskState) -> i64 {
    agent.tasks.iter().filter(|it| it.state() == state).map(|it| it.count).sum()
}

fn totals(agents: &[Agent]) -> Markup {
    html! {
        nav id="totals" .totals aria-label="Tasks by state" {
            @for (state, slug, name) in widgets::STATES {
                @let total: i64 = agents.iter().map(|agent| tasks_in(agent, state)).sum();
                a .zero[total == 0] data-state=(slug) href=(links::to("tasks", &[("state", slug)])) {
                    span { (name) } " " strong { (count(total)) }
                }
            }
        }
    }
}

fn agent_table(agents: &[Agent]) -> Markup {
    let rows = html! {
        @for agent in agents {
            tr id={ "agent-" (agent.name) } {
                th scope="row" { (widgets::agent(&agent.name)) }
                td {
                    @if !agent.served { (badge("canceled", "Removed")) }
                    @else if agent.paused { (badge("input-required", "Paused")) }
                    @else if agent.takes_workers && agent.workers.is_empty() { (badge("failed", "No workers")) }
                    @else { (badge("completed", "Serving")) }
                }
                td { (count(agent.running)) }
                td {
                    (count(agent.queued))
                    @if agent.oldest_queue_time.is_some() {
                        span .activity { "oldest " (widgets::ago(agent.oldest_queue_time)) }
                    }
                }
                td { (count(agent.parked)) }
                td { (shares(agent)) }
                td { div .actions {
                    @if agent.served {
                        a .button .small href=(links::to("try", &[("agent", links::agent_value(&agent.name))])) { "Try" }
                    }
                    @if agent.served || agent.paused { (actions::pause_or_resume(agent)) }
                } }
            }
        }
    };
    widgets::table("agents", &["Agent", "Status", "Running", "Queued", "Parked", "Tasks", ""], rows)
}

/// The number of an agent's tasks, and a bar that divides them by state.
fn shares(agent: &Agent) -> Markup {
    let total: i64 = agent.tasks.iter().map(|it| it.count).sum();
    let percent = |tasks: i64| format!("{:.2}%", 100.0 * tasks as f64 / total as f64);
    let mut before = 0;
    let mut pieces = Vec::new();
    for (state, slug, name) in widgets::STATES {
        let tasks = tasks_in(agent, state);
        if tasks > 0 {
            pieces.push((
                slug,
                format!("{name}: {}", count(tasks)),
                percent(before),
                percent(tasks),
            ));
        }
        before += tasks;
    }
    let description: Vec<_> = pieces.iter().map(|piece| piece.1.as_str()).collect();
    html! {
        div .shares {
            span { (count(total)) }
            svg role="img" aria-label=(description.join(", ")) {
                @for (slug, text, start, width) in &pieces {
                    rect data-state=(slug) x=(start) width=(width) height="100%" { title { (text) } }
                }
            }
        }
    }
}

fn recent(rows: &[list::Row]) -> Markup {
    html! {
        ul .recent {
            @for row in rows {
                li {
                    a .title href=(links::task(&row.task.id)) { (row.title) }
                    (widgets::state(row.task.state()))
                    span .muted {
                        @if !row.retried_as.is_empty() { "Retried as " (widgets::task_link(&row.retried_as)) " · " }
                        (widgets::agent_name(&row.task.agent)) " · "
                        @if row.failure.is_empty() { (row.task.caller) } @else { (row.failure) }
                    }
                    (widgets::ago(row.task.update_time))
                }
            }
        }
    }
}

fn worker_table(agents: &[Agent]) -> Markup {
    if agents.iter().all(|agent| agent.workers.is_empty()) {
        return html! {
            p .note {
                "No worker is connected. "
                @if agents.iter().any(|agent| agent.takes_workers) {
                    "Start one, since turns wait until then."
                } @else {
                    "These agents need none. To run one in workers, start the server with " code { "--worker" } "."
                }
            }
        };
    }
    let rows = html! {
        @for agent in agents {
            @for worker in &agent.workers {
                tr {
                    td .clip title=(worker.name) { (worker.name) }
                    td { (widgets::agent(&agent.name)) }
                    td {
                        (worker.running) " of " (worker.slots)
                        @if worker.draining { span .activity { "draining" } }
                    }
                    td .id title=(worker.replica) { (widgets::id(&worker.replica)) }
                }
            }
        }
    };
    widgets::table("workers", &["Name", "Agent", "Slots in use", "Replica"], rows)
}

fn replica_table(replicas: &[Replica]) -> Markup {
    let rows = html! {
        @for replica in replicas {
            tr {
                td {
                    span .id title=(replica.id) { (widgets::id(&replica.id)) }
                    @if replica.is_self { span .activity { "this one" } }
                    @if replica.draining { span .activity { "draining" } }
                }
                td .clip title=(replica.host) { (replica.host) }
                td { (replica.version) }
                td { (widgets::ago(replica.start_time)) }
            }
        }
    };
    widgets::table("replicas", &["Id", "Host", "Version", "Started"], rows)
}
