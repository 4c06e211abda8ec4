//! What the link between a parent and a child keeps of the call that made it. This is part of the
//! stored format.

use prost::Message as _;
use sha2::{Digest, Sha256};

use crate::proto::Message;

/// Identifies what a call's message says. Its id and its role are left out, since a rerun may make up
/// another id.
pub(crate) fn fingerprint_of_call(message: &Message) -> i64 {
    let content = Message { message_id: String::new(), role: 0, ..message.clone() };
    let hash: [u8; 32] = Sha256::digest(content.encode_to_vec()).into();
    i64::from_be_bytes(std::array::from_fn(|index| hash[index]))
}

/// The contexts of a child's ancestors. A purge finds the child by them when those tasks are gone.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Ancestry {
    #[prost(string, repeated, tag = "1")]
    pub(crate) context_ids: Vec<String>,
}
