//! The tasks' logs, in three parts: the [`LogWriter`] takes events to the [`CommitLoop`], the [`LogReader`] reads them
//! back, and [`Followers`] are told of new ones.

mod commit;
mod commit_queue;
mod download;
mod follower;
mod followers;
mod pending;
mod private_json;
mod question;
mod reader;
mod steps;
mod stop;
mod task_writer;
mod tasks;
mod token_metric;
mod writer;

pub(crate) use commit::{CommitLoop, log_rows};
pub(crate) use download::{Download, Selection};
pub(crate) use follower::Follower;
pub(crate) use followers::Followers;
pub(crate) use pending::{NewChild, Staged, StagedStep};
pub(crate) use reader::{COPIES_IN_A_TURN, DAMAGED, LogReader, parse_task_id};
pub(crate) use stop::StopSignal;
pub(crate) use task_writer::{Refused, TaskWriter, WriteId};
pub(crate) use tasks::Read;
pub(crate) use writer::LogWriter;
