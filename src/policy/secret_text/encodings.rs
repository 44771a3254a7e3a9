//! The forms that a secret takes when a program encodes it.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A shorter stretch of base64 or hex would turn up in innocent data.
pub const SHORTEST_ENCODED: usize = 8;

/// Returns the secret as it is, and as it would stand in a URL, in JSON, in HTML, in hex and at any place in base64.
pub fn encodings(secret: &str) -> Vec<String> {
    let json = serde_json::Value::from(secret).to_string();
    let json = &json[1..json.len() - 1];
    let hex = String::from_iter(secret.bytes().map(|byte| format!("{byte:02x}")));
    let mut binary = vec![hex.to_ascii_uppercase(), hex];
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        for offset in 0..3usize {
            // The characters at either end hold bits of the neighbours too.
            let text = engine.encode([&vec![0; offset], secret.as_bytes()].concat());
            let inner = (offset * 4).div_ceil(3)..(offset + secret.len()) * 4 / 3;
            binary.extend(text.get(inner).map(str::to_owned));
        }
    }
    binary.retain(|form| form.len() >= SHORTEST_ENCODED);
    let escaped = [
        utf8_percent_encode(secret, ESCAPED_IN_URLS).to_string(),
        json.replace('/', r"\/"),
        json.into(),
        secret.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;"),
        secret.into(),
    ];
    let mut all = Vec::from_iter(binary.into_iter().chain(escaped));
    all.sort();
    all.dedup();
    all
}
