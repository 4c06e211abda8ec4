//! Reading all of a store in order to check it, without changing or migrating it.

use tonic::async_trait;
use uuid::Uuid;

use super::{Head, Note, Scope, Store, StoreResult, StoredMemory};

/// How many heads or memories one call returns.
pub(super) const INSPECTED_AT_ONCE: i64 = 200;

/// What a body that is stored beside a task's log holds.
#[derive(Clone, Copy)]
pub(crate) enum BodyKind {
    Webhook,
    Note(Note),
    /// No release that writes this format has a note with this number.
    UnknownNote(i32),
}

impl BodyKind {
    /// Takes the number of a note's kind, or `None` for a webhook.
    pub(super) fn numbered(number: Option<i32>) -> Self {
        let Some(number) = number else { return Self::Webhook };
        Note::numbered(number).map_or(Self::UnknownNote(number), Self::Note)
    }
}

#[async_trait]
pub(crate) trait Inspector: Send + Sync {
    /// The store, of which only the methods that read tasks may be used.
    fn store(&self) -> &dyn Store;

    /// Whether the store has this build's format. Only then are its turns and waits read and checked.
    fn has_current_format(&self) -> bool;

    /// Describes what is wrong with the store's own structure, such as its indexes and counts, and with
    /// its dedupe keys, links and cards.
    async fn structure(&self) -> StoreResult<Vec<String>>;

    /// The next heads in order of id. One that is damaged is given as the reason.
    async fn next_heads(&mut self) -> StoreResult<Vec<Result<Head, (Uuid, String)>>>;

    /// The notes and webhooks of the tasks from `first` to `last`.
    async fn bodies(&self, first: Uuid, last: Uuid) -> StoreResult<Vec<(Uuid, BodyKind, Vec<u8>)>>;

    /// The next memories, each with its scope and context.
    async fn next_memories(&mut self) -> StoreResult<Vec<(Scope, String, StoredMemory)>>;
}
