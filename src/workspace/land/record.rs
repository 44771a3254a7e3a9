//! What an apply changes, whole, so that it can be carried out, taken back and undone.
//!
//! A stored format: a line of JSON for the heading, another for the paths, and then the contents end to end.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

use crate::api::{Branch, SandboxId, UndoId};
use crate::workspace::{Blob, Differences, Edit, Leaf};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heading {
    pub id: UndoId,
    pub project: String,
    pub folder: PathBuf,
    pub sandbox: Option<SandboxId>,
    pub made: SystemTime,
    pub keep_days: u64,
    /// If it made a branch and moved no file: that, and its commit.
    pub branch: Option<(Branch, String)>,
    /// The apply that this one took back.
    pub undoes: Option<UndoId>,
}

pub struct Record {
    pub heading: Heading,
    pub differences: Differences,
}

/// Paths are percent-encoded.
#[derive(Serialize, Deserialize)]
struct Index {
    edits: Vec<(String, Option<Stored>, Option<Stored>)>,
    made: Vec<(String, u32)>,
    gone: Vec<(String, u32)>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    is_link: bool,
    mode: u32,
    size: u64,
}

fn line<T: serde::de::DeserializeOwned>(reader: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

pub fn sync_name(file: &Path) -> io::Result<()> {
    File::open(file.parent().unwrap_or(file))?.sync_all()
}

impl Heading {
    pub fn read(file: &Path) -> io::Result<Self> {
        line(&mut BufReader::new(File::open(file)?))
    }
}

impl Record {
    /// The file appears whole, durable and locked.
    pub fn write(&self, path: &Path) -> io::Result<File> {
        let Differences { edits, made, gone } = &self.differences;
        let encode = |path: &PathBuf| percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string();
        let stored = |leaf: &Option<Leaf>| {
            leaf.as_ref().map(|leaf| Stored {
                is_link: leaf.is_link,
                mode: leaf.mode,
                size: leaf.content.size(),
            })
        };
        let [made, gone] =
            [made, gone].map(|folders| folders.iter().map(|(path, mode)| (encode(path), *mode)).collect());
        let index = Index {
            edits: edits
                .iter()
                .map(|edit| (encode(&edit.path), stored(&edit.old), stored(&edit.new)))
                .collect(),
            made,
            gone,
        };

        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        let mut writer = BufWriter::new(file.as_file());
        writeln!(writer, "{}\n{}", serde_json::to_string(&self.heading)?, serde_json::to_string(&index)?)?;
        edits
            .iter()
            .flat_map(|edit| edit.old.iter().chain(&edit.new))
            .try_for_each(|leaf| leaf.content.write_to(&mut writer))?;
        writer.into_inner()?.sync_all()?;
        file.as_file().lock()?;
        let file = file.persist(path)?;
        sync_name(path).map(|()| file)
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let file = Arc::new(File::open(path)?);
        let mut reader = BufReader::new(&*file);
        let (heading, Index { edits, made, gone }) = (line(&mut reader)?, line(&mut reader)?);
        let mut end = reader.stream_position()?;
        let mut leaf = |Stored { is_link, mode, size }| {
            end += size;
            Leaf { is_link, ..Leaf::file(Blob::within(file.clone(), end - size, size), mode) }
        };
        let decode = |path: String| PathBuf::from(OsString::from_vec(percent_decode_str(&path).collect()));
        let edits = edits.into_iter().map(|(path, old, new)| Edit {
            path: decode(path),
            old: old.map(&mut leaf),
            new: new.map(&mut leaf),
        });
        let [made, gone] = [made, gone]
            .map(|folders| folders.into_iter().map(|(path, mode)| (decode(path), mode)).collect());
        Ok(Self { heading, differences: Differences { edits: edits.collect(), made, gone } })
    }

    /// What takes it back.
    pub fn inverse(&self) -> Differences {
        let Differences { edits, made, gone } = self.differences.clone();
        let edits =
            edits.into_iter().map(|Edit { path, old, new }| Edit { path, old: new, new: old }).collect();
        Differences { edits, made: gone, gone: made }
    }
}
