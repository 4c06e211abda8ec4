//! What a parked task waits for.

use std::time::Duration;

/// What ends a [wait](crate::TaskHandle::wait).
///
/// A wait for children also ends when one of them asks a new question.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Wait {
    pub(crate) children: AwaitedChildren,
    pub(crate) time: Option<Duration>,
}

/// These numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AwaitedChildren {
    None = 0,
    Any = 1,
    All = 2,
}

impl AwaitedChildren {
    pub(crate) fn numbered(number: i32) -> Option<Self> {
        [Self::None, Self::Any, Self::All].into_iter().find(|it| *it as i32 == number)
    }
}

impl Wait {
    /// Waits until every child has ended.
    pub fn all_children() -> Self {
        Self { children: AwaitedChildren::All, time: None }
    }

    /// Waits until a child has ended since the last wait for children, or none is unfinished.
    pub fn any_child() -> Self {
        Self { children: AwaitedChildren::Any, time: None }
    }

    /// Waits for this long, whatever the children do.
    pub fn time(time: Duration) -> Self {
        Self { children: AwaitedChildren::None, time: Some(time) }
    }

    /// Waits no longer than this.
    pub fn at_most(self, time: Duration) -> Self {
        Self { time: Some(time), ..self }
    }
}

/// What ended a task's last wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WokenBy {
    /// The children that it waited for have ended, or one has asked a question.
    Children,
    /// Its time is up.
    Timer,
    /// Nobody has answered its [question](crate::Question::timeout) in time.
    Timeout,
}

impl WokenBy {
    /// The number under which this is stored.
    pub(crate) fn number(self) -> i32 {
        match self {
            Self::Children => 1,
            Self::Timer => 2,
            Self::Timeout => 3,
        }
    }

    pub(crate) fn numbered(number: i32) -> Option<Self> {
        [Self::Children, Self::Timer, Self::Timeout].into_iter().find(|it| it.number() == number)
    }
}
