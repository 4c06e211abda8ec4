//! Stored formats, and which migrations a store still needs.
//!
//! Each back end has a `migrations` folder, in which migration N takes a store from format N - 1
//! to format N in one transaction. An empty store has format 0, and so is made by the same steps.

use super::StoreResult;

/// The format that this build writes.
pub(super) const FORMAT: i32 = 3;

/// The SQL of one back end's migrations, in order from the first.
pub(super) type Migrations = [&'static str; FORMAT as usize];

/// The migrations that a store of format `stored` lacks, each with the format that it leads to.
/// A store that is newer than the last of them is refused.
pub(super) fn missing<'a>(migrations: &[&'a str], stored: i32) -> StoreResult<Vec<(i32, &'a str)>> {
    let newest = migrations.len();
    if i64::from(stored) > newest as i64 {
        let advice = "upgrade a2ad, or go back to a backup from before the store was upgraded";
        return Err(format!(
            "it has format {stored}, and this a2ad reads up to {newest}; {advice}"
        )
        .into());
    }
    Ok((1..).zip(migrations.iter().copied()).filter(|(format, _)| *format > stored).collect())
}

/// Tells the operator that an existing store has changed its format.
pub(super) fn log_upgrade(from: i32, to: i32) {
    if (1..to).contains(&from) {
        tracing::info!(
            from,
            to,
            "upgraded the store's format; older releases no longer start on it"
        );
    }
}
