//! Passes a replica's demand to the function in `functions/acquire/acquire.sql`, and sorts its answer.

use tokio_postgres::Row;
use uuid::Uuid;

use super::Postgres;
use super::call::Arguments;
use super::pool::STATEMENT_TIMEOUT;
use super::rows::{HEAD, to_whole_head};
use crate::proto::TaskState;
use crate::store::{
    ACQUIRE_LIMIT, AgentDemand, AgentWork, COUNTED_TURNS, Demand, StoreResult, Version, WebhookKey,
    Work, states,
};

impl Postgres {
    pub(super) async fn acquire_work(&self, demand: &Demand) -> StoreResult<Work> {
        let arguments = self.arguments_for(demand).await?;
        let sql = format!(
            "SELECT {HEAD}, kind, place, n, (webhook).task AS webhook_task,
                    (webhook).id AS webhook_id, (webhook).version AS webhook_version
             FROM a2ad_acquire({})",
            arguments.text()
        );
        let rows = self.call_within(STATEMENT_TIMEOUT, &sql, &arguments).await?;

        let mut work = Work::default();
        work.agents.resize_with(demand.agents.len(), AgentWork::default);
        for row in &rows {
            match row.get::<_, &str>("kind") {
                "queued" => agent_of(&mut work, row)?.turns.extend(to_whole_head(row)),
                "waiting" => agent_of(&mut work, row)?.waiting = row.get("n"),
                "lost" => work.lost.extend(to_whole_head(row)),
                "orphan" => match to_whole_head(row) {
                    Some(head) => work.orphans.push(head),
                    None => self.give_up_on_orphan(row.get(0)).await?,
                },
                "webhook" => work.webhooks.push(WebhookKey {
                    task: row.get("webhook_task"),
                    id: row.get("webhook_id"),
                    version: Version(row.get("webhook_version")),
                }),
                "more" => work.has_more = true,
                // A later release's function may say more than this one asks.
                _ => {}
            }
        }
        Ok(work)
    }

    async fn arguments_for(&self, demand: &Demand) -> StoreResult<Arguments> {
        let mut arguments = self.arguments().await?;
        arguments.value("me", self.replica.0);
        arguments.value("new_version", Version::random().0);
        arguments.value("moment", demand.now);
        arguments.value("most", ACQUIRE_LIMIT);
        arguments.value("most_counted", COUNTED_TURNS);
        arguments.value("takes_over", demand.takes_over);
        arguments.value("lists_own", demand.lists_own);
        arguments.value("orphans_retry_at", demand.orphans_retry_at);
        arguments.value("terminal", states(TaskState::is_terminal));
        arguments.rows("demands", "a2ad_demand", |rows| {
            for AgentDemand { agent, slots, last_caller, .. } in &demand.agents {
                rows.push(&[&&**agent, slots, &&**last_caller])?;
            }
            Ok(())
        })?;
        arguments.rows("only_children_of", "a2ad_scope", |rows| {
            for AgentDemand { agent, only_children_of, .. } in &demand.agents {
                for caller in only_children_of {
                    rows.push(&[&&**agent, &&**caller])?;
                }
            }
            Ok(())
        })?;
        Ok(arguments)
    }

    /// An orphan whose head is damaged cannot be canceled, and would be handed out for ever.
    async fn give_up_on_orphan(&self, child: Uuid) -> StoreResult<()> {
        let sql = "UPDATE a2ad_links SET cancel_due = NULL WHERE child = $1";
        self.background.query(sql, &[&child]).await.map(drop)
    }
}

fn agent_of<'a>(work: &'a mut Work, row: &Row) -> StoreResult<&'a mut AgentWork> {
    let place = usize::try_from(row.get::<_, i64>("place") - 1)?;
    Ok(work.agents.get_mut(place).ok_or("a row names no agent")?)
}
