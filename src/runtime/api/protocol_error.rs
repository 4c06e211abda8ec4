//! The errors with which an agent can answer a message.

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
    /// A task that the message refers to cannot be canceled.
    TaskNotCancelable,
    /// The agent sends no push notifications.
    PushNotificationNotSupported,
    /// The agent has no extended card.
    ExtendedAgentCardNotConfigured,
    /// The agent does not speak the client's version of A2A.
    VersionNotSupported,
    /// Something that should be JSON is not.
    Parse,
    /// The request is not well formed.
    InvalidRequest,
    /// The agent has no such method.
    MethodNotFound,
    /// The fault is the agent's own.
    Internal,
    /// An error that A2A does not define, by its number in JSON-RPC. The other bindings give it as internal.
    Other(i32),
}

/// Each error's number in JSON-RPC, by which a refusal is also stored.
const CODES: [(ProtocolError, i32); 14] = [
    (ProtocolError::TaskNotFound, -32001),
    (ProtocolError::TaskNotCancelable, -32002),
    (ProtocolError::PushNotificationNotSupported, -32003),
    (ProtocolError::UnsupportedOperation, -32004),
    (ProtocolError::ContentTypeNotSupported, -32005),
    (ProtocolError::InvalidAgentResponse, -32006),
    (ProtocolError::ExtendedAgentCardNotConfigured, -32007),
    (ProtocolError::ExtensionSupportRequired, -32008),
    (ProtocolError::VersionNotSupported, -32009),
    (ProtocolError::InvalidRequest, -32600),
    (ProtocolError::MethodNotFound, -32601),
    (ProtocolError::InvalidParams, -32602),
    (ProtocolError::Internal, -32603),
    (ProtocolError::Parse, -32700),
];

impl ProtocolError {
    /// The error that another agent means by a JSON-RPC code.
    pub fn from_json_rpc(code: i32) -> Self {
        CODES.iter().find(|(_, own)| *own == code).map_or(Self::Other(code), |(error, _)| *error)
    }

    pub(super) fn code(self) -> i32 {
        if let Self::Other(code) = self {
            return code;
        }
        let known = CODES.iter().find(|(error, _)| *error == self);
        known.expect("each error that A2A defines is in the table").1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    #[test]
    fn every_code_reaches_the_client_as_the_same_error() {
        for code in -32800..-31900 {
            let stored = ProtocolError::from_json_rpc(code).code();
            assert_eq!(Kind::of_json_rpc(stored), Kind::of_json_rpc(code), "{code}");
        }
        for (error, _) in CODES {
            assert_eq!(Kind::of_json_rpc(error.code()).mapping().json_rpc, Some(error.code()));
        }
    }
}
