//! Callers' names, and the lists of them that settings give.

use super::users::{check_user, split_user};

/// The prefix that each scheme gives to its callers' names.
pub(super) const PREFIXES: [&str; 5] = ["key", "jwt", "custom", "header", "cert"];

const MAX_NAME_BYTES: usize = 512;

/// What follows the scheme in a caller's name, or `None` if the name starts with no known scheme.
#[cfg(feature = "admin")]
pub(crate) fn strip_scheme(caller: &str) -> Option<&str> {
    caller.split_once(':').filter(|(scheme, _)| PREFIXES.contains(scheme)).map(|(_, rest)| rest)
}

/// Whether a scheme may give this name to a caller.
pub(super) fn is_usable(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
}

/// Whether a list has the caller's whole name, `SCHEME:*` for the caller's scheme, or `user:BACK_END/*`
/// for a user's back end. A user is of no scheme.
pub(crate) fn is_listed(list: &[String], caller: &str) -> bool {
    let user = split_user(caller);
    list.iter().any(|entry| match (split_user(entry), entry.split_once(':')) {
        (Some((back_end, "*")), _) => user.is_some_and(|it| it.0 == back_end),
        (_, Some((scheme, "*"))) => {
            user.is_none() && caller.split_once(':').is_some_and(|it| it.0 == scheme)
        }
        _ => entry == caller,
    })
}

/// As [`check_entry`], for a list that may also name users.
pub(crate) fn check_entry_or_user(entry: &str, schemes: &[&str]) -> Result<(), String> {
    let Some((back_end, user)) = split_user(entry) else { return check_entry(entry, schemes) };
    check_entry(back_end, schemes)?;
    if back_end.split_once(':').is_some_and(|(_, name)| name == "*") {
        return Err(format!("the caller {entry:?} must name one back end"));
    }
    if user == "*" {
        return Ok(());
    }
    check_user(back_end, user).map_err(|problem| format!("the caller {entry:?} {problem}"))
}

/// Refuses an entry of a list that could match nobody on a server that has these schemes, or that names a user.
pub(crate) fn check_entry(entry: &str, schemes: &[&str]) -> Result<(), String> {
    let (scheme, name) = entry.split_once(':').unwrap_or_default();
    // The certificate of a wildcard domain has the star in its own name.
    let literal = name.strip_prefix("*.").filter(|_| scheme == "cert").unwrap_or(name);
    let problem = if split_user(entry).is_some() {
        "is a user of a back end, and this needs credentials of its own".into()
    } else if !PREFIXES.contains(&scheme) || name.is_empty() {
        format!("must start with its scheme ({}), as in key:alice", PREFIXES.join(", "))
    } else if !schemes.contains(&scheme) {
        format!("is of a scheme that the server does not use; it has {}", schemes.join(", "))
    } else if name == "*" {
        return Ok(());
    } else if literal.contains('*') {
        format!("cannot be a pattern; give a whole name, or {scheme}:* for all of that scheme")
    } else if scheme == "jwt" && !name.contains('#') {
        "must be written jwt:ISSUER#SUBJECT".into()
    } else {
        return Ok(());
    };
    Err(format!("the caller {entry:?} {problem}"))
}

/// Every entry by which a list could have this caller, so that a store can look each of them up.
pub(crate) fn entries_matching(caller: &str) -> Vec<String> {
    let mut entries = vec![caller.to_owned()];
    for (at, _) in caller.match_indices(|it: char| it.is_ascii_punctuation()) {
        entries.push(format!("{}*", &caller[..=at]));
    }
    entries.retain(|entry| is_listed(std::slice::from_ref(entry), caller));
    entries
}
