//! Merges what a turn changed in a memory with what other turns have saved since it was given that.

use super::text::{Object, appended, content, is_same, items};

/// Two turns have changed one value in ways that cannot both be kept.
#[derive(Debug, Default)]
pub(crate) struct Conflict {
    /// The keys that lead to the value, innermost first.
    keys: Vec<String>,
}

impl Conflict {
    /// Says where the conflict is, as in `the key "cart.total"`.
    pub(crate) fn place(&self) -> String {
        let keys = Vec::from_iter(self.keys.iter().rev().map(String::as_str));
        if keys.is_empty() { "the whole".into() } else { format!("the key {:?}", keys.join(".")) }
    }

    fn within(mut self, key: &str) -> Self {
        self.keys.push(format!("{:.100}", content(key).unwrap_or_else(Into::into)));
        self
    }
}

/// A turn was `given` one memory and has `written` another, and the store has `saved` by now. Each is valid JSON.
/// The result has the keys in their saved order, and then the turn's new ones.
pub(crate) fn merge_memories(given: &str, saved: &str, written: &str) -> Result<String, Conflict> {
    let mut merged = String::with_capacity(saved.len().max(written.len()));
    merge(Some(given.trim_ascii()), saved.trim_ascii(), written.trim_ascii(), &mut merged)?;
    Ok(merged)
}

fn merge(
    given: Option<&str>,
    saved: &str,
    written: &str,
    out: &mut String,
) -> Result<(), Conflict> {
    let plain = |text| Object::new(text).filter(|it| !it.is_tagged());
    if given == Some(written) {
        out.push_str(saved);
    } else if given == Some(saved) {
        out.push_str(written);
    } else if let [Some(given), Some(saved), Some(written)] =
        [given.unwrap_or("{}"), saved, written].map(plain)
    {
        merge_objects(&given, &saved, &written, out)?;
    } else if given.is_some_and(|it| is_same(it, written)) {
        out.push_str(saved);
    } else if given.is_some_and(|it| is_same(it, saved)) {
        out.push_str(written);
    } else {
        // Equal new values are a conflict too, since they may be two increments.
        let list = given.unwrap_or("[]");
        let added = appended(list, saved).and(appended(list, written));
        let added = added.ok_or_else(Conflict::default)?;
        out.push('[');
        for item in items(saved).chain(added) {
            separate(out);
            out.push_str(item);
        }
        out.push(']');
    }
    Ok(())
}

fn merge_objects(
    given: &Object<'_>,
    saved: &Object<'_>,
    written: &Object<'_>,
    out: &mut String,
) -> Result<(), Conflict> {
    // Each turn that removes a key may believe that it alone has taken the value.
    for (key, before) in given.members() {
        match (saved.get(key), written.get(key)) {
            (Some(_), Some(_)) => {}
            (Some(kept), None) | (None, Some(kept)) if is_same(before, kept) => {}
            _ => return Err(Conflict::default().within(key)),
        }
    }
    out.push('{');
    let added = written.members().filter(|(key, _)| saved.get(key).is_none());
    for (key, value) in saved.members().chain(added) {
        let before = given.get(key);
        let both = saved.get(key).zip(written.get(key));
        if before.is_some() && both.is_none() {
            continue;
        }
        separate(out);
        out.extend([key, ":"]);
        match both {
            Some((saved, written)) => {
                merge(before, saved, written, out).map_err(|it| it.within(key))?;
            }
            None => out.push_str(value),
        }
    }
    out.push('}');
    Ok(())
}

fn separate(out: &mut String) {
    if !out.ends_with(['{', '[']) {
        out.push(',');
    }
}
