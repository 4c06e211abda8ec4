//! Listing a caller's tasks, and the tokens of the list's pages.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use uuid::Uuid;

use super::{Caller, Tasks, digest, history_length};
use crate::auth::entries_matching;
use crate::basics::budget::MemoryWait;
use crate::error::{Error, Kind, Result};
use crate::proto::{ListTasksRequest, ListTasksResponse, TaskState, Timestamp};
use crate::runtime::Read;
use crate::store::{Filter, LISTED_LOG_BYTES, ListPosition, Listing, READ_AHEAD_BYTES, Scope};
use crate::task::{Artifacts, PackedTask, View, check};

const DEFAULT_PAGE: i32 = 50;
const LARGEST_PAGE: i32 = 100;

/// The size limit of a page, chosen because gRPC clients refuse messages over 4 MiB by default. A
/// single larger task still gets a page of its own.
const PAGE_BYTES: usize = 3 << 20;

pub(crate) struct Page {
    pub(crate) tasks: Vec<PackedTask>,
    /// The other fields of the response.
    pub(crate) rest: Box<ListTasksResponse>,
}

impl Tasks {
    pub(crate) async fn list(&self, caller: &Caller, request: ListTasksRequest) -> Result<Page> {
        let filter = filter(self.target(caller, &request.tenant).await?.scope, &request)?;
        let history = history_length("historyLength", request.history_length)?;
        let page_size = request.page_size.unwrap_or(DEFAULT_PAGE);
        if !(1..=LARGEST_PAGE).contains(&page_size) {
            return Err(Error::invalid("pageSize", format!("must be from 1 to {LARGEST_PAGE}")));
        }
        let mut place = read_token(&filter, &request.page_token)?;
        self.replica.health().check_reachable()?;
        let limit = i64::from(page_size) + 1;
        let mut reserved = self.replica.reader.budget.open(&caller.name);
        reserved.resize((limit * LISTED_LOG_BYTES) as usize, MemoryWait::Brief).await?;
        let Listing { mut heads, total, mut logs } =
            self.replica.store.list(&filter, place, limit).await?;
        for head in heads.iter_mut().filter(|head| head.scope != filter.scope) {
            *head = head.charged_to(&caller.name);
        }

        let mut page = ListTasksResponse {
            page_size,
            total_size: total.try_into().unwrap_or(i32::MAX),
            ..Default::default()
        };
        let mut tasks = Vec::new();
        let mut bytes = 0;
        let mut passed = 0;
        let wanted = &heads[..heads.len().min(page_size as usize)];
        let with_artifacts = request.include_artifacts();
        let artifacts = if with_artifacts { Artifacts::All } else { Artifacts::None };
        let view = View { artifacts, ..self.view(caller, &filter.scope, history) };
        let short_logs = wanted.iter().map(|head| head.at.size.clamp(0, READ_AHEAD_BYTES) as usize);
        reserved.resize(short_logs.sum(), MemoryWait::Brief).await?;
        let unread: Vec<_> =
            wanted.iter().filter(|head| !logs.contains_key(&head.id)).cloned().collect();
        logs.extend(self.replica.reader.read_ahead(&unread, with_artifacts).await?);
        let shows_all = with_artifacts && view.inline_limit.is_none();
        for head in wanted {
            // A task that is likely to need a page of its own is not read only to be left out.
            if shows_all && head.at.size as usize > PAGE_BYTES && !tasks.is_empty() {
                break;
            }
            let read = Read { rows: logs.remove(&head.id), ..Read::of(head, &view) };
            match self.replica.reader.task_or_placeholder(read).await {
                Ok(task) => {
                    bytes += task.encoded_len();
                    if bytes > PAGE_BYTES && !tasks.is_empty() {
                        break;
                    }
                    tasks.push(task);
                }
                // Retention removed the task after it was listed.
                Err(error) if error.kind == Kind::TaskNotFound => {}
                Err(error) => return Err(error),
            }
            place = ListPosition::of(head);
            passed += 1;
            if bytes > PAGE_BYTES {
                break;
            }
        }
        if passed < heads.len() {
            page.next_page_token = token(&filter, place);
        }
        Ok(Page { tasks, rest: page.into() })
    }
}

fn filter(scope: Scope, request: &ListTasksRequest) -> Result<Filter> {
    check::id("contextId", &request.context_id)?;
    let state = TaskState::try_from(request.status)
        .map_err(|_| Error::invalid("status", "is not a task state"))?;
    Ok(Filter {
        approves_as: entries_matching(&scope.caller),
        scope,
        context_id: Some(request.context_id.clone()).filter(|id| !id.is_empty()),
        state: Some(state).filter(|state| *state != TaskState::Unspecified),
        since: request.status_timestamp_after.map(earliest_stamp).transpose()?,
    })
}

/// Rounds `time` up to a whole millisecond, since that is the precision that clients see.
fn earliest_stamp(time: Timestamp) -> Result<i64> {
    if !time.is_valid() {
        return Err(Error::invalid("statusTimestampAfter", "is not a time in the years 1 to 9999"));
    }
    Ok((time.0.seconds * 1000 + i64::from(time.0.nanos.unsigned_abs().div_ceil(1_000_000))) * 1000)
}

/// Encodes a list position, with a checksum that ties it to its filter and caller. No secret is
/// needed, since a forged token can only select among the tasks that the forger may list.
fn token(filter: &Filter, place: ListPosition) -> String {
    let place = [&place.stamp.to_be_bytes()[..], place.id.as_bytes()].concat();
    let checksum = digest(&[
        &place,
        filter.scope.agent.as_bytes(),
        filter.scope.caller.as_bytes(),
        filter.context_id.as_deref().unwrap_or_default().as_bytes(),
        &[filter.state.unwrap_or_default() as u8],
        &filter.since.unwrap_or(i64::MIN).to_be_bytes(),
    ]);
    BASE64.encode([&place, &checksum[..9]].concat())
}

fn read_token(filter: &Filter, text: &str) -> Result<ListPosition> {
    if text.is_empty() {
        return Ok(ListPosition::START);
    }
    let place = BASE64.decode(text).ok().and_then(|bytes| {
        let (stamp, rest) = bytes.split_first_chunk()?;
        Some(ListPosition {
            stamp: i64::from_be_bytes(*stamp),
            id: Uuid::from_bytes(*rest.first_chunk()?),
        })
    });
    place.filter(|place| token(filter, *place) == text).ok_or_else(|| {
        Error::invalid(
            "pageToken",
            "is not from a page of this list; keep the filters the same while paging",
        )
    })
}
