//! The command: its greeting, its refusals, its help and its other subcommands.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::config::configured;
use crate::snapshots::assert_snapshot;
use crate::support::*;

/// What a subcommand that must succeed prints.
pub async fn printed(setup: &Setup, arguments: &[&str]) -> String {
    let output = within("a2ad to exit", setup.command(arguments).output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The long flags of `serve`, each with whether it takes a value.
async fn flags() -> Vec<(String, bool)> {
    let help = printed(&Setup::new(&[]), &["serve", "--help"]).await;
    let flag = |line: &str| {
        let mut words = line.strip_prefix("      --")?.split(' ');
        Some((words.next()?.to_owned(), words.next().is_some_and(|word| word.starts_with('<'))))
    };
    let flags: Vec<_> = help.lines().filter_map(flag).collect();
    assert!(flags.contains(&("listen".into(), true)) && flags.contains(&("dedupe".into(), false)));
    flags
}

#[tokio::test]
async fn the_greeting_says_where_it_listens_where_tasks_are_and_what_to_try() {
    let setup = Setup::new(&["--listen", "0", "--exec", "wc -w"]);
    let mut server = setup.command(&["serve"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut after = async |start: &str| {
        let line = within(start, lines.next_line()).await.unwrap().unwrap();
        line.strip_prefix(start).unwrap_or_else(|| panic!("{line}")).to_owned()
    };
    let port = after("a2ad listening on 127.0.0.1:").await;
    let store = after("tasks are kept in sqlite:").await;
    assert_eq!(Path::new(&store), setup.path("a2ad.db").canonicalize().unwrap());

    let url = format!("http://127.0.0.1:{port}/message:send");
    let body = after(&format!("try: curl {url} -H 'Content-Type: application/json' -d ")).await;
    let answer = http().post(url).body(body.trim_matches('\'').to_owned()).send().await.unwrap();
    assert!(answer.text().await.unwrap().contains(r#"3\n"}"#));
}

#[tokio::test]
async fn a_taken_port_or_store_gets_one_line_and_the_first_server_goes_on() {
    let server = Daemon::start(&[]).await;
    let (taken, elsewhere) = (server.address.to_string(), Setup::new(&["--listen", "0"]));
    let line = Setup::new(&["--listen", &taken]).refusal(&["serve"]).await;
    assert!(line.starts_with(&format!("a2ad: cannot listen on {taken}: ")), "{line}");
    let line = elsewhere.refusal(&["serve", "--metrics-listen", &taken]).await;
    assert!(line.starts_with(&format!("a2ad: cannot serve metrics on {taken}: ")), "{line}");
    let line = server.setup.refusal(&["serve", "--listen", "0"]).await;
    assert!(line.ends_with("a2ad.db: another a2ad server is using it"), "{line}");
    server.client().run("hi").await;
}

#[tokio::test]
async fn an_unusable_database_gets_one_line_and_is_left_untouched() {
    let setup = Daemon::start(&[]).await.kill().await.file("text", "a list of errands ".repeat(9));
    for (file, sql) in [("a2ad.db", "PRAGMA user_version = 99"), ("other.db", "CREATE TABLE t (a)")]
    {
        rusqlite::Connection::open(setup.path(file)).unwrap().execute_batch(sql).unwrap();
    }
    for (file, problem) in [
        ("a2ad.db", "it has format 99"),
        ("other.db", "another program's database"),
        ("text", "not a database"),
        (".", "it is a directory"),
        ("missing/a2ad.db", "No such file or directory"),
        ("text/a2ad.db", "Not a directory"),
    ] {
        let (before, store) = (fs::read(setup.path(file)).ok(), format!("sqlite:{file}"));
        let line = setup.refusal(&["serve", "--listen", "0", "--store", &store]).await;
        assert!(line.starts_with("a2ad: cannot open sqlite:") && line.contains(problem), "{line}");
        assert_eq!(fs::read(setup.path(file)).ok(), before, "{file}");
    }
}

#[tokio::test]
async fn settings_that_do_not_fit_get_one_line_before_anything_is_opened() {
    for (flags, problem) in [
        ("--store mysql://me:s3cret@localhost", "a store is sqlite:PATH"),
        ("--store postgres://me:s3cret@localhost:port/db", "bad PostgreSQL URL"),
        ("--exec cat --exec-json cat", "an agent is only one of"),
        ("--output-type image/png", "only for exec"),
        ("--upstream-token-file token", "only for upstream"),
        ("--card missing.json", "cannot read missing.json"),
        ("--concurrency 0", "must be more than 0"),
        ("--caller-rate 0", "caller-rate must be more than 0"),
        ("--dedupe=false --dedupe-window 1h", "dedupe-window has no use with dedupe off"),
        ("--jwt-audience agents", "--jwt-issuer"),
        ("--tls-key key", "--tls-cert"),
        ("--trust-header x-id", "--trust-peer"),
        ("--trust-header x-id --trust-peer 127.0.0.1 --allow-caller bob", "as in key:alice"),
        ("--allow-caller key:alice", "the server has no authentication"),
        ("--allow-origin *", "is not an origin"),
    ] {
        let setup = Setup::new(&Vec::from_iter(flags.split(' ')));
        let line = setup.refusal(&["check"]).await;
        assert!(line.contains(problem) && !line.contains("s3cret"), "{line}");
        assert_eq!(setup.refusal(&["serve", "--listen", "0"]).await, line);
        assert_eq!(fs::read_dir(setup.dir.path()).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn every_flag_is_also_a_variable_and_a_config_key() {
    // Each is given a value that no setting takes, so a refusal shows that it was read.
    for (flag, takes_value) in flags().await {
        let (setup, variable) =
            (Setup::new(&[]), format!("A2AD_{}", flag.to_uppercase().replace('-', "_")));
        let output =
            setup.command(&["check"]).env(&variable, OsStr::from_bytes(b"\xff")).output().await;
        assert!(!output.unwrap().status.success(), "{variable} is ignored");

        let wanted = match takes_value {
            _ if flag == "config" => "is not a setting",
            true => "must be a quoted string",
            false => "must be true or false",
        };
        let line = configured(&format!("{flag} = 1.5")).refusal(&["check"]).await;
        assert!(line.contains(wanted), "{line}");
    }
}

#[tokio::test]
async fn the_manual_has_a_row_for_every_flag_and_no_other() {
    let rows = include_str!("../../docs/configuration.md").lines();
    let mut documented: Vec<_> =
        rows.filter_map(|row| row.strip_prefix("| `--")?.split([' ', '`']).next()).collect();
    let mut flags: Vec<_> = flags().await.into_iter().map(|(name, _)| name).collect();
    documented.sort_unstable();
    flags.sort_unstable();
    assert_eq!(documented, flags);
}

/// Released flags must keep working. `UPDATE_SNAPSHOTS=1` accepts a change.
#[tokio::test]
async fn the_help_of_every_subcommand_matches_its_snapshot() {
    let setup = Setup::new(&[]);
    let mut commands = vec![Vec::<String>::new()];
    while let Some(command) = commands.pop() {
        let words: Vec<_> = command.iter().map(String::as_str).collect();
        let help = printed(&setup, &[&words[..], &["--help"]].concat()).await;
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        for name in names.filter(|name| *name != "help") {
            commands.push([&command[..], &[name.into()]].concat());
        }
        let file = [&["help"], &words[..]].concat().join("-") + ".txt";
        assert_snapshot(&file, &help);
    }
}

#[tokio::test]
async fn proto_writes_the_schema_with_its_imports() {
    let setup = Setup::new(&[]);
    printed(&setup, &["proto", "out/a2a"]).await;
    let schema = fs::read_to_string(setup.path("out/a2a/a2a.proto")).unwrap();
    assert_eq!(schema, include_str!("../../proto/a2a.proto"));
    let imports =
        schema.lines().filter_map(|line| line.strip_prefix("import \"")?.strip_suffix("\";"));
    let ours: Vec<_> = imports.filter(|file| !file.starts_with("google/protobuf/")).collect();
    assert!(!ours.is_empty() && ours.iter().all(|it| setup.path("out/a2a").join(it).is_file()));
    assert!(setup.refusal(&["proto", "out/a2a/a2a.proto"]).await.contains("cannot write to"));
}

#[tokio::test]
async fn completions_cover_the_flags_in_each_shell() {
    for shell in ["bash", "zsh", "fish"] {
        let script = printed(&Setup::new(&[]), &["completions", shell]).await;
        assert!(script.contains("backup") && script.contains("max-attempts"), "{shell}");
    }
}
