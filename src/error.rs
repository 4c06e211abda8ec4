//! What a call can fail with, and the one table that maps it to each binding.

use std::fmt::Display;

use bytesize::ByteSize;
use tonic::Code;

/// Any error, as an agent or an authentication hook returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The `ErrorInfo` domain of the errors that A2A defines.
pub(crate) const ERROR_DOMAIN: &str = "a2a-protocol.org";

/// A failed call. The message is for the client, so it never holds an internal cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub(crate) kind: Kind,
    pub(crate) message: String,
    /// The request field at fault, by its JSON path.
    pub(crate) field: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    TaskNotFound,
    TaskNotCancelable,
    PushNotSupported,
    UnsupportedOperation,
    ContentTypeNotSupported,
    InvalidAgentResponse,
    NoExtendedCard,
    ExtensionRequired,
    VersionNotSupported,
    InvalidArgument,
    /// The request's own `Content-Type`, as opposed to a part's.
    BodyTypeNotSupported,
    MalformedJson,
    MalformedEnvelope,
    NoSuchMethod,
    WrongHttpMethod,
    Unauthenticated,
    PermissionDenied,
    TooLarge,
    TooMany,
    TooSlow,
    Unavailable,
    /// Stored data cannot be read, and trying again will not help.
    Damaged,
    Internal,
    /// An agent's own error, with a JSON-RPC code that A2A does not define.
    Custom(i32),
}

/// The server decodes only what it has itself encoded and stored.
impl From<prost::DecodeError> for Error {
    fn from(cause: prost::DecodeError) -> Self {
        Self::damaged(cause)
    }
}

/// How one kind of error appears on each binding.
pub(crate) struct Mapping {
    /// The `ErrorInfo` reason, for the errors that A2A itself defines.
    pub(crate) reason: Option<&'static str>,
    pub(crate) grpc: Code,
    pub(crate) http: u16,
    /// `None` for errors that JSON-RPC reports by HTTP status, where proxies can act on them.
    pub(crate) json_rpc: Option<i32>,
}

impl Kind {
    #[rustfmt::skip]
    pub(crate) fn mapping(self) -> Mapping {
        use Code::{FailedPrecondition as Precondition, InvalidArgument as Invalid};
        let (reason, grpc, http, json_rpc) = match self {
            Self::TaskNotFound              => (Some("TASK_NOT_FOUND"),                     Code::NotFound, 404, Some(-32001)),
            Self::TaskNotCancelable         => (Some("TASK_NOT_CANCELABLE"),                Precondition,   400, Some(-32002)),
            Self::PushNotSupported          => (Some("PUSH_NOTIFICATION_NOT_SUPPORTED"),    Precondition,   400, Some(-32003)),
            Self::UnsupportedOperation      => (Some("UNSUPPORTED_OPERATION"),              Precondition,   400, Some(-32004)),
            Self::ContentTypeNotSupported   => (Some("CONTENT_TYPE_NOT_SUPPORTED"),         Invalid,        400, Some(-32005)),
            Self::BodyTypeNotSupported      => (Some("CONTENT_TYPE_NOT_SUPPORTED"),         Invalid,        415, Some(-32005)),
            Self::InvalidAgentResponse      => (Some("INVALID_AGENT_RESPONSE"),             Code::Internal, 500, Some(-32006)),
            Self::NoExtendedCard            => (Some("EXTENDED_AGENT_CARD_NOT_CONFIGURED"), Precondition,   400, Some(-32007)),
            Self::ExtensionRequired         => (Some("EXTENSION_SUPPORT_REQUIRED"),         Precondition,   400, Some(-32008)),
            Self::VersionNotSupported       => (Some("VERSION_NOT_SUPPORTED"),              Precondition,   400, Some(-32009)),
            Self::InvalidArgument           => (None, Invalid,                 400, Some(-32602)),
            Self::MalformedJson             => (None, Invalid,                 400, Some(-32700)),
            Self::MalformedEnvelope         => (None, Invalid,                 400, Some(-32600)),
            Self::NoSuchMethod              => (None, Code::NotFound,          404, Some(-32601)),
            Self::WrongHttpMethod           => (None, Code::Unimplemented,     405, None),
            Self::Unauthenticated           => (None, Code::Unauthenticated,   401, None),
            Self::PermissionDenied          => (None, Code::PermissionDenied,  403, None),
            Self::TooSlow                   => (None, Code::DeadlineExceeded,  408, None),
            Self::TooLarge                  => (None, Code::ResourceExhausted, 413, None),
            Self::TooMany                   => (None, Code::ResourceExhausted, 429, None),
            Self::Unavailable               => (None, Code::Unavailable,       503, None),
            Self::Damaged                   => (None, Code::DataLoss,          500, Some(-32603)),
            Self::Internal                  => (None, Code::Internal,          500, Some(-32603)),
            Self::Custom(code)              => (None, Code::Internal,          500, Some(code)),
        };
        Mapping { reason, grpc, http, json_rpc }
    }

    /// The kind of error that an agent means by a JSON-RPC code.
    pub(crate) fn of_json_rpc(code: i32) -> Self {
        let defined = [
            Self::TaskNotFound,
            Self::TaskNotCancelable,
            Self::PushNotSupported,
            Self::UnsupportedOperation,
            Self::ContentTypeNotSupported,
            Self::InvalidAgentResponse,
            Self::NoExtendedCard,
            Self::ExtensionRequired,
            Self::VersionNotSupported,
            Self::InvalidArgument,
            Self::MalformedJson,
            Self::MalformedEnvelope,
            Self::NoSuchMethod,
            Self::Internal,
        ];
        let found = defined.into_iter().find(|kind| kind.mapping().json_rpc == Some(code));
        found.unwrap_or(Self::Custom(code))
    }

    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), field: None }
    }
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Display) -> Self {
        // Both may quote the request, and gRPC clients refuse errors of more than a few KiB.
        let field = format!("{:.200}", field.into());
        let problem = problem.to_string();
        Self {
            field: Some(field.clone()),
            ..Kind::InvalidArgument.because(format!("{field}: {problem:.400}"))
        }
    }

    /// Whether the same call may succeed a moment later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, Kind::Unavailable | Kind::TooMany)
    }

    /// Puts `parent` in front of the field's path.
    pub(crate) fn within(self, parent: impl Display) -> Self {
        let Some(field) = self.field else { return self };
        let field = format!("{parent}.{field}");
        let message = format!("{parent}.{}", self.message);
        Self { kind: self.kind, message, field: Some(field) }
    }

    pub(crate) fn too_large(what: &str, limit: usize) -> Self {
        Kind::TooLarge
            .because(format!("the {what} size limit of {} is exceeded", ByteSize(limit as u64)))
    }

    pub(crate) fn no_such_webhook() -> Self {
        Kind::TaskNotFound.because("the task has no such push notification config")
    }

    pub(crate) fn too_many_webhooks(limit: i64) -> Self {
        Kind::TooMany.because(format!("the limit of {limit} webhooks per task is reached"))
    }

    /// The same words whether the task is missing or another caller's.
    pub(crate) fn task_not_found() -> Self {
        Kind::TaskNotFound.because("the task was not found")
    }

    pub(crate) fn store_down() -> Self {
        Kind::Unavailable.because("the store is unavailable; try again")
    }

    pub(crate) fn draining() -> Self {
        Kind::Unavailable.because("the server is shutting down; try again")
    }

    /// Logs `cause`, and tells the client that a retry is of no use.
    pub(crate) fn damaged(cause: impl Display) -> Self {
        tracing::error!(%cause, "stored data is damaged");
        Kind::Damaged.because("the task's stored data is damaged; trying again will not help")
    }

    /// Logs `cause`, and tells the client only that something went wrong.
    pub(crate) fn internal(cause: impl Display) -> Self {
        tracing::error!(%cause, "internal error");
        Kind::Internal.because("internal error")
    }
}

/// Why a server cannot start: a bad setting, or a store or file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SetupError {
    message: String,
    source: Option<BoxError>,
}

impl SetupError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), source: None }
    }

    pub(crate) fn caused(message: impl Into<String>, source: impl Into<BoxError>) -> Self {
        Self { message: message.into(), source: Some(source.into()) }
    }
}

/// An error and its sources on one line, for the log.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
