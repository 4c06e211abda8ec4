//! `a2ad tasks steps`, and what `a2ad tasks show` says of steps and usage.

use std::collections::{BTreeMap, HashSet};

use a2ad::BoxError;
use a2ad::proto::Timestamp;

use super::client::Client;
use super::filter::read_pages;
use super::output::{escape, indented, note, print, print_json, table};
use super::proto::{
    GetStepRequest, ListStepsRequest, ListStepsResponse, Step, StepState, StepSummary, Usage,
};
use super::words;

/// How many characters of an input, and of an output or error, the table has.
const EXCERPT: usize = 40;

/// Steps that are nested deeper are not indented further.
const DEEPEST_INDENT: usize = 8;

pub(super) async fn list(client: &Client, id: &str, json: bool) -> Result<(), BoxError> {
    let mut steps = Vec::new();
    let pages = read_pages(0, async |page_size, page_token| {
        let request = ListStepsRequest { id: id.into(), page_size, page_token };
        let page = client.service().list_steps(request).await?.into_inner();
        let length = page.steps.len();
        steps.extend(page.steps);
        Ok((length, page.next_page_token))
    });
    let next_page_token = pages.await?;
    if json {
        return print_json(&ListStepsResponse { steps, next_page_token });
    }
    if steps.is_empty() {
        note("The task has no steps.");
        return Ok(());
    }
    let heading =
        ["STEP", "MESSAGE", "NAME", "STATE", "TRIES", "TIME", "TOKENS", "INPUT", "OUTPUT OR ERROR"];
    print(&table("", heading, nested(&steps).into_iter().map(row)))
}

pub(super) async fn show(
    client: &Client,
    id: String,
    number: u32,
    json: bool,
) -> Result<(), BoxError> {
    let step = client.service().get_step(GetStepRequest { id, number }).await?.into_inner();
    if json {
        return print_json(&step);
    }
    let models = step.tokens.iter().map(|tokens| {
        format!("{}: {} in, {} out", tokens.model, tokens.input_tokens, tokens.output_tokens)
    });
    let fields = [
        ("Step", label(&step)),
        ("Inside", if step.parent == 0 { String::new() } else { format!("step {}", step.parent) }),
        ("Message", message(&step)),
        ("State", state(&step)),
        ("Tries", tries(&step)),
        ("Started", words::time(step.start_time)),
        ("Time", time_taken(&step)),
        ("Tokens", Vec::from_iter(models).join("\n")),
        ("Idempotency key", step.idempotency_key.clone()),
        ("Input", step.input.clone()),
        ("Output", step.output.clone()),
        ("Error", error(&step)),
    ];
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let lines = given.map(|(name, value)| format!("{name:15} {}\n", indented(&value, 16)));
    print(&lines.collect::<String>())
}

pub(super) fn summary_lines(summary: &StepSummary) -> String {
    let mut lines = vec![words::count(summary.count, "step")];
    if let Some(step) = &summary.failed_step {
        lines.push(format!("Step {} failed the task", label(step)));
    }
    if let Some(step) = &summary.pausing_step {
        lines.push(format!("Step {} is pausing until {}", label(step), words::time(step.due_time)));
    }
    lines.iter().map(|line| format!("  {}\n", escape(line))).collect()
}

pub(super) fn usage_table(summary: &StepSummary) -> String {
    let row = |user: &str, sum: &Usage| {
        let [calls, input, output] =
            [sum.calls, sum.input_tokens, sum.output_tokens].map(|number| number.to_string());
        [user.into(), sum.model().into(), calls, input, output]
    };
    let mut rows = Vec::from_iter(summary.usage.iter().map(|sum| row("this task", sum)));
    if summary.usage_with_descendants != summary.usage {
        rows.extend(summary.usage_with_descendants.iter().map(|sum| row("with descendants", sum)));
    }
    table("  ", ["USED BY", "MODEL", "CALLS", "INPUT TOKENS", "OUTPUT TOKENS"], rows)
}

/// Puts each step after its parent, and gives its depth.
fn nested(steps: &[Step]) -> Vec<(usize, &Step)> {
    let mut seen = HashSet::new();
    let mut children = BTreeMap::<u32, Vec<&Step>>::new();
    for step in steps {
        let parent = if seen.contains(&step.parent) { step.parent } else { 0 };
        children.entry(parent).or_default().push(step);
        seen.insert(step.number);
    }
    let mut take = |parent, depth| {
        children.remove(&parent).unwrap_or_default().into_iter().rev().map(move |it| (depth, it))
    };
    let mut ordered = Vec::new();
    let mut unvisited = Vec::from_iter(take(0, 0));
    while let Some((depth, step)) = unvisited.pop() {
        ordered.push((depth, step));
        unvisited.extend(take(step.number, depth + 1));
    }
    ordered
}

fn row((depth, step): (usize, &Step)) -> [String; 9] {
    let outcome = if step.output.is_empty() { &error(step) } else { &step.output };
    [
        step.number.to_string(),
        message(step),
        "  ".repeat(depth.min(DEEPEST_INDENT)) + &name(step),
        state(step),
        tries(step),
        time_taken(step),
        tokens(step),
        excerpt(&step.input),
        excerpt(outcome),
    ]
}

fn label(step: &Step) -> String {
    format!("{} ({})", step.number, name(step))
}

fn name(step: &Step) -> String {
    if step.key.is_empty() { step.name.clone() } else { format!("{} [{}]", step.name, step.key) }
}

fn message(step: &Step) -> String {
    match step.message_sequence {
        0 => String::new(),
        sequence => format!("event {sequence}"),
    }
}

fn state(step: &Step) -> String {
    let mut state = words::variant(step.state().as_str_name(), "STEP_STATE_");
    if step.due_time.is_some() {
        state += &format!(" until {}", words::time(step.due_time));
    }
    if step.failed_task {
        state += " (failed the task)";
    }
    if step.is_inherited {
        state += " (inherited)";
    }
    state
}

fn tries(step: &Step) -> String {
    if step.state() == StepState::Usage { String::new() } else { step.tries.to_string() }
}

/// From the start of the first try to the end of the last, or until now if that is running.
fn time_taken(step: &Step) -> String {
    let end = match step.state() {
        StepState::Usage => None,
        StepState::Running => Some(std::time::SystemTime::now()),
        _ => step.end_time.and_then(Timestamp::to_system_time),
    };
    let start = step.start_time.and_then(Timestamp::to_system_time);
    let taken = start.zip(end).map(|(start, end)| end.duration_since(start).unwrap_or_default());
    taken.map(|taken| format!("{:.3}s", taken.as_secs_f64())).unwrap_or_default()
}

fn tokens(step: &Step) -> String {
    if step.tokens.is_empty() {
        return String::new();
    }
    let input: u128 = step.tokens.iter().map(|it| u128::from(it.input_tokens)).sum();
    let output: u128 = step.tokens.iter().map(|it| u128::from(it.output_tokens)).sum();
    format!("{input} in, {output} out")
}

fn error(step: &Step) -> String {
    match &*step.error_type {
        "" => step.error.clone(),
        error_type => format!("{error_type}: {}", step.error),
    }
}

fn excerpt(text: &str) -> String {
    let start = format!("{text:.EXCERPT$}");
    if start.len() < text.len() { start + "…" } else { start }
}
