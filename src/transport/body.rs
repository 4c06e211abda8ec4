//! Reading a request's body within the limits on size, time and memory.

use std::io::Read;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::request::Parts;
use http::{Version, header};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;
use tonic::body::Body;

use super::RequestHandler;
use crate::basics::budget::Reservation;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Kind, Result};
use crate::task::Weight;

const DISCARD_TIME: Duration = Duration::from_secs(2);

/// About what a call takes in memory, apart from its request and its answer.
const CALL_BYTES: usize = 8 << 10;

/// How many copies of a request's bytes exist at most, on their way from the socket to the agent and the disk.
const BYTE_COPIES: usize = 6;
const DECODED_COPIES: usize = 3;

/// A request may hold one object for this many bytes of the size limit.
const BYTES_PER_OBJECT: usize = 128;
const LEAST_OBJECT_LIMIT: usize = 1 << 17;

impl RequestHandler {
    /// Reserves all that a body will need as soon as its size is known, so that uploads that arrive
    /// together do not each get a part of their need. `framing` is the size of a gRPC message's prefix.
    pub(super) async fn read(
        &self,
        body: &mut Body,
        framing: usize,
        reserved: &mut Reservation,
    ) -> Result<Bytes> {
        let mut bytes = BytesMut::new();
        let read = async {
            loop {
                let announced =
                    message_length(&bytes).filter(|_| framing > 0).map(|it| it + framing);
                let more = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
                let expected = bytes.len().saturating_add(more).max(announced.unwrap_or_default());
                if expected > self.size_limit + framing {
                    return Err(self.too_large());
                }
                reserved.try_resize(CALL_BYTES + BYTE_COPIES * expected)?;
                let Some(frame) = body.frame().await else { return Ok(()) };
                let frame = frame.map_err(|_| {
                    Kind::MalformedEnvelope.because("the request's body was cut short")
                })?;
                if let Some(data) = frame.data_ref() {
                    bytes.reserve(expected - bytes.len());
                    bytes.extend_from_slice(data);
                }
            }
        };
        let late = || {
            Kind::TooSlow.because(format!(
                "the body did not arrive within the read timeout of {:?}",
                self.read_timeout
            ))
        };
        timeout(self.read_timeout, read).await.map_err(|_| late())??;
        Ok(bytes.freeze())
    }

    /// Unpacks a body if it `is_gzip`, charges what it will take once decoded, and decodes it.
    pub(crate) async fn decode<T>(
        &self,
        (body, is_gzip): (Bytes, bool),
        reserved: &mut Reservation,
        weigh: impl FnOnce(&[u8]) -> Weight,
        decode: impl FnOnce(Bytes) -> Result<T>,
    ) -> Result<T> {
        let small = if is_gzip { gunzip(&body, HEAVY_BYTES)? } else { None };
        let (body, is_gzip) = small.map_or((body, is_gzip), |plain| (plain, false));
        let is_heavy = is_gzip || body.len() > HEAVY_BYTES;
        let work = || {
            let plain = if is_gzip { gunzip(&body, self.size_limit)? } else { Some(body) };
            let plain = plain.filter(|it| it.len() <= self.size_limit);
            let plain = plain.ok_or_else(|| self.too_large())?;
            let weight = weigh(&plain);
            let limit = LEAST_OBJECT_LIMIT.max(self.size_limit / BYTES_PER_OBJECT);
            if weight.objects + weight.parts > limit {
                return Err(Kind::TooLarge
                    .because(format!("the limit of {limit} objects in a request is exceeded")));
            }
            reserved.try_resize(
                CALL_BYTES + BYTE_COPIES * plain.len() + DECODED_COPIES * weight.bytes(),
            )?;
            decode(plain)
        };
        compute_if(is_heavy, work).await
    }

    fn too_large(&self) -> Error {
        Error::too_large("request", self.size_limit)
    }
}

/// The length of the gRPC message that `body` begins with, once its prefix has arrived.
pub(crate) fn message_length(body: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*body.get(1..)?.first_chunk()?) as usize)
}

/// Returns `None` if the result would be over `limit`.
fn gunzip(packed: &[u8], limit: usize) -> Result<Option<Bytes>> {
    let mut plain = Vec::new();
    flate2::read::MultiGzDecoder::new(packed)
        .take(limit as u64 + 1)
        .read_to_end(&mut plain)
        .map_err(|cause| Error::invalid("body", format!("is not valid gzip: {cause}")))?;
    Ok(if plain.len() <= limit { Some(plain.into()) } else { None })
}

/// Keeps reading and discarding the body for a moment after a refusal. An HTTP/1 client that is
/// still sending would otherwise see a reset connection in place of the answer.
pub(super) fn discard(head: &Parts, mut body: Body) {
    if head.version < Version::HTTP_2
        && !body.is_end_stream()
        && !head.headers.contains_key(header::EXPECT)
    {
        tokio::spawn(timeout(DISCARD_TIME, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
}
