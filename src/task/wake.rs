//! The rule that ends a parked task's wait.
//!
//! The store only counts what a task's children do, and queues the task's turn once a count reaches
//! a mark or its time has come. [`WaitState::look`] then decides whether the wait is over.

use super::{AwaitedChildren, WokenBy};
use crate::proto::TaskState;

/// What a task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Awaited {
    pub(crate) children: AwaitedChildren,
    /// The time in microseconds at which the wait ends, whatever the children do.
    pub(crate) until: Option<i64>,
}

/// How often a task's children have had something to tell it. These counts only rise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct News {
    /// Endings and questions together.
    pub(crate) all: i64,
    pub(crate) questions: i64,
}

/// The counts that a store keeps of a task's children, or an amount to add to each of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ChildCounts {
    /// The children that have neither ended nor asked. A new child adds one.
    pub(crate) working: i64,
    /// The children that wait for an answer.
    pub(crate) asking: i64,
    pub(crate) news: News,
}

/// What a store knows of a task's last wait and of its children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WaitState {
    /// This is set from the beginning of a wait until its end.
    pub(crate) awaited: Option<Awaited>,
    /// What ended the last wait, unless another has begun.
    pub(crate) woken_by: Option<WokenBy>,
    pub(crate) children: ChildCounts,
    /// The news as they were when a wait for children last ended.
    pub(crate) seen: News,
    /// How many children the tree below the task has had, if it is a root.
    pub(crate) descendants: i64,
}

/// What a write does to its task's wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitChange {
    /// The store queues the parked turn once either count of the news is at its `mark` or past it.
    Begin {
        awaited: Awaited,
        mark: Option<News>,
    },
    End {
        woken_by: WokenBy,
        seen: News,
    },
}

impl ChildCounts {
    /// What a child's change of state adds to its parent's counts, if anything.
    pub(crate) fn change(before: TaskState, after: TaskState) -> Option<Self> {
        if before == after || !(before.is_settled() || after.is_settled()) {
            return None;
        }
        let gained = |is: fn(TaskState) -> bool| i64::from(is(after)) - i64::from(is(before));
        Some(Self {
            working: -gained(TaskState::is_settled),
            asking: gained(TaskState::is_interrupted),
            news: News { all: after.is_settled().into(), questions: after.is_interrupted().into() },
        })
    }
}

impl WaitState {
    /// Begins a wait. The counts may be out of date: the mark is then reached early, but never late.
    pub(crate) fn begin(&self, awaited: Awaited) -> WaitChange {
        let ChildCounts { working, news, .. } = self.children;
        let after = |more: i64| News { all: news.all + more, questions: news.questions + 1 };
        let mark = match awaited.children {
            AwaitedChildren::None => None,
            children if self.children_end(children) => Some(news),
            AwaitedChildren::Any => Some(after(1)),
            AwaitedChildren::All => Some(after(working.max(1))),
        };
        WaitChange::Begin { awaited, mark }
    }

    /// Ends the task's wait if that is over at `now`, and otherwise begins it again with a later mark.
    /// Returns `None` if the task is not waiting.
    pub(crate) fn look(&self, now: i64) -> Option<WaitChange> {
        let awaited = self.awaited?;
        let woken_by = if self.children_end(awaited.children) {
            WokenBy::Children
        } else if awaited.until.is_some_and(|until| until <= now) {
            WokenBy::Timer
        } else {
            return Some(self.begin(awaited));
        };
        // A wait for a time alone leaves the news for the next wait for children.
        let ignores_children = awaited.children == AwaitedChildren::None;
        let seen = if ignores_children { self.seen } else { self.children.news };
        Some(WaitChange::End { woken_by, seen })
    }

    fn children_end(&self, awaited: AwaitedChildren) -> bool {
        let ChildCounts { working, asking, news } = self.children;
        let has_news = news.all > self.seen.all;
        let has_question = news.questions > self.seen.questions && asking > 0;
        match awaited {
            AwaitedChildren::None => false,
            _ if working + asking == 0 => true,
            AwaitedChildren::Any => has_news,
            AwaitedChildren::All => has_question || (has_news && working == 0),
        }
    }
}
