//! A turn's process group: starting it, reading it, and leaving nothing of it behind.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use rustix::io::Errno;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStdout};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::reply_channel::{ReplyWriter, Started};
use crate::agents::process_group::{ProcessGroup, TERM_TIMEOUT, describe};
use crate::agents::process_log::for_each_line;
use crate::basics::backoff::Backoff;
use crate::{Allowance, BoxError, Incoming, Outcome, TaskHandle};

const READ_BYTES: usize = 64 << 10;

/// Output that is held is charged once it passes this size.
const UNCHARGED_BYTES: usize = 4 * READ_BYTES;

/// How many copies of that output exist at most, once it is handed over as one event.
pub(super) const COPIES: usize = 4;

/// A service manager may send TERM to a program just before the server. So after a failure the server's
/// own signal is awaited: for the first of these if TERM ended the program, and otherwise for the second.
const SIGNAL_WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(100)];

/// How long the rest of a failed program's stderr is awaited, if a descendant keeps it open.
const STDERR_WAIT: Duration = Duration::from_secs(1);

/// A shell whose command was killed exits with 128 plus the signal.
const SIGNAL_STATUSES: RangeInclusive<i32> = 129..=159;

/// Why a program's turn did not succeed.
pub(super) enum Failure {
    Own(String),
    /// A signal has ended the program, as when memory runs out.
    Killed(String),
    /// The program failed while the server was being stopped, and so perhaps by the same signal.
    CutShort(String),
}

impl Failure {
    pub(super) fn end(self, task: TaskHandle) -> Outcome {
        match self {
            Self::Own(reason) | Self::Killed(reason) => task.fail(reason),
            Self::CutShort(reason) => task.cut_short(reason),
        }
    }
}

pub(super) struct Process {
    group: ProcessGroup,
    child: Child,
    /// This is `None` once the output has ended.
    stdout: Option<ChildStdout>,
    /// What has been read of stdout and not yet used.
    pub(super) output: BytesMut,
    allowance: Allowance,
    /// The output has grown large since its buffer was last replaced.
    is_charged: bool,
    /// When the group gets SIGKILL. It is set once the group has been sent SIGTERM.
    kill_at: Option<Instant>,
    server_stopping: Shared<BoxFuture<'static, ()>>,
    stderr_ended: CancellationToken,
    _stderr: AbortOnDropHandle<()>,
    _stdin: AbortOnDropHandle<()>,
}

impl Process {
    /// Starts the program, and returns the way to its descriptor 3 if it `takes_replies`.
    ///
    /// If file descriptors or processes have run out, this waits for them until
    /// the turn is stopped.
    pub(super) async fn spawn(
        command: &str,
        turn: &Incoming,
        input: Vec<u8>,
        takes_replies: bool,
    ) -> Result<(Self, Option<ReplyWriter>), BoxError> {
        let mut backoff = None;
        let Started { group, mut child, stderr, replies } = loop {
            let ids = [("A2A_TASK_ID", turn.task_id()), ("A2A_CONTEXT_ID", turn.context_id())];
            let variables = ids.into_iter().chain(turn.trace_headers());
            let variables = variables.map(|(name, value)| (name.to_uppercase(), value));
            let started = match takes_replies {
                true => Started::with_replies(command, variables),
                false => Started::without_replies(command, variables),
            };
            let cause = match started {
                Err(cause) if is_shortage(&cause) => cause,
                spawned => break spawned?,
            };
            let backoff = backoff.get_or_insert_with(|| {
                tracing::warn!(%cause, "cannot start the program yet; waiting");
                Backoff::new(Duration::from_millis(25), Duration::from_secs(1))
            });
            tokio::select! {
                biased;
                stopped = turn.stopped() => return Err(stopped.into()),
                () = backoff.wait() => {}
            }
        };
        let mut stdin = child.stdin.take().ok_or("the program has no pipes")?;
        // A program need not read its input.
        let feed = async move { drop(stdin.write_all(&input).await) };
        let log = |line: &str| tracing::info!(line, "the program wrote to stderr");
        let stderr_ended = CancellationToken::new();
        let mut diagnostics = turn.diagnostics();
        let log = for_each_line(stderr, log, move |bytes| drop(diagnostics.write_all(bytes)));
        let ended = stderr_ended.clone();
        let log = async move {
            log.await;
            ended.cancel();
        };
        let process = Self {
            group,
            stdout: child.stdout.take(),
            child,
            output: BytesMut::new(),
            allowance: turn.allowance(),
            is_charged: false,
            kill_at: None,
            server_stopping: turn.server_stopping().boxed().shared(),
            stderr_ended,
            _stderr: AbortOnDropHandle::new(tokio::spawn(log.in_current_span())),
            _stdin: AbortOnDropHandle::new(tokio::spawn(feed)),
        };
        Ok((process, replies))
    }

    /// Reads more of stdout into `output`, and returns false at its end. Once the program has
    /// exited, processes that it left running cannot keep the output open. It is safe to cancel.
    /// A caller that lets the output grow must [charge](Self::charge) it between reads.
    pub(super) async fn read(&mut self) -> io::Result<bool> {
        self.output.reserve(READ_BYTES);
        while let Some(stdout) = &mut self.stdout {
            // The exit is checked first, so that constant output from child processes cannot hide
            // it.
            tokio::select! {
                biased;
                exit = self.child.wait(), if self.kill_at.is_none() => {
                    self.note_exit(exit?);
                    self.terminate();
                }
                read = stdout.read_buf(&mut self.output) => match read? {
                    0 => self.stdout = None,
                    _ => {
                        if self.kill_at.is_some_and(|time| time < Instant::now()) {
                            self.group.kill();
                        }
                        return Ok(true);
                    }
                },
                () = sleep_until(self.kill_at.unwrap_or_else(Instant::now)), if self.kill_at.is_some() => self.stdout = None,
            }
        }
        Ok(false)
    }

    /// Waits until the memory budget has room for this many copies of the output.
    pub(super) async fn charge(&mut self, copies: usize) -> io::Result<()> {
        let Some(bytes) = self.bytes_to_charge() else { return Ok(()) };
        self.allowance.resize(copies * bytes).await.map_err(io::Error::other)
    }

    /// As [`charge`](Self::charge), but returns false at once unless there is room to spare.
    pub(super) fn charge_if_spare(&mut self, copies: usize) -> bool {
        self.bytes_to_charge().is_none_or(|bytes| self.allowance.resize_if_spare(copies * bytes))
    }

    /// The size of the output if it is large. Otherwise any earlier charge is given back.
    fn bytes_to_charge(&mut self) -> Option<usize> {
        if self.output.len() > UNCHARGED_BYTES {
            self.is_charged = true;
            return Some(self.output.len());
        }
        if self.is_charged {
            // What is left would otherwise keep the whole of the large buffer.
            self.output = BytesMut::from(&*self.output);
            self.is_charged = false;
            self.allowance.release();
        }
        None
    }

    /// Waits for the program to exit, and says why it did not succeed, unless it did.
    pub(super) async fn failure(&mut self) -> io::Result<Option<Failure>> {
        let exit = self.child.wait().await?;
        self.note_exit(exit);
        if exit.success() {
            return Ok(None);
        }
        let term = Signal::TERM.as_raw();
        let by_term = exit.signal() == Some(term) || exit.code() == Some(128 + term);
        let wait = if by_term { SIGNAL_WAITS[0] } else { SIGNAL_WAITS[1] };
        let ending = describe(exit);
        let stopping = self.server_stopping.clone();
        if timeout(wait, stopping).await.is_ok() {
            let reason = format!("The program {ending} while the server was stopping.");
            tracing::warn!(reason, "the program was cut short");
            return Ok(Some(Failure::CutShort(reason)));
        }
        // The end of stderr is stored as the failure's cause.
        let _ = timeout(STDERR_WAIT, self.stderr_ended.cancelled()).await;
        let reason = format!("The program {ending}.");
        tracing::warn!(reason, "the program failed");
        let by_signal = exit.code().is_none_or(|code| SIGNAL_STATUSES.contains(&code));
        Ok(Some(if by_signal { Failure::Killed(reason) } else { Failure::Own(reason) }))
    }

    /// A program that succeeds by itself may leave a daemon behind, in a group of its own.
    fn note_exit(&mut self, exit: ExitStatus) {
        if exit.success() && self.kill_at.is_none() {
            self.group.limit_to_own_group();
        }
    }

    /// Sends the group SIGTERM, and then SIGKILL if anything is left after [`TERM_TIMEOUT`].
    pub(super) async fn stop(mut self) {
        let deadline = self.terminate();
        self.output.clear();
        let ended = async {
            while let Ok(true) = self.read().await {
                self.output.clear();
            }
            drop(tokio::join!(self.child.wait(), self.stderr_ended.cancelled()));
        };
        // Whether or not this times out, dropping `self` kills what is left.
        let _ = timeout_at(deadline, ended).await;
    }

    fn terminate(&mut self) -> Instant {
        if self.kill_at.is_none() {
            self.group.terminate();
        }
        *self.kill_at.get_or_insert(Instant::now() + TERM_TIMEOUT)
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN))
}
