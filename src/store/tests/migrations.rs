//! PostgreSQL's migrations, with made-up ones after the real ones.

use super::*;
use crate::store::format::FORMAT;
use crate::store::postgres::{Address, MIGRATIONS, Postgres};

async fn migrate(site: &Site, next: &str) -> StoreResult<Postgres> {
    Postgres::open(&Address::parse(&site.url)?, &[&MIGRATIONS[..], &[next]].concat()).await
}

async fn format_and_new_table(site: &Site) -> (i32, bool) {
    let sql = "SELECT version, to_regclass('added') IS NOT NULL FROM a2ad_format";
    let row = site.connect().await.query_one(sql, &[]).await.unwrap();
    (row.get(0), row.get(1))
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_migration_is_applied_once_and_whole_or_not_at_all() {
    let site = Site::postgres().await;
    assert!(migrate(&site, "CREATE TABLE added (); PERFORM 1 / 0;").await.is_err());
    assert_eq!(format_and_new_table(&site).await, (FORMAT, false));
    let racing = (0..4).map(|_| migrate(&site, "CREATE TABLE added ();"));
    futures_util::future::try_join_all(racing).await.unwrap();
    assert_eq!(format_and_new_table(&site).await, (FORMAT + 1, true));
}
