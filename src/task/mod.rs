//! The lifecycle as pure functions: what a turn may do, which event may follow, and what each
//! event does to a task.

mod answer_id;
mod calls;
pub(crate) mod check;
pub(crate) mod chunks;
mod event;
mod index;
mod inline;
mod memory;
mod open_files;
mod packed;
mod parts;
mod phase;
mod print;
mod progress;
mod question;
mod raw;
mod request;
mod rerun;
mod retry_marks;
#[cfg(feature = "schema")]
mod schema;
mod steps;
mod stop_reason;
pub(crate) mod structured_input;
#[cfg(test)]
mod tests;
mod turn;
mod wait;
mod wake;
mod weight;

pub use stop_reason::StopReason;
pub use wait::{Wait, WokenBy};

pub(crate) use answer_id::{AnswerId, PastAnswer};
pub(crate) use calls::{Ancestry, fingerprint_of_call};
#[cfg(feature = "upstream")]
pub(crate) use event::drop_closing_part;
pub(crate) use event::{Event, Refusal, Run};
pub(crate) use index::{ArtifactEntry, ArtifactIndex, Content, StatusIndex};
pub(crate) use inline::{ESCAPED, InlineLimit};
pub(crate) use memory::{MemoryChange, merge_memories, replay_changes};
pub(crate) use open_files::{INCOMPLETE_FILE, incomplete_file};
pub(crate) use packed::{ARTIFACT_OVERHEAD, Artifacts, PackedTask, Rope, TaskFold, View};
pub(crate) use parts::field_len;
pub(crate) use phase::Phase;
pub(crate) use progress::{Change, Position, Progress, Status};
pub(crate) use question::{ANSWERS_KEY, AnswerDetails, Asking, Terms};
pub(crate) use raw::RawPart;
pub(crate) use request::{CHILD_KEY_PREFIX, LastWait, PARENT_KEY, Tick};
pub(crate) use request::{
    Parent, REPEAT_KEY, RequestOptions, TurnRequest, WebhookConfig, WebhookDialect, is_servers_key,
};
pub(crate) use rerun::{Interruption, Losses, Rerun};
#[cfg(feature = "admin")]
pub(crate) use retry_marks::RETRY_KEY;
pub(crate) use retry_marks::{mark_retry, unmark_retry};
pub(crate) use steps::{
    LastTurn, PlacedStep, checkpoint_mark, reopen_failure, reopen_from, step_named,
};
pub(crate) use steps::{
    Ledger, Match, RetryPolicy, StepBody, StepCall, StepFailure, StepHeader, StepKind, StepStatus,
    TryOutcome, Usage, check_name,
};
pub(crate) use turn::{Effect, Input, TurnRecord, TurnState};
pub(crate) use wait::AwaitedChildren;
pub(crate) use wake::{Awaited, ChildCounts, News, WaitChange, WaitState};
pub(crate) use weight::{Shape, Weight};
