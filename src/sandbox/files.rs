//! Reads a file or a folder in a sandbox: `read_file`.

use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::live::Sandbox;
use super::text_file::{self, TextFile};
use crate::api::{self, Encoding, Error, FileContent, FileKind, FolderEntry, GuestPath, ReadFile, Result};
use crate::gate::Permit;
use crate::guest_client::PathContent;
use crate::wire::{self, Range};
use crate::workspace::text::Charset;

/// The bytes in one read of text. Clients cut a longer result, and the model would never know.
const PAGE: u64 = 48 << 10;
/// The bytes in one read of base64, unless the caller asks for more, up to the second figure.
const BINARY_PAGE: u64 = 24 << 10;
const MAX_BINARY_PAGE: u64 = 8 << 20;
/// This makes five million characters of base64.
const MAX_PICTURE: u64 = 3_750_000;

pub const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub async fn read(sandbox: &Arc<Sandbox>, permit: Permit<ReadFile>) -> Result<FileContent> {
    let request = permit.into_inner();
    let skip = request.offset.map_or(0, |offset| offset.get());
    let limit = request.limit.map(|limit| limit.get());
    let (path, user) = (&request.path, request.user.as_deref());
    let take = limit.unwrap_or(u64::MAX);
    let (range, max_bytes) = match request.encoding {
        Some(Encoding::Base64) => (Range::Bytes { skip }, limit.unwrap_or(BINARY_PAGE).min(MAX_BINARY_PAGE)),
        _ => (Range::Lines { skip, take }, PAGE),
    };
    let mut tool_use = sandbox.use_tool_on(path).await;
    let (bytes, size, more) = match sandbox.guest.read_as(user, path, range, max_bytes).await? {
        PathContent::Folder { entries, more } => return Ok(folder(entries, skip, more)),
        PathContent::File { bytes, size, more } => (bytes, size, more),
    };
    let page = match (api::picture_type(&bytes).filter(|_| skip == 0), range) {
        (_, Range::Bytes { .. }) => binary(&bytes, skip, more),
        (Some(kind), _) => return read_picture(sandbox, user, path, kind).await,
        (None, Range::Lines { .. }) => {
            let start = if skip == 0 { &bytes } else { &fetch_start(sandbox, user, path, 3).await?.0 };
            let (bytes, more) = if Charset::of(start, request.encoding.and_then(Encoding::of_text)).is_utf8()
            {
                (bytes, more)
            } else {
                let whole = fetch_whole(sandbox, user, path).await?;
                lines_of(&TextFile::read(path, &whole, request.encoding)?.text, skip, take)
            };
            text(bytes, skip, more).ok_or_else(|| text_file::unknown_encoding(path))?
        }
    };
    if let Some(tool_use) = &mut tool_use {
        tool_use.read_page(skip == 0, page.next_offset.is_none());
    }
    Ok(FileContent { size, truncated: page.next_offset.is_some(), ..page })
}

/// Returns one page of a text's lines, as the guest disconnects it from a UTF-8 file, and whether more follows.
fn lines_of(text: &str, skip: u64, take: u64) -> (Vec<u8>, bool) {
    let count = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
    let length =
        |text: &str, lines| text.split_inclusive('\n').take(count(lines)).map(str::len).sum::<usize>();
    let rest = &text[length(text, skip)..];
    let end = length(rest, take).min(count(PAGE));
    (rest.as_bytes()[..end].into(), end < rest.len())
}

pub fn too_large(path: &GuestPath) -> Error {
    Error::limit(format!("{path} is, or would be, over {} MiB. Use exec for it", api::MAX_CONTENT >> 20))
}

/// Returns a file's first bytes, and whether more follow.
pub async fn fetch_start(
    sandbox: &Sandbox,
    user: Option<&str>,
    path: &GuestPath,
    max_bytes: u64,
) -> Result<(Vec<u8>, bool)> {
    match sandbox.guest.read_as(user, path, Range::Bytes { skip: 0 }, max_bytes).await? {
        PathContent::Folder { .. } => Err(Error::invalid(format!("{path} is a folder. Name a file"))),
        PathContent::File { bytes, more, .. } => Ok((bytes, more)),
    }
}

pub async fn fetch_whole(sandbox: &Sandbox, user: Option<&str>, path: &GuestPath) -> Result<Vec<u8>> {
    let (bytes, more) = fetch_start(sandbox, user, path, api::MAX_CONTENT as u64).await?;
    if more { Err(too_large(path)) } else { Ok(bytes) }
}

async fn read_picture(
    sandbox: &Sandbox,
    user: Option<&str>,
    path: &GuestPath,
    kind: &str,
) -> Result<FileContent> {
    match sandbox.guest.read_as(user, path, Range::Bytes { skip: 0 }, MAX_PICTURE).await? {
        PathContent::File { bytes, size, more: false } => {
            Ok(FileContent { size, mime_type: Some(kind.into()), ..binary(&bytes, 0, false) })
        }
        _ => Err(Error::limit(format!(
            "{path} is a picture of over {MAX_PICTURE} bytes, which models refuse. Make a smaller one with exec"
        ))),
    }
}

/// Makes a page of whole lines, so that the next page starts cleanly. Returns `None` if the bytes are not text.
fn text(mut bytes: Vec<u8>, skip: u64, more: bool) -> Option<FileContent> {
    let mut notes = Vec::new();
    if more && !bytes.is_empty() {
        let whole_lines = bytes.iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
        bytes.truncate(whole_lines.unwrap_or(bytes.len() - api::incomplete_utf8_len(&bytes)));
        if whole_lines.is_none() {
            notes.push(format!(
                "this line is over {PAGE} bytes, and is cut. Read the rest with exec, or as base64"
            ));
        }
    }
    let content = String::from_utf8(bytes).ok()?;
    let next_offset = more.then(|| skip + content.lines().count() as u64);
    Some(FileContent { content: Some(content), next_offset, notes, ..FileContent::default() })
}

fn binary(bytes: &[u8], skip: u64, more: bool) -> FileContent {
    FileContent {
        content: Some(BASE64.encode(bytes)),
        next_offset: more.then(|| skip + bytes.len() as u64),
        ..FileContent::default()
    }
}

fn folder(entries: Vec<wire::FolderEntry>, skip: u64, more: bool) -> FileContent {
    let next_offset = more.then(|| skip + entries.len() as u64);
    let entries = entries.into_iter().map(|entry| FolderEntry {
        name: entry.name,
        size: entry.size,
        kind: match entry.kind {
            wire::FileKind::File => FileKind::File,
            wire::FileKind::Folder => FileKind::Folder,
            wire::FileKind::Symlink => FileKind::Symlink,
            wire::FileKind::Other => FileKind::Other,
        },
    });
    FileContent { entries: Some(entries.collect()), truncated: more, next_offset, ..FileContent::default() }
}
