//! Erasing all that is stored for a caller, a context, or one caller's context.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::changes::AT_ONCE;
use super::tasks::{check_caller, children};
use super::{Admin, Operator, to_the_end};
use crate::auth::credentials_owner;
use crate::error::{Error, Kind, Result};
use crate::proto::admin::{PurgeRequest, PurgeResponse};
use crate::runtime::parse_task_id;
use crate::store::{
    Head, ListPosition, PurgeSubject, Search, UsageQuery, all_states, is_named_after,
};
use crate::task::check;

/// A batch is small, so that it never keeps a commit waiting for long.
const BATCH: usize = 250;

/// How many children's ancestries are read at once.
const ANCESTRIES_AT_ONCE: i64 = 5000;

/// How often the subject's tasks are looked for, since running ones can make more.
const ROUNDS: usize = 4;

const REMAINS_OF_SQLITE: &str = "Backups, replaced stores and logs still have what they had. So may the disk's free blocks, \
    and whatever agents and webhooks were sent.";
const REMAINS_OF_POSTGRES: &str = "PostgreSQL keeps the old rows until it has vacuumed them, and their bytes until it reuses \
    the space or VACUUM FULL is run. Its write-ahead log, standbys and backups have them too, and so may logs, agents and \
    the receivers of webhooks.";

/// What a search has found of the subject.
#[derive(Default)]
struct Found {
    /// A parent comes before its descendants in other contexts.
    tasks: Vec<Uuid>,
    seen: HashSet<Uuid>,
    /// These include the messages that their agents have not yet decided on.
    unfinished: Vec<Head>,
    /// The subject, and the contexts that were made for those descendants.
    subjects: Vec<PurgeSubject>,
}

impl Found {
    /// The one caller whose tasks are wanted, with those of its users, if the purge names one.
    fn caller(&self) -> Option<&str> {
        match self.subjects.first()? {
            PurgeSubject::Caller(caller) => Some(caller),
            PurgeSubject::Context { caller, .. } => caller.as_deref(),
        }
    }

    fn add_contexts_made_for(&mut self, children: &[Head]) {
        for child in children.iter().filter(|it| is_named_after(&it.context_id, it.id)) {
            let caller = self.caller().map(|_| child.scope.caller.to_string());
            self.subjects.push(PurgeSubject::Context { id: child.context_id.clone(), caller });
        }
    }
}

/// Whether a purge of `subject` erases what is `caller`'s.
fn covers(subject: &str, caller: &str) -> bool {
    subject == caller || subject == credentials_owner(caller)
}

impl Admin {
    pub(super) async fn purge(
        self: &Arc<Self>,
        operator: &Operator,
        request: PurgeRequest,
    ) -> Result<PurgeResponse> {
        request.caller.as_deref().map_or(Ok(()), check_caller)?;
        let subject = match (request.caller, request.context_id) {
            (caller, Some(id)) => {
                check::required_id("contextId", &id)?;
                PurgeSubject::Context { id, caller }
            }
            (Some(caller), None) => PurgeSubject::Caller(caller),
            (None, None) => return Err(Error::invalid("caller", "is required without contextId")),
        };
        let admin = self.clone();
        let operator = operator.clone();
        to_the_end(async move { admin.erase(&operator, subject, request.dry_run).await }).await
    }

    async fn erase(
        &self,
        operator: &Operator,
        subject: PurgeSubject,
        is_dry_run: bool,
    ) -> Result<PurgeResponse> {
        let is_shared = self.replica().store.shared().is_some();
        let remains = String::from(if is_shared { REMAINS_OF_POSTGRES } else { REMAINS_OF_SQLITE });
        let mut erased = PurgeResponse { remains, ..PurgeResponse::default() };
        let mut found = self.find(operator, &subject).await?;
        (erased.webhooks, erased.dedupe_records) =
            self.store().count_attached(&found.tasks).await?;
        if let PurgeSubject::Caller(caller) = &subject {
            let query = UsageQuery { by_caller: true, limit: i64::MAX, ..UsageQuery::ALL };
            let mut sums = self.store().usage(&query).await?;
            sums.retain(|sum| sum.caller.as_ref().is_some_and(|it| covers(caller, it)));
            erased.usage_records = sums.iter().map(|sum| sum.calls.cast_unsigned()).sum();
        }
        if is_dry_run {
            erased.tasks = found.tasks.len() as i64;
            erased.memories = self.purge_memories(&found, true).await?;
            return Ok(erased);
        }
        tracing::info!(operator = &*operator.name, ?subject, "an operator began a purge");
        for _ in 0..ROUNDS {
            if !found.unfinished.is_empty() {
                let ending = stream::iter(found.unfinished)
                    .map(|head| async move { self.tasks(operator).end(&head).await });
                ending.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
                // A task may have made children until it was canceled.
                found = self.find(operator, &subject).await?;
            }
            erased.memories += self.purge_memories(&found, false).await?;
            // Descendants go first, so that a purge that is interrupted can still find them.
            for batch in found.tasks.rchunks(BATCH).filter(|_| found.unfinished.is_empty()) {
                erased.tasks += self.store().delete_tasks(batch).await?.len() as i64;
            }
            found = self.find(operator, &subject).await?;
            if found.tasks.is_empty() {
                break;
            }
        }
        // Deleting the tasks has folded their usage into the totals.
        if let PurgeSubject::Caller(caller) = &subject {
            self.store().purge_usage(caller).await?;
        }
        self.store().finish_purge().await.map_err(|cause| {
            Kind::Unavailable
                .because(format!("the tasks are deleted, but traces remain: {cause}; purge again"))
        })?;
        let tasks = erased.tasks;
        let left = found.tasks.len();
        tracing::info!(
            operator = &*operator.name,
            ?subject,
            tasks,
            left,
            "an operator's purge has ended"
        );
        if left > 0 {
            return Err(Kind::UnsupportedOperation.because(format!(
                "{tasks} tasks were erased, and {left} are left: they are new, or a parent in another context still needs \
                 them; stop the caller or cancel that parent, and purge again"
            )));
        }
        Ok(erased)
    }

    async fn purge_memories(&self, found: &Found, is_dry_run: bool) -> Result<i64> {
        let mut count = 0;
        for subject in &found.subjects {
            count += self.store().purge_memories(subject, is_dry_run).await?;
        }
        Ok(count)
    }

    async fn find(&self, operator: &Operator, subject: &PurgeSubject) -> Result<Found> {
        let mut found = Found { subjects: vec![subject.clone()], ..Found::default() };
        let mut searched = 0;
        while searched < found.subjects.len() {
            let mut context_ids = HashSet::new();
            while let Some(subject) = found.subjects.get(searched).cloned() {
                let (caller, context_id) = subject.caller_and_context();
                context_ids.extend(context_id.clone());
                let states = all_states().collect();
                let mut search = Search { states, caller, context_id, ..Search::default() };
                self.add_matches(operator, &search, &mut found).await?;
                // The later subjects each name the very caller whose context they are.
                if let Some(back_end) = search.caller.take().filter(|_| searched == 0) {
                    for user in self.store().users_with_tasks(&back_end).await? {
                        search.caller = Some(user);
                        self.add_matches(operator, &search, &mut found).await?;
                    }
                }
                searched += 1;
            }
            if !context_ids.is_empty() {
                self.add_descendants(operator, &context_ids, &mut found).await?;
            }
        }
        Ok(found)
    }

    async fn add_matches(
        &self,
        operator: &Operator,
        search: &Search,
        found: &mut Found,
    ) -> Result<()> {
        let mut after = Some(ListPosition::START);
        while let Some(position) = after {
            let heads = self.store().search(search, position, BATCH as i64).await?;
            after = heads.last().map(ListPosition::of);
            self.add(operator, heads, found).await?;
        }
        Ok(())
    }

    /// Adds the children that have an ancestor in one of these contexts, which may itself be gone.
    async fn add_descendants(
        &self,
        operator: &Operator,
        context_ids: &HashSet<String>,
        found: &mut Found,
    ) -> Result<()> {
        let mut after = Some(Uuid::nil());
        while let Some(position) = after {
            let links = self.store().ancestries(position, ANCESTRIES_AT_ONCE).await?;
            after = links.last().map(|(child, _)| *child);
            let mut ids = Vec::new();
            for (child, ancestry) in links {
                let is_descendant = ancestry.context_ids.iter().any(|id| context_ids.contains(id));
                if is_descendant && !found.seen.contains(&child) {
                    ids.push(child);
                }
            }
            if !ids.is_empty() {
                let mut children = self.store().heads(&ids).await?;
                children.retain(|child| {
                    found.caller().is_none_or(|it| covers(it, &child.scope.caller))
                });
                found.add_contexts_made_for(&children);
                self.add(operator, children, found).await?;
            }
        }
        Ok(())
    }

    /// Adds tasks, and the descendants that their metadata leads to.
    async fn add(
        &self,
        operator: &Operator,
        mut heads: Vec<Head>,
        found: &mut Found,
    ) -> Result<()> {
        // A caller's children are that caller's own tasks, which the search finds.
        let follows_children = matches!(found.subjects.first(), Some(PurgeSubject::Context { .. }));
        while let Some(head) = heads.pop() {
            if !found.seen.insert(head.id) {
                continue;
            }
            if follows_children && head.is_task() {
                let children = self.children_of(operator, &head).await?;
                found.add_contexts_made_for(&children);
                heads.extend(children);
            }
            found.tasks.push(head.id);
            if !head.has_ended() {
                found.unfinished.push(head);
            }
        }
        Ok(())
    }

    /// Children that release 2 made have no ancestry, and are found only in this way.
    async fn children_of(&self, operator: &Operator, parent: &Head) -> Result<Vec<Head>> {
        let named = match self.tasks(operator).read(parent).await {
            Err(error) if error.kind == Kind::TaskNotFound => return Ok(Vec::new()),
            task => children(task?.metadata.as_ref()),
        };
        let ids = Vec::from_iter(named.iter().flat_map(|child| parse_task_id(&child.task_id)));
        let mut heads = if ids.is_empty() { Vec::new() } else { self.store().heads(&ids).await? };
        // In release 2 an agent could write these keys, and must not so get another caller's task erased.
        heads.retain(|child| child.scope.caller == parent.scope.caller);
        Ok(heads)
    }
}
