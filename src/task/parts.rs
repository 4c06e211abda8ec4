//! An artifact's parts, kept encoded and in pieces of a bounded size.

use prost::Message as _;
use prost::encoding::{encoded_len_varint, key_len};

use super::raw::{RawArtifact, RawPart};
use crate::error::Result;

/// The size of a piece. It is a multiple of three, so that each piece of a file has its own base64.
pub(super) const PIECE_BYTES: usize = 48 << 10;

#[derive(Default)]
pub(super) struct Parts {
    pub(super) pieces: Vec<Piece>,
    /// The last part, if it is a text or a file that later chunks might continue.
    open: Option<LongPart>,
    /// How many parts are in `pieces`.
    count: usize,
    /// A text or file over this size becomes a link below this URL.
    pub(super) inline_limit: Option<Box<(usize, String)>>,
}

pub(super) enum Piece {
    /// Whole parts, encoded as fields of an artifact.
    Fields(Vec<u8>),
    Long(Box<LongPart>),
}

/// A text or a file whose content is kept in pieces.
pub(super) struct LongPart {
    /// The part with an empty content.
    pub(super) header: RawPart,
    /// A text is split only between characters.
    pub(super) content: Vec<Vec<u8>>,
    pub(super) length: usize,
}

impl Parts {
    /// Adds a part. If it `joins`, it may become one with the last. Returns whether it has so continued a file.
    pub(super) fn push(&mut self, encoded: &[u8], joins: bool) -> Result<bool> {
        let mut header = RawPart::decode(encoded)?;
        let content = header.take_text_or_file();
        match (content, &mut self.open) {
            (Some(content), Some(open)) if joins && open.header.is_continued_by(&header) => {
                open.append(&content);
                return Ok(header.is_file());
            }
            (Some(content), _) => {
                self.close();
                let open = self.open.insert(LongPart { header, content: Vec::new(), length: 0 });
                match content.len() {
                    length @ ..PIECE_BYTES => (open.content, open.length) = (vec![content], length),
                    _ => open.append(&content),
                }
            }
            (None, _) => {
                self.close();
                self.push_whole(&header);
            }
        }
        Ok(false)
    }

    /// Finishes the last part. This must be called before `pieces` is used.
    pub(super) fn close(&mut self) {
        let Some(open) = self.open.take() else { return };
        match self.inline_limit.as_deref() {
            Some((limit, url)) if open.length > *limit => {
                self.push_whole(&open.header.linked(format!("{url}?part={}", self.count)));
            }
            _ if open.content.len() > 1 => {
                self.pieces.push(Piece::Long(open.into()));
                self.count += 1;
            }
            _ => self.push_whole(&open.into_whole()),
        }
    }

    pub(super) fn push_whole(&mut self, part: &RawPart) {
        if !matches!(self.pieces.last(), Some(Piece::Fields(last)) if last.len() < PIECE_BYTES) {
            self.pieces.push(Piece::Fields(Vec::new()));
        }
        if let Some(Piece::Fields(last)) = self.pieces.last_mut() {
            prost::encoding::message::encode(RawArtifact::PARTS, part, last);
            if last.len() >= PIECE_BYTES {
                last.shrink_to_fit();
            }
        }
        self.count += 1;
    }
}

impl Piece {
    pub(super) fn encoded_len(&self) -> usize {
        match self {
            Self::Fields(fields) => fields.len(),
            Self::Long(part) => field_len(part.encoded_len()),
        }
    }
}

/// The size of a field with a small number, and with content of this length.
pub(crate) fn field_len(length: usize) -> usize {
    key_len(1) + encoded_len_varint(length as u64) + length
}

impl LongPart {
    fn append(&mut self, mut more: &[u8]) {
        self.length += more.len();
        while !more.is_empty() {
            let room = self.content.last().map_or(0, |last| PIECE_BYTES - last.len());
            let mut end = room.min(more.len());
            // A character has at most three bytes after its first.
            let splits = |at: &usize| more.get(*at).is_some_and(|byte| byte & 0xC0 == 0x80);
            if self.header.is_text() {
                end = (end.saturating_sub(3)..=end).rfind(|at| !splits(at)).unwrap_or(end);
            }
            let (head, rest) = more.split_at(end);
            match self.content.last_mut() {
                Some(last) if end > 0 => last.extend_from_slice(head),
                _ => self.content.push(Vec::with_capacity(PIECE_BYTES)),
            }
            more = rest;
        }
    }

    pub(super) fn encoded_len(&self) -> usize {
        self.header.encoded_len() - field_len(0) + field_len(self.length)
    }

    /// The part with its content in one piece.
    pub(super) fn into_whole(self) -> RawPart {
        let mut pieces = self.content.into_iter();
        let mut content = pieces.next().unwrap_or_default();
        content.reserve_exact(self.length - content.len());
        pieces.for_each(|piece| content.extend_from_slice(&piece));
        self.header.with_text_or_file(content)
    }
}
