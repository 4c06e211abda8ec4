//! The message id of a parent's answer to its child. Its form is part of the stored format.

use prost::Message as _;
use sha2::{Digest, Sha256};

use super::TurnRequest;
use crate::proto::Message;

/// An answer counts once by its position and, if the parent gave it an id, by that id with its content.
/// Its message id is the position, followed in that case by a dot and a fingerprint.
pub(crate) struct AnswerId<'a> {
    position: &'a str,
    fingerprint: Option<&'a str>,
}

impl<'a> AnswerId<'a> {
    /// The id of the `number`th answer that the parent's `turn` gives to one child.
    pub(crate) fn format(
        parent: &str,
        turn: &TurnRequest,
        number: u32,
        answer: &Message,
    ) -> String {
        // A rerun makes the same position, even if it makes up another id, and so does a retry.
        let parent = if turn.first_task_id.is_empty() { parent } else { &turn.first_task_id };
        let position = format!("{parent}-{}-{}-{number}", turn.after, turn.wakes);
        if answer.message_id.is_empty() {
            return position;
        }
        let unaddressed = Message {
            task_id: String::new(),
            context_id: String::new(),
            role: 0,
            ..answer.clone()
        };
        let hash: [u8; 32] = Sha256::digest(unaddressed.encode_to_vec()).into();
        format!("{position}.{:032x}", u128::from_be_bytes(std::array::from_fn(|index| hash[index])))
    }

    pub(crate) fn parse(message_id: &'a str) -> Self {
        match message_id.split_once('.') {
            Some((position, fingerprint)) => Self { position, fingerprint: Some(fingerprint) },
            None => Self { position: message_id, fingerprint: None },
        }
    }

    /// An answer that the child was unavailable for may be given again, but not by a rerun, since the
    /// child may have gone on to another question by then.
    pub(crate) fn repeats(&self, earlier: &PastAnswer) -> bool {
        let known = AnswerId::parse(&earlier.message_id);
        let is_same_message = self.fingerprint.is_some() && self.fingerprint == known.fingerprint;
        self.position == known.position || (is_same_message && !earlier.was_declined)
    }
}

/// An answer in a task's log.
pub(crate) struct PastAnswer {
    pub(crate) message_id: String,
    pub(crate) was_declined: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_was_stored_with_only_its_position_is_recognised() {
        let turn = TurnRequest { after: 4, wakes: 2, ..Default::default() };
        let stored = PastAnswer { message_id: "parent-4-2-1".into(), was_declined: false };
        for answer in [Message::user("yes"), Message::from("yes")] {
            for (number, is_repeat) in [(1, true), (10, false)] {
                let id = AnswerId::format("parent", &turn, number, &answer);
                assert_eq!(AnswerId::parse(&id).repeats(&stored), is_repeat, "{id}");
            }
        }
    }
}
