//! The operations on schedules in a build without that feature, whose servers have none.

use super::{Admin, Operator};
use crate::error::{Error, Result};
use crate::proto::admin::{ListSchedulesRequest, ListSchedulesResponse, Schedule, ScheduleRequest};

impl Admin {
    pub(super) async fn list_schedules(
        &self,
        _: &Operator,
        _: ListSchedulesRequest,
    ) -> Result<ListSchedulesResponse> {
        Ok(ListSchedulesResponse::default())
    }

    pub(super) async fn run_schedule(&self, _: &Operator, _: ScheduleRequest) -> Result<Schedule> {
        Err(unknown())
    }

    pub(super) async fn pause_schedule(
        &self,
        _: &Operator,
        _: ScheduleRequest,
    ) -> Result<Schedule> {
        Err(unknown())
    }

    pub(super) async fn resume_schedule(
        &self,
        _: &Operator,
        _: ScheduleRequest,
    ) -> Result<Schedule> {
        Err(unknown())
    }
}

fn unknown() -> Error {
    Error::invalid("name", "this server has no schedules")
}
