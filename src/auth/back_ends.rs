//! Who may act for users.

use std::sync::Arc;

use http::HeaderMap;

use super::users::{ON_BEHALF_OF, named_user};
use super::{Authenticator, Scheme, is_listed};
use crate::error::{Kind, Result};

const ADVICE: &str = "to act for users, list the key in --may-act-for and send A2A-On-Behalf-Of";

impl Authenticator {
    /// Returns whether the list has changed.
    pub(crate) fn set_back_ends(&self, names: Vec<String>) -> bool {
        let names = Arc::new(names);
        self.back_ends.swap(names.clone()) != names
    }

    /// The caller of a request whose credentials are `owner`'s.
    pub(super) fn acting_as(&self, owner: Arc<str>, headers: &HeaderMap) -> Result<Arc<str>> {
        if !headers.contains_key(ON_BEHALF_OF) {
            self.check_trusted_header(&owner, headers)?;
            return Ok(owner);
        }
        if !self.is_back_end(&owner) {
            return Err(Kind::PermissionDenied.because(format!(
                "{owner} may not send A2A-On-Behalf-Of; the server lists who may with --may-act-for"
            )));
        }
        Ok(named_user(&owner, headers)?.into())
    }

    fn is_back_end(&self, caller: &str) -> bool {
        is_listed(&self.back_ends.load(), caller)
    }

    /// A key outranks the trusted header. That is right if the header names a gateway, but if it names
    /// users, they would all share the key's tasks.
    fn check_trusted_header(&self, owner: &str, headers: &HeaderMap) -> Result<()> {
        let Some(key) = owner.strip_prefix("key:") else { return Ok(()) };
        for scheme in &self.schemes {
            let Scheme::Proxy(proxy) = scheme else { continue };
            let Some(header) = proxy.header_naming_another(key, headers) else { continue };
            if self.is_back_end(owner) || ["user", "email"].iter().any(|it| header.contains(it)) {
                return Err(Kind::PermissionDenied.because(format!(
                    "the call has both a key and {header}, so all users would share the key's tasks; {ADVICE} in its place"
                )));
            }
            if self.warnings.is_due("key and header") {
                tracing::warn!(
                    caller = owner,
                    header,
                    "a key outranks the trusted header, so all whom that names share the key's tasks; {ADVICE}"
                );
            }
        }
        Ok(())
    }
}
