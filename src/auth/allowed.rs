//! The callers that an agent serves.

use super::refusal::{Refusal, Warnings};
use crate::error::{Kind, Result};

const ANY_HEADER: &str = "header:*";

pub(crate) struct AllowedCallers {
    /// Whole names, or `SCHEME:*` for all of one scheme's. A back end's name admits its users too. An empty
    /// list allows everyone.
    names: Vec<String>,
    /// The server has a trusted header beside another scheme. A sidecar names every request, also a
    /// stranger's that came through a gateway, so such a name counts only if it is listed.
    header_must_be_listed: bool,
    warnings: Warnings,
}

impl AllowedCallers {
    pub(super) fn new(names: Vec<String>, header_must_be_listed: bool) -> Self {
        Self { names, header_must_be_listed, warnings: Warnings::new() }
    }

    /// What the operator of a server with a trusted header should know about this list.
    pub(super) fn header_advice(&self) -> Option<&'static str> {
        if self.names.is_empty() && self.header_must_be_listed {
            Some(
                "the agent serves nobody by the trusted header, since the server has another way to authenticate; list such callers in allow-caller",
            )
        } else if self.names.is_empty() || self.names.iter().any(|name| name == ANY_HEADER) {
            Some(
                "the agent serves every name in the trusted header, and so anyone behind a gateway; list its callers by name in allow-caller",
            )
        } else {
            None
        }
    }

    /// Whether the agent may serve anyone whom this entry of another list matches.
    pub(crate) fn overlaps(&self, entry: &str) -> bool {
        let other = [entry.to_owned()];
        self.check(entry).is_ok() || self.names.iter().any(|name| super::is_listed(&other, name))
    }

    pub(crate) fn check(&self, caller: &str) -> Result<()> {
        let owner = super::credentials_owner(caller);
        if super::is_listed(&self.names, caller) || super::is_listed(&self.names, owner) {
            Ok(())
        } else if !self.names.is_empty() {
            Err(Kind::PermissionDenied
                .because(format!("this agent does not take calls from {caller}")))
        } else if self.header_must_be_listed && owner.starts_with("header:") {
            self.warnings.refused(Refusal::quoting(
                "only the trusted header names the caller, and allow-caller does not list that name",
                caller,
            ));
            Err(super::unauthenticated())
        } else {
            Ok(())
        }
    }
}
