use super::*;

fn call(name: &str, arguments: &str) -> StepCall {
    keyed_call(name, "", arguments, "task-1")
}

fn keyed_call(name: &str, key: &str, arguments: &str, task_id: &str) -> StepCall {
    let mut call = StepCall::new(name.into(), key.into(), arguments, arguments);
    call.identify(&["task-1", task_id]);
    call
}

fn hinted(hints: &[&str]) -> StepCall {
    let hints = Vec::from_iter(hints.iter().map(|it| it.to_string()));
    let mut call = call("charge", "");
    call.hints = StepCall::hash_hints(&hints);
    call
}

/// The ledger of a rerun, after an earlier run has made these calls.
fn after(calls: &[StepCall], status: StepStatus) -> Ledger {
    let mut ledger = Ledger::new(calls.len() as u32);
    for (number, call) in (1..).zip(calls) {
        ledger.restore(number, StepHeader { status: status.into(), ..call.header("k".into()) });
    }
    ledger
}

fn take(ledger: &mut Ledger, call: &StepCall) -> Match {
    let found = ledger.find(call);
    if let Match::Same(number) | Match::Likely(number) = found {
        ledger.claim(number, call);
    }
    found
}

#[test]
fn calls_find_their_steps_in_any_order_and_equal_ones_in_theirs() {
    let [a, b] = [call("charge", "a"), call("charge", "b")];
    let mut ledger = after(&[a.clone(), b.clone(), a.clone()], StepStatus::Done);
    let found = [&b, &a, &a, &a].map(|call| take(&mut ledger, call));
    assert_eq!(found, [Match::Same(2), Match::Same(1), Match::Same(3), Match::New]);
}

#[test]
fn other_arguments_are_in_doubt_until_the_steps_of_that_name_are_claimed() {
    let mut ledger = after(&[call("charge", "a")], StepStatus::Running);
    assert_eq!(ledger.find(&call("charge", "b")), Match::Doubtful(1));
    assert_eq!(ledger.find(&call("ship", "a")), Match::New);
    take(&mut ledger, &call("charge", "a"));
    assert_eq!(ledger.find(&call("charge", "b")), Match::New);
}

#[test]
fn a_key_replaces_the_arguments_and_leaves_no_doubt() {
    let keyed = |key: &str, arguments| keyed_call("charge", key, arguments, "task-1");
    let ledger = after(&[keyed("a", "noon")], StepStatus::Done);
    assert_eq!(ledger.find(&keyed("a", "night")), Match::Same(1));
    assert_eq!(ledger.find(&keyed("b", "noon")), Match::New);
}

#[test]
fn a_key_that_is_added_or_removed_repeats_no_step() {
    let keyed = |arguments| keyed_call("charge", "order", arguments, "task-1");
    let ledger = after(&[call("charge", "a")], StepStatus::Done);
    assert_eq!(
        [keyed("a"), keyed("b")].map(|it| ledger.find(&it)),
        [Match::Unkeyed(1), Match::Doubtful(1)]
    );
    assert_eq!(
        after(&[keyed("a")], StepStatus::Done).find(&call("charge", "a")),
        Match::Doubtful(1)
    );
}

#[test]
fn a_firm_hint_counts_as_an_argument() {
    let ledger = after(&[hinted(&["a", "x"])], StepStatus::Done);
    let find = |hints| {
        let mut call = hinted(hints);
        call.firm_hints = 0b01;
        ledger.find(&call)
    };
    assert_eq!([find(&["a", "y"]), find(&["b", "x"])], [Match::Likely(1), Match::Doubtful(1)]);
}

#[test]
fn a_reopened_step_is_found_but_leaves_no_doubt() {
    let ledger = after(&[call("charge", "a")], StepStatus::Reopened);
    assert_eq!(ledger.find(&call("charge", "a")), Match::Same(1));
    assert_eq!(ledger.find(&call("charge", "b")), Match::New);
}

#[test]
fn hints_choose_among_equals_and_expose_a_wrong_guess() {
    let mut ledger = after(&[hinted(&["a"]), hinted(&["b"])], StepStatus::Done);
    let found = ["b", "c", "a"].map(|hint| take(&mut ledger, &hinted(&[hint])));
    assert_eq!(found, [Match::Same(2), Match::Likely(1), Match::Taken(1)]);
}

#[test]
fn the_other_hints_still_choose_when_one_has_drifted() {
    let mut ledger = after(&[hinted(&["old", "a"]), hinted(&["old", "b"])], StepStatus::Done);
    let found = ["b", "a"].map(|hint| take(&mut ledger, &hinted(&["new", hint])));
    assert_eq!(found, [Match::Likely(2), Match::Likely(1)]);
}

#[test]
fn a_hint_that_the_call_changed_is_ignored() {
    let mut header = hinted(&["a", "empty"]).header("k".into());
    header.forget_changed_hints(&hinted(&["a", "full"]).hints);
    let mut ledger = Ledger::new(1);
    ledger.restore(1, header);
    assert_eq!(ledger.find(&hinted(&["a", "other"])), Match::Same(1));
    assert_eq!(ledger.find(&hinted(&["b", "other"])), Match::Likely(1));
}

#[test]
fn a_step_inside_another_is_found_only_there_and_again_in_its_next_try() {
    let mut inner = call("charge", "a");
    inner.parent = 7;
    let mut ledger = after(&[inner.clone()], StepStatus::Done);
    assert_eq!(ledger.find(&call("charge", "a")), Match::New);
    assert_eq!(take(&mut ledger, &inner), Match::Same(1));
    assert_eq!(ledger.find(&inner), Match::New);
    ledger.release_children(7);
    assert_eq!(ledger.find(&inner), Match::Same(1));
}

#[test]
fn a_retry_finds_a_step_whose_key_or_arguments_hold_the_id_of_its_task() {
    let calls = |id: &str| {
        let text = format!("{id}/charge");
        [keyed_call("charge", "", &text, id), keyed_call("charge", &text, "", id)]
    };
    let ledger = after(&calls("task-1"), StepStatus::Done);
    assert_eq!(calls("task-2").map(|call| ledger.find(&call)), [Match::Same(1), Match::Same(2)]);
    // An earlier step's result may still hold the first id.
    assert_eq!(ledger.find(&keyed_call("charge", "task-1/charge", "", "task-2")), Match::Same(2));
}
