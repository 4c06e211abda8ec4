//! How far each schedule has come. What a schedule does is in the settings, and is not stored.

use tonic::async_trait;
use uuid::Uuid;

use super::StoreResult;

/// Times are in seconds since 1970.
#[derive(Clone, Default)]
pub(crate) struct ScheduleRow {
    pub(crate) name: String,
    /// This is 0 until the row is stored, and rises with each change.
    pub(crate) version: i64,
    /// Tells whether the times have changed. It is empty once the schedule has been removed.
    pub(crate) timing: String,
    pub(crate) is_paused: bool,
    /// Every tick up to this time has been run or skipped. It never goes back.
    pub(crate) position: i64,
    #[cfg_attr(not(feature = "admin"), expect(dead_code, reason = "only operators are shown it"))]
    pub(crate) last_tick: Option<i64>,
    /// The task of the last run, which may have been removed since.
    pub(crate) last_task: Option<Uuid>,
}

#[async_trait]
pub(crate) trait ScheduleStore: Send + Sync {
    async fn get(&self, name: &str) -> StoreResult<Option<ScheduleRow>>;

    async fn all(&self) -> StoreResult<Vec<ScheduleRow>>;

    /// Stores the timing, the pause and the position under the next version. Returns false, and stores
    /// nothing, if the stored version is no longer the row's. Only a commit changes the last run.
    async fn put(&self, row: ScheduleRow) -> StoreResult<bool>;
}
