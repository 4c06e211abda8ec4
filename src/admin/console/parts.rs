//! The content of messages and artifacts: text, images, files and data, each within a limit.

use std::collections::VecDeque;

use maud::{Markup, html};
use prost::Message as _;

use super::{files, widgets};
use crate::proto::part::Content;
use crate::proto::{Artifact, Message, Part};

/// How many characters of a whole message or artifact are shown, and how many of its parts. A line
/// break counts as `LINE_COST` characters, since lines are what a browser is slow to lay out.
/// `assets/timeline.js` has the same limits.
const TEXT_LIMIT: usize = 50_000;
const LINE_COST: usize = 25;
const PART_LIMIT: usize = 50;

/// Larger data is offered as a file.
const DATA_BYTES: usize = 16 << 10;

fn cost_of(letter: char) -> usize {
    if letter == '\n' { LINE_COST } else { 1 }
}

/// What `text` counts as against the limits.
pub(super) fn cost(text: &str) -> usize {
    text.chars().map(cost_of).sum()
}

/// Takes `letters` from the characters that are `left` until one does not fit. Returns their bytes.
fn spend(letters: impl Iterator<Item = char>, left: &mut usize) -> usize {
    let fits = |letter: &char| left.checked_sub(cost_of(*letter)).map(|it| *left = it).is_some();
    letters.take_while(fits).map(char::len_utf8).sum()
}

/// Shows the start of a message. `link` gives the download of a part with its index.
pub(super) fn of_message(message: &Message, link: impl Fn(usize, &Part) -> String) -> Markup {
    let mut left = TEXT_LIMIT;
    html! {
        div .parts {
            @for (index, it) in message.parts.iter().enumerate().take(PART_LIMIT) {
                (part(it, &link(index, it), &mut left))
            }
            @if message.parts.len() > PART_LIMIT {
                p .muted { (widgets::count(message.parts.len() - PART_LIMIT)) " more parts are not shown." }
            }
        }
    }
}

fn part(part: &Part, link: &str, left: &mut usize) -> Markup {
    html! {
        @match &part.content {
            Some(Content::Text(text)) => {
                @let start = &text[..spend(text.chars(), left)];
                div .text { (start) }
                @if start.len() < text.len() {
                    p .muted { "Only the start is shown. " a href=(link) download="message.txt" { "Download all " (widgets::size(text.len())) } }
                }
            },
            Some(Content::Raw(bytes)) => (file(part, link, Some(bytes.len()))),
            // The URL is neither fetched nor made a link, since it could lead anywhere.
            Some(Content::Url(url)) => div .file {
                @if !part.filename.is_empty() { strong { (format!("{:.200}", part.filename)) } }
                @let start = &url[..spend(url.chars().take(2000), left)];
                span .id .whole { (start) @if start.len() < url.len() { "…" } }
            },
            Some(Content::Data(data)) => {
                @let json = if data.encoded_len() <= DATA_BYTES { Some(format!("{:#}", data.to_json())) } else { None };
                @if let Some(json) = json.filter(|json| cost(json) <= *left) {
                    div .code { (&json[..spend(json.chars(), left)]) }
                } @else {
                    div .file { a href=(link) download="data.json" { "data.json" } span .muted { "too large to show" } }
                }
            },
            None => {},
        }
    }
}

fn file(part: &Part, link: &str, bytes: Option<usize>) -> Markup {
    let name = format!("{:.200}", if part.filename.is_empty() { "file" } else { &part.filename });
    html! {
        figure {
            @if files::image_type(&part.media_type).is_some() {
                img src=(link) alt=(name) loading="lazy";
            }
            figcaption .file {
                a href=(link) download=(name) { (name) }
                span .muted { (format!("{:.100}", part.media_type)) }
                @if let Some(bytes) = bytes { span .muted { (widgets::size(bytes)) } }
            }
        }
    }
}

/// The end of an artifact, put together from its chunks.
pub(super) struct Output {
    pub(super) id: String,
    pub(super) first_event: i64,
    name: String,
    /// The first chunk here adds to earlier ones.
    continues: bool,
    blocks: VecDeque<Block>,
    /// Earlier content was dropped to keep within the limits.
    is_cut: bool,
}

enum Block {
    Text(String),
    /// Consecutive parts that have the same name are pieces of one file. The first is shown by
    /// itself, and the `whole` artifact takes its place when a second arrives.
    File {
        name: String,
        first: Option<Markup>,
        whole: Markup,
    },
    /// Any other part, and its cost.
    Other(Markup, usize),
}

impl Output {
    pub(super) fn new(chunk: &Artifact, first_event: i64, continues: bool) -> Self {
        let id = chunk.artifact_id.clone();
        let name = format!("{:.200}", chunk.name);
        Self { id, first_event, name, continues, blocks: VecDeque::new(), is_cut: false }
    }

    /// Adds the parts of one event, and returns about the [`cost`] of what it took in.
    pub(super) fn add(&mut self, task_id: &str, event: i64, parts: &[Part]) -> usize {
        let mut bytes = 0;
        for (index, it) in parts.iter().enumerate() {
            if let Some(text) = it.as_text() {
                bytes += self.add_text(text);
            } else if index + PART_LIMIT < parts.len() {
                self.blocks.clear();
                self.is_cut = true;
            } else {
                let mut left = TEXT_LIMIT;
                let shown =
                    part(it, &files::chunk_link(task_id, &self.id, event, index), &mut left);
                bytes += cost(&shown.0);
                if matches!(it.content, Some(Content::Raw(_))) && !it.filename.is_empty() {
                    let whole = file(it, &files::artifact_link(task_id, &self.id, event), None);
                    self.add_file(format!("{:.200}", it.filename), shown, whole, index == 0);
                } else {
                    self.blocks.push_back(Block::Other(shown, TEXT_LIMIT - left));
                }
            }
            if self.blocks.len() > PART_LIMIT {
                self.blocks.pop_front();
                self.is_cut = true;
            }
        }
        bytes
    }

    fn add_text(&mut self, more: &str) -> usize {
        let kept = end_of(more);
        match self.blocks.back_mut() {
            _ if more.is_empty() => {}
            Some(Block::Text(text)) if kept.len() == more.len() => {
                text.push_str(more);
                self.is_cut |= text.len() > TEXT_LIMIT;
                if text.len() > 2 * TEXT_LIMIT {
                    *text = end_of(text).into();
                }
            }
            Some(Block::Text(text)) => *text = kept.into(),
            _ => self.blocks.push_back(Block::Text(kept.into())),
        }
        self.is_cut |= kept.len() < more.len();
        cost(kept).min(TEXT_LIMIT)
    }

    fn add_file(&mut self, name: String, shown: Markup, whole: Markup, may_join: bool) {
        let is_same = |last: &Block| matches!(last, Block::File { name: it, .. } if *it == name);
        let joins = may_join && self.blocks.back().is_some_and(is_same);
        if joins {
            self.blocks.pop_back();
        }
        self.blocks.push_back(Block::File { name, first: (!joins).then_some(shown), whole });
    }

    /// The last blocks that fit the limit together, and whether anything is left out.
    fn last_blocks(&self) -> (VecDeque<Markup>, bool) {
        let mut shown = VecDeque::new();
        let mut left = TEXT_LIMIT;
        for block in self.blocks.iter().rev() {
            match block {
                Block::Text(text) => {
                    let start = text.len() - spend(text.chars().rev(), &mut left);
                    shown.push_front(html! { div .text { (&text[start..]) } });
                    if start > 0 {
                        return (shown, true);
                    }
                }
                Block::File { name, first, whole } => shown.push_front(html! {
                    div data-file=(name) { (first.as_ref().unwrap_or(whole)) template { (whole) } }
                }),
                Block::Other(_, cost) if *cost > left => return (shown, true),
                Block::Other(markup, cost) => {
                    left -= cost;
                    shown.push_front(markup.clone());
                }
            }
        }
        (shown, self.is_cut)
    }

    pub(super) fn render(&self, task_id: &str, raw_link: Markup) -> Markup {
        let name = if self.name.is_empty() { widgets::short(&self.id) } else { self.name.clone() };
        let (blocks, is_cut) = self.last_blocks();
        html! {
            li .artifact .cut[is_cut] data-artifact=(self.id) data-continues[self.continues] {
                div .entry {
                    strong { "Artifact" } span .name { (name) }
                    a href=(files::artifact_link(task_id, &self.id, self.first_event)) download=(name) { "Download" }
                    (raw_link)
                }
                p .muted .cut-note { "Only the end is shown. The download has all of it." }
                div .end-first { div .parts { @for block in &blocks { (block) } } }
            }
        }
    }
}

/// The last [`TEXT_LIMIT`] bytes of `text`, less any piece of a character.
fn end_of(text: &str) -> &str {
    (text.len().saturating_sub(TEXT_LIMIT)..=text.len()).find_map(|at| text.get(at..)).unwrap_or("")
}
