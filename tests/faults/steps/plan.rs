//! The steps that a task takes for each of its messages. Its first message carries the plan.

use rand::RngExt;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct StepPlan {
    pub stages: Vec<Stage>,
    /// The first turn ends with a question. Each answer then takes the same steps, as its own.
    pub asks: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Stage {
    /// One call after the other. Some are equal.
    Loop(Vec<PlannedCall>),
    /// Calls with different inputs, which each run begins in another order.
    Parallel(Vec<PlannedCall>),
    /// Parks the task for this many milliseconds.
    Wait(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PlannedCall {
    /// Its place among all calls of the plan.
    pub place: usize,
    pub name: String,
    pub input: String,
    /// The tries up to this number raise an error. If that is the step's outcome, the agent catches it.
    pub errors: u32,
    pub attempts: u32,
    pub millis: u64,
}

impl StepPlan {
    pub fn random(random: &mut SmallRng) -> Self {
        let mut stages = Vec::new();
        let mut places = 0..;
        for _ in 0..random.random_range(1..=3) {
            let is_parallel = random.random();
            let name = ["charge", "mail"][random.random_range(0..2)];
            let calls = places.by_ref().take(random.random_range(2..=3)).map(|place| {
                let card = if is_parallel { place } else { random.random_range(0..2) };
                let (errors, attempts) = match random.random_range(0..8) {
                    0 => (u32::MAX, 1),
                    1 => (u32::MAX, 2),
                    2 => (1, 3),
                    _ => (0, 1),
                };
                let input = format!(r#"{{"card":{card}}}"#);
                let millis = random.random_range(0..200);
                PlannedCall { place, name: name.into(), input, errors, attempts, millis }
            });
            let calls = calls.collect();
            stages.push(if is_parallel { Stage::Parallel(calls) } else { Stage::Loop(calls) });
            if random.random_ratio(1, 4) {
                stages.push(Stage::Wait(random.random_range(0..200)));
            }
        }
        Self { stages, asks: random.random_ratio(1, 5) }
    }

    pub fn parse(text: &str) -> Option<Self> {
        Some(serde_json::from_str(text.strip_prefix("steps ")?).unwrap())
    }

    pub fn text(&self) -> String {
        format!("steps {}", serde_json::to_string(self).unwrap())
    }
}
