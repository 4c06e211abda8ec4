//! The rule that ends a wait, under random sequences of what children do.

use super::*;

const NOW: i64 = 100;

fn apply(state: &mut WaitState, child: &mut TaskState, after: TaskState) {
    if let Some(change) = ChildCounts::change(std::mem::replace(child, after), after) {
        state.children.working += change.working;
        state.children.asking += change.asking;
        state.children.news.all += change.news.all;
        state.children.news.questions += change.news.questions;
    }
}

fn waiting(children: AwaitedChildren, until: Option<i64>, working: i64) -> WaitState {
    let counts = ChildCounts { working, ..ChildCounts::default() };
    WaitState { awaited: Some(Awaited { children, until }), children: counts, ..<_>::default() }
}

fn woken_by(state: &WaitState) -> Option<WokenBy> {
    match state.look(NOW)? {
        WaitChange::End { woken_by, .. } => Some(woken_by),
        WaitChange::Begin { .. } => None,
    }
}

#[test]
fn a_wait_is_never_over_before_its_mark_is_reached() {
    let mut wakes = 0;
    for seed in 0..2000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let awaited = *[AwaitedChildren::Any, AwaitedChildren::All].choose(&mut rng).unwrap();
        let mut children = vec![TaskState::Working; rng.random_range(1..5)];
        let mut state = waiting(awaited, None, children.len() as i64);
        let mut mark = News::default();
        for _ in 0..30 {
            let news = state.children.news;
            let is_reached = news.all >= mark.all || news.questions >= mark.questions;
            assert!(is_reached || woken_by(&state).is_none(), "seed {seed}: {state:?}");
            // A replica may be slow to look, and the parent waits again whenever it is woken.
            if is_reached && rng.random_bool(0.7) {
                if let Some(WaitChange::End { seen, .. }) = state.look(NOW) {
                    state.seen = seen;
                    wakes += 1;
                }
                let WaitChange::Begin { mark: next, .. } = state.begin(state.awaited.unwrap())
                else {
                    panic!("a wait must begin");
                };
                mark = next.unwrap();
            }
            let child = children.choose_mut(&mut rng).unwrap();
            let states = [TaskState::Working, TaskState::InputRequired, TaskState::Completed];
            if !child.is_terminal() {
                apply(&mut state, child, *states.choose(&mut rng).unwrap());
            }
        }
    }
    assert!(wakes > 2000);
}

#[test]
fn a_wait_for_all_ends_with_the_last_child_or_once_for_a_question() {
    let mut children = [TaskState::Working; 3];
    let mut state = waiting(AwaitedChildren::All, None, 3);
    apply(&mut state, &mut children[0], TaskState::Completed);
    assert_eq!(woken_by(&state), None);
    apply(&mut state, &mut children[1], TaskState::InputRequired);
    assert_eq!(woken_by(&state), Some(WokenBy::Children));
    state.seen = state.children.news;
    assert_eq!(woken_by(&state), None);
    apply(&mut state, &mut children[2], TaskState::Failed);
    assert_eq!(woken_by(&state), Some(WokenBy::Children), "only the asking child is left");
}

#[test]
fn a_wait_for_a_time_ignores_children_and_leaves_their_news() {
    let mut state = waiting(AwaitedChildren::None, Some(NOW + 1), 1);
    apply(&mut state, &mut TaskState::Working, TaskState::Completed);
    assert_eq!(woken_by(&state), None);
    let end = WaitChange::End { woken_by: WokenBy::Timer, seen: News::default() };
    assert_eq!(state.look(NOW + 1), Some(end));
}
