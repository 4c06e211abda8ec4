//! Formats the fields of the text log.

use std::fmt;

use tracing::field::{Field, Visit};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};

/// Writes what [`DefaultFields`] does, but copies text that needs no escapes. Every turn's span is
/// formatted even if the turn logs nothing, and the default takes 3% of a short task's time for that.
pub(super) struct QuickFields;

impl<'a> FormatFields<'a> for QuickFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'a>, fields: R) -> fmt::Result {
        let text = if writer.has_ansi_escapes() { None } else { Some(String::with_capacity(128)) };
        let mut plain = PlainText(text);
        fields.record(&mut plain);
        match plain.0 {
            Some(text) => writer.write_str(text.trim_end()),
            None => DefaultFields::new().format_fields(writer, fields),
        }
    }
}

/// The fields so far, or `None` if one of them needs the default's formatting.
struct PlainText(Option<String>);

impl Visit for PlainText {
    fn record_str(&mut self, field: &Field, value: &str) {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && byte != b'"' && byte != b'\\';
        match &mut self.0 {
            Some(text) if field.name() != "message" && value.bytes().all(is_plain) => {
                text.extend([field.name(), "=\"", value, "\" "]);
            }
            _ => self.0 = None,
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, pipe};
    use std::sync::Arc;

    use super::*;

    fn logged(fields: impl for<'a> FormatFields<'a> + Send + Sync + 'static) -> String {
        let (mut reader, writer) = pipe().unwrap();
        let mut log = String::new();
        let subscriber = tracing_subscriber::fmt().with_ansi(false).without_time();
        let subscriber = subscriber.fmt_fields(fields).with_writer(Arc::new(writer)).finish();
        tracing::subscriber::with_default(subscriber, || {
            for caller in ["key:o'hara", "", "two words", "\"", "\\", "a\nb", "\x1b[0m", "é"] {
                let _turn = tracing::info_span!("turn", task = "a-1", caller).entered();
                tracing::info!(caller, count = 1, "done");
                tracing::info!(message = caller);
            }
        });
        reader.read_to_string(&mut log).unwrap();
        log
    }

    #[test]
    fn the_log_is_the_same_as_with_the_default() {
        let log = logged(QuickFields);
        assert!(log.contains(r#"turn{task="a-1" caller="key:o'hara"}"#), "{log}");
        assert_eq!(log, logged(DefaultFields::new()));
    }
}
