//! Checks a question's JSON Schema, and data against it, at a bounded cost and with no file or network access.

use boon::{Compiler, SchemaIndex, Schemas, SchemeUrlLoader, ValidationError};
use percent_encoding::percent_decode_str;
use serde_json::Value as Json;

const LOCATION: &str = "a2ad://question/schema";

/// The most bytes in a schema, and in an answer's data.
const MAX_BYTES: usize = 64 << 10;

/// The limits on a schema once each `$ref` is replaced by what it names.
const MAX_VALUES: usize = 10_000;
const MAX_DEPTH: usize = 48;
const MAX_PATTERNS: usize = 32;

/// At worst, each value of an answer is checked against each object of the schema. This bounds that product.
const MAX_CHECKS: usize = 250_000;

pub(crate) struct Schema {
    schemas: Schemas,
    index: SchemaIndex,
    most_values: usize,
}

#[derive(Default)]
struct Size {
    values: usize,
    subschemas: usize,
    patterns: usize,
}

impl Schema {
    /// The error says what is wrong with the schema.
    pub(crate) fn compile(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is over the limit of {} KiB", MAX_BYTES >> 10));
        }
        let schema: Json = serde_json::from_str(text).map_err(|cause| cause.to_string())?;
        let mut size = Size::default();
        size.add(&schema, &schema, 0)?;
        let mut compiler = Compiler::new();
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        let describe = |cause| one_line(&format!("{cause:#}"));
        compiler.add_resource(LOCATION, schema).map_err(describe)?;
        let mut schemas = Schemas::new();
        let index = compiler.compile(LOCATION, &mut schemas).map_err(describe)?;
        Ok(Self { schemas, index, most_values: MAX_CHECKS / size.subschemas.max(1) })
    }

    /// The error has the path and the problem.
    pub(crate) fn check(&self, data: &Json) -> Result<(), String> {
        if count_values(data) > self.most_values || data.to_string().len() > MAX_BYTES {
            let kib = MAX_BYTES >> 10;
            return Err(format!("it may have at most {} values and {kib} KiB", self.most_values));
        }
        self.schemas.validate(data, self.index).map_err(|error| {
            let mut problems = Vec::new();
            collect_problems(&error, &mut problems);
            one_line(&problems.join("; "))
        })
    }
}

impl Size {
    fn add(&mut self, root: &Json, value: &Json, depth: usize) -> Result<(), String> {
        self.values += 1;
        self.subschemas += usize::from(value.is_object() || value.is_boolean());
        if depth > MAX_DEPTH {
            return Err(format!("it refers to itself, or is nested beyond {MAX_DEPTH} levels"));
        }
        if self.values > MAX_VALUES || self.patterns > MAX_PATTERNS {
            return Err(format!(
                "with what it refers to, it has over {MAX_VALUES} values or {MAX_PATTERNS} patterns"
            ));
        }
        for item in value.as_array().into_iter().flatten() {
            self.add(root, item, depth + 1)?;
        }
        for (key, member) in value.as_object().into_iter().flatten() {
            match (key.as_str(), member) {
                ("$ref", Json::String(target)) => {
                    self.add(root, resolve(root, target)?, depth + 1)?;
                }
                // These would change what a reference names.
                ("$dynamicRef" | "$recursiveRef", Json::String(_)) => {
                    return Err(format!("{key} is not supported"));
                }
                ("$id", Json::String(_)) if depth > 0 => {
                    return Err("$id is supported only at the top".into());
                }
                ("$schema", Json::String(draft)) if draft.contains("draft-04") => {
                    return Err("draft 4 is not supported".into());
                }
                ("pattern", Json::String(_)) => self.patterns += 1,
                ("patternProperties", Json::Object(patterns)) => self.patterns += patterns.len(),
                _ => {}
            }
            self.add(root, member, depth + 1)?;
        }
        Ok(())
    }
}

fn resolve<'a>(root: &'a Json, target: &str) -> Result<&'a Json, String> {
    let pointer = target.strip_prefix('#').and_then(|it| percent_decode_str(it).decode_utf8().ok());
    pointer.and_then(|it| root.pointer(&it)).ok_or_else(|| {
        format!("the $ref \"{target:.200}\" must name a part of the same schema, as #/$defs/a does")
    })
}

fn count_values(data: &Json) -> usize {
    1 + match data {
        Json::Array(items) => items.iter().map(count_values).sum(),
        Json::Object(members) => members.values().map(count_values).sum(),
        _ => 0,
    }
}

/// Collects the first few innermost causes.
fn collect_problems(error: &ValidationError<'_, '_>, problems: &mut Vec<String>) {
    if error.causes.is_empty() && problems.len() < 3 {
        let path = error.instance_location.to_string();
        problems.push(format!("at {}: {}", if path.is_empty() { "/" } else { &path }, error.kind));
    }
    for cause in &error.causes {
        collect_problems(cause, problems);
    }
}

fn one_line(text: &str) -> String {
    format!("{text:.400}").split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(schema: &Json) -> String {
        Schema::compile(&schema.to_string()).err().unwrap()
    }

    #[test]
    fn a_schema_whose_cost_has_no_bound_is_refused() {
        assert!(refusal(&json!({"items": {"$ref": "#"}})).contains("refers to itself"));
        let mut doubling = json!({"$ref": "#/$defs/14", "$defs": {"0": {}}});
        for level in 1..=14 {
            let below = json!({"$ref": format!("#/$defs/{}", level - 1)});
            doubling["$defs"][level.to_string()] = json!({"allOf": [below, below]});
        }
        assert!(refusal(&doubling).contains("over 10000 values"), "{}", refusal(&doubling));
    }

    #[test]
    fn a_schema_cannot_read_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let meta = json!({"$schema": "https://json-schema.org/draft/2020-12/schema"});
        std::fs::write(&file, meta.to_string()).unwrap();
        let url = format!("file://{}", file.path().display());
        assert!(refusal(&json!({"$ref": url})).contains("the same schema"));
        assert!(refusal(&json!({"$schema": url})).contains("unsupported scheme"));
    }

    #[test]
    fn a_whole_double_is_an_integer_and_large_data_is_refused() {
        let schema = Schema::compile(r#"{"items":{"type":"integer"}}"#).unwrap();
        assert_eq!(schema.check(&json!([40.0])), Ok(()));
        assert!(schema.check(&json!([1, 40.5])).unwrap_err().starts_with("at /1:"));
        assert!(schema.check(&json!(vec![1; 100_000])).unwrap_err().contains("at most"));
    }
}
