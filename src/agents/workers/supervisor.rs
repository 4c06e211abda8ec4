//! Local workers: starting their processes, restarting them, and taking them down.
//!
//! Each process gets a loopback port and a key of its own, and is then a worker like any other.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;
use uuid::Uuid;

use super::local_service::{LocalService, Started};
use super::loss::LocalProcess;
use super::pool::WorkerPool;
use crate::SetupError;
use crate::agents::process_group::{ProcessGroup, TERM_TIMEOUT, describe};
use crate::agents::process_log::for_each_line;
use crate::basics::backoff::Backoff;
use crate::runtime::LocalControl;

/// How long a start or a reload waits for its workers to connect. Frameworks are slow to import.
const START_WAIT: Duration = Duration::from_secs(30);
/// The pause before a restart grows from the first of these to the second. It starts over after a
/// process that lasted longer than the second.
const RESTART_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];
/// How many of a process's last lines are quoted if it cannot start.
const QUOTED_LINES: usize = 5;

/// Starts the supervisors, and waits until each has a connected process.
pub(super) async fn start(
    pool: &Arc<WorkerPool>,
    command: &str,
    processes: usize,
    control: LocalControl,
) -> Result<JoinSet<()>, SetupError> {
    let mut supervisors = JoinSet::new();
    let mut first_runs = Vec::new();
    let agent = &*pool.context.agent;
    if processes == 0 {
        tracing::info!(tenant = agent, "messages will wait until a worker connects");
    }
    for process in 1..=processes {
        let (started, first_run) = oneshot::channel();
        let supervisor = Supervisor {
            pool: pool.clone(),
            command: command.into(),
            control: control.clone(),
            started: Arc::new(Some(started).into()),
        };
        supervisors.spawn(Arc::new(supervisor).run().instrument(tracing::info_span!(
            "worker",
            tenant = agent,
            process
        )));
        first_runs.push(async { first_run.await.unwrap_or(Ok(())) });
    }
    let problem = match timeout(START_WAIT, try_join_all(first_runs)).await {
        Ok(Ok(_)) => return Ok(supervisors),
        Ok(Err(problem)) => problem,
        // A reload must not put workers that may never connect in the place of those that have.
        Err(_) if !control.enabled.is_cancelled() => {
            format!("the worker did not connect within {START_WAIT:?}")
        }
        Err(_) => {
            tracing::warn!(
                tenant = agent,
                "a worker has not connected yet; turns will wait for it"
            );
            return Ok(supervisors);
        }
    };
    Err(SetupError::new(match agent {
        "" => problem,
        _ => format!("the agent {agent:?}: {problem}"),
    }))
}

struct Supervisor {
    pool: Arc<WorkerPool>,
    command: String,
    control: LocalControl,
    started: Started,
}

impl Supervisor {
    /// Keeps one process taking turns. Those that drain go on beside it until they end.
    async fn run(self: Arc<Self>) {
        let new_backoff = || Backoff::new(RESTART_PAUSES[0], RESTART_PAUSES[1]);
        let draining = &self.pool.context.draining;
        let mut backoff = new_backoff();
        let retired = &self.control.retired;
        let mut predecessors = JoinSet::new();
        while !self.is_over() {
            let began = Instant::now();
            let leaving = retired.child_token();
            let supervised = self.clone().supervise(leaving.clone()).in_current_span();
            let mut process = AbortOnDropHandle::new(tokio::spawn(supervised));
            match leaving.run_until_cancelled(&mut process).await {
                Some(Ok(ControlFlow::Break(()))) => break,
                Some(_) => {}
                None => drop(predecessors.spawn(process)),
            }
            while predecessors.try_join_next().is_some() {}
            if began.elapsed() > RESTART_PAUSES[1] {
                backoff = new_backoff();
            }
            draining.run_until_cancelled(retired.run_until_cancelled(backoff.wait())).await;
        }
        while predecessors.join_next().await.is_some() {}
    }

    fn is_over(&self) -> bool {
        self.pool.context.draining.is_cancelled() || self.control.retired.is_cancelled()
    }

    /// Runs one process, and reports its end. Breaks if that has failed the start.
    async fn supervise(self: Arc<Self>, leaving: CancellationToken) -> ControlFlow<()> {
        let last_lines = Mutex::default();
        let ending = self
            .run_process(&leaving, &last_lines)
            .await
            .unwrap_or_else(|cause| format!("could not be started ({cause})"));
        let lines = Vec::from(last_lines.into_inner());
        let output = if lines.is_empty() {
            "it wrote nothing".into()
        } else {
            format!("its last output: {}", lines.join(" | "))
        };
        let first = self.started.lock().take();
        let problem = format!("the worker never connected, and {ending}; {output}");
        if self.is_over() || first.is_some_and(|it| it.send(Err(problem)).is_ok()) {
            return ControlFlow::Break(());
        }
        if leaving.is_cancelled() {
            tracing::info!("the worker that was draining {ending}");
        } else {
            tracing::warn!("the worker {ending}; starting it again");
        }
        ControlFlow::Continue(())
    }

    /// Runs one process to its end, and says how it ended.
    async fn run_process(
        &self,
        leaving: &CancellationToken,
        last_lines: &Mutex<VecDeque<String>>,
    ) -> io::Result<String> {
        let context = &self.pool.context;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        let key = Uuid::new_v4().simple().to_string();
        let variables = [
            ("A2AD_URL", &*url),
            ("A2AD_KEY", &key),
            ("A2AD_AGENT", &context.agent),
            ("A2AD_LOCAL_WORKER", "1"),
        ];
        let (mut group, mut child) = ProcessGroup::spawn(
            &self.command,
            variables.map(|(name, value)| (name.into(), value)),
        )?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let log = |stream: &'static str| {
            move |line: &str| {
                tracing::info!(line, "the worker wrote to {stream}");
                let mut lines = last_lines.lock();
                lines.push_back(format!("{:.300}", line.trim()));
                if lines.len() > QUOTED_LINES {
                    lines.pop_front();
                }
            }
        };
        let silent = CancellationToken::new();
        let (ended, ending) = watch::channel(None);
        let process = LocalProcess { silent: silent.clone(), leaving: leaving.clone(), ending };
        let streams = TaskTracker::new();
        let drained = async {
            leaving.cancelled().await;
            streams.close();
            streams.wait().await;
            // A process that has asked to leave gets time to exit by itself.
            self.control.retired.run_until_cancelled(sleep(context.lease)).await;
        };
        let life = async {
            let service = Arc::new(LocalService {
                pool: self.pool.clone(),
                control: self.control.clone(),
                authorization: format!("Bearer {key}"),
                started: self.started.clone(),
                process,
                streams: streams.clone(),
            });
            let mut accepting = pin!(service.serve(listener));
            let ending = tokio::select! {
                exit = child.wait() => describe_exit(exit?),
                () = silent.cancelled() => "was killed for its silence".into(),
                never = &mut accepting => match never {},
                _ = context.halt.run_until_cancelled(drained) => {
                    group.terminate();
                    drop(timeout(TERM_TIMEOUT, child.wait()).await);
                    "was stopped".into()
                }
            };
            ended.send_replace(Some(ending.clone()));
            drop(group);
            Ok(ending)
        };
        let output = async {
            tokio::join!(
                for_each_line(stdout, log("stdout"), |_| ()),
                for_each_line(stderr, log("stderr"), |_| ())
            )
        };
        let mut life = pin!(life);
        let mut output = pin!(output);
        tokio::select! {
            ending = &mut life => {
                // A process that has escaped the watchdog could keep the pipes open for ever.
                let _ = timeout(TERM_TIMEOUT, output).await;
                ending
            }
            _ = &mut output => life.await,
        }
    }
}

/// Says how a worker's shell has ended. One whose command was killed exits with 128 plus the signal.
fn describe_exit(exit: ExitStatus) -> String {
    match exit.code() {
        Some(code @ 129..160) => {
            format!(
                "{}, which usually means that it was killed by signal {}",
                describe(exit),
                code - 128
            )
        }
        _ => describe(exit),
    }
}
