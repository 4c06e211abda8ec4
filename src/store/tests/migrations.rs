//! PostgreSQL's migrations, with made-up ones after the real ones, and the installation of its functions.

use std::time::Duration;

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
    site.open().await;
    assert!(migrate(&site, "CREATE TABLE added (); PERFORM 1 / 0;").await.is_err());
    assert_eq!(format_and_new_table(&site).await, (FORMAT, false));
    let racing = (0..4).map(|_| migrate(&site, "CREATE TABLE added ();"));
    futures_util::future::try_join_all(racing).await.unwrap();
    assert_eq!(format_and_new_table(&site).await, (FORMAT + 1, true));
}

/// Stands for another build's texts, in which one function differs and has an argument more.
async fn install_other_texts(site: &Site, record: &str) {
    let sql = format!(
        "DROP FUNCTION a2ad_is_alive;
         CREATE FUNCTION a2ad_is_alive(replica bigint, added integer DEFAULT 0) RETURNS boolean
         LANGUAGE sql AS 'SELECT true';
         UPDATE a2ad_format SET {record}"
    );
    site.connect().await.batch_execute(&sql).await.unwrap();
}

async fn has_own_texts(site: &Site) -> bool {
    site.connect().await.query_one("SELECT NOT a2ad_is_alive(1)", &[]).await.unwrap().get(0)
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_start_replaces_earlier_texts_while_other_replicas_serve() {
    let site = Site::postgres().await;
    let serving = site.open().await;
    serving.shared().unwrap().renew(Duration::from_secs(3600)).await.unwrap();
    for record in
        ["function_hashes = '{old}'", "function_hashes = '{old}', functions_release = '{0, 0, 1}'"]
    {
        install_other_texts(&site, record).await;
        futures_util::future::join_all((0..3).map(|_| site.open())).await;
        assert!(has_own_texts(&site).await, "{record}");
        serving.put(create(Completed, 1)).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn later_texts_are_replaced_only_once_every_replica_has_stopped() {
    let site = Site::postgres().await;
    let serving = site.open().await;
    let another_build = "function_hashes = function_hashes || '{new}'";
    let later_release = "function_hashes = '{new}', functions_release = '{999, 0, 0}'";
    for record in [another_build, later_release] {
        serving.shared().unwrap().renew(Duration::from_secs(3600)).await.unwrap();
        install_other_texts(&site, record).await;
        site.open().await.put(create(Completed, 1)).await;
        assert!(!has_own_texts(&site).await, "{record}");
        serving.shared().unwrap().leave().await.unwrap();
        site.open().await;
        assert!(has_own_texts(&site).await, "{record}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_installed_functions_are_those_that_have_a_file() {
    let site = Site::postgres().await;
    site.open().await;
    let sql = "SELECT substr(proname, 6) || '.sql' FROM pg_proc
               WHERE pronamespace = current_schema::regnamespace ORDER BY 1";
    let rows = site.connect().await.query(sql, &[]).await.unwrap();
    let mut installed = Vec::from_iter(rows.iter().map(|row| row.get::<_, String>(0)));
    installed.sort();
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/postgres/functions");
    let folders =
        std::fs::read_dir(root).unwrap().filter_map(|it| it.unwrap().path().read_dir().ok());
    let mut files =
        Vec::from_iter(folders.flatten().map(|it| it.unwrap().file_name().into_string().unwrap()));
    files.sort();
    assert_eq!(installed, files);
}
