//! The protocol's types and its gRPC client, generated from `proto/a2a.proto`.
//!
//! Every message prints and parses as ProtoJSON through `serde`. The protocol adds fields over
//! time, so build messages with their constructors or with `..Default::default()`.

mod construct;
pub(crate) mod integers;
pub(crate) mod json;
pub(crate) mod json_text;
pub(crate) mod json_writer;
pub(crate) mod lossless;
mod update;
pub(crate) mod v0_3;
mod well_known;

#[allow(missing_docs, unreachable_pub, deprecated, clippy::all, clippy::unwrap_used)]
pub(crate) mod generated {
    include!(concat!(env!("OUT_DIR"), "/lf.a2a.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/json.rs"));
}

/// The worker protocol, generated from `proto/worker.proto`.
#[allow(unreachable_pub, clippy::all, clippy::unwrap_used)]
pub(crate) mod worker {
    include!(concat!(env!("OUT_DIR"), "/server/a2ad.worker.v1.rs"));
}

/// The admin service, generated from `proto/admin.proto`.
#[cfg(feature = "admin")]
#[allow(unreachable_pub, clippy::all, clippy::unwrap_used)]
pub(crate) mod admin {
    include!(concat!(env!("OUT_DIR"), "/admin_server/a2ad.admin.v1.rs"));

    /// The schema with its imports, as an encoded `FileDescriptorSet`.
    pub(crate) const DESCRIPTORS: &[u8] =
        include_bytes!(concat!(env!("OUT_DIR"), "/admin_server/descriptors.bin"));
}

pub use generated::a2a_service_client::A2aServiceClient;
pub use generated::{
    AgentCapabilities, AgentCard, AgentCardSignature, AgentExtension, AgentInterface,
    AgentProvider, AgentSkill, ApiKeySecurityScheme, Artifact, AuthenticationInfo,
    AuthorizationCodeOAuthFlow, CancelTaskRequest, ClientCredentialsOAuthFlow,
    DeleteTaskPushNotificationConfigRequest, DeviceCodeOAuthFlow, GetExtendedAgentCardRequest,
    GetTaskPushNotificationConfigRequest, GetTaskRequest, HttpAuthSecurityScheme,
    ImplicitOAuthFlow, ListTaskPushNotificationConfigsRequest,
    ListTaskPushNotificationConfigsResponse, ListTasksRequest, ListTasksResponse, Message,
    MutualTlsSecurityScheme, OAuth2SecurityScheme, OAuthFlows, OpenIdConnectSecurityScheme, Part,
    PasswordOAuthFlow, Role, SecurityRequirement, SecurityScheme, SendMessageConfiguration,
    SendMessageRequest, SendMessageResponse, StreamResponse, StringList, SubscribeToTaskRequest,
    Task, TaskArtifactUpdateEvent, TaskPushNotificationConfig, TaskState, TaskStatus,
    TaskStatusUpdateEvent, o_auth_flows, part, security_scheme, send_message_response,
    stream_response,
};
pub use json::from_json;
pub use well_known::{Struct, Timestamp, Value};

pub(crate) use construct::new_id;
pub(crate) use json_text::JsonText;
pub(crate) use update::{Encoded, TaskIds, Update};

/// The schema with its imports and options, as an encoded `FileDescriptorSet`.
pub(crate) const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The protocol version that a2ad speaks, as major.minor.
pub(crate) const VERSION: &str = "1.0";

/// Whether `version` is [`VERSION`], with or without a patch number.
pub(crate) fn is_our_version(version: &str) -> bool {
    version.trim().split('.').take(2).eq(VERSION.split('.'))
}
