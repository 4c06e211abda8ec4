//! The config file's `[limits.NAME]` tables.

use std::collections::BTreeMap;
use std::time::Duration;

use a2ad::Limit;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::config::{Flaw, refuse_server_settings};

pub(super) fn read(limits: Spanned<DeValue<'_>>) -> Result<BTreeMap<String, Limit>, Flaw> {
    let mut named = BTreeMap::new();
    for (name, settings) in table(&limits, "limits")? {
        let settings = table(settings, name.get_ref())?;
        if settings.is_empty() {
            let problem = format!("the limit `{name}` needs `concurrency`, `rate` or both");
            return Err(Flaw::at(name, problem));
        }
        named.insert(name.get_ref().to_string(), limit(settings)?);
    }
    Ok(named)
}

fn table<'a, 'b>(value: &'a Spanned<DeValue<'b>>, name: &str) -> Result<&'a DeTable<'b>, Flaw> {
    let problem = format!("`{name}` must be a table; each limit is written [limits.NAME]");
    value.get_ref().as_table().ok_or_else(|| Flaw::at(value, problem))
}

fn limit(settings: &DeTable<'_>) -> Result<Limit, Flaw> {
    refuse_server_settings(settings)?;
    let mut limit = Limit::new();
    for (key, value) in settings {
        let text = match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => number.to_string(),
            _ => String::new(),
        };
        let changed = match &**key.get_ref() {
            "concurrency" => count(&text)
                .map(|tries| limit.concurrency(tries))
                .ok_or("must be a whole number of more than 0"),
            "rate" => rate(&text).map(|(tries, period)| limit.rate(tries, period)).ok_or(
                r#"must be a whole number of more than 0 and a time, such as "10/s", "500/min", "20/h" or "1000/day""#,
            ),
            _ => Err("is not a setting of a limit, which has `concurrency` and `rate`"),
        };
        limit = changed.map_err(|problem| Flaw::at(key, format!("`{key}` {problem}")))?;
    }
    Ok(limit)
}

fn count(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|count| *count > 0)
}

/// A bare number is for each second, as in `caller-rate`.
fn rate(text: &str) -> Option<(u32, Duration)> {
    let (tries, period) = text.split_once('/').unwrap_or((text, "s"));
    // A capital M would be read as a month.
    let period = period.trim().to_lowercase();
    let period =
        if period.starts_with(char::is_alphabetic) { format!("1{period}") } else { period };
    Some((count(tries)?, super::values::duration(&period).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_count_and_a_time() {
        let forms = [
            ("5", 1),
            ("5/s", 1),
            ("5 / Min", 60),
            ("5/h", 3600),
            ("5/day", 86_400),
            ("5/10s", 10),
        ];
        for (text, seconds) in forms {
            assert_eq!(rate(text), Some((5, Duration::from_secs(seconds))), "{text}");
        }
        for text in ["", "0/s", "5/", "/s", "0.5/s", "1,000/min", "5/60", "5 rpm"] {
            assert_eq!(rate(text), None, "{text}");
        }
    }
}
