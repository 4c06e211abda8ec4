//! Which database roles can use the store.

use super::connecting::{SERVE, serves};
use super::upgrade::{FORMAT_1, FORMAT_2};
use super::*;

/// A database that grants whatever its owner makes to an API role, and to a group of servers.
/// Roles belong to the whole cluster, so `@` in SQL stands for a prefix of this test's own.
struct Hosted(Database);

impl Hosted {
    async fn new() -> Self {
        let hosted = Self(Database::new().await);
        let roles =
            "CREATE ROLE @owner LOGIN PASSWORD 'p'; GRANT CREATE ON SCHEMA public TO @owner;
            CREATE ROLE @api ROLE @owner; CREATE ROLE @gateway LOGIN NOINHERIT IN ROLE @api;
            CREATE ROLE @servers; CREATE ROLE @member LOGIN PASSWORD 'p' IN ROLE @servers;
            CREATE ROLE @server LOGIN PASSWORD 'p'; CREATE ROLE @reader LOGIN;
            ALTER DEFAULT PRIVILEGES FOR ROLE @owner GRANT ALL ON TABLES TO @api, @servers;
            ALTER DEFAULT PRIVILEGES FOR ROLE @owner GRANT SELECT ON TABLES TO @reader;
            ALTER DEFAULT PRIVILEGES FOR ROLE @owner GRANT ALL ON FUNCTIONS TO @api;
            SET ROLE @owner; CREATE TABLE theirs ()";
        hosted.sql(roles).await;
        hosted
    }

    async fn sql(&self, sql: &str) -> Vec<String> {
        self.0.sql(&sql.replace('@', &self.0.name)).await
    }

    async fn with_format_1() -> Self {
        let hosted = Self::new().await;
        hosted.sql(&format!("SET ROLE @owner; DO $old$ BEGIN {FORMAT_1} END $old$")).await;
        hosted
    }

    fn replica(&self, role: &str) -> Setup {
        replica(&format!("{}?user={}{role}&password=p", self.0.url, self.0.name), &[])
    }

    /// Those of the test's roles that have any privilege on any table or function of the store.
    async fn admitted(&self) -> Vec<String> {
        self.sql(
            "SELECT replace(rolname, '@', '') FROM pg_roles r WHERE starts_with(rolname, '@') AND (
                 EXISTS (SELECT FROM pg_class WHERE relname LIKE 'a2ad%' AND relkind = 'r' AND has_table_privilege(
                     r.oid, oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, REFERENCES, TRIGGER'))
                 OR EXISTS (SELECT FROM pg_proc WHERE proname LIKE 'a2ad%' AND has_function_privilege(r.oid, oid, 'EXECUTE'))
             ) ORDER BY 1",
        )
        .await
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_new_store_is_closed_to_other_roles_until_its_owner_grants_it() {
    let hosted = Hosted::new().await;
    serves(hosted.replica("owner")).await;
    assert_eq!(hosted.admitted().await, ["owner"]);
    assert_eq!(hosted.sql("SELECT has_table_privilege('@api', 'theirs', 'SELECT')").await, ["t"]);
    let refusal = hosted.replica("server").refusal(&SERVE).await;
    assert!(refusal.contains("a2ad_grant"), "{refusal}");

    let grants =
        "SET ROLE @owner; SELECT a2ad_grant('@server'); GRANT SELECT ON a2ad_tasks TO @reader";
    hosted.sql(grants).await;
    serves(hosted.replica("owner")).await;
    serves(hosted.replica("server")).await;
    assert_eq!(hosted.admitted().await, ["owner", "reader", "server"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_migration_closes_the_store_to_all_but_the_roles_that_could_serve() {
    for is_by_administrator in [false, true] {
        let hosted = Hosted::with_format_1().await;
        hosted.sql("GRANT ALL ON ALL TABLES IN SCHEMA public TO @server").await;
        assert!(hosted.admitted().await.contains(&"api".into()));
        let first = match is_by_administrator {
            true => replica(&hosted.0.url, &[]),
            false => hosted.replica("owner"),
        };
        let warning = serves(first).await.logged("closed a2ad's tables").await;
        assert!(warning.contains("api") && warning.contains("reader"), "{warning}");
        assert_eq!(hosted.admitted().await, ["member", "owner", "server", "servers"]);
        for role in ["owner", "server", "member"] {
            serves(hosted.replica(role)).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_login_that_served_through_the_api_role_keeps_its_access_without_that_role() {
    let hosted = Hosted::with_format_1().await;
    hosted.sql("GRANT @api TO @server").await;
    serves(hosted.replica("owner")).await;
    assert_eq!(hosted.admitted().await, ["member", "owner", "server", "servers"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_migration_adds_to_the_schema_of_the_store_when_another_comes_first() {
    let hosted = Hosted::with_format_1().await;
    hosted.sql("CREATE SCHEMA AUTHORIZATION @owner").await;
    serves(hosted.replica("owner")).await;
    let schemas = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'a2ad%'";
    assert_eq!(hosted.sql(schemas).await, ["public"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_grants_on_a_store_of_format_2_carry_over_and_nothing_else_is_opened() {
    for is_by_administrator in [false, true] {
        let hosted = Hosted::new().await;
        hosted.0.sql(&format!("SET ROLE {}owner; {FORMAT_2}", hosted.0.name)).await;
        let grants = "SET ROLE @owner; DELETE FROM a2ad_replicas;
            REVOKE ALL ON ALL TABLES IN SCHEMA public FROM @api, @servers;
            REVOKE ALL ON ALL FUNCTIONS IN SCHEMA public FROM @api;
            SELECT a2ad_grant('@server'); GRANT EXECUTE ON FUNCTION a2ad_backlog TO @reader";
        hosted.sql(grants).await;
        let refusal = hosted.replica("server").refusal(&SERVE).await;
        assert!(refusal.contains("as the role that owns"), "{refusal}");

        let first = match is_by_administrator {
            true => replica(&hosted.0.url, &[]),
            false => hosted.replica("owner"),
        };
        serves(first).await;
        assert_eq!(hosted.admitted().await, ["owner", "reader", "server"]);
        serves(hosted.replica("server")).await;
        hosted.sql("SET ROLE @reader; SELECT FROM a2ad_turns, a2ad_steps, a2ad_backlog()").await;
        let gained = "SELECT has_table_privilege('@reader', 'a2ad_turns', 'INSERT, UPDATE, DELETE')
                          OR has_function_privilege('@reader', 'a2ad_finish_purge()', 'EXECUTE')";
        assert_eq!(hosted.sql(gained).await, ["f"]);
        let owners = "SELECT relowner::regrole FROM pg_class WHERE relname LIKE 'a2ad%'
                      UNION SELECT proowner::regrole FROM pg_proc WHERE proname LIKE 'a2ad%'";
        assert_eq!(hosted.sql(owners).await, [format!("{}owner", hosted.0.name)]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn another_role_serves_with_later_functions_and_needs_the_owner_to_replace_earlier_ones() {
    let hosted = Hosted::new().await;
    serves(hosted.replica("owner")).await;
    let later = "SELECT a2ad_grant('@server'); DELETE FROM a2ad_replicas;
                 UPDATE a2ad_format SET function_hashes = function_hashes || '{new}'";
    hosted.sql(later).await;
    serves(hosted.replica("server")).await;

    hosted
        .sql("DROP FUNCTION a2ad_store_heads; UPDATE a2ad_format SET function_hashes = '{old}'")
        .await;
    let refusal = hosted.replica("server").refusal(&SERVE).await;
    assert!(refusal.contains("as the role that owns"), "{refusal}");
    serves(hosted.replica("owner")).await;
    serves(hosted.replica("server")).await;
    assert_eq!(hosted.admitted().await, ["owner", "server"]);
}
