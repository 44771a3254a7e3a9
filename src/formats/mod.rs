//! Other tools' descriptions of a development machine: `compose.yaml` and `devcontainer.json`.
//!
//! An agent can edit these, so they get no more than a caller could ask for. What would weaken a sandbox is
//! refused by name, and any other key that has no effect is named. Nothing here does I/O.

pub mod compose;
pub mod devcontainer;

use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use crate::api::{self, Error, Result};

pub const MAX_SIZE: u64 = 1 << 20;

/// A file of the project, by its path there. `None` if sandboxes get no such file.
pub type Files<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>>;

/// One file's faults, so that they are told together.
struct Reading<'a> {
    file: &'a Path,
    refused: Vec<String>,
    ignored: Vec<String>,
    warnings: Vec<String>,
}

impl<'a> Reading<'a> {
    fn of(file: &'a Path) -> Self {
        Self { file, refused: Vec::new(), ignored: Vec::new(), warnings: Vec::new() }
    }

    fn text(&self, files: Files<'_>) -> Result<String> {
        let missing = || {
            Error::not_found(format!(
                "the project has no {}, or keeps it from sandboxes. Check its path",
                self.file.display()
            ))
        };
        decode(&files(self.file)?.ok_or_else(missing)?)
            .ok_or_else(|| self.broken("it is not UTF-8 or UTF-16 text"))
    }

    fn broken(&self, cause: impl std::fmt::Display) -> Error {
        let cause = crate::policy::secret_text::without_values(cause.to_string().trim_end());
        let cause = api::one_line(&api::abridged(&cause, 500));
        Error::invalid(format!("{}: {cause}. Correct that file", self.file.display()))
    }

    /// Sorts the keys that are left in a table. One with an empty value asks for nothing.
    fn leave(&mut self, prefix: &str, rest: Map<String, Value>, dangerous: &[&str]) {
        for (key, _) in rest.into_iter().filter(|(key, value)| !key.starts_with("x-") && !is_empty(value)) {
            let list = if dangerous.contains(&key.as_str()) { &mut self.refused } else { &mut self.ignored };
            list.push(format!("{prefix}{key}"));
        }
    }

    /// A path that the file names, from the top of the project. `None` if it leads out.
    fn locate(&self, path: &str) -> Option<PathBuf> {
        let whole = self.file.parent().filter(|_| !path.starts_with(['~', '$']))?.join(path);
        whole.components().try_fold(PathBuf::new(), |mut normal, part| match part {
            Component::Normal(name) => Some(normal.join(name)),
            Component::CurDir => Some(normal),
            Component::ParentDir => normal.pop().then_some(normal),
            Component::RootDir | Component::Prefix(_) => None,
        })
    }

    /// The warnings.
    fn finish(self) -> Result<Vec<String>> {
        let (file, list) =
            (self.file.display(), |keys: &[String]| api::printable(&api::abridged(&keys.join(", "), 1000)));
        if !self.refused.is_empty() {
            return Err(Error::denied(format!(
                "{file} asks for what would weaken a sandbox, or reach the host: {}. Do without that file, or have the user take those out",
                list(&self.refused)
            )));
        }
        let ignored = (!self.ignored.is_empty())
            .then(|| format!("these keys are not supported, and have no effect: {}", list(&self.ignored)));
        let all = ignored.into_iter().chain(self.warnings.into_iter().take(20));
        Ok(all.map(|warning| format!("{file}: {}", api::abridged(&warning, 1200))).collect())
    }
}

/// With or without a byte order mark, as editors and PowerShell save them.
fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit))).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// A number or a boolean counts as its spelling.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// A list's items, or a lone value.
fn items(value: Option<Value>) -> Vec<Value> {
    match value {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => Vec::new(),
        Some(one) => vec![one],
    }
}

fn shell_line(words: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(words.into_iter().map(|word| api::shell_word(&word))).join(" ")
}

/// Changes each string in a document.
fn rewrite(value: &mut Value, change: &mut impl FnMut(&str) -> Result<String>) -> Result<()> {
    match value {
        Value::String(text) => change(text).map(|changed| *text = changed),
        Value::Array(items) => items.iter_mut().try_for_each(|item| rewrite(item, change)),
        Value::Object(members) => members.values_mut().try_for_each(|member| rewrite(member, change)),
        _ => Ok(()),
    }
}
