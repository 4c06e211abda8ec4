//! The servers that are compared, and the command that starts each.

use std::path::Path;

use tokio::process::Command;

use crate::programs::Programs;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/rivals");

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    A2ad(Agent, Storage),
    /// The demo agent on SQLite, with a delay added to each sync.
    A2adSlowSync,
    Bare,
    /// DBOS, in the script of this name.
    Dbos(&'static str, Storage),
    Official,
    Protocol(Storage),
    PythonSdk(Storage),
    /// The Python SDK in memory, whose address is that of its card.
    PythonUpstream,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Agent {
    Demo,
    Function,
    Executor,
    Program,
    JsonProgram,
    /// [`Side::PythonUpstream`], which must be started first.
    Upstream,
    /// The workload's own flags name the agents.
    Workflow,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    Memory,
    Sqlite,
    Postgres,
}

impl Side {
    pub(crate) const SQLITE: Self = Self::A2ad(Agent::Demo, Storage::Sqlite);
    pub(crate) const POSTGRES: Self = Self::A2ad(Agent::Demo, Storage::Postgres);

    pub(crate) fn name(self) -> String {
        let (server, detail) = match self {
            Self::A2ad(Agent::Demo, _) => ("a2ad", ""),
            Self::A2ad(Agent::Function, _) => ("a2ad", ", Python function"),
            Self::A2ad(Agent::Executor, _) => ("a2ad", ", the SDK's executor as a worker"),
            Self::A2ad(Agent::Program, _) => ("a2ad", ", --exec cat"),
            Self::A2ad(Agent::JsonProgram, _) => ("a2ad", ", --exec-json in Python"),
            Self::A2ad(Agent::Upstream, _) => ("a2ad", ", the SDK's server as an upstream"),
            Self::A2ad(Agent::Workflow, _) => ("a2ad", ", Python workers"),
            Self::A2adSlowSync => ("a2ad", ", 2 ms more per sync"),
            Self::Bare => return "bare tonic, no store".into(),
            Self::Dbos(..) => ("DBOS", ""),
            Self::Official => ("official Rust SDK", ""),
            Self::Protocol(_) => ("a2a-protocol-server", ""),
            Self::PythonSdk(_) | Self::PythonUpstream => ("official Python SDK", ""),
        };
        let storage = match self.storage() {
            Storage::Memory => "memory",
            Storage::Sqlite => "SQLite",
            Storage::Postgres => "PostgreSQL",
        };
        format!("{server}, {storage}{detail}")
    }

    pub(crate) fn storage(self) -> Storage {
        match self {
            Self::A2ad(_, storage)
            | Self::Dbos(_, storage)
            | Self::Protocol(storage)
            | Self::PythonSdk(storage) => storage,
            Self::A2adSlowSync => Storage::Sqlite,
            Self::Bare | Self::Official | Self::PythonUpstream => Storage::Memory,
        }
    }

    pub(crate) fn is_ours(self) -> bool {
        matches!(self, Self::A2ad(..) | Self::A2adSlowSync)
    }

    /// `place` is the URL of its PostgreSQL database if it has one, and else a path for a file.
    pub(crate) fn command(self, programs: &Programs, place: &str) -> Command {
        let run = |program: &Path, arguments: &[&str]| {
            let mut command = Command::new(program);
            // The targets are for default settings, which the user's environment could change.
            command.args(arguments).env_clear();
            command.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python/src"));
            // The SDK's tracing slows its server even when nothing collects the spans.
            command.env("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false");
            command
        };
        let a2ad = |flags: &[&str]| {
            let store = match self.storage() {
                Storage::Memory => "memory".into(),
                Storage::Sqlite => format!("sqlite:{place}"),
                Storage::Postgres => place.into(),
            };
            let serve = ["serve", "--listen", "127.0.0.1:0", "--drain", "0s", "--store", &store];
            run(&programs.a2ad, &[&serve, flags].concat())
        };
        let python = |name: &str| format!("'{}' '{}'", programs.python.display(), script(name));
        let sdk = |arguments: &[&str]| {
            run(&programs.python, &[&[&*script("executor.py")], arguments].concat())
        };
        match self {
            Self::A2ad(Agent::Demo | Agent::Upstream | Agent::Workflow, _) => a2ad(&[]),
            Self::A2ad(Agent::Function, _) => a2ad(&["--worker", &python("function.py")]),
            Self::A2ad(Agent::Executor, _) => {
                a2ad(&["--worker", &(python("executor.py") + " worker")])
            }
            Self::A2ad(Agent::Program, _) => a2ad(&["--exec", "/bin/cat"]),
            Self::A2ad(Agent::JsonProgram, _) => a2ad(&["--exec-json", &python("program.py")]),
            Self::A2adSlowSync => {
                let mut command = a2ad(&[]);
                command.env("LD_PRELOAD", &programs.slow_sync);
                command
            }
            Self::Bare => run(&programs.rivals, &["bare"]),
            Self::Dbos(name, _) => run(&programs.dbos_python, &[&script(name), "dbos", place]),
            Self::Official => run(&programs.rivals, &["official"]),
            Self::Protocol(Storage::Memory) => run(&programs.rivals, &["protocol"]),
            Self::Protocol(_) => run(&programs.rivals, &["protocol", place]),
            Self::PythonSdk(Storage::Memory) => sdk(&["server"]),
            Self::PythonSdk(Storage::Sqlite) => {
                sdk(&["server", &format!("sqlite+aiosqlite:///{place}")])
            }
            Self::PythonSdk(Storage::Postgres) => {
                let rest = place.split_once(':').map_or(place, |(_, rest)| rest);
                sdk(&["server", &format!("postgresql+asyncpg:{rest}")])
            }
            Self::PythonUpstream => sdk(&["upstream"]),
        }
    }
}

/// The path of one of the benchmark's Python programs.
pub(crate) fn script(name: &str) -> String {
    format!("{SCRIPTS}/{name}")
}
