//! Reads what an upload to a package registry says of itself. A body of any size is read in bounded memory.

use std::io::{self, BufRead, Read};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use crate::api::Digest;

/// The limits on the length of a name, and on the length of a list of names.
const MAX_NAME: usize = 256;
const MAX_NAMES: usize = 64;
const MAX_LINE: u64 = 64 << 10;
const MAX_METADATA: u64 = 4 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Package {
    /// The name is `None` if the URL has it.
    pub name: Option<String>,
    pub versions: Vec<String>,
    pub files: Vec<String>,
    /// A stable digest of the body, for a format whose bytes differ from one try to the next.
    pub digest: Option<Digest>,
}

fn add(list: &mut Vec<String>, name: String) {
    if list.len() < MAX_NAMES && !list.contains(&name) {
        list.push(name);
    }
}

/// Reads an npm upload, which is a JSON object with members under `versions` and `_attachments`. A JSON parser
/// would hold the tarball in memory.
pub fn npm(body: impl BufRead) -> io::Result<Option<Package>> {
    let mut package = Package::default();
    let mut depth = 0usize;
    let mut section = String::new();
    let mut text = Vec::new();
    let mut is_inside = false;
    let mut is_escaped = false;
    for byte in body.bytes() {
        match (byte?, is_inside) {
            (b'"', true) if !is_escaped => is_inside = false,
            (byte, true) => {
                is_escaped = byte == b'\\' && !is_escaped;
                text.extend((text.len() < MAX_NAME).then_some(byte));
            }
            (b'"', _) => (text, is_inside) = (Vec::new(), true),
            (b'{' | b'[', _) => depth += 1,
            (b'}' | b']', _) => depth = depth.saturating_sub(1),
            (b':', _) if depth <= 2 => {
                let key = serde_json::from_slice(&[b"\"", &text[..], b"\""].concat());
                let key = key.unwrap_or_else(|_| String::from_utf8_lossy(&text).into_owned());
                match (depth, section.as_str()) {
                    (2, "versions") => add(&mut package.versions, key),
                    (2, "_attachments") => add(&mut package.files, key),
                    (2, _) => {}
                    _ => section = key,
                }
            }
            _ => {}
        }
    }
    Ok((!package.versions.is_empty() && !package.files.is_empty()).then_some(package))
}

/// Reads a cargo upload, which is a length, that much JSON, and then the crate.
pub fn cargo(mut body: impl BufRead) -> Option<Package> {
    #[derive(Deserialize)]
    struct Metadata {
        name: String,
        vers: String,
    }
    let mut length = [0; 4];
    body.read_exact(&mut length).ok()?;
    let Metadata { name, vers } =
        serde_json::from_reader(body.take(MAX_METADATA.min(u32::from_le_bytes(length).into()))).ok()?;
    (name.len().max(vers.len()) <= MAX_NAME).then(|| Package {
        name: Some(name),
        versions: vec![vers],
        ..Package::default()
    })
}

/// Reads a PyPI upload, which is a form whose `:action` is `file_upload`.
pub fn pypi(mut body: impl BufRead, boundary: &str) -> io::Result<Option<Package>> {
    let mut package = Package::default();
    let mut names = Vec::new();
    let mut hash = Sha256::new();
    let mut is_upload = false;
    let mut line = Vec::new();
    let mut field = None;
    let mut is_in_head = false;
    while (&mut body).take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        let text = line.trim_ascii_end();
        let is_head = is_in_head;
        let short = || String::from_utf8_lossy(&text[..text.len().min(MAX_NAME)]).into_owned();
        let rest = text.strip_prefix(b"--").and_then(|rest| rest.strip_prefix(boundary.as_bytes()));
        let is_boundary = rest.is_some_and(|rest| rest.is_empty() || rest == b"--");
        is_in_head = is_boundary || is_head && !text.is_empty();
        if is_boundary {
            field = None;
        } else if is_head && text.to_ascii_lowercase().starts_with(b"content-disposition") {
            field = parameter(&short(), "name");
            if let Some(file) = parameter(&short(), "filename") {
                add(&mut package.files, file);
            }
        } else if !is_head {
            match field.take().as_deref() {
                Some(":action") => is_upload |= text == b"file_upload",
                Some("name") => add(&mut names, short()),
                Some("version") => add(&mut package.versions, short()),
                _ => {}
            }
        }
        let kept = if is_boundary { &[][..] } else { &line };
        hash.update(kept.len().to_le_bytes());
        hash.update(kept);
        line.clear();
    }
    let digest = Some(Digest::from_sha256(hash.finalize().into()));
    Ok(is_upload.then(|| Package { name: Some(names.join(", ")), digest, ..package }))
}

/// Returns a parameter of a header such as `form-data; name="a"`.
pub fn parameter(header: &str, wanted: &str) -> Option<String> {
    let pairs = header.split(';').filter_map(|pair| pair.split_once('='));
    pairs
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
        .map(|(_, value)| value.trim().trim_matches('"').into())
        .next()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn form(boundary: &str, content: &str) -> Option<Package> {
        let fields = [
            (":action\"", "file_upload"),
            ("name\"", "app"),
            ("version\"", "1.0"),
            ("content\"; filename=\"app.whl\"", content),
        ];
        let part = |(head, value)| {
            format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{head}\r\n\r\n{value}\r\n")
        };
        pypi(format!("{}--{boundary}--\r\n", fields.map(part).concat()).as_bytes(), boundary).unwrap()
    }

    #[test]
    fn a_form_is_the_same_upload_under_any_boundary_and_no_other() {
        let package = form("one", "wheel").unwrap();
        assert_eq!(
            (package.name.as_deref(), &package.versions[0][..], &package.files[0][..]),
            (Some("app"), "1.0", "app.whl")
        );
        assert_eq!(form("other", "wheel").as_ref(), Some(&package));
        assert_ne!(form("one", "whee1"), Some(package));
        assert_eq!(pypi(&b"--b\r\n\r\nfile_upload\r\n--b--"[..], "b").unwrap(), None);
    }

    #[test]
    fn a_crate_gives_its_name_once_or_is_not_understood() {
        let read = |json: &str| {
            cargo(
                &[&u32::try_from(json.len()).unwrap().to_le_bytes(), json.as_bytes(), b"crate"].concat()[..],
            )
        };
        assert_eq!(read(r#"{"name": "app", "vers": "1.0.0", "deps": []}"#).unwrap().versions, ["1.0.0"]);
        assert_eq!(read(r#"{"name": "app", "vers": "1.0.0", "name": "other"}"#), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_npm_upload_is_found_as_a_json_parser_would_find_it(version in r#"[a"\\:{}é]{1,6}"#, noise in r#"[a"\\:{}\[\]]{0,9}"#) {
            let mut body = json!({"readme": noise, "x": {"_attachments": {"a": 1}}, "versions": {&version: {"a": [noise]}}});
            prop_assert_eq!(npm(body.to_string().as_bytes()).unwrap(), None);
            body["_attachments"] = json!({"a.tgz": {"data": noise}});
            let found = npm(body.to_string().replace('_', r"\u005f").as_bytes()).unwrap().unwrap();
            prop_assert_eq!((found.versions, found.files), (vec![version], vec!["a.tgz".to_owned()]));
        }
    }
}
