//! Writes one JSON text in steps, so that it can be sent while the rest is still to be printed.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Knows where commas go. All content is printed through `Serialize`.
#[derive(Default)]
pub(crate) struct JsonWriter {
    /// What has been written, and not yet taken away.
    pub(crate) out: Vec<u8>,
    /// The open object or array has an item already.
    has_item: bool,
}

impl JsonWriter {
    /// Begins an item whose text the caller adds to `out`.
    pub(crate) fn begin_item(&mut self) {
        if self.has_item {
            self.out.push(b',');
        }
        self.has_item = true;
    }

    pub(crate) fn begin_object(&mut self) {
        self.begin_item();
        self.out.push(b'{');
        self.has_item = false;
    }

    pub(crate) fn end_object(&mut self) {
        self.out.push(b'}');
        self.has_item = true;
    }

    /// Begins an array as the member `key` of the open object.
    pub(crate) fn begin_array(&mut self, key: &str) -> serde_json::Result<()> {
        self.item(key)?;
        self.out.extend(b":[");
        self.has_item = false;
        Ok(())
    }

    pub(crate) fn end_array(&mut self) {
        self.out.push(b']');
        self.has_item = true;
    }

    /// Adds an item to the open array.
    pub(crate) fn item(&mut self, value: &(impl Serialize + ?Sized)) -> serde_json::Result<()> {
        self.begin_item();
        serde_json::to_writer(&mut self.out, value)
    }

    /// Adds the members of an object, the items of an array or the characters of a string to the one
    /// that is open.
    pub(crate) fn extend(&mut self, value: &(impl Serialize + ?Sized)) -> serde_json::Result<()> {
        let formatter = Contents { depth: 0, has_item: &mut self.has_item };
        value.serialize(&mut Serializer::with_formatter(&mut self.out, formatter))
    }
}

/// Prints a value compactly, and without its outermost brackets or quotes.
struct Contents<'a> {
    depth: usize,
    has_item: &'a mut bool,
}

impl Contents<'_> {
    fn open(&mut self, out: &mut (impl Write + ?Sized), mark: &[u8]) -> io::Result<()> {
        self.depth += 1;
        if self.depth > 1 { out.write_all(mark) } else { Ok(()) }
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), mark: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if self.depth > 0 { out.write_all(mark) } else { Ok(()) }
    }

    fn separate(&mut self, out: &mut (impl Write + ?Sized), is_first: bool) -> io::Result<()> {
        let follows_item = match self.depth {
            1 => std::mem::replace(self.has_item, true),
            _ => !is_first,
        };
        if follows_item { out.write_all(b",") } else { Ok(()) }
    }
}

impl Formatter for Contents<'_> {
    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_string<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"\"")
    }

    fn end_string<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"\"")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.separate(out, first)
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.separate(out, first)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn empty_and_nested_contents_are_joined_with_the_right_commas() {
        let mut writer = JsonWriter::default();
        writer.begin_object();
        for members in [json!({}), json!({"a": {"b": [], "c": "\""}}), json!({}), json!({"d": 1})] {
            writer.extend(&members).unwrap();
        }
        writer.begin_array("e").unwrap();
        for items in [json!([]), json!([[1, 2], {}]), json!(["f"])] {
            writer.extend(&items).unwrap();
        }
        writer.end_array();
        writer.end_object();
        let expected = r#"{"a":{"b":[],"c":"\""},"d":1,"e":[[1,2],{},"f"]}"#;
        assert_eq!(str::from_utf8(&writer.out).unwrap(), expected);
    }
}
