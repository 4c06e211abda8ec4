//! Local workers. Each process notes where it is to connect, and the test does that for it.

use rustix::process::{Pid, Signal, kill_process, test_kill_process};

use super::*;
use crate::commands::Shell;

const NOTING: &str =
    r#"echo "$$ ${A2AD_URL#http://} $A2AD_KEY" >> runs; echo hello; exec sleep 600"#;

/// Waits for the process with this index, and connects in its name.
async fn stand_in(setup: &Setup, index: usize) -> (Pid, Worker) {
    stand_in_from(setup, "runs", index).await
}

async fn stand_in_from(setup: &Setup, notes: &str, index: usize) -> (Pid, Worker) {
    let noted = async || {
        Some(std::fs::read_to_string(setup.path(notes)).ok()?.lines().nth(index)?.to_owned())
    };
    let line = eventually("a worker process", noted).await;
    let [pid, address, key] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let channel = || Client::new(address.parse().unwrap(), Binding::Grpc).channel();
    let hello = || Hello { slots: 1, ..Default::default() };
    let refusal = Worker::connect(channel(), "wrong", hello()).await.err().unwrap();
    assert_eq!(refusal.code(), Code::Unauthenticated);
    let worker = Worker::connect(channel(), key, hello()).await.unwrap();
    (Pid::from_raw(pid.parse().unwrap()).unwrap(), worker)
}

async fn gone(process: Pid) {
    eventually("the process to end", async || test_kill_process(process).err()).await;
}

#[tokio::test]
async fn a_process_that_dies_or_falls_silent_is_replaced() {
    let setup = Setup::new(&["--worker", NOTING, "--lease", SHORT_LEASE]);
    let (server, (first, _worker)) = tokio::join!(setup.start(), stand_in(&setup, 0));
    assert!(server.logged("the worker wrote to stdout").await.contains("process=1"));
    kill_process(first, Signal::KILL).unwrap();
    let (second, worker) = stand_in(&setup, 1).await;
    worker.freeze(true);
    gone(second).await;
    let (_, mut worker) = stand_in(&setup, 2).await;
    let done = send(&server.client(), Message::user("hi"));
    let turn = worker.turn().await;
    worker.report(&turn, [chunk("HI", false), finished()]);
    assert_eq!(output(&done.await.unwrap()), "HI");
}

#[tokio::test]
async fn the_processes_end_with_the_server_however_it_ends() {
    for signal in [Signal::TERM, Signal::KILL] {
        let setup = Setup::new(&["--worker", NOTING, "--worker-processes", "2"]);
        let (server, first, second) =
            tokio::join!(setup.start(), stand_in(&setup, 0), stand_in(&setup, 1));
        server.signal(signal);
        server.exit().await;
        tokio::join!(gone(first.0), gone(second.0));
    }
}

#[tokio::test]
async fn a_command_that_cannot_start_ends_the_server_with_its_last_output() {
    let setup =
        Setup::new(&["--worker", "echo no such module >&2; exit 3"]).env("RUST_LOG", "error");
    assert_eq!(
        setup.refusal(&["serve", "--listen", "127.0.0.1:0"]).await,
        "a2ad: the worker never connected, and exited with status 3; its last output: no such module"
    );
}

#[tokio::test]
async fn a_pause_of_the_server_does_not_count_as_its_workers_silence() {
    let setup = Setup::new(&["--worker", NOTING, "--lease", SHORT_LEASE]);
    let (server, (_, mut worker)) = tokio::join!(setup.start(), stand_in(&setup, 0));
    server.signal(Signal::STOP);
    // This outlasts the lease.
    tokio::time::sleep(std::time::Duration::from_millis(3500)).await;
    server.signal(Signal::CONT);
    let done = send(&server.client(), Message::user("hi"));
    let turn = worker.turn().await;
    worker.report(&turn, [finished()]);
    assert_eq!(done.await.unwrap().state(), TaskState::Completed);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn descendants_in_other_groups_end_with_the_server_however_it_ends() {
    let command = NOTING.replace("exec sleep 600", crate::exec::SCATTERING);
    for signal in [Signal::TERM, Signal::KILL] {
        let setup = Setup::new(&["--worker", &command]);
        let (server, _worker) = tokio::join!(setup.start(), stand_in(&setup, 0));
        let pids = crate::exec::scattered(&setup).await;
        server.signal(signal);
        server.exit().await;
        for pid in pids {
            crate::exec::gone(&pid).await;
        }
    }
}

#[tokio::test]
async fn a_turn_whose_process_gets_term_along_with_the_server_runs_again() {
    for is_server_first in [true, false] {
        let setup = Setup::new(&["--worker", NOTING, "--max-attempts", "2", "--drain", "10m"]);
        let (server, (process, mut worker)) = tokio::join!(setup.start(), stand_in(&setup, 0));
        let id = server.client().start("hi").await.id;
        worker.turn().await;
        if is_server_first {
            server.signal(Signal::TERM);
            server.logged("a second signal stops at once").await;
            kill_process(process, Signal::TERM).unwrap();
        } else {
            kill_process(process, Signal::TERM).unwrap();
            gone(process).await;
            server.signal(Signal::TERM);
        }
        assert!(server.exit().await.success());

        // The next server notes its process in a file of its own, since the last may have started another.
        let next = setup.clone().args(&["--worker", &NOTING.replace("runs", "next")]);
        let (server, (_, mut worker)) = tokio::join!(next.start(), stand_in_from(&next, "next", 0));
        let turn = worker.turn().await;
        worker.report(&turn, [finished()]);
        let task = server.client().settled(&id).await;
        assert_eq!((turn.attempt, task.state()), (2, TaskState::Completed));
    }
}

#[tokio::test]
async fn operators_see_how_the_process_of_a_lost_worker_ended() {
    let args = ["--worker", NOTING, "--lease", SHORT_LEASE, "--admin-listen", "127.0.0.1:0"];
    let setup = Setup::new(&args);
    let (server, mut current) = tokio::join!(setup.start(), stand_in(&setup, 0));
    for (next, expected) in
        [(1, "was killed by signal 9"), (2, "silent for most of the lease of 3s")]
    {
        let (process, worker) = &mut current;
        let done = send(&server.client(), Message::user("hi"));
        let id = worker.turn().await.task_id;
        match next {
            1 => kill_process(*process, Signal::KILL).unwrap(),
            _ => worker.freeze(true),
        }
        assert_eq!(
            said(&done.await.unwrap()),
            "The agent's worker stopped while the task was running."
        );
        let shown = Shell::at(server.admin.unwrap()).run(&format!("tasks show {id}")).await;
        assert_has(&shown, expected);
        assert!(setup.log().lines().any(|line| line.contains(&id) && line.contains(expected)));
        current = stand_in(&setup, next).await;
    }
}

#[tokio::test]
async fn a_draining_process_has_a_successor_at_once_and_is_ended_if_it_lingers() {
    let setup = Setup::new(&["--worker", NOTING, "--lease", SHORT_LEASE]);
    let (server, (process, mut old)) = tokio::join!(setup.start(), stand_in(&setup, 0));
    let first = send(&server.client(), Message::user("one"));
    let turn = old.turn().await;
    old.send(FromWorker { draining: true, ..Default::default() });

    let (successor, mut new) = stand_in(&setup, 1).await;
    let second = send(&server.client(), Message::user("two"));
    let next = new.turn().await;
    new.report(&next, [finished()]);
    assert_eq!(second.await.unwrap().state(), TaskState::Completed);

    old.report(&turn, [finished()]);
    assert_eq!(first.await.unwrap().state(), TaskState::Completed);
    assert_eq!(old.ending().await, Code::Ok);
    gone(process).await;
    server.logged("the worker that was draining was stopped").await;
    test_kill_process(successor).unwrap();
    assert_eq!(std::fs::read_to_string(setup.path("runs")).unwrap().lines().count(), 2);
}
