//! Finds or builds the programs that the chosen workloads run.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::workloads::Workload;
use crate::{Result, postgres};

/// Holds the path of an a2ad binary to measure in place of the one that Cargo built.
const BINARY_VARIABLE: &str = "A2AD_BENCH_BIN";

#[derive(Clone)]
pub(crate) struct Programs {
    pub(crate) a2ad: PathBuf,
    pub(crate) rivals: PathBuf,
    /// The library to preload for slower syncs.
    pub(crate) slow_sync: PathBuf,
    /// The interpreter of a virtual environment that has the official Python SDK.
    pub(crate) python: PathBuf,
    /// The interpreter of one that has DBOS.
    pub(crate) dbos_python: PathBuf,
}

impl Programs {
    pub(crate) fn build(workloads: &[Workload]) -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let benches = root.join("benches");
        let out = Path::new(env!("CARGO_TARGET_TMPDIR"));

        let a2ad = binary(BINARY_VARIABLE)?.unwrap_or_else(|| env!("CARGO_BIN_EXE_a2ad").into());

        let manifest = benches.join("rivals/Cargo.toml");
        if !manifest.exists() {
            return Err("the rivals are not in the published package: use a git checkout".into());
        }
        let target = out.join("rivals");
        if workloads.iter().any(|workload| workload.needs_rust_rivals()) {
            run(Command::new(env!("CARGO"))
                .args(["build", "--release", "--examples", "--locked", "--manifest-path"])
                .arg(manifest)
                .arg("--target-dir")
                .arg(&target))?;
        }
        let need_python = |name: &str, pins: &str| {
            let install = format!("source scripts/tools.sh; need_python {name} {pins}");
            run(Command::new("bash").args(["-ec", &install]).current_dir(root))
        };
        let runs_dbos = workloads.contains(&Workload::Steps)
            || (workloads.contains(&Workload::Workflow) && postgres::server().is_some());
        if runs_dbos || workloads.iter().any(|it| [Workload::Python, Workload::Model].contains(it))
        {
            need_python("sdk", "benches/rivals/requirements-sdk.txt")?;
        }
        if runs_dbos {
            need_python("dbos", "benches/rivals/requirements-dbos.txt")?;
        }

        let slow_sync = out.join("slow_sync.so");
        run(Command::new("cc")
            .args(["-O2", "-shared", "-fPIC", "-o"])
            .arg(&slow_sync)
            .arg(benches.join("compare/slow_sync.c"))
            .arg("-ldl"))?;

        let python = root.join("target/tools/sdk/bin/python");
        let dbos_python = root.join("target/tools/dbos/bin/python");
        Ok(Self {
            a2ad,
            rivals: target.join("release/examples/rivals"),
            slow_sync,
            python,
            dbos_python,
        })
    }
}

/// The binary that this environment variable names, if it is set.
pub(crate) fn binary(variable: &str) -> Result<Option<PathBuf>> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    // Servers start in a folder of their own, where a relative path would not work.
    let path = path.map(std::fs::canonicalize).transpose();
    Ok(path.map_err(|error| format!("{variable}: {error}"))?)
}

fn run(command: &mut Command) -> Result<()> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{command:?} ended with {status}").into()),
        Err(error) => Err(format!("cannot run {command:?}: {error}").into()),
    }
}
