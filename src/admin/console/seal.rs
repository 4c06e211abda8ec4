//! Splits an operator's key in two halves, each of which is useless alone.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::error::Unspecified;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;

pub(super) struct Halves {
    /// A random number.
    pub(super) secret: String,
    /// The key, encrypted with that number.
    pub(super) sealed: String,
}

pub(super) fn seal(key: &str) -> Result<Halves, Unspecified> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret)?;
    let mut sealed = key.as_bytes().to_vec();
    cipher(&secret)?.seal_in_place_append_tag(nonce(), Aad::empty(), &mut sealed)?;
    Ok(Halves { secret: BASE64.encode(secret), sealed: BASE64.encode(sealed) })
}

/// Returns the key, or `None` if the halves do not belong together.
pub(super) fn open(secret: &str, sealed: &[u8]) -> Option<String> {
    let cipher = cipher(&BASE64.decode(secret).ok()?).ok()?;
    let mut sealed = BASE64.decode(sealed).ok()?;
    let key = cipher.open_in_place(nonce(), Aad::empty(), &mut sealed).ok()?;
    String::from_utf8(key.to_vec()).ok()
}

fn cipher(secret: &[u8]) -> Result<LessSafeKey, Unspecified> {
    UnboundKey::new(&AES_256_GCM, secret).map(LessSafeKey::new)
}

/// A secret encrypts only once, so its nonce need not vary.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}
