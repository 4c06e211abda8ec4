//! Receiving gRPC messages within the memory budget: charged as they arrive, and left encoded.

use std::marker::PhantomData;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder};
use tonic::transport::Channel;
use tonic_prost::ProstEncoder;
use tower::ServiceExt;
use tower::util::BoxService;

use super::answer_memory::AnswerMemory;
use super::binding::UpstreamError;

/// A channel whose answers are read only while `answer_memory` has room for them.
pub(super) fn charged(
    channel: Channel,
    answer_memory: AnswerMemory,
) -> BoxService<Request<Body>, Response<Body>, tonic::transport::Error> {
    let charge =
        move |response: Response<Body>| response.map(|body| charged_body(body, answer_memory));
    BoxService::new(ServiceExt::<Request<Body>>::map_response(channel, charge))
}

fn charged_body(mut body: Body, answer_memory: AnswerMemory) -> Body {
    let frames = async_stream::try_stream! {
        while let Some(frame) = answer_memory.wait(body.frame()).await.map_err(as_source)? {
            let frame = frame?;
            answer_memory.add(frame.data_ref().map_or(0, Bytes::len)).await.map_err(as_source)?;
            yield frame;
        }
    };
    Body::new(BodyExt::map_err(StreamBody::new(frames), |status: Status| status))
}

/// Wraps an error so that it passes through tonic whole.
fn as_source(error: UpstreamError) -> Status {
    let mut status = Status::resource_exhausted(error.to_string());
    status.set_source(Arc::new(error));
    status
}

/// Sends a `T`, and receives the bytes of each message.
pub(super) struct Undecoded<T>(PhantomData<T>);

impl<T> Default for Undecoded<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: prost::Message + 'static> Codec for Undecoded<T> {
    type Encode = T;
    type Decode = Bytes;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::default())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T> Decoder for Undecoded<T> {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
