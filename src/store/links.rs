//! The link between a parent and a child, which lasts as long as either task is stored.

use std::sync::Arc;

use uuid::Uuid;

use super::Head;
use crate::task::Ancestry;

/// What is stored with a new child.
#[derive(Clone)]
pub(crate) struct ChildLink {
    /// The name by which the parent knows the child.
    pub(crate) key: String,
    /// Tells a repeat of the call from another call with the same key.
    pub(crate) fingerprint: i64,
    pub(crate) detached: bool,
    /// The task at the top of the tree, which counts its descendants.
    pub(crate) root: Uuid,
    pub(crate) ancestry: Ancestry,
}

/// A child as its parent's link names it.
#[derive(Debug, PartialEq)]
pub(crate) struct StoredChild {
    pub(crate) key: String,
    pub(crate) id: Uuid,
    pub(crate) agent: Arc<str>,
    /// A link from format 2 has none.
    pub(crate) fingerprint: Option<i64>,
    pub(crate) detached: bool,
    /// This is `None` once the child has been removed.
    pub(crate) head: Option<Head>,
}

/// A task that is stored already, or was, and becomes a child of the task that is written. Any link that
/// it has is replaced.
pub(crate) struct AdoptedChild {
    pub(crate) id: Uuid,
    pub(crate) key: String,
    pub(crate) agent: Arc<str>,
    pub(crate) fingerprint: Option<i64>,
    pub(crate) detached: bool,
    pub(crate) root: Uuid,
    pub(crate) ancestry: Ancestry,
    /// If the child has ended or asks, the parent has yet to hear of that.
    pub(crate) is_news: bool,
}
