//! A worker that does what a test tells it to.

use std::sync::{Arc, OnceLock};

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::transport::Channel;

use super::within;

#[allow(missing_docs, clippy::all)]
pub mod protocol {
    include!(concat!(env!("OUT_DIR"), "/tests/a2ad.worker.v1.rs"));
}

use protocol::report::Action;
use protocol::worker_service_client::WorkerServiceClient;
use protocol::{FromServer, FromWorker, Hello, Report};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "tests handle a few at a time")]
pub enum Order {
    Turn(protocol::Turn),
    Answer(protocol::Answer),
    Stop(protocol::Stop),
    SettledChild(protocol::SettledChild),
    StepReply(protocol::StepReply),
    Abandoned(protocol::Abandoned),
    /// The stream has ended with this code.
    End(tonic::Code),
}

/// It answers pings by itself. Dropping it breaks its stream.
pub struct Worker {
    /// A worker that a reload has started gets this only once the reload has succeeded.
    pub welcome: Arc<OnceLock<protocol::Welcome>>,
    outbox: mpsc::UnboundedSender<FromWorker>,
    orders: mpsc::UnboundedReceiver<Order>,
    frozen: tokio::sync::watch::Sender<bool>,
    _reading: AbortOnDropHandle<()>,
}

impl Worker {
    pub async fn connect(channel: Channel, key: &str, hello: Hello) -> Result<Self, Status> {
        let (outbox, unsent) = mpsc::unbounded_channel();
        outbox.send(FromWorker { hello: Some(hello), ..Default::default() }).unwrap();
        let mut request = tonic::Request::new(UnboundedReceiverStream::new(unsent));
        request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
        let mut client = WorkerServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        let mut batches = client.work(request).await?.into_inner();
        let welcome = Arc::new(OnceLock::new());
        let welcomed = welcome.clone();
        let ((received, orders), pongs) = (mpsc::unbounded_channel(), outbox.clone());
        let (frozen, mut is_frozen) = tokio::sync::watch::channel(false);
        let reading = tokio::spawn(async move {
            let code = loop {
                let batch = batches.message().await;
                drop(is_frozen.wait_for(|it| !it).await);
                let FromServer {
                    welcome,
                    ping,
                    turns,
                    answers,
                    stops,
                    abandoned,
                    settled_children,
                    step_replies,
                    ..
                } = match batch {
                    Ok(Some(batch)) => batch,
                    Ok(None) => break tonic::Code::Ok,
                    Err(status) => break status.code(),
                };
                if let Some(welcome) = welcome {
                    welcomed.set(welcome).unwrap();
                }
                if ping > 0 {
                    let _ = pongs.send(FromWorker { pong: ping, ..Default::default() });
                }
                let orders = turns
                    .into_iter()
                    .map(Order::Turn)
                    .chain(answers.into_iter().map(Order::Answer));
                let orders = orders.chain(stops.into_iter().map(Order::Stop));
                orders
                    .chain(settled_children.into_iter().map(Order::SettledChild))
                    .chain(step_replies.into_iter().map(Order::StepReply))
                    .chain(abandoned.into_iter().map(Order::Abandoned))
                    .for_each(|it| drop(received.send(it)));
            };
            let _ = received.send(Order::End(code));
        });
        Ok(Self { welcome, outbox, orders, frozen, _reading: AbortOnDropHandle::new(reading) })
    }

    /// A frozen worker keeps its connection, and neither reads nor answers pings.
    pub fn freeze(&self, frozen: bool) {
        self.frozen.send_replace(frozen);
    }

    pub async fn next(&mut self) -> Order {
        within("an order", self.wait()).await
    }

    /// As `next`, with no time limit.
    pub async fn wait(&mut self) -> Order {
        self.orders.recv().await.unwrap()
    }

    pub async fn turn(&mut self) -> protocol::Turn {
        match self.next().await {
            Order::Turn(turn) => turn,
            other => panic!("expected a turn: {other:?}"),
        }
    }

    pub async fn ending(&mut self) -> tonic::Code {
        match self.next().await {
            Order::End(code) => code,
            other => panic!("expected the end: {other:?}"),
        }
    }

    pub fn send(&self, batch: FromWorker) {
        // The server may have ended the stream.
        let _ = self.outbox.send(batch);
    }

    pub fn report(&self, turn: &protocol::Turn, reports: impl IntoIterator<Item = Report>) {
        let reports =
            reports.into_iter().map(|report| Report { turn: turn.id, ..report }).collect();
        self.send(FromWorker { reports, ..Default::default() });
    }
}

pub fn action(action: Action) -> Report {
    Report { action: Some(action), ..Default::default() }
}

pub fn event(payload: Payload) -> Report {
    action(Action::Event(StreamResponse { payload: Some(payload) }))
}

pub fn finished() -> Report {
    action(Action::Finished(true))
}

/// A chunk of the artifact `out`.
pub fn chunk(part: impl Into<Part>, append: bool) -> Report {
    let artifact = Some(Artifact { artifact_id: "out".into(), ..Artifact::new("out", part) });
    event(Payload::ArtifactUpdate(TaskArtifactUpdateEvent {
        artifact,
        append,
        ..Default::default()
    }))
}
