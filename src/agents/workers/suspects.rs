//! Keeps the turns that were lost with a worker apart, so that only the one that caused it runs out of
//! attempts.
//!
//! A worker has one such suspect at work at a time, beside any number of other turns. If it is lost again,
//! that is put down to the suspect. A suspect that awaits a child is not at work, since the child may be a
//! suspect too.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::basics::backoff::Backoff;
use crate::runtime::Suspect;

/// The suspects that one worker has.
pub(super) struct Suspects {
    /// After this long at work, a suspect lets the next one start, so that long turns do not all run in
    /// single file, and none waits for ever for another.
    head_start: Duration,
    turns: Mutex<Vec<Entry>>,
}

struct Entry {
    turn: u64,
    suspect: Suspect,
    awaited_children: usize,
    /// When it started, or last went back to work.
    since: Instant,
}

impl Suspects {
    pub(super) fn new(head_start: Duration) -> Self {
        Self { head_start, turns: Mutex::default() }
    }

    pub(super) fn has_place_for(&self, suspect: Suspect) -> bool {
        self.may_join(&self.turns.lock(), suspect)
    }

    fn may_join(&self, turns: &[Entry], suspect: Suspect) -> bool {
        turns.iter().filter(|it| it.is_at_work()).all(|other| {
            // The fewer attempts either has left, the more it matters that a loss is put down to the right one.
            let head_start = match suspect.attempts_left.min(other.suspect.attempts_left) {
                0 | 1 => self.head_start.saturating_mul(10),
                2 | 3 => self.head_start,
                _ => self.head_start / 10,
            };
            other.since.elapsed() >= head_start
        })
    }

    pub(super) fn add(&self, turn: u64, suspect: Suspect) {
        self.turns.lock().push(Entry { turn, suspect, awaited_children: 0, since: Instant::now() });
    }

    pub(super) fn remove(&self, turn: u64) {
        self.turns.lock().retain(|it| it.turn != turn);
    }

    pub(super) fn at_work(&self) -> Vec<u64> {
        self.turns.lock().iter().filter(|it| it.is_at_work()).map(|it| it.turn).collect()
    }

    /// Notes that a turn awaits one more child.
    pub(super) fn begin_await(&self, turn: u64) {
        if let Some(entry) = self.turns.lock().iter_mut().find(|it| it.turn == turn) {
            entry.awaited_children += 1;
        }
    }

    /// Waits until a turn may be sent a child that it awaits. The last of those puts it back to work.
    pub(super) async fn end_await(&self, turn: u64) {
        let mut backoff = Backoff::short();
        while !self.try_end_await(turn) {
            backoff.wait().await;
        }
    }

    fn try_end_await(&self, turn: u64) -> bool {
        let mut turns = self.turns.lock();
        let Some(place) = turns.iter().position(|it| it.turn == turn) else { return true };
        if turns[place].awaited_children == 1 && !self.may_join(&turns, turns[place].suspect) {
            return false;
        }
        let entry = &mut turns[place];
        entry.awaited_children = entry.awaited_children.saturating_sub(1);
        entry.since = Instant::now();
        true
    }
}

impl Entry {
    fn is_at_work(&self) -> bool {
        self.awaited_children == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_suspect_that_stays_at_work_keeps_no_other_waiting_for_ever() {
        let suspects = Suspects::new(Duration::from_secs(1));
        suspects.add(1, Suspect { attempts_left: 4 });
        let places =
            || [4, 2, 1].map(|attempts_left| suspects.has_place_for(Suspect { attempts_left }));
        assert_eq!(places(), [false, false, false]);
        tokio::time::advance(Duration::from_millis(100)).await;
        assert_eq!(places(), [true, false, false]);
        tokio::time::advance(Duration::from_secs(9)).await;
        assert_eq!(places(), [true, true, false]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(places(), [true, true, true]);
    }
}
