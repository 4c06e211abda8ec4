//! One schedule on this replica. It sleeps until a tick is due, and then decides from the stored row alone.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use metrics::counter;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use uuid::Uuid;

use super::schedule::{format_time, time_of};
use super::{Plan, now};
use crate::basics::backoff::Backoff;
use crate::error::{Kind, Result};
use crate::store::{Head, ScheduleRow, Store};
use crate::task::{Phase, Tick};
use crate::transport::RequestHandler;

/// A sleep does not notice that the system's clock was set, so the clock is read this often.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Ticker {
    pub(crate) plan: Plan,
    pub(super) handler: Arc<RequestHandler>,
    /// When this replica was given the schedule, from which a new timing counts.
    pub(super) since: i64,
    /// Keeps many schedules with the same time from crowding clients out of the store.
    pub(super) store_calls: Arc<Semaphore>,
}

impl Ticker {
    pub(super) async fn run(&self) {
        for outcome in ["started", "missed", "overlapped", "refused"] {
            self.count(outcome, 0);
        }
        self.persist(|| self.register()).await;
        loop {
            let handled = self.persist(|| self.catch_up()).await;
            let Some(next) = self.plan.timing.next_after(handled) else { return };
            while let Ok(left) = time_of(next).duration_since(SystemTime::now()) {
                sleep(left.min(CLOCK_CHECK_INTERVAL)).await;
            }
        }
    }

    /// Tries until it succeeds, through a full queue or an outage.
    async fn persist<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> T {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut has_warned = false;
        loop {
            match attempt().await {
                Ok(done) => return done,
                Err(cause) if !has_warned => {
                    tracing::warn!(schedule = self.plan.name, %cause, "a schedule is delayed");
                    has_warned = true;
                }
                Err(_) => {}
            }
            backoff.wait().await;
        }
    }

    /// Makes a new schedule, or one whose timing has changed, start from now. A replica does this only
    /// once, so that two timings do not keep resetting each other during a rollout.
    async fn register(&self) -> Result<()> {
        let timing = self.plan.timing.text();
        loop {
            let row = self.row().await?;
            if row.timing == timing {
                return Ok(());
            }
            let position = row.position.max(self.since);
            if self.put(ScheduleRow { timing: timing.clone(), position, ..row }).await? {
                return Ok(());
            }
        }
    }

    /// Runs or skips every tick that is due, and returns the time up to which it has done so.
    async fn catch_up(&self) -> Result<i64> {
        loop {
            let now = now();
            let row = self.row().await?;
            if row.timing.is_empty() {
                // A replica with other settings has taken the schedule for removed.
                self.put(ScheduleRow { timing: self.plan.timing.text(), ..row }).await?;
                continue;
            }
            if row.is_paused {
                return Ok(now);
            }
            let Some((tick, missed)) = self.plan.timing.latest(row.position, now).await else {
                return Ok(now);
            };
            if !self.settle(row, tick).await? {
                continue;
            }
            if missed > 0 {
                tracing::warn!(
                    schedule = self.plan.name,
                    missed,
                    "skipped the ticks that were missed"
                );
                self.count("missed", missed);
            }
            return Ok(now);
        }
    }

    /// Runs or skips one tick. Returns false if something else has changed the row first.
    async fn settle(&self, row: ScheduleRow, time: i64) -> Result<bool> {
        let schedule = &self.plan.name;
        let tick = format_time(time);
        let skipped = ScheduleRow { position: time, ..row.clone() };
        if let Some(task) = self.blocking_task(&row).await? {
            let won = self.put(skipped).await?;
            if won {
                tracing::warn!(schedule, tick, %task, "skipped a tick, since the last run still works");
                self.count("overlapped", 1);
            }
            return Ok(won);
        }
        match self.send(&row, time, false).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_transient() || error.kind == Kind::Internal => {
                if self.row().await?.version == row.version { Err(error) } else { Ok(false) }
            }
            Err(cause) => {
                let won = self.put(skipped).await?;
                if won {
                    tracing::error!(schedule, tick, %cause, "skipped a tick whose message was refused");
                    self.count("refused", 1);
                }
                Ok(won)
            }
        }
    }

    async fn send(&self, row: &ScheduleRow, time: i64, is_manual: bool) -> Result<Uuid> {
        let schedule = &self.plan.name;
        let position = if is_manual { row.position } else { time };
        let tick = Tick { schedule: schedule.clone(), version: row.version, time, position };
        let request = self.plan.request(time, is_manual);
        let task = self.handler.tasks.send_tick(self.plan.caller(), request, tick).await?;
        tracing::info!(schedule, tick = format_time(time), %task, "started a scheduled run");
        self.count(if is_manual { "manual" } else { "started" }, 1);
        Ok(task)
    }

    /// The last run, if the next may not start beside it. One that waits for an answer is no obstacle.
    async fn blocking_task(&self, row: &ScheduleRow) -> Result<Option<Uuid>> {
        if self.plan.schedule.is_parallel {
            return Ok(None);
        }
        let mut tasks = Vec::from_iter(self.last_run(row).await?);
        let _permit = self.store_calls.acquire().await;
        while let Some(task) = tasks.pop() {
            if task.at.state.is_settled() {
                continue;
            }
            if task.turn.is_none_or(|turn| turn.phase != Phase::Parked) {
                return Ok(row.last_task);
            }
            // A parked task works unless it has unfinished children, and those only wait for answers.
            let children = self.store().children(task.id).await?.into_iter();
            let heads = children.filter(|it| !it.detached).filter_map(|it| it.head);
            let unfinished = Vec::from_iter(heads.filter(|it| !it.has_ended()));
            if unfinished.is_empty() {
                return Ok(row.last_task);
            }
            tasks.extend(unfinished);
        }
        Ok(None)
    }

    /// A task that is gone or damaged counts as none, so that it cannot stop the schedule.
    pub(crate) async fn last_run(&self, row: &ScheduleRow) -> Result<Option<Head>> {
        let Some(task) = row.last_task else { return Ok(None) };
        let _permit = self.store_calls.acquire().await;
        match self.store().head(task).await.map_err(crate::error::Error::from) {
            Err(error) if error.kind == Kind::Damaged => Ok(None),
            read => read,
        }
    }

    /// The stored row, or the one with which the schedule begins.
    pub(crate) async fn row(&self) -> Result<ScheduleRow> {
        let _permit = self.store_calls.acquire().await;
        let stored = self.store().schedules().get(&self.plan.name).await?;
        let name = self.plan.name.clone();
        Ok(stored.unwrap_or(ScheduleRow { name, position: self.since, ..ScheduleRow::default() }))
    }

    async fn put(&self, row: ScheduleRow) -> Result<bool> {
        let _permit = self.store_calls.acquire().await;
        Ok(self.store().schedules().put(row).await?)
    }

    fn store(&self) -> &dyn Store {
        &*self.handler.tasks.replica.store
    }

    fn count(&self, outcome: &'static str, ticks: u64) {
        let schedule = self.plan.name.clone();
        counter!("a2ad_schedule_ticks_total", "schedule" => schedule, "outcome" => outcome)
            .increment(ticks);
    }
}

/// What operators do.
#[cfg(feature = "admin")]
impl Ticker {
    pub(crate) fn timing(&self) -> String {
        self.plan.timing.text()
    }

    /// This is in the past while a tick is delayed.
    pub(crate) fn next_tick(&self, row: &ScheduleRow) -> Option<i64> {
        self.plan.timing.next_after(row.position).filter(|_| !row.is_paused)
    }

    /// Starts a run beside the ticks, even if the schedule is paused.
    pub(crate) async fn run_now(&self) -> Result<Uuid> {
        let mut row = self.row().await?;
        if row.version == 0 {
            self.register().await?;
            row = self.row().await?;
        }
        if let Some(task) = self.blocking_task(&row).await? {
            return Err(Kind::UnsupportedOperation.because(format!(
                "the last run still works; wait for the task {task}, or cancel it"
            )));
        }
        self.send(&row, now(), true).await
    }

    /// A schedule that is resumed starts from now.
    pub(crate) async fn set_paused(&self, is_paused: bool) -> Result<()> {
        loop {
            let row = self.row().await?;
            if row.is_paused == is_paused {
                return Ok(());
            }
            let position = row.position.max(now());
            if self.put(ScheduleRow { is_paused, position, ..row }).await? {
                return Ok(());
            }
        }
    }
}
