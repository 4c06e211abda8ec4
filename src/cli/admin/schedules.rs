//! `a2ad schedules`.

use a2ad::BoxError;
use clap::Subcommand;

use super::client::Client;
use super::output::{print, print_json, print_line, table};
use super::proto::{ListSchedulesRequest, Schedule, ScheduleRequest};
use super::words;

#[derive(Subcommand)]
pub(in crate::cli) enum Command {
    /// List the schedules with their next and last runs
    List,
    /// Start a run now, even if the schedule is paused
    Run {
        /// The schedule
        name: String,
    },
    /// Stop a schedule's ticks on all replicas
    Pause {
        /// The schedule
        name: String,
    },
    /// Let a paused schedule go on from now
    Resume {
        /// The schedule
        name: String,
    },
}

impl Command {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        let mut service = client.service();
        let (line, schedule) = match self {
            Self::List => {
                let list = service.list_schedules(ListSchedulesRequest {}).await?.into_inner();
                if json {
                    return print_json(&list);
                }
                let heading =
                    ["SCHEDULE", "AGENT", "TIMING", "NEXT RUN", "LAST RUN", "LAST TASK", "STATE"];
                return print(&table("", heading, list.schedules.iter().map(row)));
            }
            Self::Run { name } => {
                let schedule = service.run_schedule(ScheduleRequest { name }).await?.into_inner();
                (format!("Started the task {}.", schedule.last_task_id), schedule)
            }
            Self::Pause { name } => {
                let schedule = service.pause_schedule(ScheduleRequest { name }).await?.into_inner();
                (format!("Paused {}.", schedule.name), schedule)
            }
            Self::Resume { name } => {
                let schedule =
                    service.resume_schedule(ScheduleRequest { name }).await?.into_inner();
                let next = words::time(schedule.next_run_time);
                (format!("Resumed {}. Its next run is at {next}.", schedule.name), schedule)
            }
        };
        if json { print_json(&schedule) } else { print_line(&line) }
    }
}

fn row(schedule: &Schedule) -> [String; 7] {
    let state = words::state(schedule.last_task_state());
    let is_removed = state.is_empty() && !schedule.last_task_id.is_empty();
    [
        schedule.name.clone(),
        words::agent(&schedule.agent),
        schedule.timing.clone(),
        if schedule.paused { "paused".into() } else { words::time(schedule.next_run_time) },
        words::time(schedule.last_run_time),
        schedule.last_task_id.clone(),
        if is_removed { "removed".into() } else { state },
    ]
}
