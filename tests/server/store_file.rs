//! A SQLite file that is taken away or changed under its server is noticed.

use std::fs;

use tonic::Code;

use crate::cli::printed;
use crate::support::*;

fn cut(setup: &Setup, file: &str, length: u64) -> std::io::Result<()> {
    fs::File::options().write(true).open(setup.path(file))?.set_len(length)
}

#[tokio::test]
async fn nothing_is_acknowledged_once_the_file_is_no_longer_the_servers() {
    type Change = fn(&Setup) -> std::io::Result<()>;
    let changes: [(Change, &str); 8] = [
        (|it| fs::remove_file(it.path("a2ad.db")), "deleted"),
        (|it| fs::remove_file(it.path("a2ad.db-wal")), "deleted"),
        (|it| fs::rename(it.path("a2ad.db"), it.path("moved.db")), "moved"),
        (|it| fs::rename(it.path("copy.db"), it.path("a2ad.db")), "replaced"),
        (|it| fs::copy(it.path("copy.db"), it.path("a2ad.db")).map(drop), "overwritten"),
        (|it| cut(it, "a2ad.db", 8192), "cut short"),
        (|it| cut(it, "a2ad.db-wal", 0), "log cut short"),
        (|it| cut(it, "a2ad.db-wal", 5000), "log cut short"),
    ];
    for (change, cause) in changes {
        let server = Daemon::start(&[]).await;
        server.client().run("before").await;
        printed(&server.setup, &["backup", "copy.db"]).await;
        change(&server.setup).unwrap();
        assert_eq!(server.client().send("after").await.unwrap_err().code, Code::Unavailable);
        assert!(server.logged("while the server was running").await.contains(cause), "{cause}");
        let status = async || http().get(server.url("/readyz")).send().await.unwrap().status();
        eventually("readiness to fail", async || (status().await == 503).then_some(())).await;
    }
}

#[tokio::test]
async fn an_idle_server_whose_file_is_deleted_stops_being_ready() {
    let server = Daemon::start(&["--lease", "500ms"]).await;
    fs::remove_file(server.setup.path("a2ad.db")).unwrap();
    let status = async || http().get(server.url("/readyz")).send().await.unwrap().status();
    eventually("readiness to fail", async || (status().await == 503).then_some(())).await;

    let setup = server.kill().await;
    assert!(setup.refusal(&["serve", "--listen", "0"]).await.contains("put it back"));
    fs::remove_file(setup.path("a2ad.db-wal")).unwrap();
    setup.start().await.logged("starts with no tasks").await;
}

#[tokio::test]
async fn a_file_that_was_moved_away_is_whole_again_once_it_is_put_back() {
    let server = Daemon::start(&[]).await;
    let task = server.client().run("hi").await;
    let setup = server.kill().await;
    fs::rename(setup.path("a2ad.db"), setup.path("moved.db")).unwrap();
    assert!(setup.refusal(&["restore", "moved.db"]).await.contains("move it back"));
    fs::rename(setup.path("moved.db"), setup.path("a2ad.db")).unwrap();
    assert_eq!(setup.start().await.client().get(&task.id).await.unwrap(), task);
}

#[tokio::test]
async fn a_log_that_is_deleted_after_a_crash_is_missed() {
    let setup = Daemon::start(&[]).await.kill().await;
    fs::remove_file(setup.path("a2ad.db-wal")).unwrap();
    setup.start().await.logged("its write-ahead log is gone").await;
}

#[tokio::test]
async fn a_file_that_ends_within_a_page_is_refused_unless_the_log_has_that_page() {
    let server = Daemon::start(&[]).await;
    server.client().run("hi").await;
    let setup = server.setup.clone();
    server.signal(rustix::process::Signal::TERM);
    server.exit().await;
    let length = fs::metadata(setup.path("a2ad.db")).unwrap().len();
    let whole = fs::read(setup.path("a2ad.db")).unwrap();
    cut(&setup, "a2ad.db", length - 2000).unwrap();
    for command in [&["serve", "--listen", "0"][..], &["backup", "copy.db"], &["verify"]] {
        assert_has(&setup.refusal(command).await, "cut short");
    }

    // The task is too small to start a checkpoint. The file is then made to look as if one had begun,
    // and the disk had filled while it added a page.
    let server = setup.file("a2ad.db", &whole).start().await;
    let text: String = (0..400).map(|_| uuid::Uuid::new_v4().to_string()).collect();
    let task = server.client().run(&*text).await;
    let setup = server.kill().await;
    cut(&setup, "a2ad.db", fs::metadata(setup.path("a2ad.db")).unwrap().len() + 2000).unwrap();
    assert!(setup.start().await.client().get(&task.id).await.unwrap() == task);
}

#[tokio::test]
async fn another_program_may_checkpoint_and_empty_the_log() {
    let server = Daemon::start(&[]).await;
    let other = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    for mode in ["TRUNCATE", "RESTART", "TRUNCATE"] {
        other.pragma(None, "wal_checkpoint", mode, |_| Ok(())).unwrap();
        server.client().run("hi").await;
    }
}

#[tokio::test]
async fn a_second_server_cannot_come_in_through_a_hard_link() {
    let server = Daemon::start(&[]).await;
    fs::hard_link(server.setup.path("a2ad.db"), server.setup.path("link.db")).unwrap();
    let line = server.setup.refusal(&["serve", "--listen", "0", "--store", "sqlite:link.db"]).await;
    assert!(line.contains("hard link"), "{line}");
    server.client().run("hi").await;
}

#[tokio::test]
async fn a_file_that_was_cut_short_does_not_start_as_a_smaller_store() {
    let server = Daemon::start(&[]).await;
    server.client().run("hi").await;
    let setup = server.setup.clone();
    server.signal(rustix::process::Signal::TERM);
    server.exit().await;
    let whole = fs::read(setup.path("a2ad.db")).unwrap();
    for (length, cause) in [(0, "cut short"), (whole.len() / 8192 * 4096, "malformed")] {
        let setup = setup.clone().file("a2ad.db", &whole[..length]);
        let line = setup.refusal(&["serve", "--listen", "0"]).await;
        assert!(line.contains(cause), "{line}");
    }
}
