//! Connection URLs, and the schema that a replica finds or makes.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use url::Url;

use super::database::variable;
use super::*;

pub const SERVE: [&str; 3] = ["serve", "--listen", "127.0.0.1:0"];

pub async fn serves(setup: Setup) -> Daemon {
    let server = setup.start().await;
    assert_eq!(output(&server.client().run("hi").await), "hi");
    server
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn replicas_that_start_together_make_the_schema_once() {
    for pooled in [false, true] {
        let database = Database::new().await;
        let url = if pooled { database.pooled() } else { database.url.clone() };
        let setup = replica(&url, &[]);
        // All four find the database empty, and then wait for the lock.
        let blocker = "SELECT pg_advisory_lock(x'61326164'::bigint);
            DO $$ BEGIN FOR tries IN 1..3000 LOOP
                IF (SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database
                    WHERE locktype = 'advisory' AND NOT granted AND datname = current_database()) = 4
                THEN RETURN; END IF;
                PERFORM pg_sleep(0.01);
            END LOOP; RAISE 'the replicas never lined up'; END $$";
        let starting = async {
            let held = "count(*) = 1 FROM pg_locks JOIN pg_database d ON d.oid = database
                        WHERE locktype = 'advisory' AND datname = current_database()";
            database.until(held).await;
            several::<4>(&setup).await
        };
        let (_, servers) = tokio::join!(database.sql(blocker), starting);
        let task = servers[0].client().run("hi").await;
        assert_eq!(servers[3].client().get(&task.id).await.unwrap(), task);
        assert_eq!(database.sql("SELECT version FROM a2ad_format").await, ["3"]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_newer_schema_is_refused_untouched() {
    let database = Database::new().await;
    database.sql("CREATE TABLE a2ad_format AS SELECT 99 AS version").await;
    let refusal = replica(&database.url, &[]).refusal(&SERVE).await;
    assert!(refusal.contains("format 99") && refusal.contains("upgrade a2ad"), "{refusal}");
    let tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'";
    assert_eq!(database.sql(tables).await, ["a2ad_format"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn an_encoding_that_cannot_hold_every_id_is_refused() {
    let database = Database::with("TEMPLATE template0 ENCODING LATIN1").await;
    let refusal = replica(&database.url, &[]).refusal(&SERVE).await;
    assert!(refusal.contains("LATIN1") && refusal.contains("UTF8"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn each_sslmode_checks_as_much_as_libpq_does() {
    let database = Database::new().await;
    let stranger = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap().cert.pem();
    let authority = std::fs::read(variable("A2AD_TEST_POSTGRES_CA")).unwrap();
    let files =
        replica("", &[]).file("ca.pem", authority).file("other.pem", stranger).env("HOME", ".");
    // The server's certificate names only localhost.
    for (case, (host, settings, expected)) in [
        ("127.0.0.1", "sslmode=disable", Ok("f")),
        ("127.0.0.1", "connect_timeout=5", Ok("t")),
        ("127.0.0.1", "sslmode=require", Ok("t")),
        ("127.0.0.1", "sslmode=disable&sslcert=missing.pem", Ok("f")),
        ("", "ssl=true&hostaddr=127.0.0.1", Ok("t")),
        ("127.0.0.1", "sslmode=require&sslrootcert=ca.pem", Ok("t")),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=ca.pem", Ok("t")),
        ("localhost", "sslmode=verify-full&sslrootcert=.%2Fca.pem", Ok("t")),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=ca.pem", Err("not valid for name")),
        ("localhost", "sslmode=verify-full&sslrootcert=other.pem", Err("UnknownIssuer")),
        ("localhost", "sslmode=require&sslrootcert=other.pem", Err("UnknownIssuer")),
        ("localhost", "sslrootcert=system", Err("UnknownIssuer")),
        ("localhost", "sslmode=verify-full&sslrootcert=missing.pem", Err("missing.pem")),
        ("localhost", "sslmode=verify-ca", Err("sslrootcert")),
        ("localhost", "sslmode=require&sslrootcert=system", Err("verify-full")),
        ("localhost", "sslmode=strict", Err("verify-full")),
    ]
    .into_iter()
    .enumerate()
    {
        let url = database.url.replace("127.0.0.1", host);
        let url = format!("{url}?{settings}&application_name=case{case}");
        let setup = files.clone().args(&["--store", &url]);
        match expected {
            Ok(encrypted) => {
                let _server = serves(setup).await;
                let sql = format!(
                    "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                     WHERE application_name = 'case{case}'"
                );
                assert_eq!(database.sql(&sql).await, [encrypted], "{settings}");
            }
            Err(cause) => {
                let refusal = setup.refusal(&SERVE).await;
                assert!(refusal.contains(cause), "{settings}: {refusal}");
            }
        }
    }
    let strict = files.env("PGSSLMODE", "verify-full").env("PGSSLROOTCERT", "ca.pem");
    let refusal = strict.args(&["--store", &database.url]).refusal(&SERVE).await;
    assert!(refusal.contains("not valid for name"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_password_is_read_wherever_libpq_takes_it_and_is_never_logged() {
    let database = Database::new().await;
    let (name, port) = (&database.name, Url::parse(&database.url).unwrap().port().unwrap());
    // An ordinary role, with a schema of its own.
    let role = format!(
        "CREATE ROLE {name} LOGIN PASSWORD 'hush?@hush'; CREATE SCHEMA AUTHORIZATION {name}"
    );
    database.sql(&role).await;
    let place = format!("127.0.0.1:{port}/{name}");
    let traced = |url: &str| replica(url, &[]).env("RUST_LOG", "trace");
    let passwords = format!("# comment\n*:1:*:*:wrong\n127.0.0.1:{port}:*:{name}:hush\\?@hush\n");
    let from_file = traced(&format!("postgres://{name}@{place}")).file(".pgpass", passwords);
    let from_file = from_file.env("HOME", ".");
    let set_mode = |mode| {
        std::fs::set_permissions(from_file.path(".pgpass"), PermissionsExt::from_mode(mode))
            .unwrap();
    };
    set_mode(0o644);
    let refused = within("a2ad to exit", from_file.command(&SERVE).output()).await.unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("0600"));
    set_mode(0o600);
    for setup in [
        from_file,
        traced(&format!("postgres://{name}:hush?%40hush@{place}?sslmode=allow")),
        traced(&format!("postgresql://{place}?user={name}&password=hush%3F@hush")),
        traced(&format!("postgres:///?host=127.0.0.1&port={port}&user={name}&password=hush?@hush")),
        traced(&format!("postgres://{name}@{place}")).env("PGPASSWORD", "hush?@hush"),
    ] {
        let log = serves(setup).await.setup.log();
        assert!(log.contains("DEBUG") && !log.contains("hush"));
    }
    for url in [
        format!("postgres://{name}:hush@{place}"),
        format!("postgres://{name}:hush@{place}_missing"),
        format!("postgres://{name}:hush@{place}?unknown=hush"),
        format!("postgres://{name}:a@hush@{place}"),
        format!("postgres://{name}:a/hush@{place}"),
        format!("postgres:{name}:hush@{place}"),
        format!("host=127.0.0.1 port={port} password=hush"),
    ] {
        let refusal = replica(&url, &[]).refusal(&SERVE).await;
        assert!(!refusal.contains("hush"), "{refusal}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_search_path_chooses_the_store_and_variables_move_only_a_bare_url() {
    let database = Database::new().await;
    let url = Url::parse(&database.url).unwrap();
    database.sql(r#"CREATE SCHEMA one; CREATE SCHEMA "Two""#).await;
    let with_variables = |store: &str| {
        replica(store, &[])
            .env("PGHOST", "127.0.0.1")
            .env("PGPORT", &url.port().unwrap().to_string())
            .env("PGUSER", url.username())
            .env("PGPASSWORD", url.password().unwrap())
            .env("PGDATABASE", &database.name)
            .env("PGOPTIONS", r#"-c search_path="Two""#)
    };
    serves(with_variables(&format!("{url}?options=-c%20search_path%3Done"))).await;
    serves(with_variables("postgres://")).await;
    serves(with_variables(&database.url)).await;
    for schema in ["one", r#""Two""#, "public"] {
        assert_eq!(database.sql(&format!("SELECT count(*) FROM {schema}.a2ad_tasks")).await, ["1"]);
    }
    let missing = replica(&format!("{url}?options=-csearch_path%3Dmissing"), &[]);
    let refusal = missing.refusal(&SERVE).await;
    assert!(refusal.contains("search_path names no schema"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_url_of_a_hosted_provider_works_and_so_does_a_list_of_hosts() {
    let database = Database::new().await;
    let (url, name) = (&database.url, &database.name);
    let port = Url::parse(url).unwrap().port().unwrap();
    database.sql(&format!("CREATE ROLE {name} SUPERUSER LOGIN PASSWORD 'p'")).await;
    for settings in [
        format!("user={name}&password=p&sslmode=require&channel_binding=require"),
        "sslmode=require&supa=base-pooler.x&pgbouncer=true".into(),
        "gssencmode=disable&keepalives_count=3&client_encoding=utf8".into(),
        format!("host=/missing,127.0.0.1&port=1,{port}&target_session_attrs=primary"),
    ] {
        serves(replica(&format!("{url}?{settings}"), &[])).await;
    }
}

#[tokio::test]
async fn a_parameter_that_cannot_be_honoured_is_refused_with_advice() {
    for (settings, advice) in [
        ("gssencmode=require", "no GSSAPI"),
        ("require_auth=scram-sha-256", "channel_binding=require"),
        ("service=main", "settings in the URL"),
        ("schema=one", "options=-csearch_path"),
        ("sslmdoe=require", "\"sslmdoe\" is not supported"),
        ("target_session_attrs=standby", "a2ad writes"),
        ("ssl_max_protocol_version=TLSv1.1", "TLSv1.2"),
        ("port=1,2", "one for each host"),
        ("host=/a&host=/b", "host=A,B"),
    ] {
        let url = format!("postgres://%2Fmissing/db?{settings}");
        let refusal = replica(&url, &[]).refusal(&SERVE).await;
        assert!(refusal.contains(advice), "{refusal}");
    }
}

#[tokio::test]
async fn a_variable_that_cannot_be_honoured_is_refused_unless_the_url_clears_it() {
    for (variable, value, parameter) in [
        ("PGGSSENCMODE", "require", "gssencmode"),
        ("PGREQUIREAUTH", "scram-sha-256", "require_auth"),
        ("PGREQUIREPEER", "postgres", "requirepeer"),
        ("PGSSLCRLDIR", "lists", "sslcrldir"),
        ("PGSERVICE", "main", "service"),
    ] {
        let setup = replica("postgres://%2Fmissing/db", &[]).env(variable, value);
        assert_has(&setup.refusal(&SERVE).await, variable);
        let cleared = setup.args(&["--store", &format!("postgres://%2Fmissing/db?{parameter}=")]);
        let refusal = cleared.refusal(&SERVE).await;
        assert!(!refusal.contains("not supported"), "{refusal}");
    }
}

#[tokio::test]
async fn pgrequiressl_refuses_a_server_without_tls() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://a2ad@{}/db", listener.local_addr().unwrap());
    let setup = replica(&url, &[]).env("PGREQUIRESSL", "1");
    let decline_tls = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.read_exact(&mut [0; 8]).await.unwrap();
        socket.write_all(b"N").await.unwrap();
        socket
    };
    assert_has(&tokio::join!(setup.refusal(&SERVE), decline_tls).0, "does not support TLS");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_database_that_is_slow_to_wake_is_waited_for() {
    let database = Database::new().await;
    let start = async |query: Option<&str>| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = Url::parse(&database.url).unwrap();
        let port = url.port().unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        url.set_query(query);
        let relay = async {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                // The wait is longer than a statement may take.
                if connections.is_empty() {
                    tokio::time::sleep(Duration::from_secs(7)).await;
                }
                let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                connections.spawn(async move { copy_bidirectional(&mut near, &mut far).await });
            }
        };
        tokio::select! {
            _ = serves(replica(url.as_str(), &[])) => {}
            () = relay => panic!("the relay has stopped"),
        }
    };
    tokio::join!(start(Some("connect_timeout=30")), start(None));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_database_that_publishes_all_its_tables_is_set_up_or_upgraded() {
    let format_1 = format!("DO $old$ BEGIN {} END $old$", super::upgrade::FORMAT_1);
    for before in ["", &format_1] {
        let database = Database::new().await;
        database.sql(&format!("{before}; CREATE PUBLICATION everything FOR ALL TABLES")).await;
        serves(replica(&database.url, &[])).await;
        let without_identity = "SELECT relname FROM pg_class c
            WHERE relname LIKE 'a2ad%' AND relkind = 'r' AND relreplident <> 'f'
              AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)";
        assert_eq!(database.sql(without_identity).await, [""; 0]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_role_that_may_not_read_pg_stat_activity_serves_and_keeps_its_lease() {
    let database = Database::new().await;
    let name = &database.name;
    let role = format!(
        "CREATE ROLE {name} LOGIN PASSWORD 'p'; GRANT CREATE ON SCHEMA public TO {name};
         REVOKE SELECT ON pg_stat_activity FROM PUBLIC"
    );
    database.sql(&role).await;
    let url = format!("{}?user={name}&password=p", database.url);
    let server = serves(replica(&url, &["--lease", "10s"])).await;
    server.logged("may not read pg_stat_activity").await;
    database
        .sql(
            "UPDATE a2ad_replicas SET expires = now(); INSERT INTO a2ad_replicas VALUES (1, now(), 3)",
        )
        .await;
    database.until("bool_and(expires > now() AND format = 3) FROM a2ad_replicas").await;
}
