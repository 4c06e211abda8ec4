//! What is stored about a call, so that it outlasts the child or the parent.
//! The protobuf encoding of these types is the stored format.

use prost::Message as _;
use sha2::{Digest, Sha256};

use super::packed::recode;
use super::{CHILD_KEY_PREFIX, StatusIndex};
use crate::error::Result;
use crate::proto::{Message, Struct};

/// What a parent's log keeps of a call, to tell a repeat of it from another call with the same key.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct CallRecord {
    #[prost(string, tag = "1")]
    pub(crate) key: String,
    #[prost(fixed64, tag = "2")]
    pub(crate) fingerprint: u64,
}

impl CallRecord {
    /// Identifies what a message says. Its id and its role are left out, since a rerun may make up
    /// another id.
    pub(crate) fn fingerprint_of(message: &Message) -> u64 {
        let content = Message { message_id: String::new(), role: 0, ..message.clone() };
        let hash: [u8; 32] = Sha256::digest(content.encode_to_vec()).into();
        u64::from_be_bytes(std::array::from_fn(|index| hash[index]))
    }
}

/// A call by which an earlier turn or attempt made a child.
pub(crate) struct PastCall {
    pub(crate) key: String,
    pub(crate) task_id: String,
    pub(crate) agent: String,
    /// Release 2 stored none.
    pub(crate) fingerprint: Option<u64>,
}

impl StatusIndex {
    pub(crate) fn past_calls(&self) -> Result<Vec<PastCall>> {
        let Some(metadata) = &self.task.metadata else { return Ok(Vec::new()) };
        let metadata = recode::<Struct>(metadata)?.to_json();
        let call = |(name, child): (&String, &serde_json::Value)| {
            let key = name.strip_prefix(CHILD_KEY_PREFIX)?;
            Some(PastCall {
                key: key.into(),
                task_id: child["taskId"].as_str()?.into(),
                agent: child["agent"].as_str()?.into(),
                fingerprint: self.fingerprints.get(key).copied(),
            })
        };
        Ok(metadata.as_object().into_iter().flatten().filter_map(call).collect())
    }
}

/// The contexts of a child's ancestors. A purge finds the child by them when those tasks are gone.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Ancestry {
    #[prost(string, repeated, tag = "1")]
    pub(crate) context_ids: Vec<String>,
}
