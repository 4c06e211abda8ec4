//! The stored difference between two texts. It knows nothing of JSON, so a text reads back byte for byte.

use std::ops::Range;

use foldhash::HashMap;

/// A stretch of the old text is found again by this many of its bytes.
const BLOCK: usize = 32;

/// A long text has its blocks further apart, so that their index stays small.
const MOST_BLOCKS: usize = 1 << 15;

/// How to make a text from the one before it.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct MemoryChange {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    /// The CRC-32 of the new text, which shows whether the change was applied to the right one.
    #[prost(fixed32, tag = "2")]
    checksum: u32,
}

/// New bytes, and then a stretch of the old text.
#[derive(Clone, PartialEq, prost::Message)]
struct Piece {
    #[prost(bytes = "vec", tag = "1")]
    added: Vec<u8>,
    #[prost(uint64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    length: u64,
}

impl MemoryChange {
    pub(crate) fn between(old: &[u8], new: &[u8]) -> Self {
        let blocks = Blocks::of(old);
        let mut pieces = Vec::new();
        // A block that repeats says little about where it belongs, so those only fill the gaps.
        for (gap, kept) in blocks.split(new, |block| block.is_unique) {
            for (added, kept) in blocks.split(gap, |_| true).into_iter().chain([(&[][..], kept)]) {
                if added.len() + kept.len() > 0 {
                    let start = kept.start as u64;
                    pieces.push(Piece { added: added.into(), start, length: kept.len() as u64 });
                }
            }
        }
        Self { pieces, checksum: crc32fast::hash(new) }
    }
}

/// An index of the old text.
struct Blocks<'a> {
    old: &'a [u8],
    by_content: HashMap<&'a [u8], Block>,
}

struct Block {
    start: usize,
    is_unique: bool,
}

impl<'a> Blocks<'a> {
    fn of(old: &'a [u8]) -> Self {
        let stride = BLOCK.max(old.len() / MOST_BLOCKS);
        let mut by_content = HashMap::<_, Block>::default();
        for start in (0..old.len()).step_by(stride) {
            let Some(content) = old.get(start..start + BLOCK) else { break };
            let first = Block { start, is_unique: true };
            by_content.entry(content).and_modify(|it| it.is_unique = false).or_insert(first);
        }
        Self { old, by_content }
    }

    /// Splits `new` into pairs: bytes that were not found, and the stretch of the old text that follows them.
    fn split<'b>(
        &self,
        mut new: &'b [u8],
        is_usable: impl Fn(&Block) -> bool,
    ) -> Vec<(&'b [u8], Range<usize>)> {
        let find = |text: &[u8]| {
            text.windows(BLOCK).enumerate().find_map(|(at, content)| {
                Some((at, self.by_content.get(content).filter(|it| is_usable(it))?.start))
            })
        };
        let mut pairs = Vec::new();
        while let Some((at, start)) = find(new) {
            let backwards = new[..at].iter().rev().zip(self.old[..start].iter().rev());
            let before = backwards.take_while(|(a, b)| a == b).count();
            let after = common_prefix(&new[at..], &self.old[start..]);
            pairs.push((&new[..at - before], start - before..start + after));
            new = &new[at + after..];
        }
        pairs.push((new, 0..0));
        pairs
    }
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let chunks = a.chunks_exact(BLOCK).zip(b.chunks_exact(BLOCK));
    let whole = BLOCK * chunks.take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

/// Applies changes in order, and copies the text only once. Returns `None` if they do not belong to it.
pub(crate) fn replay_changes(snapshot: &[u8], changes: &[MemoryChange]) -> Option<Vec<u8>> {
    let mut text = Slices::default();
    text.push(snapshot);
    for change in changes {
        let mut next = Slices::default();
        for Piece { added, start, length } in &change.pieces {
            next.push(added);
            let end = usize::try_from(start.checked_add(*length)?).ok()?;
            next.copy(&text, usize::try_from(*start).ok()?..end)?;
        }
        text = next;
    }
    let mut whole = Vec::with_capacity(text.length);
    for (_, slice) in text.slices {
        whole.extend_from_slice(slice);
    }
    changes.last().is_none_or(|last| last.checksum == crc32fast::hash(&whole)).then_some(whole)
}

/// A text as slices of others, each with its offset.
#[derive(Default)]
struct Slices<'a> {
    slices: Vec<(usize, &'a [u8])>,
    length: usize,
}

impl<'a> Slices<'a> {
    fn push(&mut self, slice: &'a [u8]) {
        if !slice.is_empty() {
            self.slices.push((self.length, slice));
            self.length += slice.len();
        }
    }

    fn copy(&mut self, from: &Self, mut range: Range<usize>) -> Option<()> {
        let first = from.slices.partition_point(|(at, slice)| at + slice.len() <= range.start);
        let mut slices = from.slices[first..].iter();
        while !range.is_empty() {
            let (at, slice) = slices.next()?;
            let wanted = &slice[range.start - at..slice.len().min(range.end - at)];
            self.push(wanted);
            range.start += wanted.len();
        }
        Some(())
    }
}
