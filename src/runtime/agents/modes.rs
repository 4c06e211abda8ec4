//! Checks a message's parts against the media types that the card declares.

use crate::error::{Kind, Result};
use crate::proto::part::Content;
use crate::proto::{AgentCard, Part};

/// A message names no skill, so a part passes if the card or any of its skills reads it.
pub(super) fn check(card: &AgentCard, parts: &[Part]) -> Result<()> {
    let modes = || {
        card.default_input_modes
            .iter()
            .chain(card.skills.iter().flat_map(|skill| &skill.input_modes))
    };
    for (index, part) in parts.iter().enumerate() {
        let media_type = match (part.media_type.as_str(), &part.content) {
            ("", Some(Content::Text(_))) => "text/plain",
            ("", Some(Content::Data(_))) => "application/json",
            // A file of unknown type is for the agent to judge.
            ("", _) => continue,
            (stated, _) => stated,
        };
        if !modes().any(|mode| covers(mode, media_type)) {
            let accepted = modes().map(String::as_str).collect::<Vec<_>>().join(", ");
            let refusal = format!(
                "message.parts[{index}] is {media_type:.100}, and this agent reads only {accepted}"
            );
            return Err(Kind::ContentTypeNotSupported.because(refusal));
        }
    }
    Ok(())
}

fn covers(mode: &str, media_type: &str) -> bool {
    let same = |wanted: &str, given: &str| wanted == "*" || wanted.eq_ignore_ascii_case(given);
    let mode = halves(mode);
    let media_type = halves(media_type);
    same(mode.0, media_type.0) && same(mode.1, media_type.1)
}

/// Splits a media type into type and subtype. Many cards say just `text`, which means `text/*`.
fn halves(media_type: &str) -> (&str, &str) {
    let essence = media_type.split(';').next().unwrap_or_default().trim();
    essence.split_once('/').unwrap_or((essence, "*"))
}
