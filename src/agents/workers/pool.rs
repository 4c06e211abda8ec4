//! One agent's connected workers, and the choice of a worker for each turn.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use metrics::gauge;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::connection::{Received, Worker};
use crate::Incoming;
use crate::proto::AgentCard;
use crate::runtime::{HostContext, Suspect, WorkerStatus, worker_slots};

/// The workers of at least this many recent conversations are remembered, and of at most twice as many.
const REMEMBERED_CONTEXTS: usize = 50_000;

pub(super) struct WorkerPool {
    pub(super) context: HostContext,
    state: Mutex<State>,
    joined: Notify,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    /// The card of the worker that connected last.
    card: AgentCard,
    /// Workers and turns are numbered from this one counter.
    last_id: u64,
    /// Which worker had each conversation last, by the conversation's hash: recently, and before that.
    affinity: [HashMap<u64, u64>; 2],
    hasher: RandomState,
}

struct Member {
    id: u64,
    worker: Arc<Worker>,
    slots: usize,
    running: usize,
    /// How many of the running turns have awaited a child or begun a step that may wait, so that their slots may be lent.
    lenders: usize,
    is_draining: bool,
    /// It has lost its access, so it gets no turn even in a lent slot.
    is_revoked: bool,
}

/// A slot on one worker, held for one turn.
pub(super) struct Assignment<'a> {
    pub(super) pool: &'a WorkerPool,
    pub(super) id: u64,
    pub(super) worker: Arc<Worker>,
    /// This ends once the worker is lost, after whatever it had sent.
    pub(super) reports: mpsc::UnboundedReceiver<Received>,
    pub(super) is_suspect: bool,
    is_lender: bool,
}

/// A worker's place in the pool. Dropping it cuts the worker's turns short.
pub(super) struct Membership {
    pub(super) pool: Arc<WorkerPool>,
    pub(super) worker: Arc<Worker>,
}

impl WorkerPool {
    pub(super) fn new(context: HostContext) -> Arc<Self> {
        let pool = Arc::new(Self { context, state: Mutex::default(), joined: Notify::new() });
        pool.publish(&State::default());
        pool
    }

    pub(super) fn card(&self) -> AgentCard {
        self.state.lock().card.clone()
    }

    pub(super) fn connected(&self) -> Vec<WorkerStatus> {
        let status = |member: &Member| WorkerStatus {
            name: member.worker.name.clone(),
            slots: member.slots as u32,
            running: member.running as u32,
            is_draining: member.is_draining,
        };
        self.state.lock().members.iter().map(status).collect()
    }

    /// Waits for a worker that is not draining.
    pub(super) async fn any_worker(&self) -> Arc<Worker> {
        loop {
            let joined = self.joined.notified();
            if let Some(member) = self.state.lock().members.iter().find(|it| !it.is_draining) {
                return member.worker.clone();
            }
            joined.await;
        }
    }

    /// Whether there are workers, and all of them have declared their turns resumable.
    pub(super) fn is_resumable(&self) -> bool {
        let members = &self.state.lock().members;
        !members.is_empty() && members.iter().all(|it| it.worker.is_resumable)
    }

    pub(super) fn has_prompt_worker(&self) -> bool {
        self.state.lock().members.iter().any(|it| it.has_room() && !it.is_slow())
    }

    pub(super) fn has_place_for(&self, suspect: Suspect) -> bool {
        self.state.lock().members.iter().any(|it| it.takes(Some(suspect)))
    }

    pub(super) fn join(
        self: &Arc<Self>,
        worker: Arc<Worker>,
        slots: usize,
        card: AgentCard,
    ) -> Membership {
        let mut state = self.state.lock();
        state.last_id += 1;
        let member = Member {
            id: state.last_id,
            worker: worker.clone(),
            slots,
            running: 0,
            lenders: 0,
            is_draining: false,
            is_revoked: false,
        };
        state.members.push(member);
        state.card = card;
        self.joined.notify_waiters();
        self.publish(&state);
        Membership { pool: self.clone(), worker }
    }

    /// Takes a slot on the worker that last had the turn's conversation, or else on the one that is
    /// least busy. A lent slot is the last choice. Returns `None` if none has room.
    pub(super) fn assign(&self, turn: &Incoming) -> Option<Assignment<'_>> {
        let suspect = worker_slots::suspect(turn);
        let State { members, last_id, affinity, hasher, .. } = &mut *self.state.lock();
        let conversation = hasher.hash_one((turn.caller(), turn.context_id()));
        let last = affinity.iter().find_map(|known| known.get(&conversation).copied());
        let member = (members.iter_mut().filter(|it| it.takes(suspect)))
            .min_by_key(|it| (!it.has_room(), it.is_slow(), Some(it.id) != last, it.running))?;
        if affinity[0].len() >= REMEMBERED_CONTEXTS {
            affinity.swap(0, 1);
            affinity[0].clear();
        }
        affinity[0].insert(conversation, member.id);
        *last_id += 1;
        member.running += 1;
        let id = *last_id;
        let worker = member.worker.clone();
        if let Some(suspect) = suspect {
            worker.suspects.add(id, suspect);
        }
        let reports = worker.add_turn(id);
        let is_suspect = suspect.is_some();
        Some(Assignment { pool: self, id, reports, worker, is_suspect, is_lender: false })
    }

    /// Tells the runtime how many turns the workers can hold.
    fn publish(&self, state: &State) {
        let slots = state.members.iter().map(Member::capacity).sum();
        let revoked = state.members.iter().filter(|it| it.is_revoked);
        self.context.capacity.resize_withholding(slots, revoked.map(|it| it.lenders).sum());
        gauge!("a2ad_workers", "tenant" => self.context.agent.clone())
            .set(state.members.len() as f64);
    }
}

impl Member {
    /// How many turns it can hold. A draining worker holds only those it has, though it still takes
    /// a turn in a lent slot, since the lender might otherwise never finish.
    fn capacity(&self) -> usize {
        if self.is_revoked {
            self.running
        } else if self.is_draining {
            self.running.min(self.slots)
        } else {
            self.slots
        }
    }

    /// Whether it takes one more turn, which may be a suspect.
    fn takes(&self, suspect: Option<Suspect>) -> bool {
        !self.is_revoked
            && self.running - self.lenders < self.capacity()
            && suspect.is_none_or(|it| self.worker.suspects.has_place_for(it))
    }

    fn has_room(&self) -> bool {
        !self.is_draining && self.running < self.slots
    }

    fn is_slow(&self) -> bool {
        self.worker.is_slow.load(Ordering::Relaxed)
    }
}

impl State {
    fn member(&mut self, worker: &Arc<Worker>) -> Option<&mut Member> {
        self.members.iter_mut().find(|it| Arc::ptr_eq(&it.worker, worker))
    }
}

impl Membership {
    pub(super) fn revoke(&self) {
        let mut state = self.pool.state.lock();
        if let Some(member) = state.member(&self.worker) {
            member.is_draining = true;
            member.is_revoked = true;
        }
        self.pool.publish(&state);
    }

    /// Gives the worker no more turns, and waits until it has none.
    pub(super) async fn drain(&self) {
        {
            let mut state = self.pool.state.lock();
            if let Some(it) = state.member(&self.worker) {
                it.is_draining = true;
            }
            self.pool.publish(&state);
        }
        self.worker.idle().await;
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.members.retain(|it| !Arc::ptr_eq(&it.worker, &self.worker));
        self.pool.publish(&state);
        self.worker.leave();
    }
}

impl Assignment<'_> {
    /// Whether the worker has lost its access, and no other takes new turns.
    pub(super) fn is_revoked_with_no_successor(&self) -> bool {
        let mut state = self.pool.state.lock();
        state.members.iter().all(|it| it.is_draining)
            && state.member(&self.worker).is_some_and(|it| it.is_revoked)
    }

    /// Lets the worker take another turn in this slot, whenever the runtime lends it.
    pub(super) fn lend(&mut self) {
        if std::mem::replace(&mut self.is_lender, true) {
            return;
        }
        let mut state = self.pool.state.lock();
        if let Some(member) = state.member(&self.worker) {
            member.lenders += 1;
            if member.is_revoked {
                self.pool.publish(&state);
            }
        }
    }
}

impl Drop for Assignment<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        if let Some(member) = state.member(&self.worker) {
            member.running -= 1;
            member.lenders -= usize::from(self.is_lender);
            if member.is_draining {
                self.pool.publish(&state);
            }
        }
        self.worker.suspects.remove(self.id);
        self.worker.remove_turn(self.id);
    }
}
