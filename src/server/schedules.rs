//! Checking schedules against the server's agents and its authentication.

use super::Builder;
use crate::auth::{check_entry_or_user, credentials_owner, is_listed};
use crate::error::SetupError;
use crate::schedules::{Plan, Schedule};

impl Builder {
    /// Adds a schedule, in place of any earlier one of that name. The store knows it by the name.
    pub fn schedule(mut self, name: impl Into<String>, schedule: Schedule) -> Self {
        self.schedules.insert(name.into(), schedule);
        self
    }

    pub(super) fn plans(&self, schemes: &[&str]) -> Result<Vec<Plan>, SetupError> {
        let plan = |(name, schedule): (&String, &Schedule)| {
            self.check_sender(schedule, schemes)
                .and_then(|()| Plan::new(name, schedule))
                .map_err(|problem| SetupError::new(format!("the schedule {name:?}: {problem}")))
        };
        self.schedules.iter().map(plan).collect()
    }

    fn check_sender(&self, schedule: &Schedule, schemes: &[&str]) -> Result<(), String> {
        let Some(agent) = self.agents.iter().find(|it| it.name == schedule.agent) else {
            return Err(match &*schedule.agent {
                "" => "it needs an agent, since the server has no default one".into(),
                name => format!("the server has no agent named {name:?}"),
            });
        };
        let caller = match (schedule.caller.as_deref(), schemes.is_empty()) {
            (None | Some("anonymous"), true) => return Ok(()),
            (Some(_), true) => {
                return Err(
                    "the server has no authentication, so caller can only be `anonymous`".into()
                );
            }
            (None, false) => {
                return Err(
                    "it needs a caller, such as key:alice, since the server has authentication"
                        .into(),
                );
            }
            (Some(caller), false) => caller,
        };
        check_entry_or_user(caller, schemes)?;
        if caller.ends_with('*') || caller.contains(char::is_control) {
            return Err(format!("the caller {caller:?} must be one caller's name"));
        }
        let must_be_listed = !agent.callers.is_empty()
            || (caller.starts_with("header:") && schemes.iter().any(|it| *it != "header"));
        let names = [caller, credentials_owner(caller)];
        if must_be_listed && !names.iter().any(|name| is_listed(&agent.callers, name)) {
            return Err(format!("its agent does not take calls from {caller}; see allow-caller"));
        }
        Ok(())
    }
}
