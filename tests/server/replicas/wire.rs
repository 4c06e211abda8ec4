//! A loopback relay between a replica and its database, which counts statements and can fail.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::Database;
use crate::support::eventually;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// A connection that is used falls silent for good, and stays open.
    Silence,
    /// A commit takes effect, and its connection closes before the answer. The retry gets through.
    LostAnswers,
    /// The next commit takes effect, and its answer is held back until the fault is lifted. Then it is lost.
    HeldAnswer,
    /// A commit runs, but the message that would end its transaction never comes. Then silence.
    StallInCommit,
    /// A connection that reads a task's events closes.
    CutReads,
}

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    statements: Vec<String>,
    commits: usize,
    strikes: usize,
}

pub struct Wire {
    pub url: String,
    state: Arc<Mutex<State>>,
    _relaying: AbortOnDropHandle<()>,
}

impl Wire {
    pub async fn to(database: &Database) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = Url::parse(&database.url).unwrap();
        let (port, state) = (url.port().unwrap(), Arc::<Mutex<State>>::default());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        url.set_query(Some("sslmode=disable"));
        let shared = state.clone();
        let relaying = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((replica, _)) = listener.accept().await {
                connections.spawn(relay(replica, port, shared.clone()));
            }
        });
        Self { url: url.into(), state, _relaying: AbortOnDropHandle::new(relaying) }
    }

    pub fn set(&self, fault: Option<Fault>) {
        self.state.lock().fault = fault;
    }

    /// How many commits a fault has hit.
    pub fn strikes(&self) -> usize {
        self.state.lock().strikes
    }

    /// The statements since the last call.
    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().statements)
    }

    /// The statements from now until `count` of them have held `text`.
    pub async fn record(&self, text: &str, count: usize) -> Vec<String> {
        self.take();
        eventually(text, async || {
            let seen = self.state.lock().statements.iter().filter(|it| it.contains(text)).count();
            (seen >= count).then(|| self.take())
        })
        .await
    }
}

/// One message of PostgreSQL's protocol: a tag of `tag` bytes, a length, and the rest.
async fn message(from: &mut (impl AsyncRead + Unpin), tag: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; tag + 4];
    from.read_exact(&mut bytes).await?;
    bytes.resize(tag + u32::from_be_bytes(*bytes.last_chunk().unwrap()) as usize, 0);
    from.read_exact(&mut bytes[tag + 4..]).await?;
    Ok(bytes)
}

async fn relay(replica: TcpStream, port: u16, state: Arc<Mutex<State>>) -> io::Result<()> {
    let database = TcpStream::connect(("127.0.0.1", port)).await?;
    replica.set_nodelay(true)?;
    database.set_nodelay(true)?;
    let (mut replica, mut database) = (BufReader::new(replica), BufReader::new(database));
    database.write_all(&message(&mut replica, 0).await?).await?;
    let (mut buffer, mut committing, mut reading) = ([0; 8192], false, false);
    loop {
        tokio::select! {
            read = database.read(&mut buffer) => match read? {
                0 => return Ok(()),
                length => {
                    replica.write_all(&buffer[..length]).await?;
                    continue;
                }
            },
            ready = replica.fill_buf() => ready?,
        };
        let request = message(&mut replica, 1).await?;
        let fault = {
            let mut state = state.lock();
            if request[0] == b'P' {
                let statement = String::from_utf8_lossy(&request).into_owned();
                committing = statement.contains("a2ad_commit(");
                reading = ["a2ad_read(", "a2ad_read_many("].iter().any(|it| statement.contains(it));
                state.commits += usize::from(committing);
                state.statements.push(statement);
            }
            let ends_commit = committing && request[0] == b'S';
            let fault = state.fault.filter(|fault| match fault {
                Fault::Silence => true,
                Fault::LostAnswers => ends_commit && state.commits % 2 == 1,
                Fault::StallInCommit | Fault::HeldAnswer => ends_commit,
                Fault::CutReads => reading,
            });
            state.strikes += usize::from(ends_commit && fault.is_some());
            if fault == Some(Fault::StallInCommit) {
                state.fault = Some(Fault::Silence);
            }
            fault
        };
        match fault {
            None => database.write_all(&request).await?,
            Some(Fault::Silence | Fault::StallInCommit) => return std::future::pending().await,
            Some(Fault::CutReads) => return Ok(()),
            Some(Fault::HeldAnswer) => {
                database.write_all(&request).await?;
                while state.lock().fault.is_some() {
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
                return Ok(());
            }
            Some(Fault::LostAnswers) => {
                // The database answers only once it has committed.
                database.write_all(&request).await?;
                return database.read_u8().await.map(drop);
            }
        }
    }
}
