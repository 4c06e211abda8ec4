//! `a2ad purge`.

use a2ad::BoxError;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::client::Client;
use super::output::{confirm, note, print_json, print_line};
use super::proto::{PurgeRequest, PurgeResponse};
use super::words::count;

#[derive(Args)]
pub(in crate::cli) struct Command {
    /// The caller to erase, as in key:alice
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    caller: Option<String>,
    /// The context to erase, for every agent. Without --caller, it is erased for every caller
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    context: Option<String>,
    /// Only say what would be erased
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Command {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        let whose = match (&self.caller, &self.context) {
            (Some(caller), None) => format!("the caller {caller}"),
            (None, Some(context)) => format!("the context {context}"),
            (Some(caller), Some(context)) => format!("{caller}'s context {context}"),
            (None, None) => return Err("say what to erase with --caller, --context or both".into()),
        };
        let purge = async |dry_run| {
            let caller = self.caller.clone();
            let context_id = self.context.clone();
            let request = PurgeRequest { caller, context_id, dry_run };
            client.service().purge(request).await.map(tonic::Response::into_inner)
        };
        // It goes on even if nothing is found, since an interrupted purge can have work left.
        if !self.dry_run && !self.yes {
            confirm(&match counts(&purge(true).await?) {
                Some(counts) => format!("erase {counts} of {whose}"),
                None => format!(
                    "only finish any interrupted purge, since nothing is stored for {whose}"
                ),
            })?;
        }
        let erased = purge(self.dry_run).await?;
        let Some(counts) = counts(&erased) else {
            let line = format!("Nothing is stored for {whose}.");
            if json {
                note(&line);
                return print_json(&erased);
            }
            return print_line(&line);
        };
        if json {
            return print_json(&erased);
        }
        let verb = if self.dry_run { "Would erase" } else { "Erased" };
        print_line(&format!("{verb} {counts} of {whose}."))?;
        if erased.remains.is_empty() { Ok(()) } else { print_line(&erased.remains) }
    }
}

/// The counts as a phrase, unless all are zero.
fn counts(erased: &PurgeResponse) -> Option<String> {
    let others = [erased.tasks, erased.memories, erased.webhooks, erased.dedupe_records];
    if others == [0; 4] && erased.usage_records == 0 {
        return None;
    }
    let mut phrases = vec![
        count(erased.tasks, "task"),
        count(erased.memories, "memory record"),
        count(erased.webhooks, "webhook"),
        count(erased.dedupe_records, "deduplication record"),
    ];
    if erased.usage_records > 0 {
        phrases.push(count(erased.usage_records, "usage record"));
    }
    let last = phrases.pop()?;
    Some(format!("{} and {last}", phrases.join(", ")))
}
