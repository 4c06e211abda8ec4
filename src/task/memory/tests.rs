use prost::Message as _;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value as Json, json};

use super::*;

fn any_value(random: &mut StdRng, depth: u32) -> Json {
    let size = random.random_range(0..4);
    match random.random_range(0..if depth == 0 { 3 } else { 5 }) {
        0 => random.random::<i32>().into(),
        1 => "a \"b\": [é\\,}".repeat(size * size).into(),
        2 => Json::Null,
        3 => (0..size).map(|_| any_value(random, depth - 1)).collect(),
        _ => (0..size).map(|key| (format!("k\"{key}"), any_value(random, depth - 1))).collect(),
    }
}

#[test]
fn any_series_of_changes_reads_back_exactly() {
    for seed in 0..200 {
        let random = &mut StdRng::seed_from_u64(seed);
        let snapshot = any_value(random, 4).to_string().into_bytes();
        let mut text = snapshot.clone();
        let mut changes = Vec::new();
        for _ in 0..12 {
            let old = text.clone();
            let start = random.random_range(0..=text.len());
            let end = text.len().min(start + random.random_range(0..60));
            text.splice(start..end, any_value(random, 3).to_string().into_bytes());
            text.rotate_left(start * random.random_range(0..2));
            changes.push(MemoryChange::between(&old, &text));
            assert_eq!(replay_changes(&snapshot, &changes).as_ref(), Some(&text), "seed {seed}");
        }
    }
}

#[test]
fn a_change_does_not_apply_to_another_text() {
    let old = "the quick brown fox jumps over the lazy dog, and over the cat";
    let change = [MemoryChange::between(old.as_bytes(), format!("{old}!").as_bytes())];
    assert_eq!(replay_changes(old.to_uppercase().as_bytes(), &change), None);
    assert_eq!(replay_changes(b"short", &change), None);
}

#[test]
fn appends_and_sliding_windows_cost_what_they_add() {
    let entry = |n: usize| json!({"n": n, "text": "x".repeat(2000)});
    let window = |n: usize| json!({"a": n, "list": Vec::from_iter((n..n + 50).map(entry)), "z": n});
    let list = |n: usize| json!({"a": n, "list": Vec::from_iter((0..n).map(entry)), "z": n});
    let string = |n: usize| json!({"a": n, "text": "ab".repeat(1000 * n), "z": n});
    for (old, new) in [(window(7), window(8)), (list(50), list(51)), (string(50), string(51))] {
        let change = MemoryChange::between(old.to_string().as_bytes(), new.to_string().as_bytes());
        assert!(change.encoded_len() < 2300, "{}", change.encoded_len());
    }
}

#[test]
fn changes_to_different_keys_and_appends_are_all_kept() {
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut given = json!({"deep": {"er": {}}, "list": [any_value(random, 2)]});
        for key in 0..6 {
            given["deep"]["er"][key.to_string()] = any_value(random, 3);
        }
        let mut sides = [given.clone(), given.clone()];
        let mut expected = given.clone();
        for key in 0..9 {
            let value = random.random_bool(0.7).then(|| any_value(random, 3));
            for memory in [&mut sides[random.random_range(0..2)], &mut expected] {
                let object = memory["deep"]["er"].as_object_mut().unwrap();
                match &value {
                    Some(value) => object.insert(key.to_string(), value.clone()),
                    None => object.remove(&key.to_string()),
                };
            }
        }
        for side in &mut sides {
            for item in (0..random.random_range(0..3)).map(|_| any_value(random, 2)) {
                side["list"].as_array_mut().unwrap().push(item.clone());
                expected["list"].as_array_mut().unwrap().push(item);
            }
        }
        let [saved, written] = sides;
        let merged =
            merge_memories(&given.to_string(), &saved.to_string(), &format!("{written:#}"));
        assert_eq!(merged.unwrap().parse::<Json>().unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn a_merge_keeps_the_order_of_keys_and_the_digits_of_numbers() {
    let merged = merge_memories(
        r#"{"z":1.50,"é":"é"}"#,
        r#"{"z":1.50,"é":"e","b":123456789012345678901234567890,"l":[1]}"#,
        r#"{"\u00e9": "\u00e9", "z": 1.50, "l": [1], "a": 1E2}"#,
    );
    let expected = r#"{"z":1.50,"é":"e","b":123456789012345678901234567890,"l":[1,1],"a":1E2}"#;
    assert_eq!(merged.unwrap(), expected);
}

#[test]
fn any_other_overlap_is_a_conflict_that_names_its_key() {
    for values in [
        [Some("1"), Some("2"), Some("2")],
        [None, Some("1"), Some("1")],
        [Some("1"), None, Some("2")],
        [Some("1"), Some("2"), None],
        [Some("1"), None, None],
        [Some(r#""a""#), Some(r#""ab""#), Some(r#""ac""#)],
        [Some("[1,2]"), Some("[2,3]"), Some("[1,2,4]")],
        [None, Some("[]"), Some("{}")],
        [None, Some(r#"{"a2ad/tuple":[1]}"#), Some(r#"{"a2ad/tuple":[2]}"#)],
        [Some("{}"), Some(r#"{"b":1}"#), Some(r#"{"a2ad/dict":[[1,2]]}"#)],
        [Some("{}"), Some(r#"{"b":1,"b":2}"#), Some(r#"{"c":1}"#)],
    ] {
        let member = |value: Option<&str>| value.map_or(String::new(), |it| format!(r#""k":{it}"#));
        let [given, saved, written] = values.map(|it| format!(r#"{{"in":{{{}}}}}"#, member(it)));
        // One side has another change, so that the two texts are never equal.
        let saved = saved.replacen('{', r#"{"other":0,"#, 1);
        let conflict = merge_memories(&given, &saved, &written).unwrap_err();
        assert_eq!(conflict.place(), r#"the key "in.k""#, "{values:?}");
    }
}
