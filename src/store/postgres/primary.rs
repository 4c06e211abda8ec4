//! Which host is the primary, and whether what it shows would survive a failover.
//!
//! PostgreSQL makes a commit visible if its wait for the synchronous standby is interrupted. From
//! such an **incident** on, statements are refused until a later write has been confirmed, which
//! proves that the standby has all that came before. A change of host is an incident too, so
//! nothing is served from a former primary that has lost its standby.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::config::LoadBalanceHosts;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Address;
use super::connect::{Connection, Endpoint};
use super::pool::STATEMENT_TIMEOUT;
use crate::basics::backoff::Backoff;
use crate::store::{StoreError, StoreResult};

/// How long the first connection may take, unless the URL says. The database may have to wake up.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// At the start, once one host is found to take writes, the others have this long to answer.
const OTHER_HOSTS_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Primary {
    hosts: Vec<Arc<Endpoint>>,
    /// The URL's `connect_timeout`.
    connect_timeout: Option<Duration>,
    /// Whether the database has refused this role a look at `pg_stat_activity`.
    pub(super) hides_activity: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    host: usize,
    /// The host's timeline when it was chosen. Each promotion starts a higher one.
    timeline: i64,
    /// Shared by the connections that have been made since the last reconnect.
    retired: CancellationToken,
    incidents: u64,
    last_incident: &'static str,
    /// How many incidents came before a write that was confirmed.
    cleared: u64,
}

impl State {
    fn record(&mut self, incident: &'static str) {
        self.incidents += 1;
        self.last_incident = incident;
    }

    fn reconnect(&mut self, incident: &'static str) {
        self.record(incident);
        std::mem::take(&mut self.retired).cancel();
    }
}

impl Primary {
    pub(super) async fn find(address: &Address) -> StoreResult<Arc<Self>> {
        let mut hosts = Endpoint::all(address);
        let config = address.config();
        if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
            hosts.sort_by_cached_key(|_| Uuid::new_v4());
        }
        let connect_timeout = config.get_connect_timeout().copied();
        let mut primary = Self {
            hosts,
            connect_timeout,
            hides_activity: AtomicBool::new(false),
            state: Mutex::default(),
        };
        if primary.hosts.len() > 1 {
            let (host, timeline) =
                newest_writable(&primary.hosts, primary.start_limit()).boxed().await?;
            primary.state = Mutex::new(State { host, timeline, ..State::default() });
        }
        Ok(Arc::new(primary))
    }

    /// How long a server that is starting waits for the database's first answer.
    pub(super) fn start_limit(&self) -> Duration {
        self.connect_timeout.unwrap_or(START_TIMEOUT).max(STATEMENT_TIMEOUT)
    }

    /// How long a new connection may take, for a statement that has `limit` to run.
    pub(super) fn connect_limit(&self, limit: Duration) -> Duration {
        self.connect_timeout.unwrap_or_default().max(limit)
    }

    pub(super) async fn connect(self: &Arc<Self>) -> StoreResult<Connection> {
        let (host, retired) = {
            let state = self.state.lock();
            (&self.hosts[state.host], state.retired.clone())
        };
        let primary = self.clone();
        let incident = "the database's synchronous standby has not confirmed a commit";
        host.connect(retired, move || primary.state.lock().record(incident)).await
    }

    /// Waits until another host takes writes, and moves there. It never goes back to a former
    /// primary, and with one host it never returns.
    pub(super) async fn move_to_another(&self) {
        let (current, least) = {
            let state = self.state.lock();
            (state.host, state.timeline)
        };
        let others = self.hosts.iter().enumerate().filter(|(index, _)| *index != current);
        let mut searches = FuturesUnordered::from_iter(others.map(|(index, host)| async move {
            let mut backoff = Backoff::short();
            loop {
                match timeline_if_writable(host, self.connect_limit(STATEMENT_TIMEOUT)).await {
                    Ok(timeline) if timeline >= least => return (index, timeline),
                    Ok(_) => tracing::debug!(%host, "this host is a former primary"),
                    Err(cause) => tracing::debug!(%host, %cause, "this host is not the primary"),
                }
                backoff.wait().await;
            }
        }));
        let Some((found, timeline)) = searches.next().await else {
            return std::future::pending().await;
        };
        tracing::warn!(host = %self.hosts[found], "moving to another database host");
        let mut state = self.state.lock();
        state.host = found;
        state.timeline = timeline;
        state.reconnect("the database has moved to another host");
    }

    /// Retires `connection` and all that were made with it, unless that has already happened.
    pub(super) fn reconnect(&self, connection: &Connection, incident: &'static str) {
        let mut state = self.state.lock();
        if !connection.retired.is_cancelled() {
            state.reconnect(incident);
        }
    }

    /// Runs `work` unless an incident is open, and fails if one happens meanwhile.
    pub(super) async fn guard<T>(
        &self,
        work: impl Future<Output = StoreResult<T>>,
    ) -> StoreResult<T> {
        let cleared = self.state.lock().cleared;
        self.check_none_since(cleared)?;
        self.unless_incident(cleared, work).await
    }

    /// Runs `write`, which must change a row. Its success clears the incidents before it.
    pub(super) async fn confirm<T>(
        &self,
        write: impl Future<Output = StoreResult<T>>,
    ) -> StoreResult<T> {
        let incidents = self.state.lock().incidents;
        let written = self.unless_incident(incidents, write).await?;
        let mut state = self.state.lock();
        state.cleared = state.cleared.max(incidents);
        Ok(written)
    }

    async fn unless_incident<T>(
        &self,
        since: u64,
        work: impl Future<Output = StoreResult<T>>,
    ) -> StoreResult<T> {
        let retired = self.state.lock().retired.clone();
        let done = retired.run_until_cancelled(work).await.transpose()?;
        self.check_none_since(since)?;
        done.ok_or_else(|| "the connection to the database was retired".into())
    }

    fn check_none_since(&self, incidents: u64) -> StoreResult<()> {
        let state = self.state.lock();
        if state.incidents == incidents { Ok(()) } else { Err(state.last_incident.into()) }
    }
}

/// The timeline is 0 on a service that does not tell it.
async fn timeline_if_writable(host: &Arc<Endpoint>, limit: Duration) -> StoreResult<i64> {
    let sql = "SELECT ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint";
    let ask = async {
        let connection = host.connect(CancellationToken::new(), || ()).await?;
        match connection.client.query_typed_one(sql, &[]).await {
            Err(refusal) if refusal.as_db_error().is_some() => Ok(0),
            row => Ok(row?.try_get(0)?),
        }
    };
    timeout(limit, ask).await.map_err(|_| StoreError::from("no connection came in time"))?
}

/// Returns the first of the hosts that take writes and have the highest timeline, with that timeline.
async fn newest_writable(hosts: &[Arc<Endpoint>], limit: Duration) -> StoreResult<(usize, i64)> {
    let ask = |index: usize| timeline_if_writable(&hosts[index], limit).map(move |it| (index, it));
    let mut tries = FuturesUnordered::from_iter((0..hosts.len()).map(ask));
    let mut causes = Vec::new();
    let mut best = loop {
        match tries.next().await {
            Some((index, Ok(timeline))) => break (index, timeline),
            Some((index, Err(cause))) => causes.push(format!("{}: {cause}", hosts[index])),
            None => return Err(format!("no host takes writes ({})", causes.join("; ")).into()),
        }
    };
    let others = async {
        while let Some((index, answer)) = tries.next().await {
            let found = answer.map_or(best, |timeline| (index, timeline));
            best = std::cmp::max_by_key(best, found, |it| (it.1, Reverse(it.0)));
        }
    };
    let _ = timeout(OTHER_HOSTS_TIMEOUT, others).await;
    Ok(best)
}
