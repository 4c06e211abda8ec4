//! Pages and exact counts.

use std::cmp::Reverse;

use super::*;

on_each_back_end! {
    every_filter_pages_through_exactly_its_tasks,
    a_context_has_its_founder_once_and_no_lookalike,
    counts_follow_each_change_of_state_by_any_replica,
}

async fn every_filter_pages_through_exactly_its_tasks(site: Site) {
    let store = site.open().await;
    let scopes = [scope("", "alice"), scope("", "Alice"), scope("shop", "alice")];
    // The periods share no factor, so every combination occurs, and many stamps are equal.
    let tasks = (0..9 * 4 * 5).map(|n| {
        create(state_from(n % 9), i64::from(n % 7)).with(|it| {
            it.head.scope = scopes[(n as usize % 4).saturating_sub(1)].clone();
            it.head.context_id = if n % 5 < 3 { "talk" } else { "other" }.into();
        })
    });
    let mut heads = store.put_all(tasks).await;
    heads.sort_by_key(|head| Reverse((head.at.stamp, head.id)));

    for scope in scopes.into_iter().chain([scope("", "nobody")]) {
        for context_id in [None, Some("talk".to_owned()), Some("unknown".to_owned())] {
            for state in [None, Some(Submitted), Some(AuthRequired)] {
                for since in [None, Some(3), Some(7)] {
                    let scope = scope.clone();
                    let context_id = context_id.clone();
                    check_pages(
                        &*store,
                        &Filter { scope, context_id, state, since, approves_as: Vec::new() },
                        &heads,
                    )
                    .await;
                }
            }
        }
    }
}

async fn a_context_has_its_founder_once_and_no_lookalike(site: Site) {
    let store = site.open().await;
    let founder = create(Working, 4).with(|it| it.head.context_id = new_context_id(it.head.id));
    let id = founder.head.id;
    let context = founder.head.context_id.clone();
    // All of these point at the founder's row.
    let contexts = [context.clone(), context.to_uppercase(), new_context_id(id), id.to_string()];
    let others = (0..40).map(|n| {
        create(Completed, n % 9).with(|it| it.head.context_id = contexts[n as usize % 2].clone())
    });
    let mut heads = store.put_all([founder].into_iter().chain(others)).await;
    heads[0] = store.put(advance(&heads[0], Failed)).await;
    heads.sort_by_key(|head| Reverse((head.at.stamp, head.id)));

    for scope in [scope("", "alice"), scope("", "bob")] {
        for context in &contexts {
            for state in [None, Some(Working), Some(Failed), Some(Completed)] {
                for since in [None, Some(5), Some(6)] {
                    let scope = scope.clone();
                    let context_id = Some(context.clone());
                    check_pages(
                        &*store,
                        &Filter { scope, context_id, state, since, approves_as: Vec::new() },
                        &heads,
                    )
                    .await;
                }
            }
        }
    }
}

async fn check_pages(store: &dyn Store, filter: &Filter, all: &[Head]) {
    let matches = |head: &&Head| {
        head.scope == filter.scope
            && head.at.state != Unspecified
            && filter.context_id.as_ref().is_none_or(|id| *id == head.context_id)
            && filter.state.is_none_or(|state| state == head.at.state)
            && filter.since.is_none_or(|since| since <= head.at.stamp)
    };
    let expected: Vec<_> = all.iter().filter(matches).cloned().collect();
    let mut place = ListPosition::START;
    for page in expected.chunks(9).chain([&[][..]]) {
        let found = store.list(filter, place, 9).await.unwrap();
        assert_eq!(
            (found.heads, found.total),
            (page.to_vec(), expected.len() as i64),
            "{filter:?}"
        );
        assert_eq!(store.page(filter, place, 9).await.unwrap(), page, "{filter:?}");
        place = page.last().map_or(place, ListPosition::of);
    }
}

async fn counts_follow_each_change_of_state_by_any_replica(site: Site) {
    let store = site.open().await;
    let heads = store.put_all([Unspecified, Working, Working].map(|it| create(it, 1))).await;
    let stranger = create(Working, 1).with(|it| it.head.scope = scope("", "bob"));
    store.put(stranger).await;
    assert_eq!(store.list(&everything(), ListPosition::START, 1).await.unwrap().total, 2);
    drop(store);

    let store = site.open().await;
    let states = [Submitted, Working, Completed];
    store.put_all(heads.iter().zip(states).map(|(head, state)| advance(head, state))).await;
    assert_eq!(store.counts().await, [(Submitted, 1), (Working, 2), (Completed, 1)]);
    for (state, total) in [(None, 3), (Some(Working), 1), (Some(Completed), 1), (Some(Failed), 0)] {
        let page =
            store.list(&Filter { state, ..everything() }, ListPosition::START, 10).await.unwrap();
        assert_eq!((page.heads.len() as i64, page.total), (total, total));
    }
}
