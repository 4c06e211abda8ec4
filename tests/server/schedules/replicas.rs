//! Each tick makes one task, whichever servers race for it or crash.

use super::*;

fn racing(store: &str, message: &str) -> Setup {
    let flags = ["--store", store, "--dedupe=false", "--lease", "2s"];
    setup(&(every_second(message) + "overlap = 'parallel'")).args(&flags)
}

/// Kills servers in turn within a few milliseconds of a tick. Every tick then has one task at most, and
/// one that has none was missed and reported.
async fn crash_around_ticks(setups: &[Setup]) {
    let mut servers = Vec::new();
    for setup in setups {
        servers.push(setup.start().await);
    }
    runs(&servers[0], 1).await;
    for millis in [0, 1, 2, 3, 5, 8, 12, 20, 40] {
        let moment = UNIX_EPOCH + Duration::from_secs(now() + 1) + Duration::from_millis(millis);
        tokio::time::sleep(moment.duration_since(SystemTime::now()).unwrap_or_default()).await;
        let restarted = servers.remove(0).crash_and_restart().await;
        servers.push(restarted);
    }
    let count = runs(&servers[0], 1).await.len();
    let ticks = Vec::from_iter(runs(&servers[0], count + 1).await.iter().map(tick));
    assert!(ticks.is_sorted_by(|earlier, later| earlier < later), "a tick ran twice: {ticks:?}");
    let has_gap = ticks.windows(2).any(|pair| pair[1] > pair[0] + 1);
    let has_missed = setups.iter().any(|it| it.log().contains("the ticks that were missed"));
    assert!(!has_gap || has_missed, "a tick was lost: {ticks:?}");
}

#[tokio::test]
async fn crashes_around_ticks_neither_lose_nor_repeat_one() {
    crash_around_ticks(&[racing("sqlite:a2ad.db", "hi")]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn three_replicas_with_different_messages_make_one_task_for_each_tick() {
    let database = Database::new().await;
    let setups = ["one", "two", "three"].map(|message| racing(&database.url, message));
    crash_around_ticks(&setups).await;
    assert!(setups.iter().all(|it| !it.log().contains("ERROR")), "{}", setups[0].log());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_that_comes_late_does_not_repeat_a_tick_whose_task_is_gone() {
    let database = Database::new().await;
    let due = now() + 6;
    let config = format!("[schedules.once]\nevery = '{due}s'\nmessage = 'hi'");
    let setup = setup(&config).args(&["--store", &database.url]);
    let (server, shell) = start(setup.clone()).await;
    let late = setup.start().await;
    late.signal(Signal::STOP);
    let task = runs(&server, 1).await.remove(0);
    shell.run(&format!("tasks delete {} --yes", task.id)).await;
    late.signal(Signal::CONT);
    until_second(now() + 3).await;
    assert_eq!(runs(&late, 0).await, []);
    assert_has(&shell.run("schedules list").await, "removed");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_pause_holds_on_all_replicas() {
    let database = Database::new().await;
    let (_first, shell) = start(racing(&database.url, "hi")).await;
    let second = racing(&database.url, "hi").start().await;
    runs(&second, 1).await;
    shell.run("schedules pause beat").await;
    let count = runs(&second, 1).await.len();
    until_second(now() + 3).await;
    assert_eq!(runs(&second, 1).await.len(), count);
}
