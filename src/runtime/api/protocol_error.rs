//! The errors with which an agent can answer a message.

use crate::error::Kind;

/// One of A2A's errors, for [`Turn::refuse`](super::Turn::refuse) and
/// [`TaskHandle::fail_with_error`](super::TaskHandle::fail_with_error). Each binding gives it in its own terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProtocolError {
    /// Something in the message is missing or wrong.
    InvalidParams,
    /// The agent does not do what the message asks for.
    UnsupportedOperation,
    /// The agent cannot take a part's media type, or give any that the client accepts.
    ContentTypeNotSupported,
    /// The client has to turn an extension on.
    ExtensionSupportRequired,
    /// A task that the message refers to does not exist.
    TaskNotFound,
    /// An agent that this one relies on gave an answer that breaks the protocol.
    InvalidAgentResponse,
    /// The fault is the agent's own.
    Internal,
}

impl ProtocolError {
    /// The number by which a refusal is stored, which is the one that it has in JSON-RPC.
    pub(super) fn code(self) -> i32 {
        let kind = match self {
            Self::InvalidParams => Kind::InvalidArgument,
            Self::UnsupportedOperation => Kind::UnsupportedOperation,
            Self::ContentTypeNotSupported => Kind::ContentTypeNotSupported,
            Self::ExtensionSupportRequired => Kind::ExtensionRequired,
            Self::TaskNotFound => Kind::TaskNotFound,
            Self::InvalidAgentResponse => Kind::InvalidAgentResponse,
            Self::Internal => Kind::Internal,
        };
        kind.mapping().json_rpc.expect("each of A2A's errors has a number in JSON-RPC")
    }
}

#[cfg(test)]
mod tests {
    use super::ProtocolError::*;

    #[test]
    fn each_error_has_the_number_that_the_specification_gives_it() {
        for (error, code) in [
            (InvalidParams, -32602),
            (UnsupportedOperation, -32004),
            (ContentTypeNotSupported, -32005),
            (ExtensionSupportRequired, -32008),
            (TaskNotFound, -32001),
            (InvalidAgentResponse, -32006),
            (Internal, -32603),
        ] {
            assert_eq!(error.code(), code);
        }
    }
}
