//! Trees of tasks: what parents set out to do, what came of it, and reading that back.

pub mod checker;
pub mod parent;
pub mod plan;

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use a2ad::proto::{ListTasksResponse, Role, Task, TaskState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokio::time::{sleep, timeout};

use crate::cluster::{Agent, Cluster};
use crate::conversations::CHAT;
use crate::deadlines::Deadline;
use crate::history::View;
use crate::steps::Entry;
use crate::support::{eventually, said};
use plan::{DEMO, Plan};

/// Several times what a cancel needs to reach the bottom of a tree if each level's first try is lost.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// What the workers have seen.
#[derive(Default)]
pub struct Journal {
    /// The turns that parents have had, by their tasks' ids.
    pub parents: Mutex<HashMap<String, Vec<ParentTurn>>>,
    /// How often a worker was given each message, by its id. Turns for a timeout are not counted.
    pub runs: Mutex<HashMap<String, usize>>,
    /// What happened to the steps of each message, by its id.
    pub steps: Mutex<HashMap<String, Vec<Entry>>>,
    /// The deadlines of questions, by the id of their task's first message.
    pub deadlines: Mutex<HashMap<String, Deadline>>,
}

/// One attempt at one turn, as the parent found it. All times are those of [`now`].
#[derive(Clone, Debug, Default)]
pub struct ParentTurn {
    pub began: u64,
    pub wakes: u32,
    pub attempt: u32,
    pub by_timer: bool,
    pub checkpoint: Checkpoint,
    /// When it had read its children, how many it found, how many had ended, and how many had ever asked.
    pub read: u64,
    pub children: usize,
    pub ended: usize,
    pub asked: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// How often the task has parked, and when it last did.
    pub waits: u32,
    pub parked: u64,
    /// The number of the last attempt since then, or 0 if there was none.
    pub attempt: u32,
}

/// A stored task that is a parent, a child or both.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: String,
    pub text: String,
    pub state: TaskState,
    /// The time of its last status.
    pub changed: u64,
    pub answers: usize,
    /// The parent's id and the key, as its metadata gives them.
    pub parent: Option<(String, String)>,
    /// The ids of the children that its metadata names, by their keys.
    pub named: HashMap<String, String>,
    pub turns: Vec<ParentTurn>,
}

/// Milliseconds on the clock that the servers use for timers.
pub fn now() -> u64 {
    millis(SystemTime::now())
}

pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis() as u64
}

/// Waits until every stored task has ended, and returns false if some never do.
pub async fn settle(cluster: &Cluster) -> bool {
    let count = async |filter: Json| {
        let mut sum = 0;
        for agent in agents(cluster) {
            sum += list(cluster, agent, &filter).await.total_size;
        }
        sum
    };
    let settled = async {
        loop {
            // Both counts only grow, so the ended tasks are counted first.
            let mut ended = 0;
            for state in ["COMPLETED", "FAILED", "CANCELED", "REJECTED"] {
                ended +=
                    count(json!({"status": format!("TASK_STATE_{state}"), "pageSize": 1})).await;
            }
            if ended == count(json!({"pageSize": 1})).await {
                return;
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(PATIENCE, settled).await.is_ok()
}

/// All that the store holds.
#[derive(Default)]
pub struct Census {
    pub nodes: Vec<Node>,
    /// How many tasks have no parent.
    pub roots: usize,
    /// How often each message is in the histories of all tasks, by its id.
    pub copies: HashMap<String, usize>,
    /// How many attempts were used by each turn that a fault failed, by its message's id.
    pub failed_after: HashMap<String, u32>,
}

/// Lists the whole store, since a doubled task may be one that no client or parent knows.
pub async fn read(cluster: &Cluster) -> Census {
    let mut census = Census::default();
    for agent in agents(cluster) {
        let mut token = Some(String::new());
        while let Some(from) = token {
            let page = list(cluster, agent, &json!({"pageSize": 100, "pageToken": from})).await;
            token = Some(page.next_page_token).filter(|next| !next.is_empty());
            for task in page.tasks {
                for message in &task.history {
                    *census.copies.entry(message.message_id.clone()).or_default() += 1;
                }
                census.failed_after.extend(failed_turn(&task, &cluster.journal));
                let node = node(task, &cluster.journal);
                census.roots += usize::from(node.parent.is_none());
                if node.parent.is_some() || Plan::parse(&node.text).is_some() {
                    census.nodes.push(node);
                }
            }
        }
    }
    census
}

/// The last message of a task that a fault has failed, and how many attempts its turn had. A lost
/// worker's status does not say that, so the last attempt that took a step stands in.
fn failed_turn(task: &Task, journal: &Journal) -> Option<(String, u32)> {
    if !View::from(task.clone()).was_cut_short {
        return None;
    }
    let id = &task.history.iter().rfind(|it| it.role() == Role::User).unwrap().message_id;
    let stated = || said(task).rsplit_once('(')?.1.split_once(" of ")?.0.parse().ok();
    let seen = || Some(journal.steps.lock().get(id)?.iter().map(|it| it.run).max()?.attempt);
    Some((id.clone(), stated().or_else(seen)?))
}

/// The cases that a run with workers must meet, and how often it has met each.
pub fn cases(nodes: &[Node]) -> Vec<(&'static str, usize)> {
    let children =
        |is: fn(&Node) -> bool| nodes.iter().filter(|it| it.parent.is_some() && is(it)).count();
    let turns = || nodes.iter().flat_map(|node| &node.turns);
    let wakes = |by_timer| {
        turns()
            .filter(|it| it.wakes > 0 && it.checkpoint.attempt == 0 && it.by_timer == by_timer)
            .count()
    };
    vec![
        ("children", children(|_| true)),
        ("children that were parents", children(|it| !it.named.is_empty())),
        ("children answered", children(|it| it.answers > 0)),
        ("children canceled", children(|it| it.state == TaskState::Canceled)),
        ("wakes by children", wakes(false)),
        ("wakes by a timer", wakes(true)),
        ("reruns of parents", turns().filter(|it| it.attempt > 1).count()),
    ]
}

fn agents(cluster: &Cluster) -> &'static [&'static str] {
    match cluster.agent {
        Agent::Demo => &[""],
        Agent::Workers => &["", DEMO, CHAT],
        Agent::Defaults => &["", CHAT],
    }
}

pub async fn list(cluster: &Cluster, agent: &str, request: &Json) -> ListTasksResponse {
    let client = cluster.replicas[0].client(0).unwrap().tenant(agent);
    eventually("a list", async || client.list(request.clone()).await.ok()).await
}

fn node(task: Task, journal: &Journal) -> Node {
    let metadata = task.metadata.as_ref().map_or(json!({}), |it| it.to_json());
    let field = |link: &Json, name: &str| link[name].as_str().unwrap().to_owned();
    let named = metadata.as_object().unwrap().iter().filter_map(|(name, link)| {
        Some((name.strip_prefix("a2ad/child/")?.into(), field(link, "taskId")))
    });
    let time = task.status.as_ref().unwrap().timestamp.unwrap().to_system_time().unwrap();
    Node {
        id: task.id.clone(),
        text: task.history[0].text(),
        state: task.state(),
        changed: millis(time),
        parent: metadata.get("a2ad/parent").map(|it| (field(it, "taskId"), field(it, "key"))),
        named: named.collect(),
        turns: journal.parents.lock().get(&task.id).cloned().unwrap_or_default(),
        answers: View::from(task).answers.len(),
    }
}
