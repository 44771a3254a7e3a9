//! Requests and results for reading and writing a sandbox's files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Content, Count, GuestPath, Reference, UserName, Whole};

/// Read a file in a sandbox, see a picture, or list a folder. A relative path starts at /workspace, and `~` is the
/// sandbox's home. If `truncated`, call again with `offset` set to `next_offset`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    pub sandbox_id: Reference,
    pub path: GuestPath,
    /// Lines to skip (bytes with base64).
    pub offset: Option<Count>,
    /// Most lines to return (bytes with base64).
    pub limit: Option<Whole<1, { 1 << 53 }>>,
    /// The file's, if it is not utf8 and has no byte order mark, such as latin1. base64 for binary files.
    pub encoding: Option<Encoding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Encoding {
    Text(&'static encoding_rs::Encoding),
    Base64,
}

impl Encoding {
    pub fn of_text(self) -> Option<&'static encoding_rs::Encoding> {
        if let Self::Text(encoding) = self { Some(encoding) } else { None }
    }
}

impl TryFrom<String> for Encoding {
    type Error = String;

    /// The names are those of the WHATWG Encoding Standard. Python spells some with other punctuation.
    fn try_from(name: String) -> Result<Self, String> {
        let spellings =
            [name.clone(), name.replace('_', "-"), name.replace(['_', '-'], ""), name.replace("16", "-16")];
        let known = spellings
            .iter()
            .find_map(|name| encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()));
        known.map(Self::Text).or((name == "base64").then_some(Self::Base64)).ok_or_else(|| {
            "it is no known encoding. Give `utf8`, `base64`, or a name such as `latin1`, `shift_jis` or `utf-16le`".into()
        })
    }
}

impl From<Encoding> for String {
    fn from(encoding: Encoding) -> Self {
        encoding.of_text().map_or("base64", encoding_rs::Encoding::name).into()
    }
}

impl JsonSchema for Encoding {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Encoding".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        String::json_schema(generator)
    }
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct FileContent {
    /// Absent for a folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// Of a picture, which comes as image content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mime_type: Option<String>,
    /// Bytes in the whole file.
    pub size: u64,
    /// More follows what was returned.
    pub truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entries: Option<Vec<FolderEntry>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Returns the MIME type of a file that starts with these bytes, if it is a kind of picture that models can see.
pub fn picture_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] if start.contains(&0) => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FolderEntry {
    pub name: String,
    pub kind: FileKind,
    pub size: u64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    Symlink,
    Other,
}

/// Write a file in a sandbox, making its folders as needed. An existing file keeps its mode, encoding and line endings.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    pub sandbox_id: Reference,
    #[serde(deserialize_with = "file_path")]
    pub path: GuestPath,
    pub content: Content,
    /// As for read_file. With base64, `content` is the exact bytes.
    pub encoding: Option<Encoding>,
    /// Add to the end instead of replacing.
    pub append: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
}

fn file_path<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<GuestPath, D::Error> {
    let text = String::deserialize(deserializer)?;
    let path = if text.ends_with('/') {
        Err("it ends in `/`; make a folder with exec and mkdir".into())
    } else {
        text.try_into()
    };
    path.map_err(serde::de::Error::custom)
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileWritten {
    pub path: GuestPath,
    /// Bytes now in the file.
    pub size: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Replace exact text in a sandbox's file. Every other byte stays as it is.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    pub sandbox_id: Reference,
    pub path: GuestPath,
    /// Must occur exactly once, unless `replace_all`.
    pub old_text: Content,
    pub new_text: Content,
    pub replace_all: Option<bool>,
    /// As for read_file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<Encoding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileEdited {
    pub replacements: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
