//! Answers that must fit a schema.

use super::*;

const EXTENSION: &str =
    "https://github.com/a2aproject/experimental-ext-structured-input/tree/main/v1";

#[tokio::test]
async fn a_misfit_is_refused_and_its_correction_is_taken() {
    let site = Site::start("memory", &[]).await;
    let alice = site.caller("alice");
    let schema =
        json!({"type": "object", "properties": {"eur": {"type": "integer", "maximum": 40}}});
    let task = site.ask(json!({"schema": schema})).await;
    let shown = json!(question(&task).parts[1]);
    assert_eq!(shown["data"], schema);
    let tags = json!({"type": "input_schema", "id": question(&task).message_id});
    assert_eq!(shown["metadata"][EXTENSION], tags);

    let template = answer_to(&task, "");
    let answer = |parts| Message { parts, ..template.clone() };
    let eur = |amount| Part::data(json!({"eur": amount}));
    let stale = json!({"type": "structured_input", "id": "old"});
    let stale = Part { metadata: Some(Struct::from_iter([(EXTENSION, stale)])), ..eur(1) };
    for (parts, problem) in [
        (vec![eur(41)], "at /eur: must be <=40"),
        (vec![eur(1), eur(41)], "only one data part"),
        (vec![r#"{"eur":41}"#.into()], "at /eur"),
        (vec!["yes".into()], "want object"),
        (vec![stale], "not the open one"),
    ] {
        assert_has(&alice.try_run(answer(parts)).await.unwrap_err().message, problem);
    }
    assert_eq!(alice.get(&task.id).await.unwrap(), task);
    alice.run(answer(vec![eur(40)])).await;
    assert_eq!(site.outcome(&task.id).await["data"], json!([{"eur": 40}]));
}

#[tokio::test]
async fn a_text_with_one_reading_that_fits_is_also_given_as_data() {
    let site = Site::start("memory", &[]).await;
    for (schema, text, data) in [
        (json!({"type": "integer"}), "40", json!([40])),
        (json!({"type": "string"}), "40", json!(["40"])),
        (json!({"enum": ["yes", "no"]}), "yes", json!(["yes"])),
        (json!({"type": ["integer", "string"]}), "40", json!([])),
    ] {
        let task = site.ask(json!({"schema": schema})).await;
        site.caller("alice").run(answer_to(&task, text)).await;
        assert_eq!(site.outcome(&task.id).await["data"], data, "{schema}");
    }
}
