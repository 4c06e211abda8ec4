//! The users that a back end acts for.
//!
//! A user's name is `user:BACK_END/USER`. No scheme has that prefix, and the user's part has its slashes
//! escaped, so the last slash always ends the back end's name.

use http::HeaderMap;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::error::{Error, Result};

pub(super) const ON_BEHALF_OF: &str = "a2a-on-behalf-of";

/// Beside the separator, these are what a list of names would take for a pattern, or split or trim.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'/').add(b'*').add(b',').add(b' ');

/// The limit applies to the escaped name.
const MAX_USER_BYTES: usize = 256;

/// The back end and the user's own part, if this is a user's name.
pub(crate) fn split_user(caller: &str) -> Option<(&str, &str)> {
    caller.strip_prefix("user:")?.rsplit_once('/')
}

/// The caller whose credentials a call has: a user's back end, or else the caller itself.
pub(crate) fn credentials_owner(caller: &str) -> &str {
    split_user(caller).map_or(caller, |(back_end, _)| back_end)
}

/// The name of the user whom a back end's request names.
pub(super) fn named_user(back_end: &str, headers: &HeaderMap) -> Result<String> {
    let invalid = |problem| Error::invalid("A2A-On-Behalf-Of", problem);
    let mut values = headers.get_all(ON_BEHALF_OF).iter();
    // A proxy may join repeated headers with commas.
    let value =
        values.next().filter(|it| !it.as_bytes().contains(&b',') && values.next().is_none());
    let value = value.ok_or_else(|| invalid("must name one user; write a comma as %2C"))?;
    let user = value.to_str().ok().and_then(|text| escaped(text.trim_ascii()));
    let user = user.ok_or_else(|| {
        invalid("must be printable text, with % and all that is not ASCII as percent-encoded UTF-8")
    })?;
    if !(1..=MAX_USER_BYTES).contains(&user.len()) {
        return Err(invalid("must have 1 to 256 bytes"));
    }
    Ok(format!("user:{back_end}/{user}"))
}

/// Refuses a user's name that no call can have, and says how it is written if that is the trouble.
pub(crate) fn check_user(back_end: &str, user: &str) -> Result<(), String> {
    match escaped(user).filter(|it| !it.is_empty()) {
        Some(exact) if exact == user => Ok(()),
        Some(exact) => Err(format!("must be written user:{back_end}/{exact}")),
        None => Err("must be written user:BACK_END/USER, with the user percent-encoded".into()),
    }
}

/// The one way to write a percent-encoded name. Returns `None` if it is malformed.
fn escaped(encoded: &str) -> Option<String> {
    let is_escape = |rest: &str| {
        rest.get(..2).is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let user = percent_decode_str(encoded).decode_utf8().ok()?;
    let is_valid = encoded.split('%').skip(1).all(is_escape) && !user.contains(char::is_control);
    is_valid.then(|| utf8_percent_encode(&user, ESCAPED).to_string())
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;
    use crate::auth::is_listed;

    fn name(back_end: &str, value: &[u8]) -> Option<String> {
        let header = (ON_BEHALF_OF.parse().unwrap(), HeaderValue::from_bytes(value).unwrap());
        named_user(back_end, &HeaderMap::from_iter([header])).ok()
    }

    #[test]
    fn a_name_has_one_form_and_leads_to_its_own_back_end() {
        assert_eq!(name("key:a", b"b/c").unwrap(), "user:key:a/b%2Fc");
        assert_eq!(name("key:a/b", b"c").unwrap(), "user:key:a/b/c");
        assert_eq!(credentials_owner("user:key:a/b/c"), "key:a/b");
        assert_eq!(name("key:a", b"%61%c3%a9*").unwrap(), "user:key:a/a%C3%A9%2A");
        for bad in
            [&b""[..], b" ", b"a,b", b"100%", b"%zz", b"%ff", b"a%00", "é".as_bytes(), &[b'a'; 257]]
        {
            assert_eq!(name("key:a", bad), None, "{bad:?}");
        }
    }

    #[test]
    fn only_its_own_name_or_its_back_ends_pattern_lists_a_user() {
        let lists = |entry: &str, caller| is_listed(&[entry.into()], caller);
        for entry in ["user:key:a/ann", "user:key:a/*"] {
            assert!(lists(entry, "user:key:a/ann"), "{entry}");
        }
        for entry in ["key:a", "key:*", "user:*", "user:key:*/*", "user:key:a/%2A", "user:key:b/*"]
        {
            assert!(!lists(entry, "user:key:a/ann"), "{entry}");
        }
        assert!(!lists("user:key:a/*", "user:key:a/b/ann"));
        assert!(!lists("user:key:a/*", "key:a"));
    }
}
