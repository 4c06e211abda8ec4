//! A task's steps and usage.

use maud::{Markup, html};

use super::Visit;
use super::widgets::{self, count};
use crate::error::Result;
use crate::proto::admin::{ListStepsRequest, Step, StepState, Usage};

const MOST_STEPS: u32 = 100;

/// This is empty for a task that has neither.
pub(super) async fn sections(visit: &Visit<'_>, id: &str) -> Result<Markup> {
    let Some(summary) = visit.admin.step_summary(&visit.operator, id).await? else {
        return Ok(html! {});
    };
    let request = ListStepsRequest { id: id.into(), page_size: MOST_STEPS, ..Default::default() };
    let page = visit.admin.list_steps(&visit.operator, request).await?;
    let step_columns = ["Number", "Step", "State", "Tries", "Tokens", "Input", "Output or error"];
    let usage_columns = ["Used by", "Model", "Calls", "Input tokens", "Output tokens"];
    Ok(html! {
        @if !page.steps.is_empty() {
            section id="steps" .card {
                h2 { "Steps" }
                (widgets::table("", &step_columns, html! { @for step in &page.steps { (step_row(step)) } }))
                @if !page.next_page_token.is_empty() {
                    p .note { "There are " (count(summary.count)) " steps. " code { "a2ad tasks steps" } " lists them all." }
                }
            }
        }
        @if !summary.usage_with_descendants.is_empty() {
            section id="usage" .card {
                h2 { "Usage" }
                (widgets::table("", &usage_columns, html! {
                    (usage_rows("This task", &summary.usage))
                    @if summary.usage_with_descendants != summary.usage {
                        (usage_rows("With descendants", &summary.usage_with_descendants))
                    }
                }))
            }
        }
    })
}

fn step_row(step: &Step) -> Markup {
    let state = step.state().as_str_name().trim_start_matches("STEP_STATE_").to_lowercase();
    let outcome = if step.error.is_empty() { &step.output } else { &step.error };
    html! {
        tr {
            td { (step.number) @if step.parent != 0 { span .muted { " in " (step.parent) } } }
            td { (step.name) " " span .muted { (step.key) } }
            td {
                (state)
                @if step.failed_task { ", and failed the task" }
                @if step.is_inherited { ", inherited" }
            }
            td { @if step.state() != StepState::Usage { (step.tries) } }
            td { @for tokens in &step.tokens {
                div title=(tokens.model) { (count(tokens.input_tokens)) " in, " (count(tokens.output_tokens)) " out" }
            } }
            td { (excerpt(&step.input)) }
            td { (excerpt(outcome)) }
        }
    }
}

fn excerpt(text: &str) -> Markup {
    let start = format!("{text:.40}");
    html! { span title=(text) { (start) @if start.len() < text.len() { "…" } } }
}

fn usage_rows(user: &str, sums: &[Usage]) -> Markup {
    html! {
        @for sum in sums {
            tr {
                td { (user) }
                td { (sum.model()) }
                @for number in [sum.calls, sum.input_tokens, sum.output_tokens] { td { (count(number)) } }
            }
        }
    }
}
