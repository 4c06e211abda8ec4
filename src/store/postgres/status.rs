//! Replicas' reports, paused agents, cards, failed deliveries and the backlog.

use tonic::async_trait;
use uuid::Uuid;

use super::Postgres;
use super::pool::{Value, column};
use crate::proto::TaskState;
use crate::store::*;

#[async_trait]
impl StatusStore for Postgres {
    async fn report(&self, status: Vec<u8>) -> StoreResult<Vec<String>> {
        let sql = "SELECT a2ad_report(me => $1, my_status => $2)";
        let rows = self.background.query(sql, &[&self.replica.0, &&*status]).await?;
        Ok(column(&rows, |row| row.get(0)))
    }

    /// The lock keeps the webhook from being replaced or deleted by a statement that cannot yet see the failure.
    async fn record_webhook_failure(
        &self,
        key: &WebhookKey,
        failure: WebhookFailure,
    ) -> StoreResult<Option<i64>> {
        let sql = "INSERT INTO a2ad_webhook_failures AS f
                   SELECT task, id, $4, $5, $6, $7 FROM a2ad_webhooks WHERE (task, id, version) = ($1, $2, $3) FOR SHARE
                   ON CONFLICT (task, id) DO UPDATE SET seq = $4, attempts = $5, error = $7,
                       since = CASE WHEN f.seq = $4 THEN least(f.since, $6) ELSE $6 END
                   RETURNING since";
        let WebhookFailure { seq, attempts, since, error } = failure;
        // PostgreSQL's text cannot hold a zero byte.
        let error = error.replace('\0', "\u{fffd}");
        let values: [&dyn Value; _] =
            [&key.task, &&*key.id, &key.version.0, &seq, &attempts, &since, &&*error];
        Ok(self.calls.query(sql, &values).await?.first().map(|row| row.get(0)))
    }

    async fn card(&self, agent: &str) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM a2ad_cards WHERE agent = $1";
        Ok(self.calls.query(sql, &[&agent]).await?.first().map(|row| row.get(0)))
    }

    async fn put_card(&self, agent: &str, body: Vec<u8>) -> StoreResult<()> {
        let sql =
            "INSERT INTO a2ad_cards VALUES ($1, $2) ON CONFLICT (agent) DO UPDATE SET body = $2";
        self.calls.query(sql, &[&agent, &body]).await.map(drop)
    }

    async fn queued_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>> {
        let sql = "SELECT task, caller FROM a2ad_turns
                   WHERE phase = 1 AND owner IS NULL AND agent = $1 AND NOT is_child
                     AND (SELECT state FROM a2ad_tasks WHERE id = task) = $2 LIMIT $3";
        let rows = self.calls.query(sql, &[&agent, &(TaskState::Submitted as i32), &limit]).await?;
        Ok(column(&rows, |row| (row.get("task"), row.get("caller"))))
    }

    async fn backlog(&self) -> StoreResult<Backlog> {
        let mut backlog = Backlog::default();
        for row in self.calls.query("SELECT * FROM a2ad_backlog()", &[]).await? {
            if let Some(agent) = row.get("of_agent") {
                backlog.agents.push(AgentBacklog {
                    agent,
                    queued: row.get("queued"),
                    queued_since: row.get("since"),
                    parked: row.get("parked"),
                    reruns: row.get("reruns"),
                });
            } else {
                backlog.webhook_events = row.get("queued");
                backlog.webhook_failing_since = row.get("since");
            }
        }
        Ok(backlog)
    }
}
