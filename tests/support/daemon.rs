//! The real binary, as a process of its own.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{Binding, Client, eventually, within};

/// How to run `a2ad`. Its working folder, and so its default store, lasts across restarts.
#[derive(Clone)]
pub struct Setup {
    pub dir: Arc<TempDir>,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Setup {
    pub fn new(args: &[&str]) -> Self {
        let dir = Arc::new(TempDir::new().unwrap());
        Self { dir, args: Vec::new(), env: Vec::new() }.args(args)
    }

    /// A later flag replaces an earlier one of the same name.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(ToString::to_string));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn store(&self) -> String {
        let given = self.args.windows(2).rfind(|pair| pair[0] == "--store");
        given.map_or("sqlite:a2ad.db".into(), |pair| pair[1].clone())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, subcommand: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_a2ad"));
        command.args(subcommand).args(&self.args).current_dir(self.dir.path());
        command
            .env_remove("RUST_LOG")
            .envs(self.env.clone())
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// Runs a subcommand that must fail with one line, and returns the line.
    pub async fn refusal(&self, subcommand: &[&str]) -> String {
        let output = within("a2ad to exit", self.command(subcommand).output()).await.unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && stderr.lines().count() == 1,
            "{}: {stderr}",
            output.status
        );
        stderr.trim_end().into()
    }

    pub async fn start(&self) -> Daemon {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = self.command(&["serve", "--listen", "127.0.0.1:0"]);
        let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = within("a2ad to start", stdout.next_line()).await.unwrap();
        let line = line.unwrap_or_else(|| panic!("a2ad did not start: {}", self.log()));
        let address = line.strip_prefix("a2ad listening on ").unwrap().parse().unwrap();
        let mut admin = None;
        while admin.is_none() && self.args.iter().any(|arg| arg == "--admin-listen") {
            let line = within("the greeting", stdout.next_line()).await.unwrap().unwrap();
            let url = line.strip_prefix("console: ").and_then(|url| url.split('/').nth(2));
            admin = url.map(|address| address.parse().unwrap());
        }
        Daemon { address, admin, setup: self.clone(), child }
    }

    /// What all its runs have logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }
}

/// Killed on drop.
pub struct Daemon {
    pub address: SocketAddr,
    pub admin: Option<SocketAddr>,
    pub setup: Setup,
    child: Child,
}

impl Daemon {
    pub async fn start(args: &[&str]) -> Self {
        Setup::new(args).start().await
    }

    pub fn client(&self) -> Client {
        self.over(Binding::Grpc)
    }

    pub fn over(&self, binding: Binding) -> Client {
        Client::new(self.address, binding)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap().try_into().unwrap()).unwrap()
    }

    /// The most memory that the server has had resident, in MiB.
    #[cfg(target_os = "linux")]
    pub fn peak_mib(&self) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.pid().as_raw_nonzero()))
                .unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub async fn exit(mut self) -> ExitStatus {
        within("a2ad to exit", self.child.wait()).await.unwrap()
    }

    /// `kill -9`.
    pub async fn kill(self) -> Setup {
        let setup = self.setup.clone();
        self.signal(Signal::KILL);
        self.exit().await;
        setup
    }

    /// `kill -9`, and a new server on the same store and another port.
    pub async fn crash_and_restart(self) -> Self {
        self.kill().await.start().await
    }

    /// Waits for a line of the log that holds `text`, and returns it.
    pub async fn logged(&self, text: &str) -> String {
        eventually(text, async || {
            self.setup.log().lines().find(|line| line.contains(text)).map(Into::into)
        })
        .await
    }
}

/// Builds the library that, when preloaded, kills `a2ad` at the write that `KILL_AT_WRITE` numbers.
pub fn kill_at_write_library() -> tempfile::TempPath {
    let library = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/kill_at_write.c");
    let mut cc = std::process::Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).status().unwrap().success()
    );
    library
}
