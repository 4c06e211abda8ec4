//! A question's schema and an answer's data, in the form of A2A's extension for structured input.

use serde_json::{Value as Json, json};

#[cfg(feature = "schema")]
use super::schema::Schema;
use crate::error::{Error, Result};
use crate::proto::part::Content;
use crate::proto::{Message, Part, Struct, Value, lossless};

const EXTENSION: &str =
    "https://github.com/a2aproject/experimental-ext-structured-input/tree/main/v1";

/// Without the feature, no schema is valid.
#[cfg(not(feature = "schema"))]
enum Schema {}

#[cfg(not(feature = "schema"))]
impl Schema {
    fn compile(_: &str) -> Result<Self, String> {
        Err("a2ad was built without its `schema` feature".into())
    }

    fn check(&self, _: &Json) -> Result<(), String> {
        match *self {}
    }
}

pub(crate) fn is_data(part: &Part) -> bool {
    matches!(part.content, Some(Content::Data(_)))
}

/// What the extension's metadata on a part has under `key`.
fn tag(part: &Part, key: &str) -> Option<String> {
    let tags = Value(part.metadata.as_ref()?.0.fields.get(EXTENSION)?.clone());
    Some(tags.to_json().get(key)?.as_str()?.into())
}

fn tagged(data: Json, tags: Json) -> Part {
    Part { metadata: Some(Struct::from_iter([(EXTENSION, tags)])), ..Part::data(data) }
}

/// Checks a schema, shows it in a question that has its id, and returns its text.
pub(crate) fn add_schema(question: &mut Message, schema: Json) -> Result<String> {
    let text = schema.to_string();
    Schema::compile(&text).map_err(|problem| Error::invalid("schema", problem))?;
    question.parts.retain(|part| tag(part, "type").is_none_or(|it| it != "input_schema"));
    let part = tagged(schema, json!({"type": "input_schema", "id": question.message_id}));
    question.parts.push(part.with_media_type("application/schema+json"));
    if !question.extensions.iter().any(|uri| uri == EXTENSION) {
        question.extensions.push(EXTENSION.into());
    }
    Ok(text)
}

/// The question that an answer's data names.
pub(crate) fn named_question(answer: &Message) -> Option<String> {
    let is_input = |part: &&Part| tag(part, "type").is_some_and(|it| it == "structured_input");
    tag(answer.parts.iter().find(is_input)?, "id")
}

/// Checks an answer against a schema. If its text has exactly one reading that fits, that is added as data.
pub(crate) fn fit_answer(answer: &mut Message, schema: &str) -> Result<()> {
    let schema = Schema::compile(schema).map_err(Error::internal)?;
    let misfit = |problem: String| {
        Error::invalid("message.parts", format!("does not fit the question's schema: {problem}"))
    };
    let mut data = answer.parts.iter().filter_map(|part| match &part.content {
        Some(Content::Data(data)) => Some(data),
        _ => None,
    });
    match (data.next(), data.next()) {
        (Some(data), None) => return schema.check(&data.to_json()).map_err(misfit),
        (Some(_), Some(_)) => return Err(misfit("it may have only one data part".into())),
        (None, _) => {}
    }
    if answer.parts.iter().any(|part| part.as_text().is_none()) {
        return Err(misfit("beside a file, it needs a data part".into()));
    }
    let text = answer.text();
    let is_short = text.len() <= crate::basics::offload::HEAVY_BYTES;
    let parsed = if is_short { lossless::parse(text.as_bytes()).ok() } else { None };
    let fit = |reading: Json| schema.check(&reading).map(|()| reading);
    let reading = match (parsed.map(fit), fit(text.into())) {
        (Some(Ok(_)), Ok(_)) => return Ok(()),
        (Some(Ok(reading)), Err(_)) | (_, Ok(reading)) => reading,
        (Some(Err(problem)), Err(_)) | (None, Err(problem)) => return Err(misfit(problem)),
    };
    answer.parts.push(tagged(reading, json!({"type": "structured_input"})));
    Ok(())
}
