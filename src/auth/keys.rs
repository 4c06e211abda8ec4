//! API keys from a file.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::basics::watched_files::WatchedFiles;
use crate::error::{BoxError, SetupError};

pub(super) struct Keys(WatchedFiles<HashMap<Fingerprint, String>>);

/// The hash of a key. Keys are looked up only by their hashes, which are compared in constant time.
#[derive(Eq)]
struct Fingerprint([u8; 32]);

impl Fingerprint {
    fn of(key: &str) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for Fingerprint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Keys {
    pub(super) fn new(file: PathBuf) -> Result<Self, SetupError> {
        let name = file.display().to_string();
        let keys = WatchedFiles::new("API keys", vec![file], |files| parse(&files.concat()))?;
        // An empty file is refused only at startup. Later it may be emptied to revoke the last key.
        if keys.current().is_empty() {
            return Err(SetupError::new(format!(
                "{name} holds no API keys; each line is `caller key`"
            )));
        }
        Ok(Self(keys))
    }

    pub(super) fn caller(&self, key: &str) -> Option<String> {
        self.0.current().get(&Fingerprint::of(key)).cloned()
    }
}

/// Parses the key file. Errors give a line's number and never its text, which holds a secret.
fn parse(file: &[u8]) -> Result<HashMap<Fingerprint, String>, BoxError> {
    let text = str::from_utf8(file).map_err(|_| "the file is not UTF-8")?;
    let mut keys = HashMap::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let words: Vec<_> =
            line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let problem = match words[..] {
            [] => continue,
            [caller, _] if !super::is_usable(caller) => {
                "has a caller that is too long or holds a control character"
            }
            [_, key] if !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                "has a key that is not plain ASCII"
            }
            [caller, key] => match keys.insert(Fingerprint::of(key), caller.to_owned()) {
                Some(other) if other != caller => "repeats another caller's key",
                _ => continue,
            },
            _ => "is not two words, `caller key`",
        };
        return Err(format!("line {number} {problem}").into());
    }
    Ok(keys)
}
