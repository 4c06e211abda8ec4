//! Conversations whose turns queue: each turn adds its message to the memory, and says what it found there.

pub mod checker;

use std::collections::BTreeMap;
use std::time::Duration;

use a2ad::proto::TaskState;
use a2ad::proto::stream_response::Payload;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::history::{Op, Story};
use crate::support::worker::protocol::{Report, Turn};
use crate::support::worker::{chunk, event};

/// The agent that uses memory. It is one of its own, since all turns of such an agent queue.
pub const CHAT: &str = "chat";
/// What a turn that makes a task writes to it before it replies.
pub const OUTPUT: &str = "noted";

/// The last `BURST` of every `PERIOD` players send at once, and two such bursts share a context.
const BURST: u64 = 4;
const PERIOD: u64 = 40;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub count: usize,
    /// The ids of the messages whose turns have written it.
    pub messages: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub notes: Vec<Note>,
    /// What a turn found after the last crash. A run that is stuck does not read it.
    pub memory: Option<Memory>,
}

/// One message of a conversation.
#[derive(Clone, Debug, Default)]
pub struct Note {
    pub id: String,
    /// When it was first sent, and when its client first knew that it was accepted.
    pub sent: Duration,
    pub acknowledged: Option<Duration>,
    /// A direct reply counts as completed.
    pub state: TaskState,
    /// The memory that its reply shows.
    pub saw: Option<Memory>,
}

/// The context of the player with this number, if it takes part in a conversation.
pub fn context(number: u64) -> Option<String> {
    (number % PERIOD >= PERIOD - BURST).then(|| format!("chat-{}", number / PERIOD / 2))
}

/// Whether this player starts together with the one before it.
pub fn joins_burst(number: u64) -> bool {
    number % PERIOD > PERIOD - BURST
}

/// Plays `note MILLIS`, which makes a task, or `reply MILLIS`, which does so only if it has to queue.
pub async fn play(turn: &Turn, report: impl Fn(Report)) {
    let message = turn.message.as_ref().unwrap();
    let text = message.text();
    let (kind, millis) = text.split_once(' ').unwrap();
    let found: Memory = match turn.memory.as_str() {
        "" => Memory::default(),
        json => serde_json::from_str(json).unwrap(),
    };
    let mut memory = found.clone();
    memory.count += 1;
    memory.messages.push(message.message_id.clone());

    // The memory is sent early, so that a turn that is canceled or cut short has a write to lose.
    let memory = serde_json::to_string(&memory).unwrap();
    report(Report { memory, reads_memory: true, ..Report::default() });
    if kind == "note" {
        report(chunk(OUTPUT, false));
    }
    sleep(Duration::from_millis(millis.parse().unwrap())).await;
    let reply = serde_json::to_string(&found).unwrap();
    report(event(Payload::Message(reply.as_str().into())));
}

impl From<&Story> for Note {
    fn from(story: &Story) -> Self {
        let sends = || story.calls.iter().filter(|call| call.op == Op::Send);
        let answered = sends().filter(|call| call.task.is_some() || call.reply.is_some());
        let reply = sends().find_map(|call| call.reply.as_ref()?.split_once(' '));
        let (state, said) = match (&story.stored, reply) {
            (Some(task), _) => (task.status.state, task.said.as_str()),
            (None, Some((_, text))) => (TaskState::Completed, text),
            (None, None) => (TaskState::Unspecified, ""),
        };
        Self {
            id: story.messages[0].id.clone(),
            sent: story.calls.iter().map(|call| call.began).min().unwrap(),
            acknowledged: answered.map(|call| call.ended).min(),
            state,
            saw: serde_json::from_str(said).ok(),
        }
    }
}

/// Sorts the stories into their conversations. `readers` are those that came after the last crash.
pub fn gather(stories: &[Story], readers: &[Story]) -> Vec<Conversation> {
    let mut conversations = BTreeMap::<_, Conversation>::new();
    for story in stories {
        let Some(context) = &story.context else { continue };
        conversations.entry(context).or_default().notes.push(story.into());
    }
    for story in readers {
        let conversation = conversations.get_mut(story.context.as_ref().unwrap()).unwrap();
        let note = Note::from(story);
        if note.state == TaskState::Completed {
            conversation.memory = note.saw;
        } else {
            conversation.notes.push(note);
        }
    }
    conversations.into_values().collect()
}
