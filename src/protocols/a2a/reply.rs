//! The answers that hold tasks or events. They stay encoded until a binding sends them.

use prost::Message as _;

use crate::basics::budget::Reservation;
use crate::proto::{ListTasksResponse, Update};
use crate::task::{PackedTask, Rope, field_len};
use crate::tasks::{Output, Page};

pub(super) enum Reply {
    /// A `Task`.
    Task(Box<PackedTask>),
    /// A `SendMessageResponse` or a `StreamResponse` that holds a task.
    WrappedTask(Box<PackedTask>),
    /// Any other `SendMessageResponse` or `StreamResponse`. The two have the same fields.
    Update(Update),
    /// A `ListTasksResponse`, with its tasks apart.
    Page(Vec<PackedTask>, Box<ListTasksResponse>),
}

/// The number of the field that holds the task, or the tasks, in each of those responses.
const TASK_FIELD: u32 = 1;

impl Reply {
    pub(super) fn encoded_len(&self) -> usize {
        let in_field = |task: &PackedTask| field_len(task.encoded_len());
        match self {
            Self::Task(task) => task.encoded_len(),
            Self::WrappedTask(task) => in_field(task),
            Self::Update(update) => update.encoded_len(),
            Self::Page(tasks, rest) => {
                tasks.iter().map(in_field).sum::<usize>() + rest.encoded_len()
            }
        }
    }

    pub(super) fn tasks_mut(&mut self) -> &mut [PackedTask] {
        match self {
            Self::Task(task) | Self::WrappedTask(task) => std::slice::from_mut(task),
            Self::Page(tasks, _) => tasks,
            Self::Update(_) => &mut [],
        }
    }

    /// Adds the encoding to `out`, and the tasks' reservations to `reserved`.
    pub(super) fn encode_into(self, out: &mut Rope, reserved: &mut Reservation) {
        let mut in_field = |task: PackedTask, out: &mut Rope| {
            out.field_start(TASK_FIELD, task.encoded_len());
            reserved.absorb(task.encode_into(out));
        };
        match self {
            Self::Task(task) => reserved.absorb(task.encode_into(out)),
            Self::WrappedTask(task) => in_field(*task, out),
            Self::Update(update) => out.message(&update),
            Self::Page(tasks, rest) => {
                for task in tasks {
                    in_field(task, out);
                }
                out.message(&*rest);
            }
        }
    }
}

impl From<Output> for Reply {
    fn from(output: Output) -> Self {
        match output {
            Output::Task(task) => Self::WrappedTask(task),
            Output::Update(update) => Self::Update(update),
        }
    }
}

impl From<Box<PackedTask>> for Reply {
    fn from(task: Box<PackedTask>) -> Self {
        Self::Task(task)
    }
}

impl From<Page> for Reply {
    fn from(page: Page) -> Self {
        Self::Page(page.tasks, page.rest)
    }
}
