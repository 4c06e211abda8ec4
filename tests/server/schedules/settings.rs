//! What `a2ad check` says of schedules.

use super::*;
use crate::cli::printed;

#[tokio::test]
async fn check_prints_the_next_three_times() {
    let config = "[schedules.new-year]\ncron = '@yearly'\ntimezone = 'Asia/Tokyo'\nmessage = 'hi'";
    let printed = printed(&setup(config), &["check"]).await;
    assert_has(&printed, r#"The schedule "new-year" runs next at "#);
    assert_eq!(printed.matches("-12-31T15:00:00Z").count(), 3, "{printed}");
}

async fn assert_refused(server: &str, settings: &str, problem: &str) {
    let config = format!("{server}\n[schedules.daily]\nmessage = 'hi'\n{settings}");
    let refusal = setup(&config).file("keys", "alice alice\n").refusal(&["check"]).await;
    assert_has(&refusal, r#"the schedule "daily": "#);
    assert_has(&refusal, problem);
}

#[tokio::test]
async fn a_bad_schedule_is_an_error_that_names_it() {
    let cases = [
        ("cron = '0 0 30 2 *'", "never fires"),
        ("cron = '0 0 7 * * *'", "five fields"),
        ("cron = '0 25 * * *'", "is not valid"),
        ("cron = '@reboot'", "is not valid"),
        ("cron = '@daily'\ntimezone = 'Europe/Helsinky'", r#"mean "Europe/Helsinki""#),
        ("cron = '@daily'\ntimezone = 'helsinki'", r#"mean "Europe/Helsinki""#),
        ("cron = '@daily'\nevery = '1h'", "not both"),
        ("", "either `cron` or `every`"),
        ("every = '1h'\ntimezone = 'UTC'", "not with every"),
        ("every = '1500ms'", "whole number of seconds"),
        ("every = 5", "quoted string"),
        ("every = '1h'\nagent = 'nobody'", r#"no agent named "nobody""#),
        ("every = '1h'\noverlap = 'queue'", "`overlap` must be"),
        ("every = '1h'\ncaller = 'key:alice'", "no authentication"),
        ("every = '1h'\nzone = 'UTC'", "none of its settings"),
    ];
    for (settings, problem) in cases {
        assert_refused("", settings, problem).await;
    }
}

#[tokio::test]
async fn a_server_with_authentication_needs_a_caller_whom_the_agent_takes() {
    let server = "api-keys = 'keys'\nallow-caller = ['key:alice']";
    let cases = [
        ("", "needs a caller"),
        ("caller = 'key:bob'", "does not take calls from key:bob"),
        ("caller = 'key:*'", "one caller's name"),
        ("caller = 'anonymous'", "must start with its scheme"),
    ];
    for (caller, problem) in cases {
        assert_refused(server, &format!("every = '1h'\n{caller}"), problem).await;
    }
}
