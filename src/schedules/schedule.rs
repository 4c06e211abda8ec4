//! A schedule's settings.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;

use super::timing::Timing;
use crate::error::SetupError;
use crate::proto::{Message, SendMessageRequest, Struct};
use crate::task::check;

/// The key in a message's metadata that names its schedule and its tick.
const SCHEDULE_KEY: &str = "a2ad/schedule";

/// Sends a message to an agent at set times. Each tick makes one task, however many replicas run.
/// Of the ticks that were missed, only the latest runs.
///
/// ```
/// use a2ad::{Schedule, Server, agents::Demo};
///
/// let morning = Schedule::cron("0 7 * * *", "Write the daily report.").timezone("Europe/Helsinki");
/// let builder = Server::builder().agent(Demo::default()).schedule("morning", morning);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    when: When,
    timezone: Option<String>,
    message: String,
    pub(crate) agent: String,
    pub(crate) caller: Option<String>,
    context: String,
    pub(super) is_parallel: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum When {
    Cron(String),
    Every(Duration),
}

impl Schedule {
    /// Ticks by a cron expression of five fields, or by a name such as `@daily`.
    pub fn cron(expression: impl Into<String>, message: impl Into<String>) -> Self {
        Self::new(When::Cron(expression.into()), message.into())
    }

    /// Ticks at each multiple of `period` since 1970 in UTC. It must be a whole number of seconds.
    pub fn every(period: Duration, message: impl Into<String>) -> Self {
        Self::new(When::Every(period), message.into())
    }

    fn new(when: When, message: String) -> Self {
        Self {
            when,
            timezone: None,
            message,
            agent: String::new(),
            caller: None,
            context: String::new(),
            is_parallel: false,
        }
    }

    /// The [tenant](crate::AgentConfig::tenant) name of the agent, if it is not the default one.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: name.into(), ..self }
    }

    /// The zone of a cron expression, such as `Europe/Helsinki`. The default is UTC.
    pub fn timezone(self, name: impl Into<String>) -> Self {
        Self { timezone: Some(name.into()), ..self }
    }

    /// Whose tasks the runs are, such as `key:reports`. A server with authentication requires this.
    pub fn caller(self, name: impl Into<String>) -> Self {
        Self { caller: Some(name.into()), ..self }
    }

    /// Puts all runs into this context. By default each has a new one.
    pub fn context(self, id: impl Into<String>) -> Self {
        Self { context: id.into(), ..self }
    }

    /// Runs a tick even while the last run still works. By default that tick is skipped.
    pub fn parallel(self) -> Self {
        Self { is_parallel: true, ..self }
    }

    /// The times of the ticks that follow `start`.
    pub fn times_after(
        &self,
        start: SystemTime,
    ) -> Result<impl Iterator<Item = SystemTime> + use<>, SetupError> {
        let timing = self.timing().map_err(SetupError::new)?;
        let start = start.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
        let ticks = std::iter::successors(Some(start), move |time| timing.next_after(*time));
        Ok(ticks.skip(1).map(time_of))
    }

    fn timing(&self) -> Result<Timing, String> {
        match (&self.when, self.timezone.as_deref()) {
            (When::Cron(expression), zone) => Timing::cron(expression, zone.unwrap_or("UTC")),
            (When::Every(period), None) => Timing::every(*period),
            (When::Every(_), Some(_)) => {
                Err("a timezone goes with cron, and not with every".into())
            }
        }
    }
}

/// A schedule whose own settings have been checked.
pub(crate) struct Plan {
    pub(crate) name: String,
    pub(crate) schedule: Schedule,
    pub(super) timing: Timing,
}

impl Plan {
    pub(crate) fn new(name: &str, schedule: &Schedule) -> Result<Self, String> {
        let is_plain = |it: char| it.is_alphanumeric() || "-_.".contains(it);
        if !name.starts_with(char::is_alphanumeric)
            || name.len() > 64
            || !name.chars().all(is_plain)
        {
            return Err(
                "its name must be a letter or digit and up to 63 of those, `-`, `_` and `.`".into(),
            );
        }
        if schedule.message.trim().is_empty() {
            return Err("its message is empty".into());
        }
        check::id("context", &schedule.context).map_err(|error| error.message)?;
        Ok(Self { name: name.into(), schedule: schedule.clone(), timing: schedule.timing()? })
    }

    pub(crate) fn caller(&self) -> Arc<str> {
        self.schedule.caller.as_deref().unwrap_or("anonymous").into()
    }

    pub(super) fn request(&self, tick: i64, is_manual: bool) -> SendMessageRequest {
        let origin = json!({"name": self.name, "tick": format_time(tick), "manual": is_manual});
        let message = Message {
            context_id: self.schedule.context.clone(),
            metadata: Some(Struct::from_iter([(SCHEDULE_KEY, origin)])),
            ..Message::user(self.schedule.message.as_str())
        };
        SendMessageRequest { tenant: self.schedule.agent.clone(), ..message.into() }
    }
}

pub(super) fn time_of(tick: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(tick.max(0).unsigned_abs())
}

pub(super) fn format_time(tick: i64) -> String {
    jiff::Timestamp::from_second(tick).map(|time| time.to_string()).unwrap_or_default()
}
