//! Loads one of a project's files, and collects its problems so that they are reported together.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use super::values::is_empty;
use crate::api::{self, Error, Result};
use crate::util::text::decode;

pub const MAX_SIZE: u64 = 1 << 20;

/// Reads a file by its path in the project. Returns `None` if sandboxes get no such file.
pub type FileReader<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>>;

/// A file that is being parsed, with the problems found in it so far.
pub struct SourceFile<'a> {
    file: &'a Path,
    /// The keys that would weaken a sandbox. Any such key fails the whole file.
    pub refused: Vec<String>,
    /// The keys that have no effect.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> SourceFile<'a> {
    pub fn new(file: &'a Path) -> Self {
        Self { file, refused: Vec::new(), ignored: Vec::new(), warnings: Vec::new() }
    }

    pub fn text(&self, files: FileReader<'_>) -> Result<String> {
        let missing = || {
            Error::not_found(format!(
                "the project has no {}, or keeps it from sandboxes. Check its path",
                self.file.display()
            ))
        };
        let bytes = files(self.file)?.ok_or_else(missing)?;
        decode(&bytes).map(Cow::into_owned).ok_or_else(|| self.invalid("it is not UTF-8 or UTF-16 text"))
    }

    /// Builds the error for a mistake in the file, without any secret that `cause` quotes.
    pub fn invalid(&self, cause: impl std::fmt::Display) -> Error {
        let cause = crate::policy::secret_text::without_values(cause.to_string().trim_end());
        let cause = api::one_line(&api::abridged(&cause, 500));
        Error::invalid(format!("{}: {cause}. Correct that file", self.file.display()))
    }

    /// Records each key that is left in a table as refused or ignored. A key with an empty value asks for nothing.
    pub fn report_unused_keys(&mut self, prefix: &str, rest: Map<String, Value>, dangerous: &[&str]) {
        for (key, _) in rest.into_iter().filter(|(key, value)| !key.starts_with("x-") && !is_empty(value)) {
            let list = if dangerous.contains(&key.as_str()) { &mut self.refused } else { &mut self.ignored };
            list.push(format!("{prefix}{key}"));
        }
    }

    /// Resolves a path that the file names to a path from the top of the project. Returns `None` if the path leads
    /// outside.
    pub fn resolve_path(&self, path: &str) -> Option<PathBuf> {
        let whole = self.file.parent().filter(|_| !path.starts_with(['~', '$']))?.join(path);
        whole.components().try_fold(PathBuf::new(), |mut normal, part| match part {
            Component::Normal(name) => Some(normal.join(name)),
            Component::CurDir => Some(normal),
            Component::ParentDir => normal.pop().then_some(normal),
            Component::RootDir | Component::Prefix(_) => None,
        })
    }

    /// Returns the warnings, or an error that lists the refused keys.
    pub fn finish(self) -> Result<Vec<String>> {
        let file = self.file.display();
        let list = |keys: &[String]| api::printable(&api::abridged(&keys.join(", "), 1000));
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
