//! `a2ad usage`.

use std::io;

use a2ad::BoxError;
use a2ad::proto::Timestamp;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};

use super::client::Client;
use super::filter::{ago, check_agent};
use super::output::{escape, note, print, print_json, table_of_any_width};
use super::proto::{GetUsageRequest, GetUsageResponse, Usage, UsageGroup};
use super::words;
use crate::cli::values::duration;

#[derive(Args)]
pub(in crate::cli) struct Command {
    /// What to keep apart, as in caller,model. Without it there is one sum
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    by: Vec<Group>,
    /// The start: an age such as 7d, a day such as 2026-01-31, or a time in UTC. It is rounded down to the hour
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// The end, which is not included. It is given and rounded as --since is
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Only this agent's usage. The default agent is '(default)'
    #[arg(long, value_parser = words::parse_agent)]
    agent: Option<String>,
    /// Only this caller's usage, as in key:alice
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    caller: Option<String>,
    /// Print CSV, for spreadsheets
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    Caller,
    Agent,
    Model,
    Hour,
    Day,
}

impl Command {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        let request = GetUsageRequest {
            group_by: self.by.iter().map(|group| group.in_request().into()).collect(),
            start_time: self.since,
            end_time: self.until,
            agent: self.agent.clone(),
            caller: self.caller.clone(),
        };
        let response = client.service().get_usage(request).await?.into_inner();
        if let ([], Some(agent)) = (&*response.usage, &self.agent) {
            check_agent(client, agent).await?;
        }
        if json {
            return print_json(&response);
        }
        note_period(&response);
        let groups = self.by.iter().map(|group| group.name());
        let heading = Vec::from_iter(groups.chain(["calls", "input_tokens", "output_tokens"]));
        let rows = response.usage.iter().map(|sum| self.row(sum));
        if self.csv {
            return print(&to_csv(&heading, rows)?);
        }
        if response.usage.is_empty() {
            note("No usage matches.");
            return Ok(());
        }
        let heading = Vec::from_iter(heading.iter().map(|it| it.to_uppercase().replace('_', " ")));
        print(&table_of_any_width("", &Vec::from_iter(heading.iter().map(|it| &**it)), rows))
    }

    fn row(&self, sum: &Usage) -> Vec<String> {
        let numbers = [sum.calls, sum.input_tokens, sum.output_tokens].map(|it| it.to_string());
        self.by.iter().map(|group| group.cell(sum)).chain(numbers).collect()
    }
}

impl Group {
    fn in_request(self) -> UsageGroup {
        match self {
            Self::Caller => UsageGroup::Caller,
            Self::Agent => UsageGroup::Agent,
            Self::Model => UsageGroup::Model,
            Self::Hour => UsageGroup::Hour,
            Self::Day => UsageGroup::Day,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Agent => "agent",
            Self::Model => "model",
            Self::Hour => "hour",
            Self::Day => "day",
        }
    }

    fn cell(self, sum: &Usage) -> String {
        match self {
            Self::Caller => sum.caller().into(),
            Self::Agent => words::agent(sum.agent()),
            Self::Model => sum.model().into(),
            Self::Hour => words::time(sum.time),
            Self::Day => words::time(sum.time).split('T').take(1).collect(),
        }
    }
}

fn note_period(response: &GetUsageResponse) {
    for (word, time) in [("Since", response.start_time), ("Until", response.end_time)] {
        if time.is_some() {
            note(&format!("{word} {}", words::time(time)));
        }
    }
}

fn to_csv(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<String, BoxError> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(heading)?;
    for row in rows {
        writer.write_record(row.iter().map(|cell| inert(cell)))?;
    }
    Ok(String::from_utf8(
        writer.into_inner().map_err(|cause| io::Error::other(cause.to_string()))?,
    )?)
}

/// Text that neither a terminal nor a spreadsheet acts on. Some spreadsheets begin a cell at a semicolon.
fn inert(text: &str) -> String {
    let is_formula = |piece: &str| {
        let is_skipped = |character: char| character.is_whitespace() || character == '"';
        piece.trim_start_matches(is_skipped).starts_with(['=', '+', '-', '@'])
    };
    let quoted = |piece: &str| if is_formula(piece) { format!("'{piece}") } else { piece.into() };
    escape(text).split_inclusive(';').map(quoted).collect()
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let time = humantime::parse_rfc3339_weak(text)
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text}T00:00:00")));
    let time = time.map(Timestamp::from).or_else(|_| duration(text).map(ago));
    time.map_err(
        |_| "expected an age such as 7d, a day such as 2026-01-31, or 2026-01-31T09:00:00Z",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_becomes_a_formula() {
        let names = ["=1+1", " @a", "-2", "a;+b", "\t=c", "gpt-5", "a,\"b"];
        let csv = to_csv(&["model"], names.into_iter().map(|name| vec![name.into()])).unwrap();
        assert_eq!(csv, "model\n'=1+1\n' @a\n'-2\na;'+b\n\\t=c\ngpt-5\n\"a,\"\"b\"\n");
    }
}
