//! Reading and writing a sandbox's files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Content, Count, GuestPath, Reference, Whole};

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
    /// Default utf8; base64 for binary files.
    pub encoding: Option<Encoding>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    #[serde(alias = "utf-8", alias = "UTF-8")]
    Utf8,
    Base64,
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

/// The kinds that models can see.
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

/// Write a file in a sandbox, making its folders as needed. An existing file keeps its mode.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    pub sandbox_id: Reference,
    #[serde(deserialize_with = "file_path")]
    pub path: GuestPath,
    pub content: Content,
    /// Of `content`. Default utf8.
    pub encoding: Option<Encoding>,
    /// Add to the end instead of replacing.
    pub append: Option<bool>,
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
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileEdited {
    pub replacements: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
