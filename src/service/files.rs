//! `read_file` and `write_file`.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::guest::{self, PATIENCE};
use super::recording::Step;
use super::sandbox::{Lease, Sandbox};
use crate::api::{
    self, Encoding, Error, FileContent, FileKind, FileWritten, FolderEntry, GuestPath, ReadFile, Result,
    WriteFile,
};
use crate::gate::Permit;
use crate::wire::{self, Range, Reply, Request};

/// One read of text. Clients cut a longer result, and the model would never know.
const PAGE: u64 = 48 << 10;
/// One read of base64, unless the caller asks for more, up to the second figure.
const BINARY_PAGE: u64 = 24 << 10;
const MAX_BINARY_PAGE: u64 = 8 << 20;
/// Five million characters of base64.
const MAX_PICTURE: u64 = 3_750_000;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub async fn read((sandbox, permit): (Lease, Permit<ReadFile>)) -> Result<FileContent> {
    let request = permit.into_inner();
    let (skip, limit) =
        (request.offset.map_or(0, |offset| offset.get()), request.limit.map(|limit| limit.get()));
    let (range, max_bytes) = match request.encoding.unwrap_or_default() {
        Encoding::Utf8 => (Range::Lines { skip, take: limit.unwrap_or(u64::MAX) }, PAGE),
        Encoding::Base64 => (Range::Bytes { skip }, limit.unwrap_or(BINARY_PAGE).min(MAX_BINARY_PAGE)),
    };
    let (bytes, size, more) = match fetch(&sandbox, &request.path, range, max_bytes).await? {
        Read::Folder { entries, more } => return Ok(folder(entries, skip, more)),
        Read::File { bytes, size, more } => (bytes, size, more),
    };
    let picture =
        api::picture_type(&bytes).filter(|_| skip == 0 && request.encoding != Some(Encoding::Base64));
    let page = match (picture, range) {
        (Some(kind), _) => return read_picture(&sandbox, &request.path, kind).await,
        (_, Range::Lines { .. }) => text(bytes, skip, more).ok_or_else(|| {
            Error::invalid(format!("{} is not UTF-8 text. Read it with encoding `base64`", request.path))
        })?,
        (_, Range::Bytes { .. }) => binary(&bytes, skip, more),
    };
    Ok(FileContent { size, truncated: more, ..page })
}

pub enum Read {
    Folder { entries: Vec<wire::FolderEntry>, more: bool },
    File { bytes: Vec<u8>, size: u64, more: bool },
}

pub async fn fetch(sandbox: &Sandbox, path: &GuestPath, range: Range, max_bytes: u64) -> Result<Read> {
    let mut channel = sandbox.guest.open(&Request::Read { path: path.to_string(), range, max_bytes }).await?;
    let mut bytes = Vec::new();
    guest::within(PATIENCE, async {
        loop {
            match guest::receive(&mut channel.rx).await? {
                Reply::Data(data) if (bytes.len() + data.len()) as u64 <= max_bytes => bytes.extend(data),
                Reply::Folder { entries, more } => return Ok(Read::Folder { entries, more }),
                Reply::File { size, more } => return Ok(Read::File { bytes, size, more }),
                _ => return Err(guest::confused()),
            }
        }
    })
    .await
}

async fn read_picture(sandbox: &Sandbox, path: &GuestPath, kind: &str) -> Result<FileContent> {
    match fetch(sandbox, path, Range::Bytes { skip: 0 }, MAX_PICTURE).await? {
        Read::File { bytes, size, more: false } => {
            Ok(FileContent { size, mime_type: Some(kind.into()), ..binary(&bytes, 0, false) })
        }
        _ => Err(Error::limit(format!(
            "{path} is a picture of over {MAX_PICTURE} bytes, which models refuse. Make a smaller one with exec"
        ))),
    }
}

/// Whole lines only, so that the next page starts cleanly. `None` if the bytes are not text.
fn text(mut bytes: Vec<u8>, skip: u64, more: bool) -> Option<FileContent> {
    let mut notes = Vec::new();
    if more && !bytes.is_empty() {
        let whole_lines = bytes.iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
        bytes.truncate(whole_lines.unwrap_or(bytes.len() - api::unfinished(&bytes)));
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

pub async fn write((sandbox, permit): (Lease, Permit<WriteFile>)) -> Result<FileWritten> {
    let request = permit.into_inner();
    let mut content = request.content.as_bytes().to_vec();
    if request.encoding == Some(Encoding::Base64) {
        content.retain(|byte| !byte.is_ascii_whitespace());
        content = BASE64
            .decode(content)
            .map_err(|error| Error::invalid(format!("`content` is not base64: {error}")))?;
    }
    let write = Request::Write {
        path: request.path.to_string(),
        content: content.into(),
        append: request.append == Some(true),
    };
    let _writing = sandbox.writing.lock().await;
    match sandbox.guest.ask(&write).await? {
        Reply::Written { size } => {
            let path = request.path.clone();
            sandbox.journal.record(|| Step::Write { request });
            Ok(FileWritten { path, size, notes: Vec::new() })
        }
        _ => Err(guest::confused()),
    }
}

const _: () = assert!(api::MAX_CONTENT < wire::REQUEST_LIMIT);
