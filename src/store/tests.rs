//! One suite for every back end, and the records that it is written with.

use uuid::Uuid;

use super::*;
use crate::proto::TaskState::*;
use crate::task::{Phase, Position};

/// Makes a test for each back end of each named function, which takes a [`Site`].
macro_rules! on_each_back_end {
    ($($case:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $case() {
                super::$case(super::Site::sqlite()).await;
            }
        )*}

        #[cfg(feature = "postgres")]
        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
            async fn $case() {
                super::$case(super::Site::postgres().await).await;
            }
        )*}
    };
}

mod checksums;
mod commits;
#[cfg(feature = "postgres")]
mod growth;
mod links;
mod lists;
#[cfg(feature = "postgres")]
mod migrations;
#[cfg(feature = "admin")]
mod operators;
mod ownership;
#[cfg(feature = "admin")]
mod purges;
mod queues;
mod reads;
#[cfg(feature = "postgres")]
mod sharing;
mod steps;
mod sweeps;
#[cfg(feature = "admin")]
mod usage;
mod waits;
mod webhooks;

/// An empty place for a store, which outlives each opening.
struct Site {
    url: String,
    _folder: Option<tempfile::TempDir>,
}

impl Site {
    fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: format!("sqlite:{}/a2ad.db", folder.path().display()), _folder: Some(folder) }
    }

    /// A schema of its own, which is far quicker to make than a database.
    #[cfg(feature = "postgres")]
    async fn postgres() -> Self {
        let server = std::env::var("A2AD_TEST_POSTGRES").expect("A2AD_TEST_POSTGRES is not set");
        let schema = format!("store_{}", Uuid::new_v4().simple());
        let url = format!("{server}?options=-csearch_path%3D{schema}");
        let site = Self { url, _folder: None };
        site.connect().await.batch_execute(&format!("CREATE SCHEMA {schema}")).await.unwrap();
        site
    }

    #[cfg(feature = "postgres")]
    async fn connect(&self) -> tokio_postgres::Client {
        let (client, connection) =
            tokio_postgres::connect(&self.url, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    }

    async fn open(&self) -> Box<dyn Store> {
        self.url.parse::<Storage>().unwrap().open().await.unwrap()
    }

    /// The SQLite file, or one beside it.
    fn file(&self, suffix: &str) -> std::path::PathBuf {
        format!("{}{suffix}", self.url.strip_prefix("sqlite:").unwrap()).into()
    }

    async fn rows_of(&self, table: &str) -> i64 {
        #[cfg(feature = "postgres")]
        if !self.url.starts_with("sqlite:") {
            let sql = format!("SELECT count(*) FROM a2ad_{table}");
            return self.connect().await.query_one(&sql, &[]).await.unwrap().get(0);
        }
        let file = rusqlite::Connection::open(self.file("")).unwrap();
        file.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    }

    /// Changes a table behind the store's back.
    async fn change(&self, table: &str, assignment: &str) {
        #[cfg(feature = "postgres")]
        if !self.url.starts_with("sqlite:") {
            let sql = format!("UPDATE a2ad_{table} SET {assignment}");
            return self.connect().await.batch_execute(&sql).await.unwrap();
        }
        let file = rusqlite::Connection::open(self.file("")).unwrap();
        file.execute_batch(&format!("UPDATE {table} SET {assignment}")).unwrap();
    }
}

fn scope(agent: &str, caller: &str) -> Scope {
    Scope { agent: agent.into(), caller: caller.into() }
}

fn write(head: Head, base: Option<Base>) -> Write {
    let rows =
        vec![Row { seq: head.at.seq, only_chunks: false, body: head.at.seq.to_string().into() }];
    Write { rows, ..Write::of_head(head, base) }
}

/// A new task with one row and no turn.
fn create(state: TaskState, stamp: i64) -> Write {
    static KEYS: super::sqlite::Keys = super::sqlite::Keys::after(0);
    let head = Head {
        id: KEYS.next_id(),
        scope: scope("", "alice"),
        context_id: "talk".into(),
        at: Position { state, stamp, seq: 1, size: 10 },
        attempts: 1,
        turn: None,
        version: Version::random(),
    };
    write(head, None)
}

fn running(owner: ReplicaId) -> Write {
    let turn = StoredTurn::new(Phase::Running, Some(1), Some(owner));
    create(Working, 1).with(|it| it.head.turn = Some(turn))
}

/// A message whose agent has not yet said whether it becomes a task.
fn undecided(owner: ReplicaId) -> Write {
    running(owner).with(|it| it.head.at.state = Unspecified)
}

fn of_agent(write: Write, agent: &str) -> Write {
    write.with(|it| it.head.scope.agent = agent.into())
}

/// Asks for this many of the default agent's turns, and for nothing else.
fn slots(slots: i64) -> Demand {
    Demand { agents: vec![AgentDemand { slots, ..AgentDemand::default() }], ..Demand::default() }
}

/// The tasks' ids, in the order in which they were made.
fn ids(heads: &[Head]) -> Vec<Uuid> {
    let mut ids: Vec<_> = heads.iter().map(|head| head.id).collect();
    ids.sort();
    ids
}

/// One more row, whose body is its number. A state that settles the task ends its turn.
fn advance(head: &Head, state: TaskState) -> Write {
    let Position { stamp, seq, size, .. } = head.at;
    let at = Position { state, stamp: stamp + 1, seq: seq + 1, size: size + 10 };
    let turn = head.turn.filter(|_| !state.is_settled());
    write(Head { at, turn, version: Version::random(), ..head.clone() }, Some(Base::of(head)))
}

fn webhook(task: Uuid, id: &str, cursor: i64, owner: Option<ReplicaId>) -> Webhook {
    let key = WebhookKey { task, id: id.into(), version: Version::random() };
    Webhook { body: key.version.0.to_string().into(), key, cursor, owner }
}

fn dedupe_key(key: &str, task: Uuid, stamp: i64) -> DedupeKey {
    DedupeKey { key: key.into(), task, after: 3, stamp }
}

fn batch(writes: impl IntoIterator<Item = Write>) -> Batch {
    Batch { writes: writes.into_iter().collect(), cursors: Vec::new() }
}

fn whole(task: Uuid) -> LogRange {
    LogRange::between(task, 0, i64::MAX)
}

fn everything() -> Filter {
    Filter {
        scope: scope("", "alice"),
        context_id: None,
        state: None,
        since: None,
        approves_as: Vec::new(),
    }
}

impl Write {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn with_dedupe_key(self, key: &str, stamp: i64) -> Self {
        Self { dedupe_key: Some(dedupe_key(key, self.head.id, stamp)), ..self }
    }
}

impl dyn Store {
    /// Commits writes that must all win, and returns their heads.
    async fn put_all(&self, writes: impl IntoIterator<Item = Write>) -> Vec<Head> {
        let batch = batch(writes);
        assert_eq!(self.commit(&batch).await.unwrap(), Vec::<Uuid>::new());
        batch.writes.iter().map(|write| write.head.clone()).collect()
    }

    async fn put(&self, write: Write) -> Head {
        self.put_all([write]).await.remove(0)
    }

    async fn loses(&self, write: Write) -> bool {
        let task = write.head.id;
        self.commit(&batch([write])).await.unwrap() == [task]
    }

    /// Takes over the default agent's lost turns, and all lost webhooks.
    async fn take_over(&self) -> Work {
        self.acquire(&Demand { takes_over: true, ..slots(0) }).await.unwrap()
    }

    async fn move_cursor(&self, key: &WebhookKey, seq: i64, finished: bool) {
        let cursors = vec![Cursor { key: key.clone(), seq, finished }];
        self.commit(&Batch { writes: Vec::new(), cursors }).await.unwrap();
    }

    /// The bodies of a span that one read must cover.
    async fn texts(&self, range: LogRange) -> Vec<String> {
        let rows = self.read(range).await.unwrap();
        assert!(!rows.cut);
        rows.bodies.into_iter().map(|body| String::from_utf8(body).unwrap()).collect()
    }

    /// The census, in order and without its zeros.
    async fn counts(&self) -> Vec<(TaskState, i64)> {
        let mut counts = self.count_by_state().await.unwrap();
        counts.retain(|(_, tasks)| *tasks != 0);
        counts.sort();
        counts
    }
}
