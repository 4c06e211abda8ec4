//! Flags, environment and config file into a server, and the commands that operate one.

mod address;
mod admin;
mod agent;
mod card;
mod check;
mod client_tls;
mod config;
mod limits;
mod log_fields;
mod otlp;
mod reload;
mod schedules;
mod serve;
mod settings;
mod store;
mod telemetry;
mod values;
mod variables;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use a2ad::BoxError;
use clap::{CommandFactory, Parser, Subcommand};

use config::Config;
use settings::ServerSettings;
use store::StoreChoice;

const PROTO_FILES: [(&str, &str); 6] = [
    ("a2a.proto", include_str!("../../proto/a2a.proto")),
    ("admin.proto", include_str!("../../proto/admin.proto")),
    ("worker.proto", include_str!("../../proto/worker.proto")),
    ("google/api/annotations.proto", include_str!("../../proto/google/api/annotations.proto")),
    (
        "google/api/field_behavior.proto",
        include_str!("../../proto/google/api/field_behavior.proto"),
    ),
    ("google/api/http.proto", include_str!("../../proto/google/api/http.proto")),
];

/// The A2A (Agent2Agent) task server that never loses a task
#[derive(Parser)]
#[command(name = "a2ad", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve agents over gRPC, JSON-RPC and REST
    Serve(Box<ServerSettings>),
    /// Check the settings that `serve` would use, without serving
    Check {
        /// Also read each upstream's card, and say how it would be called
        #[arg(long)]
        connect: bool,
        #[command(flatten)]
        settings: Box<ServerSettings>,
    },
    #[command(flatten)]
    Admin(admin::Command),
    /// Copy a SQLite store consistently, while its server runs
    Backup {
        /// The copy, which must not exist yet
        file: PathBuf,
        #[command(flatten)]
        store: StoreChoice,
    },
    /// Replace a SQLite store with a backup, while its server is stopped. The old store is kept
    Restore {
        /// The backup, which is checked first and left as it is
        file: PathBuf,
        /// Restore it even if some of its tasks are damaged
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        store: StoreChoice,
    },
    /// Read a whole store and report what is damaged, while its servers run
    Verify {
        /// A SQLite file to read in place of the store, such as a backup
        file: Option<PathBuf>,
        #[command(flatten)]
        store: StoreChoice,
    },
    /// Write out the .proto files, for generating clients and workers
    Proto {
        /// Where to put them
        dir: PathBuf,
    },
    /// Print shell completions
    Completions {
        /// The shell to print them for
        shell: clap_complete::Shell,
    },
}

pub(crate) fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "a2ad: {}", error_line(&*error));
    ExitCode::FAILURE
}

/// An error and its causes, on one line.
fn error_line(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string().replace('\n', " ");
    let causes = std::iter::successors(error.source(), |error| error.source());
    for cause in causes.map(|cause| cause.to_string().replace('\n', " ")) {
        // Some errors repeat their source's words.
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

fn run() -> Result<(), BoxError> {
    let arguments = config::command(Cli::command()).get_matches();
    let given = arguments.subcommand().map_or(&arguments, |(_, given)| given);
    match <Cli as clap::FromArgMatches>::from_arg_matches(&arguments)?.command {
        Command::Serve(settings) => serve::run(settings.config.as_deref(), given),
        Command::Check { connect, settings } => {
            check::run(&Config::load(settings.config.as_deref(), Some(given))?, connect)
        }
        Command::Admin(command) => admin::run(command),
        Command::Backup { file, store } => Ok(store.storage()?.backup(file)?),
        Command::Restore { file, force, store } => store::restore(&file, &store.storage()?, force),
        Command::Verify { file: Some(file), .. } => store::verify(&a2ad::Storage::sqlite(file)),
        Command::Verify { store, .. } => store::verify(&store.storage()?),
        Command::Proto { dir } => write_proto(&dir)
            .map_err(|cause| format!("cannot write to {}: {cause}", dir.display()).into()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "a2ad", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

fn write_proto(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir.join("google/api"))?;
    PROTO_FILES.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text))
}
