//! How an older version of A2A plugs in. It shares the JSON-RPC endpoint and the card with 1.0, and
//! translates its methods to 1.0's operations.

use http::HeaderName;
use serde_json::Value as Json;

use super::{Operation, Params, Pieces};
use crate::error::{Error, Result};
use crate::proto::AgentCard;
use crate::task::PackedTask;
use crate::tasks::{EventStream, WebhookStyle};

pub(crate) trait OlderVersion: Send + Sync {
    /// Returns `None` if the version has no JSON-RPC method of this name.
    fn method(&self, name: &str, id: &Json, params: &Json) -> Option<OlderMethod>;

    /// Refuses a call of one of its methods if the version is turned off.
    fn check_served(&self) -> Result<()>;

    /// Checks the version that a call of one of its methods names.
    fn check_version(&self, named: &str) -> Result<()>;

    /// The refusal of a call in 1.0's form that names another version.
    fn refuse_version(&self, named: &str) -> Error;

    /// The refusal of a path of the version's REST binding, or `None` for any other path.
    fn refuse_path(&self, path: &[&str]) -> Option<Error>;

    /// The refusal of the version's gRPC service, or `None` for any other name.
    fn refuse_service(&self, name: &str) -> Option<Error>;

    /// Its name for the header that lists extensions.
    fn extensions_header(&self) -> &'static HeaderName;

    /// Gives the fields of a send's configuration their names in 1.0.
    fn upgrade_configuration(&self, configuration: &mut Json);

    /// Whether a client that names this version, or none, gets a card that suits both versions.
    fn shares_card(&self, named: Option<&str>) -> bool;

    /// Changes such a card before it is signed.
    fn prepare_card(&self, card: &mut AgentCard);

    /// Adds the version's own fields to such a card.
    fn add_card_fields(&self, card: &mut Json);
}

/// A method of the older version, as one client has called it.
#[derive(Clone, Copy)]
pub(crate) struct OlderMethod {
    /// The operation that the method's name stands for.
    pub(crate) named: Operation,
    pub(crate) translation: &'static dyn Translation,
}

/// Turns requests into 1.0's form, and answers back into the client's.
pub(crate) trait Translation: Sync {
    /// The operation to run, and its request.
    fn request(&self, named: Operation, params: Params) -> Result<(Operation, Params)>;

    /// Translates a result that is not a `SendMessageResponse` or a `StreamResponse`.
    fn result(&self, named: Operation, result: Json) -> Result<Json>;

    /// Translates either of those. `is_final` says whether the turn ends with it.
    fn event(&self, response: Json, is_final: bool) -> Json;

    /// The items that the version's stream has for these.
    fn stream(&self, events: EventStream) -> EventStream;

    /// The memory that a large task takes, if it can only be printed whole.
    fn size_printed_whole(&self, task: &PackedTask) -> Option<usize>;

    /// Prints any other large task.
    fn task_in_pieces(&self, task: PackedTask) -> Pieces;

    /// The JSON-RPC code of an error, where it is not the one that 1.0 has.
    fn code(&self, named: Operation, error: &Error) -> Option<i32>;

    fn webhook_style(&self) -> &'static WebhookStyle;
}
