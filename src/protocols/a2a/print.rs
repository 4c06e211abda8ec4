//! Prints replies as JSON, in either version and in either JSON binding's envelope.

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use serde::Serialize;
use tokio::task::yield_now;

use super::reply::Reply;
use super::{OlderMethod, Translation};
use crate::basics::budget::MemoryWait;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
use crate::proto::json_writer::JsonWriter;
use crate::proto::stream_response::Payload;
use crate::proto::{ListTasksResponse, StreamResponse};
use crate::task::PackedTask;

/// The rest of a long text, piece by piece.
pub(crate) type Pieces = BoxStream<'static, Result<Vec<u8>>>;

/// How the results of one call are printed.
#[derive(Default)]
pub(super) struct Printer {
    /// What comes before and after each result.
    pub(super) opening: String,
    pub(super) closing: &'static str,
    pub(super) older: Option<OlderMethod>,
}

impl Printer {
    /// Prints a result that holds no task and no event.
    pub(super) fn plain(&self, out: &mut Vec<u8>, result: &impl Serialize) -> Result<()> {
        out.extend(self.opening.bytes());
        match self.older {
            None => write(out, result)?,
            Some(older) => write(out, &older.translation.result(older.named, to_json(result)?)?)?,
        }
        out.extend(self.closing.bytes());
        Ok(())
    }

    /// Prints a reply into `out`. Of a large task it prints the start, and returns the rest.
    /// `is_final` says whether the turn ends with it.
    pub(super) async fn reply(
        &self,
        out: &mut Vec<u8>,
        mut reply: Reply,
        is_final: bool,
    ) -> Result<Option<Pieces>> {
        let is_large = reply.encoded_len() > HEAVY_BYTES;
        if !is_large || matches!(reply, Reply::Update(_)) {
            return compute_if(is_large, || self.whole(out, reply, is_final)).await.map(|()| None);
        }
        let translation = self.older.map(|older| older.translation);
        if let Reply::Task(task) | Reply::WrappedTask(task) = &mut reply
            && let Some(need) = translation.and_then(|it| it.size_printed_whole(task))
        {
            Box::pin(task.reserved.resize(need, MemoryWait::Brief)).await?;
            return compute_if(true, || self.whole(out, reply, is_final)).await.map(|()| None);
        }
        // This comes first, so that an answer that has begun is never cut short.
        for task in reply.tasks_mut() {
            let need = compute_if(task.encoded_len() > HEAVY_BYTES, || task.printing_size()).await;
            Box::pin(task.reserved.resize(need, MemoryWait::Brief)).await?;
        }
        out.extend(self.opening.bytes());
        let closing = tokio_stream::once(Ok(self.closing.into()));
        Ok(Some(in_pieces(out, reply, translation)?.chain(closing).boxed()))
    }

    fn whole(&self, out: &mut Vec<u8>, reply: Reply, is_final: bool) -> Result<()> {
        // The reservations are kept until the tasks have been printed.
        let mut held = Vec::new();
        let mut decode = |task: PackedTask| {
            let (task, reserved) = task.decode()?;
            held.push(reserved);
            Ok(task)
        };
        let response = match reply {
            Reply::Task(task) => return self.plain(out, &decode(*task)?),
            Reply::Page(tasks, rest) => {
                let tasks = tasks.into_iter().map(decode).collect::<Result<_>>()?;
                return self.plain(out, &ListTasksResponse { tasks, ..*rest });
            }
            Reply::WrappedTask(task) => {
                StreamResponse { payload: Some(Payload::Task(decode(*task)?)) }
            }
            Reply::Update(update) => update.response()?,
        };
        out.extend(self.opening.bytes());
        match self.older {
            None => write(out, &response)?,
            Some(older) => write(out, &older.translation.event(to_json(&response)?, is_final))?,
        }
        out.extend(self.closing.bytes());
        Ok(())
    }
}

fn in_pieces(
    out: &mut Vec<u8>,
    reply: Reply,
    translation: Option<&'static dyn Translation>,
) -> Result<Pieces> {
    let (tasks, end) = match reply {
        Reply::WrappedTask(task) if translation.is_none() => {
            out.extend(br#"{"task":"#);
            (vec![*task], b"}".to_vec())
        }
        Reply::Task(task) | Reply::WrappedTask(task) => (vec![*task], Vec::new()),
        Reply::Page(tasks, rest) => {
            out.extend(br#"{"tasks":["#);
            let mut rest = to_json(&rest)?;
            rest.as_object_mut().map(|fields| fields.remove("tasks"));
            let mut end = JsonWriter::default();
            end.end_array();
            end.extend(&rest).map_err(Error::internal)?;
            end.end_object();
            (tasks, end.out)
        }
        Reply::Update(_) => return Err(Error::internal("an update is printed whole")),
    };
    let text = |text: &[u8]| tokio_stream::once(Ok(text.to_vec()));
    let print = move |(index, task): (usize, PackedTask)| {
        let json = match translation {
            None => task.into_json(None).left_stream(),
            Some(translation) => translation.task_in_pieces(task).right_stream(),
        };
        text(if index > 0 { b"," } else { b"" }).chain(json)
    };
    let pieces = stream::iter(tasks.into_iter().enumerate()).flat_map(print).chain(text(&end));
    // Printing is never short of input, so it has to give way to other tasks by itself.
    Ok(pieces.and_then(|piece| yield_now().map(|()| Ok(piece))).boxed())
}

fn write(out: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(out, value).map_err(Error::internal)
}

fn to_json(value: &impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(value).map_err(Error::internal)
}
