//! Walks JSON that is known to be valid, without building its tree. A value is its text, with no space around it.

use std::borrow::Cow;

/// The length of the value or key with which `text` starts.
fn value_length(text: &str) -> usize {
    let mut depth = 0;
    let mut is_quoted = false;
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b',' | b':' | b']' | b'}' | b' ' | b'\t' | b'\n' | b'\r' if depth == 0 => return at,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

/// The values from `start` to the end of their list or object, each with its offset. A key counts as a value.
fn values(text: &str, mut start: usize) -> impl Iterator<Item = (usize, &str)> {
    std::iter::from_fn(move || {
        let rest = text.get(start..)?.trim_start_matches([',', ':', ' ', '\t', '\n', '\r']);
        let at = text.len() - rest.len();
        let value = rest.get(..value_length(rest)).filter(|it| !it.is_empty())?;
        start = at + value.len();
        Some((at, value))
    })
}

pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    values(list, 1).map(|(_, item)| item)
}

/// What a string says. One that is not valid Unicode is `Err`, with its text as it was written.
pub(super) fn content(string: &str) -> Result<Cow<'_, str>, &str> {
    match string.contains('\\') {
        true => serde_json::from_str(string).map(Cow::Owned).map_err(|_| string),
        false => Ok(string.trim_matches('"').into()),
    }
}

/// An object whose members can be looked up. It takes one offset for each.
pub(super) struct Object<'a> {
    text: &'a str,
    /// The offsets of the keys, in the order of what they say.
    keys: Vec<usize>,
}

impl<'a> Object<'a> {
    /// Returns `None` for any other value, and for an object that has a key twice.
    pub(super) fn new(text: &'a str) -> Option<Self> {
        if !text.starts_with('{') {
            return None;
        }
        let mut keys = Vec::from_iter(values(text, 1).step_by(2).map(|(at, _)| at));
        keys.sort_unstable_by_key(|at| key_at(text, *at));
        let is_distinct = keys.is_sorted_by(|a, b| key_at(text, *a) < key_at(text, *b));
        is_distinct.then_some(Self { text, keys })
    }

    /// The keys, with their quotes, and the values, as they were written.
    pub(super) fn members(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut texts = items(self.text);
        std::iter::from_fn(move || texts.next().zip(texts.next()))
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        let key = content(key);
        let place = self.keys.binary_search_by(|at| key_at(self.text, *at).cmp(&key)).ok()?;
        values(self.text, self.keys[place]).nth(1).map(|(_, value)| value)
    }

    /// Whether this stands for one value that JSON lacks, such as Python's `{"a2ad/set": [1]}`.
    pub(super) fn is_tagged(&self) -> bool {
        matches!(self.keys[..], [at] if key_at(self.text, at).is_ok_and(|it| it.starts_with("a2ad/")))
    }
}

fn key_at(object: &str, at: usize) -> Result<Cow<'_, str>, &str> {
    let rest = &object[at..];
    content(&rest[..value_length(rest)])
}

/// Whether two values differ only in spaces, escapes and the order of keys. Numbers must have the same digits.
pub(super) fn is_same(a: &str, b: &str) -> bool {
    let both_start = |with| a.starts_with(with) && b.starts_with(with);
    if a == b {
        true
    } else if both_start('"') {
        content(a) == content(b)
    } else if both_start('[') {
        appended(a, b).is_some_and(|mut rest| rest.next().is_none())
    } else if let (Some(a), Some(b)) = (Object::new(a), Object::new(b)) {
        a.keys.len() == b.keys.len()
            && a.members().all(|(key, value)| b.get(key).is_some_and(|it| is_same(value, it)))
    } else {
        false
    }
}

/// The items that `longer` has after all those of `list`. Returns `None` if it differs in any other way.
pub(super) fn appended<'a>(list: &str, longer: &'a str) -> Option<impl Iterator<Item = &'a str>> {
    let mut rest = items(longer);
    let is_prefix = list.starts_with('[')
        && longer.starts_with('[')
        && items(list).all(|item| rest.next().is_some_and(|it| is_same(item, it)));
    is_prefix.then_some(rest)
}
