//! Fails the unfinished tasks that readers find damaged.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use tracing::Instrument;

use super::{Replica, end};
use crate::store::Head;

pub(crate) struct DamageHandler {
    pub(crate) replica: Arc<Replica>,
    pub(crate) damaged: Mutex<mpsc::Receiver<Head>>,
}

impl DamageHandler {
    pub(crate) async fn run(self: Arc<Self>) {
        while let Some(head) = self.damaged.lock().await.recv().await {
            let task = head.id.to_string();
            let context = &*head.context_id;
            let caller = &*head.scope.caller;
            let span = tracing::info_span!("turn", task, context, caller);
            if let Err(cause) = end::fail_damaged(&self.replica, &head).instrument(span).await {
                tracing::warn!(task = %head.id, %cause, "cannot fail a damaged task");
            }
        }
    }
}
