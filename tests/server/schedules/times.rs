//! When schedules tick, also as the clocks change. All times here are in UTC.

use std::time::Duration;

use a2ad::Schedule;

const HELSINKI: &str = "Europe/Helsinki";
const NEW_YORK: &str = "America/New_York";
const SANTIAGO: &str = "America/Santiago";
const LORD_HOWE: &str = "Australia/Lord_Howe";

/// The first of `times` is the start, and the others are the ticks that follow it.
#[track_caller]
fn assert_ticks(schedule: &Schedule, times: &str) {
    let parse = |time| humantime::parse_rfc3339(&format!("2025-{time}:00Z")).unwrap();
    let times = Vec::from_iter(times.split(' ').map(parse));
    // A search that begins anywhere between two ticks finds the same one.
    for pair in times.windows(2) {
        let starts = (0..200).map(|step| pair[0] + Duration::from_secs(step * 600));
        for start in starts.take_while(|start| *start < pair[1]) {
            let next = schedule.times_after(start).unwrap().next().unwrap();
            let [start, next, expected] =
                [start, next, pair[1]].map(|it| humantime::format_rfc3339(it).to_string());
            assert_eq!(next, expected, "after {start}, for {schedule:?}");
        }
    }
}

fn cron(expression: &str, zone: &str) -> Schedule {
    Schedule::cron(expression, "hi").timezone(zone)
}

#[test]
fn a_time_that_does_not_exist_runs_once_at_the_end_of_the_gap() {
    assert_ticks(&cron("30 3 * * *", HELSINKI), "03-29T01:30 03-30T01:00 03-31T00:30");
    assert_ticks(&cron("30 2 * * *", NEW_YORK), "03-08T07:30 03-09T07:00 03-10T06:30");
    assert_ticks(&cron("@daily", SANTIAGO), "09-06T04:00 09-07T04:00 09-08T03:00");
    assert_ticks(&cron("15 2 * * *", LORD_HOWE), "10-03T15:45 10-04T15:30 10-05T15:15");
    assert_ticks(&cron("*/20 2 * * *", NEW_YORK), "03-08T07:40 03-09T07:00 03-10T06:00");
    assert_ticks(&cron("0 2,3 * * *", NEW_YORK), "03-08T08:00 03-09T07:00 03-10T06:00");
}

#[test]
fn a_time_that_occurs_twice_runs_once() {
    assert_ticks(&cron("30 3 * * *", HELSINKI), "10-25T00:30 10-26T00:30 10-27T01:30");
    assert_ticks(&cron("30 1,13 * * *", NEW_YORK), "11-01T17:30 11-02T05:30 11-02T18:30");
    assert_ticks(&cron("30 23 * * *", SANTIAGO), "04-05T02:30 04-06T02:30 04-07T03:30");
    assert_ticks(&cron("45 1 * * *", LORD_HOWE), "04-04T14:45 04-05T14:45 04-06T15:15");
}

#[test]
fn a_schedule_that_runs_every_hour_keeps_its_real_spacing() {
    let hourly = [("@hourly", 3600), ("30 0-23 * * *", 3600), ("*/15 * * * *", 900)];
    for zone in [HELSINKI, NEW_YORK, SANTIAGO, LORD_HOWE] {
        for (expression, spacing) in hourly {
            let start = humantime::parse_rfc3339("2025-03-01T00:00:00Z").unwrap();
            let ticks = cron(expression, zone).times_after(start).unwrap();
            let ticks = Vec::from_iter(ticks.take(250 * 86_400 / spacing));
            // A change by half an hour has to move a schedule that keeps to its minute of the hour.
            let shifts = if zone == LORD_HOWE && spacing == 3600 { 2 } else { 0 };
            let uneven =
                ticks.windows(2).filter(|it| it[0] + Duration::from_secs(spacing as u64) != it[1]);
            assert_eq!(uneven.count(), shifts, "{expression} in {zone}");
        }
    }
}

#[test]
fn the_two_day_fields_combine_as_in_cron() {
    assert_ticks(&cron("0 0 10 * mon", "UTC"), "06-02T00:00 06-09T00:00 06-10T00:00 06-16T00:00");
    assert_ticks(&cron("0 0 */2 * 1", "UTC"), "06-01T00:00 06-09T00:00 06-23T00:00");
    assert_ticks(&cron("0 0 */2 * *", "UTC"), "06-01T00:00 06-03T00:00 06-05T00:00");
    assert_ticks(&cron("0 0 * * 7", "UTC"), "06-01T00:00 06-08T00:00 06-15T00:00");
}

#[test]
fn a_period_does_not_depend_on_its_start() {
    let schedule = Schedule::every(Duration::from_secs(900), "hi");
    assert_ticks(&schedule, "06-01T00:07 06-01T00:15 06-01T00:30");
}
