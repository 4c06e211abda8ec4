//! An agent's request to run a step, and what it says of each try.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{StepFailure, StepHeader, StepKind, Usage};
use crate::error::{Error, Result};

/// The most bytes in the name of a step, a limit or a model, and in a step's key.
const NAME_BYTES: usize = 256;

/// How much of a call's input is kept for operators.
const INPUT_BYTES: usize = 4 << 10;

/// This stands for the id of a task, or of one that it is a retry of, in a step's name, key and arguments.
const TASK_ID: &str = "{task}";

const MOST_HINTS: usize = 32;

#[derive(Clone, Debug, Default)]
pub(crate) struct StepCall {
    pub(crate) name: String,
    pub(crate) key: String,
    /// The text that tells the call apart, until [`identify`](Self::identify) makes the fingerprint of it.
    pub(crate) arguments: String,
    pub(crate) fingerprint: Vec<u8>,
    /// The fingerprint that a call with a key would have without it.
    pub(super) unkeyed_fingerprint: Vec<u8>,
    pub(crate) hints: Vec<u64>,
    /// Has bit N set if hint N must be the same.
    pub(crate) firm_hints: u32,
    pub(crate) input: String,
    /// Nothing else of the turn is under way, so no other call can be about to claim a step.
    pub(crate) is_alone: bool,
    /// The number of the step inside which the call is made, or 0.
    pub(crate) parent: u32,
    pub(crate) retries: RetryPolicy,
    pub(crate) limit: String,
    pub(crate) kind: StepKind,
    pub(super) is_only_usage: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    /// The step fails with this many errors.
    pub(crate) attempts: u32,
    pub(crate) first_pause: Duration,
    pub(crate) longest_pause: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            attempts: 1,
            first_pause: Duration::from_secs(1),
            longest_pause: Duration::from_secs(60),
        }
    }
}

/// How a try has ended.
pub(crate) enum TryOutcome {
    /// The result as JSON.
    Output(String),
    /// If the error has `retry_after`, the step may be tried again after at least that long.
    Error { error: StepFailure, retry_after: Option<Duration> },
}

impl StepCall {
    /// A call that is told from others of its name by its `key`, or if that is empty by its `arguments`.
    pub(crate) fn new(name: String, key: String, arguments: &str, input: &str) -> Self {
        Self { name, key, arguments: arguments.into(), input: cut(input), ..Self::default() }
    }

    /// Makes the fingerprint. The ids of the task and of those that it retries all count as the same text.
    pub(crate) fn identify(&mut self, task_ids: &[&str]) {
        let mut arguments = std::mem::take(&mut self.arguments);
        for text in [&mut self.name, &mut self.key, &mut arguments] {
            for id in task_ids {
                if text.contains(id) {
                    *text = text.replace(id, TASK_ID);
                }
            }
        }
        self.unkeyed_fingerprint = hash(&[b"arguments", arguments.as_bytes()]).into();
        self.fingerprint = match self.key.as_str() {
            "" => self.unkeyed_fingerprint.clone(),
            key => hash(&[b"key", key.as_bytes()]).into(),
        };
    }

    /// Stands for usage that is reported outside any step. It equals another only in the same `wake`.
    pub(crate) fn for_usage(usage: &Usage, wake: Option<u32>) -> Self {
        let numbers = format!("{} {} {wake:?}", usage.input_tokens, usage.output_tokens);
        Self {
            name: usage.model.clone(),
            fingerprint: hash(&[b"usage", numbers.as_bytes()]).into(),
            is_only_usage: true,
            ..Self::default()
        }
    }

    /// A hint is never 0, which stands for one that is forgotten.
    pub(crate) fn hash_hints(hints: &[String]) -> Vec<u64> {
        let number = |hint: &String| u128::from_le_bytes(hash(&[hint.as_bytes()])) as u64 | 1;
        hints.iter().take(MOST_HINTS).map(number).collect()
    }

    /// Whether the call may wait for a limit or between tries, and its turn then lend its slot.
    pub(crate) fn may_wait_long(&self) -> bool {
        !self.limit.is_empty() || self.retries.attempts > 1
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_name("name", &self.name)?;
        for (field, text) in [("key", &self.key), ("limit", &self.limit)] {
            if !text.is_empty() {
                check_name(field, text)?;
            }
        }
        Ok(())
    }

    /// The header of a new step for this call.
    pub(crate) fn header(&self, idempotency_key: String) -> StepHeader {
        StepHeader {
            name: self.name.clone(),
            key: self.key.clone(),
            fingerprint: self.fingerprint.clone(),
            hints: if self.key.is_empty() { self.hints.clone() } else { Vec::new() },
            idempotency_key,
            parent: self.parent,
            kind: self.kind.into(),
            is_only_usage: self.is_only_usage,
            ..StepHeader::default()
        }
    }
}

pub(crate) fn check_name(field: &str, name: &str) -> Result<()> {
    if name.is_empty() || name.len() > NAME_BYTES || name.contains('\0') {
        return Err(Error::invalid(
            field,
            format!("must have 1 to {NAME_BYTES} bytes, and no NUL"),
        ));
    }
    Ok(())
}

fn cut(input: &str) -> String {
    match input.char_indices().find(|(at, _)| *at >= INPUT_BYTES) {
        Some((end, _)) => format!("{}…", &input[..end]),
        None => input.into(),
    }
}

pub(super) fn hash(pieces: &[&[u8]]) -> [u8; 16] {
    let mut hasher = Sha256::new();
    for piece in pieces {
        hasher.update((piece.len() as u64).to_le_bytes());
        hasher.update(piece);
    }
    let whole = hasher.finalize();
    std::array::from_fn(|index| whole[index])
}
