//! The config file's `[schedules.NAME]` tables.

use std::collections::BTreeMap;

use a2ad::Schedule;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::config::{Flaw, refuse_server_settings};

const KEYS: [&str; 8] =
    ["agent", "cron", "every", "timezone", "message", "caller", "context", "overlap"];

pub(super) fn read(schedules: Spanned<DeValue<'_>>) -> Result<BTreeMap<String, Schedule>, Flaw> {
    let mut named = BTreeMap::new();
    for (name, settings) in table(&schedules, "schedules")? {
        let settings = table(settings, name.get_ref())?;
        let within = |problem: &str| format!("the schedule {:?}: {problem}", name.get_ref());
        let mut texts = BTreeMap::new();
        for (key, value) in settings {
            let Some(known) = KEYS.into_iter().find(|known| *known == &**key.get_ref()) else {
                refuse_server_settings(settings)?;
                let problem = format!("`{key}` is none of its settings: {}", KEYS.join(", "));
                return Err(Flaw::at(key, within(&problem)));
            };
            let unquoted = || Flaw::at(key, within(&format!("`{key}` must be a quoted string")));
            texts.insert(known, value.get_ref().as_str().ok_or_else(unquoted)?);
        }
        let schedule = schedule(&texts).map_err(|problem| Flaw::at(name, within(&problem)))?;
        named.insert(name.get_ref().to_string(), schedule);
    }
    Ok(named)
}

fn table<'a, 'b>(value: &'a Spanned<DeValue<'b>>, name: &str) -> Result<&'a DeTable<'b>, Flaw> {
    let problem = format!("`{name}` must be a table; each schedule is written [schedules.NAME]");
    value.get_ref().as_table().ok_or_else(|| Flaw::at(value, problem))
}

fn schedule(texts: &BTreeMap<&str, &str>) -> Result<Schedule, String> {
    let message = *texts.get("message").ok_or("it needs a `message`")?;
    let mut schedule = match (texts.get("cron"), texts.get("every")) {
        (Some(cron), None) => Schedule::cron(*cron, message),
        (None, Some(period)) => {
            let period = super::values::duration(period)
                .map_err(|cause| format!("`every` has a bad value: {cause}"))?;
            Schedule::every(period, message)
        }
        _ => return Err("it needs either `cron` or `every`, and not both".into()),
    };
    for (&key, &text) in texts {
        schedule = match (key, text) {
            ("agent", _) => schedule.agent(text),
            ("timezone", _) => schedule.timezone(text),
            ("caller", _) => schedule.caller(text),
            ("context", _) => schedule.context(text),
            ("overlap", "parallel") => schedule.parallel(),
            ("overlap", other) if other != "skip" => {
                return Err(r#"`overlap` must be "skip" or "parallel""#.into());
            }
            _ => schedule,
        };
    }
    Ok(schedule)
}
