//! The server processes, and a way to them with no stickiness.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::transport::Channel;

use crate::conversations::CHAT;
use crate::failover;
use crate::link::Link;
use crate::pair::Pair;
use crate::postgres::Postgres;
use crate::run::setting;
use crate::support::{BINDINGS, Client, eventually, http, within};
use crate::trees::Journal;
use crate::trees::plan::DEMO;
use crate::workers::{self, Health};

pub const LEASE: Duration = Duration::from_secs(1);
pub const SEQUENCE: &str = "urn:a2ad:extension:sequence:v1";

/// What every run needs to reach its servers, and to be reached by their webhooks.
const FLAGS: &str = "--listen 127.0.0.1:0 --push-allow 127.0.0.1";

/// The drain is shorter than the longest tasks, so that it hands some over.
const RERUN_FLAGS: &str = "--max-attempts 1000 --drain 300ms";

/// Workers may call themselves, and the demo agent beside them.
const TREES_CONFIG: &str = r#"
allow-worker = ["anonymous"]
calls = ["", "demo"]
agents.demo = { demo = true, max-attempts = 1000 }
agents.chat = { allow-worker = ["anonymous"], max-attempts = 1000 }
"#;

const DEFAULTS_CONFIG: &str = r#"
allow-worker = ["anonymous"]
agents.chat = { allow-worker = ["anonymous"] }
"#;

/// The runs are parallel, so that a tick that is taken twice is not skipped for its twin's sake.
const SCHEDULE_CONFIG: &str = r#"
agents.clock = { demo = true }
schedules.second = { agent = "clock", every = "1s", overlap = "parallel", message = "echo tick" }
"#;

/// What the servers run, and with which settings.
#[derive(Clone, Copy, PartialEq)]
pub enum Agent {
    /// The demo agent, with reruns on.
    Demo,
    /// Workers that also play parents, with reruns on.
    Workers,
    /// Workers under the default settings, where a turn that is cut short fails unless it has begun a step.
    Defaults,
}

impl Agent {
    pub fn has_workers(self) -> bool {
        self != Self::Demo
    }

    pub fn reruns(self) -> bool {
        self != Self::Defaults
    }

    fn config(self) -> String {
        match self {
            Self::Demo => String::new(),
            Self::Workers => [TREES_CONFIG, SCHEDULE_CONFIG].concat(),
            Self::Defaults => [DEFAULTS_CONFIG, SCHEDULE_CONFIG].concat(),
        }
    }
}

pub struct Cluster {
    pub agent: Agent,
    pub replicas: Vec<Replica>,
    pub journal: Arc<Journal>,
    /// The database, if it has a standby.
    pub pair: Option<Pair>,
}

pub struct Replica {
    /// `None` on SQLite, and with a standby, where each node has the links to it.
    pub link: Option<Link>,
    /// The health of its two workers, each of which serves two agents. It has none if the server runs the demo agent.
    pub workers: Vec<watch::Sender<Health>>,
    /// The name under which it serves the demo agent.
    pub demo: &'static str,
    agent: Agent,
    /// Where its workers connect.
    channel: watch::Sender<Option<Channel>>,
    _working: JoinSet<()>,
    store: String,
    lease: Duration,
    dir: TempDir,
    process: Mutex<Option<Process>>,
}

struct Process {
    child: Child,
    base: String,
    /// One for each binding.
    clients: [Client; 3],
}

impl Cluster {
    pub async fn on_sqlite(agent: Agent) -> Self {
        Self::start(agent, vec![("sqlite:a2ad.db".into(), None)], LEASE).await
    }

    pub async fn on_postgres(agent: Agent) -> Self {
        let postgres = Postgres::create().await;
        let links = join_all([(); 3].map(|()| Link::start(postgres.address()))).await;
        let stores = links.into_iter().map(|link| (postgres.url_through(link.address), Some(link)));
        Self::start(agent, stores.collect(), LEASE).await
    }

    pub async fn with_standby(agent: Agent, replicas: usize) -> Self {
        let pair = Pair::start(replicas).await;
        let stores = (0..replicas).map(|index| (pair.url(index), None)).collect();
        let cluster = Self::start(agent, stores, failover::LEASE).await;
        Self { pair: Some(pair), ..cluster }
    }

    async fn start(agent: Agent, stores: Vec<(String, Option<Link>)>, lease: Duration) -> Self {
        let journal = Arc::<Journal>::default();
        let replica = |(index, (store, link))| {
            // The third replica has no workers, so its turns must run on the others.
            let count = if agent.has_workers() && index < 2 { 2 } else { 0 };
            let workers = Vec::from_iter((0..count).map(|_| watch::Sender::new(Health::Alive)));
            let channel = watch::Sender::new(None);
            let _working = workers
                .iter()
                .flat_map(|health| ["", CHAT].map(|name| (name, health.subscribe())))
                .map(|(name, health)| {
                    workers::run(name, channel.subscribe(), health, journal.clone())
                })
                .collect();
            let (dir, process) = (TempDir::new().unwrap(), Mutex::default());
            let demo = if agent == Agent::Workers { DEMO } else { "" };
            fs::write(dir.path().join("a2ad.toml"), agent.config()).unwrap();
            Replica { link, workers, demo, agent, channel, _working, store, lease, dir, process }
        };
        let replicas: Vec<_> = stores.into_iter().enumerate().map(replica).collect();
        join_all(replicas.iter().map(Replica::start)).await;
        Self { agent, replicas, journal, pair: None }
    }

    pub fn is_shared(&self) -> bool {
        self.replicas.len() > 1
    }

    /// What all processes have logged.
    pub fn log(&self) -> String {
        let read = |replica: &Replica| fs::read(replica.path("log")).unwrap();
        self.replicas.iter().map(|it| String::from_utf8_lossy(&read(it)).into_owned()).collect()
    }
}

impl Replica {
    /// `None` while there is no process, since another program may get its port.
    pub fn client(&self, binding: usize) -> Option<Client> {
        Some(self.process.lock().as_ref()?.clients[binding].clone())
    }

    pub async fn is_ready(&self) -> bool {
        let url = format!("{}/readyz", self.process.lock().as_ref().unwrap().base);
        http().get(url).send().await.unwrap().status().is_success()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Keeps trying, as a supervisor would, because a server does not start without its database.
    pub async fn start(&self) {
        eventually("a2ad to start", async || self.try_start().await.then_some(())).await;
    }

    pub async fn try_start(&self) -> bool {
        let Some(process) = self.spawn().await else { return false };
        self.channel.send_replace(Some(process.clients[0].channel()));
        *self.process.lock() = Some(process);
        true
    }

    async fn spawn(&self) -> Option<Process> {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let binary: PathBuf = setting("FAULTS_BINARY", env!("CARGO_BIN_EXE_a2ad").into());
        let mut child = Command::new(fs::canonicalize(binary).unwrap())
            .args(["serve", "--store", &self.store, "--lease", &format!("{:?}", self.lease)])
            .args(FLAGS.split_whitespace())
            .args(RERUN_FLAGS.split_whitespace().filter(|_| self.agent.reruns()))
            .arg("--config=a2ad.toml")
            .current_dir(self.dir.path())
            .env_remove("RUST_LOG")
            .stdout(Stdio::piped())
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take()?).lines().next_line().await.unwrap()?;
        let address = line.strip_prefix("a2ad listening on ").unwrap();
        let base = format!("http://{address}");
        let channel = tonic::transport::Endpoint::new(base.clone()).unwrap().connect_lazy();
        // It keeps its connections, or a long run would use up the ports.
        let kept = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let clients = BINDINGS.map(|binding| {
            Client::from_parts(base.clone(), binding, channel.clone(), kept.clone())
                .header("a2a-extensions", SEQUENCE)
        });
        Some(Process { child, base, clients })
    }

    fn pid(&self) -> Pid {
        let id = self.process.lock().as_ref().and_then(|process| process.child.id());
        Pid::from_raw(id.unwrap().try_into().unwrap()).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub async fn kill(&self) {
        self.signal(Signal::KILL);
        let status = self.exit().await;
        assert_eq!(status.code(), None, "a2ad had exited by itself");
    }

    pub async fn drain(&self) {
        self.signal(Signal::TERM);
        // Clients go on calling while it drains.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let status = self.exit().await;
        assert!(status.success(), "a drain ended with {status}");
    }

    async fn exit(&self) -> std::process::ExitStatus {
        self.channel.send_replace(None);
        let mut child = self.process.lock().take().unwrap().child;
        within("a2ad to exit", child.wait()).await.unwrap()
    }

    /// Makes writes fail beyond this offset of any file, the log included.
    pub fn limit_files(&self, bytes: Option<u64>) {
        let maximum = getrlimit(Resource::Fsize).maximum;
        let limit = Rlimit { current: bytes.or(maximum), maximum };
        prlimit(Some(self.pid()), Resource::Fsize, limit).unwrap();
    }
}
