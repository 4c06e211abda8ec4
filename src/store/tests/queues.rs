//! The order in which queued turns are acquired.

use super::links::link;
use super::*;

on_each_back_end! {
    an_acquired_turn_gets_an_owner_and_a_version_and_keeps_the_rest,
    callers_take_turns_beginning_after_the_last_one,
    a_callers_turns_are_taken_by_due_time_whether_or_not_they_are_children,
    only_children_are_taken_of_a_listed_caller,
    each_agent_has_its_own_queue_and_count,
    one_callers_long_queue_is_taken_whole_and_once,
}

/// A task of the default agent whose turn waits in the store.
pub(super) fn queued(caller: &str, due: i64) -> Write {
    create(Submitted, 1).with(|it| {
        it.head.scope = scope("", caller);
        it.head.attempts = 0;
        it.head.turn = Some(StoredTurn::new(Phase::Queued, Some(due), None));
    })
}

fn parent_of(child: Write) -> Write {
    create(Working, 1).with(|it| it.children = vec![(link(it.head.id, "a"), child)])
}

impl dyn Store {
    /// Acquires turns, and names each by its caller and its due time.
    async fn take(&self, slots: i64, last_caller: &str, only_children_of: &[&str]) -> String {
        let only_children_of = only_children_of.iter().map(|&it| it.into()).collect();
        let last_caller = last_caller.into();
        let agent = AgentDemand { agent: "".into(), slots, last_caller, only_children_of };
        let work = self.acquire(&Demand { agents: vec![agent], ..Demand::default() }).await;
        let name =
            |head: &Head| format!("{}{}", head.scope.caller, head.turn.unwrap().due.unwrap());
        Vec::from_iter(work.unwrap().agents[0].turns.iter().map(name)).join(" ")
    }
}

async fn an_acquired_turn_gets_an_owner_and_a_version_and_keeps_the_rest(site: Site) {
    let store = site.open().await;
    // A queued turn's due time is only its order, so it may be in the future.
    let head = store.put(queued("a", 99).with(|it| it.head.attempts = 2)).await;
    let [taken] =
        store.acquire(&slots(5)).await.unwrap().agents.remove(0).turns.try_into().unwrap();
    let turn = head.turn.map(|turn| StoredTurn { owner: Some(store.replica()), ..turn });
    assert_eq!(taken, Head { turn, version: taken.version, ..head.clone() });
    assert_eq!(store.head(head.id).await.unwrap().as_ref(), Some(&taken));
    assert!(store.loses(advance(&head, Canceled)).await);
    assert_eq!(store.take(5, "", &[]).await, "");

    store.put(advance(&taken, Submitted).with(|it| it.head.turn = head.turn)).await;
    assert_eq!(store.take(5, "", &[]).await, "a99", "a turn that is given back is taken again");
}

async fn callers_take_turns_beginning_after_the_last_one(site: Site) {
    let store = site.open().await;
    // Names are ordered by their bytes, and the empty one is a name too.
    let line = |caller| (1..=3).map(move |due| queued(caller, due));
    store.put_all(["", "B", "a", "c"].into_iter().flat_map(line)).await;
    assert_eq!(store.take(1, "", &[]).await, "B1");
    assert_eq!(store.take(2, "B", &[]).await, "a1 c1");
    assert_eq!(store.take(1, "c", &[]).await, "1");
    assert_eq!(store.take(6, "b", &[]).await, "c2 2 B2 a2 c3 3");
    assert_eq!(store.take(9, "a", &[]).await, "B3 a3");
}

async fn a_callers_turns_are_taken_by_due_time_whether_or_not_they_are_children(site: Site) {
    let store = site.open().await;
    store.put_all([5, 1, 3].map(|due| queued("a", due))).await;
    store.put_all([4, 2].map(|due| parent_of(queued("a", due)))).await;
    assert_eq!(store.take(3, "a", &[]).await, "a1 a2 a3");
    assert_eq!(store.take(3, "a", &[]).await, "a4 a5");
}

async fn only_children_are_taken_of_a_listed_caller(site: Site) {
    let store = site.open().await;
    store.put_all([queued("a", 1), queued("b", 1), queued("c", 1)]).await;
    assert_eq!(store.take(1, "", &["a", "b"]).await, "c1");
    assert_eq!(store.take(1, "", &["a", "b"]).await, "");

    store.put(parent_of(queued("b", 2))).await;
    assert_eq!(store.take(9, "", &["a", "b"]).await, "b2");

    // A turn that was stored with an owner is known as a child's once it is queued.
    let child = running(store.replica()).with(|it| it.head.scope = scope("", "a"));
    let parent = store.put(parent_of(child)).await;
    let given_back = advance(&store.child(&parent, "a").await, Working);
    store.put(given_back.with(|it| it.head.turn = queued("a", 3).head.turn)).await;
    assert_eq!(store.take(9, "", &["a", "b"]).await, "a3");
    assert_eq!(store.take(9, "", &[]).await, "a1 b1");
}

async fn each_agent_has_its_own_queue_and_count(site: Site) {
    let store = site.open().await;
    for (agent, turns) in [("long", COUNTED_TURNS + 9), ("short", 3), ("full", 2), ("unserved", 1)]
    {
        store.put_all((0..turns).map(|due| of_agent(queued("a", due), agent))).await;
    }
    let agents = [("short", 2), ("empty", 2), ("long", 2), ("full", 0)]
        .map(|(agent, slots)| AgentDemand { agent: agent.into(), slots, ..AgentDemand::default() });
    let mut demand = Demand { agents: agents.into(), ..Demand::default() };
    for taken in [[2, 0, 2, 0], [0; 4]] {
        let work = store.acquire(&demand).await.unwrap().agents;
        assert_eq!(Vec::from_iter(work.iter().map(|it| it.turns.len())), taken);
        assert_eq!(Vec::from_iter(work.iter().map(|it| it.waiting)), [1, 0, COUNTED_TURNS, 2]);
        for (asked, given) in demand.agents.iter_mut().zip(work) {
            assert!(given.turns.iter().all(|head| head.scope.agent == asked.agent));
            asked.slots = 0;
        }
    }
}

async fn one_callers_long_queue_is_taken_whole_and_once(site: Site) {
    let store = site.open().await;
    let heads = store.put_all((0..ACQUIRE_LIMIT + 20).map(|due| queued("a", due))).await;
    for expected in heads.chunks(ACQUIRE_LIMIT as usize).chain([&[][..]]) {
        let work = store.acquire(&slots(ACQUIRE_LIMIT)).await.unwrap();
        assert_eq!(ids(&work.agents[0].turns), ids(expected));
    }
}
