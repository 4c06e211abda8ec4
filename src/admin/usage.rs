//! Summing the tokens that agents have reported.

use std::sync::Arc;

use super::tasks::{check_caller, stamp};
use super::{Admin, Operator, time_of};
use crate::error::{Error, Result};
use crate::proto::admin::{GetUsageRequest, GetUsageResponse, Usage, UsageGroup};
use crate::store::{HOUR, UsageQuery, UsageSum};
use crate::task::check;

const MOST_SUMS: usize = 100_000;

impl Admin {
    pub(super) async fn get_usage(
        self: &Arc<Self>,
        _: &Operator,
        request: GetUsageRequest,
    ) -> Result<GetUsageResponse> {
        let start = stamp("startTime", request.start_time)?.map(start_of_hour);
        let end = stamp("endTime", request.end_time)?.map(start_of_hour);
        if start.zip(end).is_some_and(|(start, end)| start >= end) {
            return Err(Error::invalid("endTime", "must be in a later hour than the start"));
        }
        check::id("agent", request.agent.as_deref().unwrap_or_default())?;
        request.caller.as_deref().map_or(Ok(()), check_caller)?;
        let mut query = UsageQuery {
            period: start.unwrap_or(i64::MIN)..end.unwrap_or(i64::MAX),
            agent: request.agent,
            caller: request.caller,
            limit: MOST_SUMS as i64 + 1,
            ..UsageQuery::ALL
        };
        for group in request.group_by {
            match UsageGroup::try_from(group).unwrap_or_default() {
                UsageGroup::Caller => query.by_caller = true,
                UsageGroup::Agent => query.by_agent = true,
                UsageGroup::Model => query.by_model = true,
                UsageGroup::Hour => query.interval = Some(HOUR),
                UsageGroup::Day => query.interval = query.interval.or(Some(24 * HOUR)),
                UsageGroup::Unspecified => {
                    return Err(Error::invalid("groupBy", "has something that is not a group"));
                }
            }
        }
        let sums = self.store().usage(&query).await?;
        if sums.len() > MOST_SUMS {
            let problem =
                format!("makes over {MOST_SUMS} sums; group by less, or ask for a shorter period");
            return Err(Error::invalid("groupBy", problem));
        }
        Ok(GetUsageResponse {
            usage: sums.into_iter().map(to_usage).collect(),
            start_time: start.and_then(time_of),
            end_time: end.and_then(time_of),
        })
    }
}

fn start_of_hour(stamp: i64) -> i64 {
    stamp - stamp.rem_euclid(HOUR)
}

pub(super) fn to_usage(sum: UsageSum) -> Usage {
    Usage {
        time: sum.stamp.and_then(time_of),
        caller: sum.caller,
        agent: sum.agent,
        model: sum.model,
        calls: sum.calls.cast_unsigned(),
        input_tokens: sum.input_tokens.cast_unsigned(),
        output_tokens: sum.output_tokens.cast_unsigned(),
    }
}
