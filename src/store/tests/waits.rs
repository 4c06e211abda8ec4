//! Parked turns, their waits, and the counts of their children.

use super::links::with_children;
use super::*;
use crate::task::{Awaited, AwaitedChildren, ChildCounts, News, WaitChange, WokenBy};

on_each_back_end!(
    a_parked_turn_is_queued_at_its_time_and_taken_once,
    parked_turns_of_any_agent_are_queued_earliest_first_and_keep_their_version,
    a_parked_turn_is_queued_when_either_count_reaches_its_mark,
    a_mark_that_is_reached_leaves_a_running_turn_alone,
    a_childs_change_is_counted_once,
    a_wait_reads_back_from_its_beginning_to_its_end,
    a_parked_turn_that_was_queued_meanwhile_can_still_be_ended,
);

/// Parks the task's turn, and begins a wait.
pub(super) fn parked(write: Write, until: Option<i64>, mark: Option<News>) -> Write {
    let children = if mark.is_some() { AwaitedChildren::All } else { AwaitedChildren::None };
    write.with(|it| {
        it.head.turn = Some(StoredTurn::new(Phase::Parked, until, None));
        it.wait = Some(WaitChange::Begin { awaited: Awaited { children, until }, mark });
        it.request = Some("next".into());
    })
}

impl dyn Store {
    async fn turns_at(&self, now: i64) -> Vec<Head> {
        self.acquire(&Demand { now, ..slots(9) }).await.unwrap().agents.remove(0).turns
    }

    async fn turn(&self, head: &Head) -> Option<StoredTurn> {
        self.head(head.id).await.unwrap().unwrap().turn
    }
}

async fn a_parked_turn_is_queued_at_its_time_and_taken_once(site: Site) {
    let store = site.open().await;
    let sleeper = store.put(parked(create(Working, 1), Some(100), None)).await;
    store.put(parked(create(Working, 1), None, None)).await;
    assert_eq!(store.turns_at(99).await, []);

    let [woken] = store.turns_at(150).await.try_into().unwrap();
    let owner = Some(store.replica());
    let turn = Some(StoredTurn::new(Phase::Queued, Some(100), owner));
    assert_eq!(woken, Head { turn, version: woken.version, ..sleeper.clone() });
    assert_eq!(store.note(woken.id, Note::TurnRequest).await.unwrap().unwrap(), b"next");
    assert_eq!(store.turns_at(i64::MAX).await, []);
    assert!(store.loses(advance(&sleeper, Canceled)).await);
}

async fn parked_turns_of_any_agent_are_queued_earliest_first_and_keep_their_version(site: Site) {
    let store = site.open().await;
    let sleeper = |due| parked(of_agent(create(Working, 1), "other"), Some(due), None);
    let heads = store.put_all((0..=ACQUIRE_LIMIT).rev().map(sleeper)).await;
    let acquire = async || store.acquire(&Demand { now: 9999, ..slots(1) }).await.unwrap();
    assert!(acquire().await.has_more);
    assert_eq!(store.turn(&heads[0]).await, heads[0].turn);
    let turn = heads[1].turn.map(|turn| StoredTurn { phase: Phase::Queued, ..turn });
    assert_eq!(store.head(heads[1].id).await.unwrap(), Some(Head { turn, ..heads[1].clone() }));

    assert!(!acquire().await.has_more);
    assert_eq!(store.turn(&heads[0]).await.unwrap().phase, Phase::Queued);
}

async fn a_parked_turn_is_queued_when_either_count_reaches_its_mark(site: Site) {
    let store = site.open().await;
    for states in [&[Completed, Failed][..], &[InputRequired]] {
        let parent = with_children(create(Working, 1), &["0", "1"]);
        let parent =
            store.put(parked(parent, Some(100), Some(News { all: 2, questions: 1 }))).await;
        for (key, state) in states.iter().enumerate() {
            assert_eq!(store.turns_at(5).await, []);
            store.put(advance(&store.child(&parent, &key.to_string()).await, *state)).await;
            assert_eq!(store.turn(&parent).await, parent.turn, "a commit touches no other turn");
        }
        let [woken] = store.turns_at(7).await.try_into().unwrap();
        assert_eq!((woken.id, woken.turn.unwrap().due), (parent.id, Some(7)));

        // The marks are spent, although the counts are still at them.
        let again = advance(&woken, Working).with(|it| it.head.turn = parent.turn);
        store.put(again).await;
        assert_eq!(store.turns_at(8).await, []);
    }
}

async fn a_mark_that_is_reached_leaves_a_running_turn_alone(site: Site) {
    let store = site.open().await;
    let turn = running(store.replica()).head.turn;
    let write = parked(create(Working, 1), None, Some(News::default()));
    let head = store.put(write.with(|it| it.head.turn = turn)).await;
    assert_eq!(store.turns_at(1).await, []);
    assert_eq!(store.head(head.id).await.unwrap(), Some(head));
}

async fn a_childs_change_is_counted_once(site: Site) {
    let store = site.open().await;
    let parent = store.put(with_children(create(Working, 1), &["a", "b"])).await;
    for (state, working, asking, all, questions) in [
        (Working, 2, 0, 0, 0),
        (InputRequired, 1, 1, 1, 1),
        (Working, 2, 0, 1, 1),
        (Completed, 1, 0, 2, 1),
    ] {
        let change = batch([advance(&store.child(&parent, "a").await, state)]);
        for _ in 0..2 {
            assert!(store.commit(&change).await.unwrap().is_empty());
        }
        let counts = ChildCounts { working, asking, news: News { all, questions } };
        assert_eq!(store.wait_state(parent.id).await.unwrap().children, counts, "{state:?}");
    }
}

async fn a_wait_reads_back_from_its_beginning_to_its_end(site: Site) {
    let store = site.open().await;
    let mut head = store.put(with_children(create(Working, 1), &["a"])).await;
    let task = head.id;
    let state = async || {
        let state = store.wait_state(task).await.unwrap();
        (state.awaited, state.woken_by, state.seen)
    };
    let awaited = Some(Awaited { children: AwaitedChildren::All, until: Some(9) });
    let mut seen = News::default();
    assert_eq!(state().await, (None, None, seen));
    for woken_by in [WokenBy::Children, WokenBy::Timer] {
        head = store.put(parked(advance(&head, Working), Some(9), Some(seen))).await;
        assert_eq!(state().await, (awaited, None, seen));
        seen = News { all: seen.all + 2, questions: seen.questions + 1 };
        let wait = Some(WaitChange::End { woken_by, seen });
        head = store.put(Write { wait, ..advance(&head, Working) }).await;
        assert_eq!(state().await, (None, Some(woken_by), seen));
    }
    head = store.put(parked(advance(&head, Working), Some(9), None)).await;
    store.put(advance(&head, Canceled)).await;
    assert_eq!(state().await.0, None);
    assert_eq!(store.wait_state(Uuid::now_v7()).await.unwrap(), WaitState::default());
}

async fn a_parked_turn_that_was_queued_meanwhile_can_still_be_ended(site: Site) {
    let store = site.open().await;
    let sleeper = store.put(parked(create(Working, 1), Some(1), None)).await;
    let work = store.acquire(&Demand { now: 1, ..slots(0) }).await.unwrap();
    assert_eq!(work.agents[0].waiting, 1);
    store.put(advance(&sleeper, Canceled)).await;
    assert_eq!(store.turns_at(2).await, []);
    assert_eq!([site.rows_of("turns").await, site.rows_of("waits").await], [0, 0]);
}
