//! Counts the tokens whose usage has been committed.

use std::collections::BTreeSet;

use metrics::counter;
use parking_lot::Mutex;

use crate::store::Write;

/// Agents choose the names of models, so only this many get a label of their own.
const MOST_MODELS: usize = 100;

/// Like the recorder that keeps their series, these belong to the process.
static MODELS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub(super) fn count_tokens(write: &Write) {
    for usage in write.usage.iter().map(|row| &row.usage) {
        let model = label(&mut MODELS.lock(), &usage.model);
        for (direction, tokens) in [("input", usage.input_tokens), ("output", usage.output_tokens)]
        {
            let agent = write.head.scope.agent.to_string();
            counter!("a2ad_tokens_total", "tenant" => agent, "model" => model.to_owned(), "direction" => direction)
                .increment(tokens);
        }
    }
}

fn label<'a>(known: &mut BTreeSet<String>, model: &'a str) -> &'a str {
    if known.len() < MOST_MODELS {
        known.insert(model.into());
    }
    if known.contains(model) { model } else { "(other)" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_beyond_the_limit_share_one_label() {
        let mut known = BTreeSet::new();
        for model in (0..MOST_MODELS).map(|number| number.to_string()) {
            assert_eq!(label(&mut known, &model), model);
        }
        assert_eq!(label(&mut known, "late"), "(other)");
        assert_eq!(label(&mut known, "0"), "0");
    }
}
