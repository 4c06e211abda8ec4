//! Reading JSON as people write it, into the generated types.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::{Role, lossless};

/// Fields whose content is the sender's own, and so is never adjusted.
const FREE_FORM: [&str; 4] = ["data", "header", "metadata", "params"];

/// Where JSON departs from the schema, and how.
#[derive(Debug, thiserror::Error)]
#[error("{field}: {problem}")]
pub(crate) struct Mismatch {
    pub(crate) field: String,
    pub(crate) problem: String,
}

/// Reads a message as tolerantly as the server reads requests: unlike plain `serde_json`, this
/// accepts a byte-order mark, `null` for any unset field, `5.0` for an integer, and the roles
/// `user` and `agent`. It refuses a key that is given twice with different values.
pub fn from_json<T: DeserializeOwned>(text: &[u8]) -> Result<T, serde_json::Error> {
    read(parse(text)?).map_err(serde::de::Error::custom)
}

/// Parses JSON text. The error names the line and column, or the field whose value would be lost.
pub(crate) fn parse(text: &[u8]) -> serde_json::Result<Json> {
    Ok(lossless::parse(text)?)
}

/// Reads a message, accepting `null` for unset fields and the short role names.
pub(crate) fn read<T: DeserializeOwned>(mut json: Json) -> Result<T, Mismatch> {
    adjust(&mut json).map_err(|field| Mismatch {
        field,
        problem: "is a file part of A2A 0.3; in 1.0, put `raw` or `url`, `filename` and \
                  `mediaType` in the part itself"
            .into(),
    })?;
    serde_path_to_error::deserialize(json).map_err(|error| Mismatch {
        field: match error.path().iter().next() {
            Some(_) => error.path().to_string(),
            None => "(top level)".into(),
        },
        problem: match error.inner().to_string() {
            problem if problem.starts_with("duplicate field") => {
                format!("{problem}: it repeats or excludes another field that is set")
            }
            problem => problem,
        },
    })
}

/// Rewrites what ProtoJSON allows but the generated code refuses.
/// Fails with the path of a 0.3 file part, whose content would be dropped as an unknown field.
fn adjust(json: &mut Json) -> Result<(), String> {
    let Json::Object(object) = json else { return Ok(()) };
    let null_is_content = !has_other_content(object);
    object.retain(|key, value| !value.is_null() || (key == "data" && null_is_content));
    for (key, value) in object {
        match (key.as_str(), value) {
            (key, _) if FREE_FORM.contains(&key) => {}
            ("role", role) if role == "user" => *role = Role::User.as_str_name().into(),
            ("role", role) if role == "agent" => *role = Role::Agent.as_str_name().into(),
            (_, Json::Number(number)) if number.is_f64() => {
                // Every number in the schema is a 32-bit integer, which may be spelt `5.0` or `1e2`.
                if let Some(whole) = number.as_f64().filter(|it| f64::from(*it as i32) == *it) {
                    *number = (whole as i32).into();
                }
            }
            (key, Json::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    adjust(item).map_err(|rest| format!("{key}[{index}].{rest}"))?;
                    if key == "parts" && item.as_object().is_some_and(is_old_file_part) {
                        return Err(format!("parts[{index}]"));
                    }
                }
            }
            (key, value) => adjust(value).map_err(|rest| format!("{key}.{rest}"))?,
        }
    }
    Ok(())
}

fn has_other_content(part: &Map<String, Json>) -> bool {
    ["text", "raw", "url"].iter().any(|key| part.get(*key).is_some_and(|value| !value.is_null()))
}

fn is_old_file_part(part: &Map<String, Json>) -> bool {
    part.contains_key("file") && !has_other_content(part)
}
