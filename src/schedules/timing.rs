//! When a schedule ticks. Times are in seconds since 1970.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds};
use jiff::Timestamp;
use jiff::tz::TimeZone;

const LONGEST_PERIOD: Duration = Duration::from_secs(100 * 365 * 86_400);

pub(super) enum Timing {
    Cron(Box<Cron>, TimeZone),
    /// Ticks at the multiples of this many seconds, on which all replicas and restarts agree.
    Every(i64),
}

impl Timing {
    pub(super) fn cron(expression: &str, zone: &str) -> Result<Self, String> {
        let fields = Vec::from_iter(expression.split_whitespace());
        let joins_days = match fields[..] {
            [name] if name.starts_with('@') => false,
            // As in Vixie cron, either day field is enough only if neither starts with a star.
            [_, _, day, _, weekday] => day.starts_with('*') || weekday.starts_with('*'),
            _ => {
                return Err(format!(
                    "cron {expression:?} must have five fields (minute, hour, day, month and weekday), or be a name such as @daily"
                ));
            }
        };
        let parse = |rule| {
            let parser = CronParser::builder().seconds(Seconds::Disallowed);
            let parser = parser.dom_and_dow(joins_days).fixed_time_rule(rule).build();
            let parsed = parser.parse(&fields.join(" "));
            parsed.map_err(|cause| format!("cron {expression:?} is not valid: {cause}"))
        };
        // Only a schedule that runs in every hour follows real time when the clocks change.
        let mut cron = parse(FixedTimeRule::All)?;
        if (0..24).all(|hour| cron.pattern.hour_match(hour).unwrap_or(false)) {
            cron = parse(FixedTimeRule::SingleValue)?;
        }
        let timing = Self::Cron(cron.into(), find_zone(zone.trim())?);
        match timing.next_after(super::now()) {
            Some(_) => Ok(timing),
            None => Err(format!("cron {expression:?} never fires")),
        }
    }

    pub(super) fn every(period: Duration) -> Result<Self, String> {
        if period.is_zero() || period.subsec_nanos() != 0 || period > LONGEST_PERIOD {
            return Err("every must be a whole number of seconds, from 1s to 100 years".into());
        }
        Ok(Self::Every(period.as_secs().cast_signed()))
    }

    pub(super) fn next_after(&self, time: i64) -> Option<i64> {
        match self {
            Self::Every(period) => (time.div_euclid(*period) + 1).checked_mul(*period),
            Self::Cron(cron, zone) => {
                let start = Timestamp::from_second(time).ok()?.to_zoned_datetime(zone.clone());
                Some(cron.find_next_occurrence(&start, false).ok()?.timestamp().as_second())
            }
        }
    }

    /// The latest tick that follows `after` and is due by `now`, and how many come before it.
    pub(super) async fn latest(&self, after: i64, now: i64) -> Option<(i64, u64)> {
        let mut latest = self.next_after(after).filter(|tick| *tick <= now)?;
        if let Self::Every(period) = self {
            let earlier = (now - latest) / period;
            return Some((latest + earlier * period, earlier.unsigned_abs()));
        }
        let mut earlier = 0;
        while let Some(next) = self.next_after(latest).filter(|tick| *tick <= now) {
            latest = next;
            earlier += 1;
            tokio::task::coop::consume_budget().await;
        }
        Some((latest, earlier))
    }

    /// The text by which a change of timing is noticed. It is part of the stored format.
    pub(super) fn text(&self) -> String {
        match self {
            Self::Every(period) => format!("every {period}s"),
            Self::Cron(cron, zone) => {
                format!("{} {}", cron.as_str(), zone.iana_name().unwrap_or("UTC"))
            }
        }
    }
}

fn find_zone(name: &str) -> Result<TimeZone, String> {
    if let Some(zone) = TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some()) {
        return Ok(zone);
    }
    let wanted = name.to_lowercase();
    let distance = |known: &String| {
        let known = known.to_lowercase();
        let city = known.rsplit('/').next().unwrap_or_default();
        strsim::osa_distance(&wanted, &known).min(strsim::osa_distance(&wanted, city))
    };
    let known = jiff::tz::db().available().map(|known| known.to_string());
    let advice = match known.min_by_key(distance).filter(|it| distance(it) <= wanted.len() / 5) {
        Some(near) => format!("did you mean {near:?}?"),
        None => "give a name such as \"Europe/Helsinki\"".into(),
    };
    Err(format!("the timezone {name:?} is not known; {advice}"))
}
