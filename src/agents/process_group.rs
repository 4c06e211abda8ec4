//! A shell command whose processes do not outlive the server. `watchdog.sh` finds and signals them.

use std::io::{self, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::time::timeout;
use uuid::Uuid;

/// The time between TERM and KILL.
pub(super) const TERM_TIMEOUT: Duration = Duration::from_secs(2);

/// If the watchdog has not finished its search after this long, only the group is killed.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(20);

/// The variable by which the watchdog knows descendants that have left the group and lost their parent.
const TAG: &str = "A2A_PROCESS_TAG";

/// A command's process group, and the descendants that have left it. Dropping this kills them all.
pub(super) struct ProcessGroup {
    /// The watchdog is not waited for until this is dropped, so that the group's id cannot be reused.
    watchdog: Option<Child>,
    /// The watchdog's stdin. This is `None` once it has been told to kill.
    orders: Option<PipeWriter>,
    is_group_only: bool,
    /// The value of [`TAG`] for this group.
    tag: String,
}

impl ProcessGroup {
    /// Starts `command` with three pipes, and with `variables` in place of the server's own settings.
    pub(super) fn spawn<'a>(
        command: &str,
        variables: impl IntoIterator<Item = (String, &'a str)>,
    ) -> io::Result<(Self, Child)> {
        let mut group = Self::new(Stdio::null())?;
        let child = group.start(command, variables, Stdio::piped())?;
        Ok((group, child))
    }

    /// Starts a group that has only its watchdog, which keeps `held` open and never uses it.
    pub(super) fn new(held: Stdio) -> io::Result<Self> {
        let tag = Uuid::new_v4().simple().to_string();
        let (stdin, orders) = io::pipe()?;
        // The script is passed in the environment, which keeps it out of process listings.
        let watchdog = shell(r#"eval "$SCRIPT""#, 0)
            .args(["a2ad-watchdog", &format!("{TAG}={tag}")])
            .env_clear()
            .env("SCRIPT", include_str!("watchdog.sh"))
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .stdin(stdin)
            .stdout(held)
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { watchdog: Some(watchdog), orders: Some(orders), is_group_only: true, tag })
    }

    /// Where Linux shows what the watchdog holds.
    pub(super) fn held_path(&self) -> Option<String> {
        Some(format!("/proc/{}/fd/1", self.id()?.as_raw_nonzero()))
    }

    /// Starts the group's command, with pipes as its stdin and stdout.
    pub(super) fn start<'a>(
        &mut self,
        command: &str,
        variables: impl IntoIterator<Item = (String, &'a str)>,
        stderr: Stdio,
    ) -> io::Result<Child> {
        let id = self.id().ok_or(io::ErrorKind::NotFound)?;
        let mut shell = shell(command, id.as_raw_nonzero().get());
        for (name, _) in std::env::vars_os() {
            if is_private(&name.to_string_lossy()) {
                shell.env_remove(name);
            }
        }
        shell.envs(variables).env(TAG, &self.tag);
        let child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).spawn()?;
        self.is_group_only = false;
        Ok(child)
    }

    /// From now on only the group itself is signalled, which takes no search of all processes.
    pub(super) fn limit_to_own_group(&mut self) {
        self.is_group_only = true;
    }

    pub(super) fn terminate(&mut self) {
        if !self.tell_watchdog(b"\n") {
            self.signal_group(Signal::TERM);
        }
    }

    pub(super) fn kill(&mut self) {
        // A write that does not end a line only shows whether the watchdog still reads.
        if self.orders.is_some() && !self.tell_watchdog(b" ") {
            self.signal_group(Signal::KILL);
        }
        self.orders = None;
    }

    /// Returns false if the watchdog is not to act, or cannot because the command has killed it.
    fn tell_watchdog(&mut self, order: &[u8]) -> bool {
        if self.is_group_only {
            return false;
        }
        // Whoever has stopped the whole group has stopped the watchdog too.
        let _ = self.id().map(|watchdog| kill_process(watchdog, Signal::CONT));
        self.orders.as_mut().is_some_and(|orders| orders.write_all(order).is_ok())
    }

    fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.watchdog.as_ref()?.id()?.try_into().ok()?)
    }

    fn signal_group(&self, signal: Signal) {
        // The group may be gone already.
        let _ = self.id().map(|group| kill_process_group(group, signal));
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        let group = self.id();
        let watchdog = self.watchdog.take().filter(|_| !self.is_group_only);
        if let (Some(group), Some(mut watchdog), Ok(runtime)) =
            (group, watchdog, Handle::try_current())
        {
            runtime.spawn(async move {
                if timeout(SEARCH_TIMEOUT, watchdog.wait()).await.is_err() {
                    let _ = kill_process_group(group, Signal::KILL);
                }
            });
        }
    }
}

fn shell(script: &str, group: i32) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script]).process_group(group);
    shell
}

/// Whether a variable is hidden from programs: the server's settings, secrets and trace context are.
fn is_private(variable: &str) -> bool {
    variable.starts_with("A2AD_")
        || (variable.starts_with("OTEL_") && variable.ends_with("_HEADERS"))
        || matches!(variable, "PGPASSWORD" | "TRACEPARENT" | "TRACESTATE")
}

/// Says how a process ended, as the rest of a sentence about it.
pub(super) fn describe(exit: ExitStatus) -> String {
    match (exit.code(), exit.signal()) {
        (Some(127), _) => {
            "exited with status 127, which usually means that a command was not found".into()
        }
        (Some(code), _) => format!("exited with status {code}"),
        (None, signal) => format!("was killed by signal {}", signal.unwrap_or_default()),
    }
}
