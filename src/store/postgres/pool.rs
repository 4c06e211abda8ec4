//! Running one statement within a time limit.
//!
//! Every call is a single unnamed statement in a transaction of its own. No session state exists
//! for a transaction pooler to lose, and a replica that freezes between calls holds no lock.

use std::sync::Arc;
use std::time::Duration;

use deadpool::Runtime;
use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult, Timeouts};
use futures_util::FutureExt;
use futures_util::future::join3;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Row};
use uuid::Uuid;

use super::cancel::cancel;
use super::connect::Connection;
use super::primary::Primary;
use crate::store::{StoreError, StoreResult};

pub(super) const STATEMENT_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a canceled statement has to end, before its connection counts as dead.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// A cancel request is repeated, since one that arrives before its statement does nothing.
const CANCEL_INTERVAL: Duration = Duration::from_millis(500);

/// Begins a transaction with the settings that our statements need, where the defaults differ. Each
/// statement in a function must take a new snapshot, and warnings must reach us. The timeout frees
/// the locks of a replica that freezes before its `COMMIT` is sent.
const BEGIN_WITH_OVERRIDES: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL client_min_messages = warning; SET LOCAL idle_in_transaction_session_timeout = '2s'";

pub(super) struct Pool {
    connections: managed::Pool<Connector>,
    pub(super) primary: Arc<Primary>,
}

impl Pool {
    pub(super) fn new(primary: &Arc<Primary>, size: usize) -> StoreResult<Self> {
        let connections = managed::Pool::builder(Connector(primary.clone()))
            .runtime(Runtime::Tokio1)
            .max_size(size)
            .build()?;
        Ok(Self { connections, primary: primary.clone() })
    }

    pub(super) async fn query(&self, sql: &str, values: &[&dyn Value]) -> StoreResult<Vec<Row>> {
        self.query_within(STATEMENT_TIMEOUT, sql, values).await
    }

    pub(super) async fn query_within(
        &self,
        limit: Duration,
        sql: &str,
        values: &[&dyn Value],
    ) -> StoreResult<Vec<Row>> {
        self.primary.guard(self.run(limit, sql, values).boxed()).await
    }

    /// Runs a statement that always changes a row, also after an incident, which its success clears.
    pub(super) async fn confirm_within(
        &self,
        limit: Duration,
        sql: &str,
        values: &[&dyn Value],
    ) -> StoreResult<Vec<Row>> {
        self.primary.confirm(self.run(limit, sql, values).boxed()).await
    }

    pub(super) async fn run_script(&self, script: &str) -> StoreResult<()> {
        let connection = self.connection(STATEMENT_TIMEOUT).await?;
        Ok(connection.client.batch_execute(script).await?)
    }

    /// Callers box this, or the futures that open a server would nest deeper than the compiler allows.
    async fn run(
        &self,
        limit: Duration,
        sql: &str,
        values: &[&dyn Value],
    ) -> StoreResult<Vec<Row>> {
        let values: Vec<_> = values.iter().map(|value| value.typed()).collect();
        let connection = self.connection(limit).await?;
        let deadline = Instant::now() + limit;
        let mut busy = RunningStatement { connection: None, primary: &self.primary, deadline };
        let connection = busy.connection.insert(connection);
        let Ok(rows) = timeout_at(deadline, execute(connection, sql, &values)).await else {
            return Err(format!("the database gave no answer within {limit:?}").into());
        };
        match rows.as_ref().err().and_then(Error::code) {
            Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
                self.primary.reconnect(connection, "the database has become read-only");
            }
            // The default isolation level has been raised since this connection was made.
            Some(&SqlState::T_R_SERIALIZATION_FAILURE) => connection.needs_overrides = true,
            _ => {}
        }
        busy.connection = None;
        Ok(rows?)
    }

    /// The wait for a place, connecting and the statement each have the whole limit. Under one shared
    /// deadline, a full queue would leave each statement a moment to run, and then cost its connection.
    async fn connection(&self, limit: Duration) -> StoreResult<Object<Connector>> {
        let create = Some(self.primary.connect_limit(limit));
        let timeouts = Timeouts { wait: Some(limit), create, recycle: None };
        self.connections.timeout_get(&timeouts).boxed().await.map_err(|error| match error {
            PoolError::Backend(cause) => cause,
            PoolError::Timeout(_) => "no connection to the database came in time".into(),
            other => other.to_string().into(),
        })
    }
}

async fn execute(
    connection: &Connection,
    sql: &str,
    values: &[(&(dyn ToSql + Sync), Type)],
) -> Result<Vec<Row>, Error> {
    let client = &connection.client;
    let query = client.query_typed(sql, values);
    if !connection.needs_overrides {
        return query.await;
    }
    // All three are sent in order when they are first polled, so they take one round trip. After an
    // error, `COMMIT` rolls back.
    let (began, rows, committed) =
        join3(client.batch_execute(BEGIN_WITH_OVERRIDES), query, client.batch_execute("COMMIT"))
            .await;
    let rows = began.and(rows)?;
    committed.map(|()| rows)
}

struct Connector(Arc<Primary>);

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = StoreError;

    async fn create(&self) -> StoreResult<Connection> {
        self.0.connect().boxed().await
    }

    async fn recycle(&self, connection: &mut Connection, _: &Metrics) -> RecycleResult<StoreError> {
        if connection.is_usable() { Ok(()) } else { Err(RecycleError::message("closed")) }
    }
}

/// A connection whose statement has not ended. If the caller stops waiting, the connection keeps its
/// place in the pool until the statement does end, so the server never has more backends than that.
struct RunningStatement<'a> {
    connection: Option<Object<Connector>>,
    primary: &'a Arc<Primary>,
    deadline: Instant,
}

impl Drop for RunningStatement<'_> {
    fn drop(&mut self) {
        if let (Some(connection), Ok(runtime)) = (self.connection.take(), Handle::try_current()) {
            runtime.spawn(end_statement(connection, self.primary.clone(), self.deadline));
        }
    }
}

/// Lets a statement run until its deadline, and then cancels it on the server.
async fn end_statement(connection: Object<Connector>, primary: Arc<Primary>, deadline: Instant) {
    let mut was_canceled = false;
    let canceling = async {
        let _ = timeout_at(deadline, connection.retired.cancelled()).await;
        was_canceled = true;
        let requests = async {
            loop {
                cancel(&connection).await;
                sleep(CANCEL_INTERVAL).await;
            }
        };
        let _ = timeout(CANCEL_TIMEOUT, requests).await;
    };
    tokio::select! {
        // The server answers in order, so this returns once the statement has ended.
        _ = connection.client.check_connection() => {}
        // The other connections are probably dead too, and each would cost a timeout to find out.
        () = canceling => primary.reconnect(&connection, "the database has stopped answering"),
    }
    // A cancel request that is still on its way must not hit another statement.
    if was_canceled {
        drop(Object::take(connection));
    }
}

/// A parameter that knows its SQL type, which spares the round trip that asks for it.
pub(super) trait Value: Sync {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type);
}

macro_rules! values {
    ($($rust:ty => $one:ident, $many:ident;)*) => {$(
        values!($rust => $one);
        values!(Option<$rust> => $one);
        values!(Vec<$rust> => $many);
        values!(Vec<Option<$rust>> => $many);
    )*};
    ($rust:ty => $sql:ident) => {
        impl Value for $rust {
            fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
                (self, Type::$sql)
            }
        }
    };
}

values! {
    bool => BOOL, BOOL_ARRAY;
    i32 => INT4, INT4_ARRAY;
    i64 => INT8, INT8_ARRAY;
    Uuid => UUID, UUID_ARRAY;
    &str => TEXT, TEXT_ARRAY;
    &[u8] => BYTEA, BYTEA_ARRAY;
    Vec<u8> => BYTEA, BYTEA_ARRAY;
}

/// Collects one field of every item into an array parameter.
pub(super) fn column<'a, T, U>(items: &'a [T], field: impl Fn(&'a T) -> U) -> Vec<U> {
    items.iter().map(field).collect()
}
