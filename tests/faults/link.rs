//! One replica's way to PostgreSQL: a loopback TCP proxy that can be made to misbehave.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Marks the statement that commits a batch.
const COMMIT: &str = "unnest(a2ad_commit";
/// Marks the statement that takes queued, woken and lost turns.
const CLAIM: &str = "FROM a2ad_acquire(";
/// Marks the statement that takes a turn from a live replica.
const SEIZE: &str = "FROM a2ad_seize(";
/// Marks the statement by which a replica hears of the writes of others.
const POLL: &str = "FROM a2ad_changes(";
/// Marks the statement that lists tasks for a client.
const LIST: &str = "FROM a2ad_list(";
/// Marks the warning that PostgreSQL has stopped waiting for its standby.
const UNREPLICATED: &str = "SyncRepWaitForLSN";

/// Between the claims that were held back, so that they arrive in order.
const CLAIM_GAP: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Open,
    /// Connections are closed, new ones too.
    Cut,
    /// Bytes are held back, and arrive late even if their sender has given up by then.
    Stalled,
    /// Two writes in three are carried out, and their connection is closed in place of the answer.
    LosingAnswers,
    /// A connection is closed in place of the warning that the standby may lack a commit.
    LosingWarnings,
    /// As `Stalled`, for claims alone.
    HoldingClaims,
    /// As `Stalled`, for polls alone.
    HoldingPolls,
    /// As `Stalled`, for lists alone.
    HoldingLists,
}

pub struct Link {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _serving: AbortOnDropHandle<()>,
}

struct Shared {
    mode: watch::Sender<Mode>,
    writes: AtomicUsize,
    lost_answers: AtomicUsize,
    held_claims: AtomicUsize,
    held_lists: AtomicUsize,
}

impl Link {
    pub async fn start(database: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mode = watch::Sender::new(Mode::Open);
        let [writes, lost_answers, held_claims, held_lists] = Default::default();
        let shared = Arc::new(Shared { mode, writes, lost_answers, held_claims, held_lists });
        let link = shared.clone();
        let serving = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (replica, _) = listener.accept().await.unwrap();
                connections.spawn(link.clone().carry(replica, database));
                while connections.try_join_next().is_some() {}
            }
        });
        Self { address, shared, _serving: AbortOnDropHandle::new(serving) }
    }

    pub fn set(&self, mode: Mode) {
        self.shared.mode.send_replace(mode);
    }

    pub fn lost_answers(&self) -> usize {
        self.shared.lost_answers.load(Relaxed)
    }

    pub fn held_claims(&self) -> usize {
        self.shared.held_claims.load(Relaxed)
    }

    pub fn held_lists(&self) -> usize {
        self.shared.held_lists.load(Relaxed)
    }
}

impl Shared {
    async fn carry(self: Arc<Self>, mut replica: TcpStream, to: SocketAddr) -> io::Result<()> {
        let mut database = TcpStream::connect(to).await?;
        replica.set_nodelay(true)?;
        database.set_nodelay(true)?;
        let ((asked, answers), (answered, asks)) = (replica.split(), database.split());
        let (doomed, mut mode) = (AtomicBool::new(false), self.mode.subscribe());
        let ask = |bytes: &[u8]| {
            if *self.mode.borrow() == Mode::LosingAnswers
                && [COMMIT, CLAIM, SEIZE].iter().any(|mark| holds(bytes, mark))
            {
                doomed.store(!self.writes.fetch_add(1, Relaxed).is_multiple_of(3), Relaxed);
            }
            true
        };
        // PostgreSQL holds a short answer back until it has committed.
        let answer = |bytes: &[u8]| {
            if *self.mode.borrow() == Mode::LosingWarnings && holds(bytes, UNREPLICATED) {
                return false;
            }
            self.lost_answers.fetch_add(doomed.load(Relaxed).into(), Relaxed);
            !doomed.load(Relaxed)
        };
        tokio::select! {
            biased;
            _ = mode.wait_for(|mode| *mode == Mode::Cut) => Ok(()),
            closed = self.pump(asked, asks, ask) => closed,
            closed = self.pump(answered, answers, answer) => closed,
        }
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        passes: impl Fn(&[u8]) -> bool,
    ) -> io::Result<()> {
        let (mut buffer, mut mode) = (vec![0; 64 << 10], self.mode.subscribe());
        loop {
            let length = from.read(&mut buffer).await?;
            let _ = mode.wait_for(|mode| *mode != Mode::Stalled).await;
            if *mode.borrow() == Mode::HoldingClaims && holds(&buffer[..length], CLAIM) {
                let place = self.held_claims.fetch_add(1, Relaxed);
                let _ = mode.wait_for(|mode| *mode != Mode::HoldingClaims).await;
                tokio::time::sleep(CLAIM_GAP * place as u32).await;
            }
            if *mode.borrow() == Mode::HoldingLists && holds(&buffer[..length], LIST) {
                self.held_lists.fetch_add(1, Relaxed);
                let _ = mode.wait_for(|mode| *mode != Mode::HoldingLists).await;
            }
            let _ = mode
                .wait_for(|it| *it != Mode::HoldingPolls || !holds(&buffer[..length], POLL))
                .await;
            if length == 0 || !passes(&buffer[..length]) {
                return Ok(());
            }
            to.write_all(&buffer[..length]).await?;
        }
    }
}

fn holds(bytes: &[u8], mark: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(mark)
}
