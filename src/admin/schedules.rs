//! Listing, running, pausing and resuming schedules.

use std::sync::Arc;

use super::{Admin, Operator, time_of};
use crate::error::{Error, Result};
use crate::proto::admin::{ListSchedulesRequest, ListSchedulesResponse, Schedule, ScheduleRequest};
use crate::schedules::Ticker;
use crate::store::ScheduleRow;

impl Admin {
    pub(super) async fn list_schedules(
        &self,
        _: &Operator,
        _: ListSchedulesRequest,
    ) -> Result<ListSchedulesResponse> {
        let mut schedules = Vec::new();
        for ticker in self.scheduler.tickers() {
            schedules.push(describe(&ticker, ticker.row().await?).await?);
        }
        Ok(ListSchedulesResponse { schedules })
    }

    pub(super) async fn run_schedule(
        &self,
        operator: &Operator,
        request: ScheduleRequest,
    ) -> Result<Schedule> {
        let ticker = self.ticker(&request.name)?;
        let task = ticker.run_now().await?;
        tracing::info!(operator = &*operator.name, schedule = request.name, %task, "an operator ran a schedule");
        // A tick may have made a later task already.
        describe(&ticker, ScheduleRow { last_task: Some(task), ..ticker.row().await? }).await
    }

    pub(super) async fn pause_schedule(
        &self,
        operator: &Operator,
        request: ScheduleRequest,
    ) -> Result<Schedule> {
        self.set_schedule_paused(operator, &request.name, true).await
    }

    pub(super) async fn resume_schedule(
        &self,
        operator: &Operator,
        request: ScheduleRequest,
    ) -> Result<Schedule> {
        self.set_schedule_paused(operator, &request.name, false).await
    }

    async fn set_schedule_paused(
        &self,
        operator: &Operator,
        schedule: &str,
        paused: bool,
    ) -> Result<Schedule> {
        let ticker = self.ticker(schedule)?;
        ticker.set_paused(paused).await?;
        let verb = if paused { "paused" } else { "resumed" };
        tracing::info!(operator = &*operator.name, schedule, "an operator {verb} a schedule");
        describe(&ticker, ticker.row().await?).await
    }

    fn ticker(&self, name: &str) -> Result<Arc<Ticker>> {
        let found = self.scheduler.tickers().into_iter().find(|it| it.plan.name == name);
        found.ok_or_else(|| {
            Error::invalid("name", format!("this server has no schedule named {name:?}"))
        })
    }
}

async fn describe(ticker: &Ticker, row: ScheduleRow) -> Result<Schedule> {
    let time = |seconds: i64| time_of(seconds.checked_mul(1_000_000)?);
    let last_run = ticker.last_run(&row).await?;
    Ok(Schedule {
        agent: ticker.plan.schedule.agent.clone(),
        caller: ticker.plan.caller().to_string(),
        timing: ticker.timing(),
        paused: row.is_paused,
        next_run_time: ticker.next_tick(&row).and_then(time),
        last_run_time: row.last_tick.and_then(time),
        last_task_id: row.last_task.map(|id| id.to_string()).unwrap_or_default(),
        last_task_state: last_run.map(|head| head.at.state).unwrap_or_default().into(),
        name: row.name,
    })
}
