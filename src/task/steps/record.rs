//! What is stored of a step. The protobuf encoding of these types is the stored format.

/// What is needed to find a step and to go on with it. A turn holds the headers of all its steps.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StepHeader {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    /// The agent's own name for this call among those of its name, or empty.
    #[prost(string, tag = "2")]
    pub(crate) key: String,
    /// A hash of the key if there is one, and otherwise of the arguments.
    #[prost(bytes = "vec", tag = "3")]
    pub(crate) fingerprint: Vec<u8>,
    /// Hashes of what else the call used. One that the call itself has changed is 0.
    #[prost(fixed64, repeated, tag = "4")]
    pub(crate) hints: Vec<u64>,
    #[prost(string, tag = "5")]
    pub(crate) idempotency_key: String,
    /// The number of the step inside which this one runs, or 0.
    #[prost(uint32, tag = "6")]
    pub(crate) parent: u32,
    /// The parent's count of `errors` when this step last started. A parent's new try has another.
    #[prost(uint32, tag = "7")]
    pub(crate) parent_errors: u32,
    #[prost(enumeration = "StepStatus", tag = "8")]
    pub(crate) status: i32,
    #[prost(enumeration = "StepKind", tag = "9")]
    pub(crate) kind: i32,
    /// How many tries have started, those that a crash cut short included.
    #[prost(uint32, tag = "10")]
    pub(crate) tries: u32,
    /// How many tries have failed.
    #[prost(uint32, tag = "11")]
    pub(crate) errors: u32,
    /// How many of the errors came before the step was reopened, and so use up none of its attempts.
    #[prost(uint32, tag = "12")]
    pub(crate) forgiven_errors: u32,
    /// When the first try began, in microseconds.
    #[prost(int64, tag = "13")]
    pub(crate) started: i64,
    /// When the last try ended, or 0.
    #[prost(int64, tag = "14")]
    pub(crate) ended: i64,
    /// When the next try is due, if the step is pausing.
    #[prost(int64, tag = "15")]
    pub(crate) due: i64,
    /// How long the turn had been running when it made the call, in microseconds.
    #[prost(uint64, tag = "16")]
    pub(crate) lead: u64,
    /// The tokens of all tries, with one entry for each model.
    #[prost(message, repeated, tag = "17")]
    pub(crate) usage: Vec<Usage>,
    /// The name of the shared limit under which the tries run, or empty.
    #[prost(string, tag = "18")]
    pub(crate) limit: String,
    /// The size of the step's encoded body.
    #[prost(uint64, tag = "19")]
    pub(crate) body_size: u64,
    /// This is no step, but the record of usage that was reported outside any. A rerun finds it as it
    /// would a step, and so does not count it again.
    #[prost(bool, tag = "20")]
    pub(crate) is_only_usage: bool,
    /// If the agent has given the call up, the number of the last step that had begun by then.
    #[prost(uint32, tag = "22")]
    pub(crate) abandoned_after: u32,
    /// How long the agent had waited for the call by then, in microseconds.
    #[prost(uint64, tag = "23")]
    pub(crate) waited: u64,
    /// The turn is not to be parked during the step's pause.
    #[prost(bool, tag = "24")]
    pub(crate) keeps_turn: bool,
    /// The step was copied from the task that this one retries, and has had no try since.
    #[prost(bool, tag = "21")]
    pub(crate) is_inherited: bool,
    /// How often the task had parked since its message when the last try began.
    #[prost(uint32, tag = "30")]
    pub(crate) wakes: u32,
    /// The mark of the checkpoint that the task had then. A retry goes back to the step only with that one.
    #[prost(uint64, tag = "31")]
    pub(crate) checkpoint_mark: u64,
    /// The attempt of the turn in which the last try began.
    #[prost(uint32, tag = "32")]
    pub(crate) attempt: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum StepStatus {
    /// A try has begun and has no outcome. It may have been cut short.
    Running = 0,
    /// A try has failed, and another will follow.
    Pausing = 1,
    Done = 2,
    Failed = 3,
    /// A retry of the task has dropped the outcome. A call that finds the step runs it under the same
    /// idempotency key.
    Reopened = 4,
}

/// What a step calls. It chooses the attributes of the step's spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum StepKind {
    /// Anything else.
    Other = 0,
    /// A language model.
    Model = 1,
    /// A tool that a model has asked for.
    Tool = 2,
}

/// The content of a step, which is read only when a call or an operator needs it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StepBody {
    /// The beginning of the call's arguments, for operators.
    #[prost(string, tag = "1")]
    pub(crate) input: String,
    /// The result as JSON, once the step is done.
    #[prost(string, tag = "2")]
    pub(crate) output: String,
    /// The error of the last try that failed.
    #[prost(message, optional, tag = "3")]
    pub(crate) error: Option<StepFailure>,
}

/// The error of a try.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StepFailure {
    #[prost(string, tag = "1")]
    pub(crate) error_type: String,
    #[prost(string, tag = "2")]
    pub(crate) message: String,
    /// Whatever the agent needs in order to raise the same error again.
    #[prost(string, tag = "3")]
    pub(crate) details: String,
}

/// The tokens of calls to one model.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Usage {
    #[prost(string, tag = "1")]
    pub(crate) model: String,
    #[prost(uint64, tag = "2")]
    pub(crate) input_tokens: u64,
    #[prost(uint64, tag = "3")]
    pub(crate) output_tokens: u64,
}

impl StepHeader {
    /// About how much a step takes beside its body, in the store or in its turn's memory.
    pub(crate) const OVERHEAD: usize = 1024;

    pub(crate) fn add_usage(&mut self, more: &Usage) {
        let Some(total) = self.usage.iter_mut().find(|it| it.model == more.model) else {
            return self.usage.push(more.clone());
        };
        total.input_tokens = total.input_tokens.saturating_add(more.input_tokens);
        total.output_tokens = total.output_tokens.saturating_add(more.output_tokens);
    }

    /// Forgets the hints that differ after the call, since they say nothing about which call it was.
    pub(crate) fn forget_changed_hints(&mut self, after: &[u64]) {
        for (hint, after) in self.hints.iter_mut().zip(after) {
            if hint != after {
                *hint = 0;
            }
        }
    }

    /// Has a bit for each hint that differs from the call's, with the highest for the first.
    pub(super) fn missed_hints(&self, hints: &[u64]) -> u64 {
        let pairs = self.hints.iter().zip(hints).zip((0..64).rev());
        let missed = pairs.filter(|((own, other), _)| **own != 0 && own != other);
        missed.map(|(_, bit)| 1_u64 << bit).sum()
    }

    /// Whether every hint in the mask `firm` is the same.
    pub(super) fn has_firm_hints(&self, hints: &[u64], firm: u32) -> bool {
        self.missed_hints(hints) & u64::from(firm).reverse_bits() == 0
    }

    pub(super) fn has_hints(&self, hints: &[u64]) -> bool {
        self.hints.len() == hints.len()
            && self.hints.iter().zip(hints).all(|(own, other)| *own == 0 || own == other)
    }
}
