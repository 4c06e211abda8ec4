//! libpq's password file, whose lines are `host:port:database:user:password`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The password on the first line that matches. As in libpq, a file that others can read is ignored.
pub(super) fn password(file: &Path, wanted: [&str; 4]) -> Option<Vec<u8>> {
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
    if metadata.permissions().mode() & 0o077 != 0 {
        static WARNING: std::sync::Once = std::sync::Once::new();
        WARNING.call_once(|| {
            tracing::warn!(file = %file.display(), "the password file is ignored until its mode is 0600");
        });
        return None;
    }
    find(&std::fs::read(file).ok()?, wanted)
}

/// The file has no encoding, so a password is whatever bytes it holds.
fn find(text: &[u8], wanted: [&str; 4]) -> Option<Vec<u8>> {
    text.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"#")).find_map(|line| {
        let mut rest = line.strip_suffix(b"\r").unwrap_or(line);
        for wanted in wanted {
            let (value, next) = first_field(rest);
            // An escaped star is only a star.
            rest = next.filter(|_| rest.starts_with(b"*:") || value == wanted.as_bytes())?;
        }
        Some(first_field(rest).0)
    })
}

/// A field without its escapes, and what follows its colon if it has one.
fn first_field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut field = Vec::new();
    let mut bytes = line.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (field, Some(bytes.as_slice())),
            b'\\' => field.push(*bytes.next().unwrap_or(byte)),
            _ => field.push(*byte),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_keeps_its_bytes_and_an_escaped_star_is_no_wildcard() {
        let text = b"\\*:*:*:*:star\nh:1:d:u\n*:1:d:u:caf\xe9\\:\\\\\r\n";
        assert_eq!(find(text, ["h", "1", "d", "u"]).unwrap(), b"caf\xe9:\\");
        assert_eq!(find(text, ["*", "1", "d", "u"]).unwrap(), b"star");
        assert_eq!(find(text, ["h", "2", "d", "u"]), None);
    }
}
