//! Turns that take steps: what they set out to do, and what their workers saw of each call.

pub mod checker;
pub mod plan;
pub mod turn;

/// One thing that happened to one call of a message's plan.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub task: String,
    /// The call's place in the plan, which tells equal calls apart.
    pub call: usize,
    pub name: String,
    pub input: String,
    pub run: Run,
    pub fact: Fact,
}

/// One run of a message's turn. A later run compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    pub wakes: u32,
    pub attempt: u32,
}

/// A try's output or error. No two tries have the same.
pub type Outcome = Result<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Fact {
    /// The worker asked for the step. The server may never have heard that.
    #[default]
    Asked,
    /// The side effect: a try ran under this idempotency key, and was to have this outcome.
    Tried {
        key: String,
        outcome: Outcome,
    },
    /// The worker was told that this outcome of its try is on disk.
    Recorded(Outcome),
    Replayed(Outcome),
}

impl Entry {
    /// The outcome that the server has given as the step's.
    pub fn acknowledged(&self) -> Option<&Outcome> {
        match &self.fact {
            Fact::Recorded(outcome) | Fact::Replayed(outcome) => Some(outcome),
            Fact::Asked | Fact::Tried { .. } => None,
        }
    }

    pub fn key(&self) -> Option<&str> {
        match &self.fact {
            Fact::Tried { key, .. } => Some(key),
            _ => None,
        }
    }
}

/// The cases that a run with workers must meet, and how often the messages' entries show each.
pub fn cases<'a>(
    messages: impl Iterator<Item = &'a Vec<Entry>> + Clone,
) -> Vec<(&'static str, usize)> {
    let count = |is: fn(&Entry) -> bool| messages.clone().flatten().filter(|it| is(it)).count();
    let repeats = |in_same_run: bool| {
        let in_message = |entries: &Vec<Entry>| {
            let tries = Vec::from_iter(entries.iter().filter(|it| it.key().is_some()));
            let is_repeat = |index: &usize| {
                let this = tries[*index];
                let last = tries[..*index].iter().rfind(|it| it.call == this.call);
                last.is_some_and(|last| (last.run == this.run) == in_same_run)
            };
            (0..tries.len()).filter(is_repeat).count()
        };
        messages.clone().map(in_message).sum()
    };
    vec![
        ("steps recorded", count(|it| matches!(it.fact, Fact::Recorded(_)))),
        ("steps tried again after an error", repeats(true)),
        ("tries repeated under their key after a crash", repeats(false)),
        (
            "steps replayed after a crash",
            count(|it| matches!(it.fact, Fact::Replayed(_)) && it.run.attempt > 1),
        ),
        (
            "steps replayed in a wake",
            count(|it| matches!(it.fact, Fact::Replayed(_)) && it.run.wakes > 0),
        ),
        ("errors replayed", count(|it| matches!(it.fact, Fact::Replayed(Err(_))))),
    ]
}
