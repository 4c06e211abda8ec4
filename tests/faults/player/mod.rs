//! One client, who sees one message through to the end of its task.

mod calls;

use std::sync::Arc;
use std::time::Duration;

use a2ad::proto::{Message, SendMessageRequest, TaskState};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::distr::uniform::{SampleRange, SampleUniform};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use crate::cluster::Agent;
use crate::conversations;
use crate::deadlines::DISTANT_MILLIS;
use crate::history::{AGAIN, Call, End, Event, Op, Owed, Story};
use crate::run::World;
use crate::steps::plan::StepPlan;
use crate::support::in_context;
use crate::trees::parent::SUMMARY;
use crate::trees::plan::Plan;

/// Many times what the faults of a round can add up to, and less than the shared client's limit.
const PATIENCE: Duration = Duration::from_secs(55);
const POLL_PAUSE: Duration = Duration::from_millis(100);

pub struct Player {
    world: Arc<World>,
    pub number: u64,
    random: Mutex<SmallRng>,
    deadline: Instant,
    opening: Message,
    /// About how long the agent works or waits for an answer, in milliseconds.
    work: u64,
    pub story: Mutex<Story>,
}

impl Player {
    pub fn new(world: Arc<World>, number: u64) -> Self {
        let context = conversations::context(number).filter(|_| world.cluster.agent.has_workers());
        Self::with_context(world, number, context)
    }

    /// A player with a context sends to the agent that uses memory.
    pub fn with_context(world: Arc<World>, number: u64, context: Option<String>) -> Self {
        let mut random = SmallRng::seed_from_u64(world.seed.rotate_left(32) ^ number);
        let (chunks, pause) = (random.random_range(1..12), random.random_range(0..120));
        let streamed = || (0..chunks).map(|index| format!("{index:032}")).collect();
        let (done, nothing) = (TaskState::Completed, Some(String::new()));
        let (text, ending, output, work) = match random.random_range(0..100) {
            0..30 if context.is_some() => {
                (format!("reply {pause}"), TaskState::Unspecified, nothing, pause)
            }
            _ if context.is_some() => {
                (format!("note {pause}"), done, Some(conversations::OUTPUT.into()), pause)
            }
            0..5 => (format!("say {number}"), TaskState::Unspecified, None, 0),
            5..20 => (format!("stream {chunks} {pause}"), done, Some(streamed()), chunks * pause),
            20..30 => (format!("sleep {}", chunks * pause), done, nothing, chunks * pause),
            30..40 => ("ask".into(), done, None, 0),
            40..43 => ("auth".into(), done, None, 0),
            43..45 => ("fail".into(), TaskState::Failed, nothing, 0),
            45..47 => ("reject".into(), TaskState::Rejected, nothing, 0),
            47..62 if world.cluster.agent == Agent::Workers => {
                (Plan::random(&mut random, 2).text(), done, Some(SUMMARY.into()), chunks * pause)
            }
            62..77 if world.cluster.agent.has_workers() => {
                let plan = StepPlan::random(&mut random);
                (plan.text(), done, nothing.filter(|_| !plan.asks), chunks * pause)
            }
            77..79 if world.cluster.agent.has_workers() => {
                (format!("ask {DISTANT_MILLIS}"), done, None, 0)
            }
            79..87 if world.cluster.agent.has_workers() => {
                let millis = 50 + pause * 4;
                (format!("ask {millis}"), done, None, millis)
            }
            _ => (format!("echo {number}"), done, Some(format!("echo {number}")), 0),
        };
        let opening = in_context(context.as_deref().unwrap_or_default(), &text);
        let story = Mutex::new(Story {
            context,
            ending,
            output,
            reruns: world.cluster.agent.reruns(),
            ..Story::default()
        });
        let (random, deadline) = (Mutex::new(random), Instant::now() + PATIENCE);
        Self { world, number, random, deadline, opening, work, story }
    }

    pub fn makes_task(&self) -> bool {
        self.story.lock().ending != TaskState::Unspecified
    }

    fn pick<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.random.lock().random_range(range)
    }

    fn one_in(&self, n: u32) -> bool {
        self.pick(0..n) == 0
    }

    pub async fn play(&self) {
        let mut request = SendMessageRequest::from(self.opening.clone());
        if self.makes_task() && self.one_in(25) {
            let config = Some(self.world.webhooks.config(self.number, ""));
            request.configuration.get_or_insert_default().task_push_notification_config = config;
            self.story.lock().webhook = Owed::All;
        }
        let sent = self.send(Op::Send, request).await;
        let Some(id) = sent.task.as_ref().map(|task| task.id.as_str()) else { return };
        if !sent.state().is_terminal() {
            tokio::join!(
                self.watch(id, sent.cursor()),
                self.answer(id, sent.state()),
                self.maybe_cancel(id),
                self.maybe_register(id),
            );
        }
        if self.one_in(10) {
            self.get(id).await;
        }
        let is_last = |(_, event): &(i64, Event)| event.state().is_some_and(TaskState::is_terminal);
        while self.story.lock().webhook != Owed::Nothing
            && !self.world.webhooks.deliveries(self.number).iter().any(is_last)
            && Instant::now() < self.deadline
        {
            sleep(POLL_PAUSE).await;
        }
        // Taken now, since a later restart would send what a stuck sender owes.
        self.story.lock().deliveries = self.world.webhooks.deliveries(self.number);
    }

    /// Follows the task to its end, resuming wherever a stream breaks.
    async fn watch(&self, id: &str, mut cursor: Option<i64>) {
        loop {
            let stay = if self.one_in(4) { self.pick(0..4) } else { usize::MAX };
            let call = self.subscribe(id, cursor, stay).await;
            match call.end {
                End::Left => {}
                End::Unknown => self.back_off().await,
                End::Refused(_) => return drop(self.get(id).await),
                End::Done | End::Hung => return,
            }
            cursor = call.cursor().or(cursor);
        }
    }

    /// Waits for the question, if one is due, and gives one answer or two at once. A worker may be
    /// made to ask a second question first. Most answers to a question with a near deadline are timed
    /// to meet it, and the others are never sent.
    async fn answer(&self, id: &str, mut state: TaskState) {
        if self.story.lock().output.is_some() {
            return;
        }
        let answer = |text: &str| {
            let message = Message { task_id: id.into(), ..Message::user(text) };
            self.send(Op::Answer(text.into()), message.into())
        };
        self.await_question(id, state).await;
        if self.opening.text().starts_with("ask ") {
            if self.work > 0 && self.one_in(5) {
                return;
            }
            sleep(Duration::from_millis(self.pick(self.work.saturating_sub(150)..=self.work)))
                .await;
        } else if self.world.cluster.agent.has_workers() && self.one_in(2) {
            state = answer(AGAIN).await.state();
            self.await_question(id, state).await;
        }
        join_all(["yes", "no"].into_iter().take(self.pick(1..=2)).map(answer)).await;
    }

    async fn await_question(&self, id: &str, mut state: TaskState) {
        while matches!(state, TaskState::Submitted | TaskState::Working) {
            sleep(POLL_PAUSE).await;
            state = self.get(id).await.state();
        }
    }

    /// Half of the cancels are timed to meet the agent's own ending.
    async fn maybe_cancel(&self, id: &str) {
        if self.one_in(if self.work > 0 { 3 } else { 8 }) {
            let earliest = if self.one_in(2) { 0 } else { self.work.saturating_sub(60) };
            sleep(Duration::from_millis(self.pick(earliest..=self.work))).await;
            self.cancel(id).await;
        }
    }

    async fn maybe_register(&self, id: &str) {
        if self.story.lock().webhook == Owed::Nothing
            && self.one_in(12)
            && self.register(id).await.end == End::Done
            && self.get(id).await.task.is_some_and(|task| !task.status.state.is_terminal())
        {
            self.story.lock().webhook = Owed::TheRest;
        }
    }

    /// Reads back what the story left: the task and its log, or the direct reply.
    pub async fn audit(mut self) -> Story {
        self.deadline = Instant::now() + PATIENCE;
        let shown = || self.story.lock().calls.iter().find_map(|call| call.task.clone());
        let mut was_replied = false;
        if shown().is_none() {
            was_replied = self.story.lock().calls.iter().any(|call| call.reply.is_some());
            self.send(Op::Send, self.opening.clone().into()).await;
        }
        // A client that hung may never have been shown its task until now.
        if let Some(shown) = shown().filter(|_| !was_replied) {
            let read = self.get(&shown.id).await;
            if read.state().is_terminal() {
                let Call { task, events, .. } =
                    self.insist(|| self.subscribe(&shown.id, Some(1), usize::MAX)).await;
                let first = task.map(|task| Event::Status(task.status));
                let rest = events.into_iter().map(|(_, event)| event);
                self.story.get_mut().log = first.into_iter().chain(rest).collect();
            }
            self.story.get_mut().stored = read.task;
        }
        self.story.into_inner()
    }
}
