//! Edits a client's settings, in JSON with comments or in TOML, and preserves everything else in the file.

use std::path::{Path, PathBuf};

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::Serialize;
use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};

use crate::api::{Error, Result};
use crate::policy::secret_text::redacted;
use crate::util::text::split_bom;

/// No client takes more than comments and trailing commas.
const JSONC: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

pub struct Document {
    path: PathBuf,
    original: String,
    syntax: Syntax,
    /// A line for each change: its key, and any value that was put there.
    pub edits: Vec<String>,
}

enum Syntax {
    Json(CstRootNode),
    Toml(Box<DocumentMut>),
}

fn left_unchanged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} was left as it is: {cause}. Correct it, and run this again", path.display()))
}

impl Document {
    /// Reads and parses a file. A missing file counts as empty.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &super::read::read(path)?.unwrap_or_default())
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let original = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
            .ok_or_else(|| left_unchanged(path, "it is not in UTF-8"))?;
        let (_, text) = split_bom(original);
        let syntax = if path.extension() == Some("toml".as_ref()) {
            let text = text.replace("\r\n", "\n");
            // The error's own text quotes the line, which may hold a token.
            let mut document: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| {
                let before = text.bytes().take(error.span().map_or(0, |span| span.start));
                let line = 1 + before.filter(|&byte| byte == b'\n').count();
                left_unchanged(path, format_args!("{} on line {line}", error.message().trim_end()))
            })?;
            // In a file of nothing but comments, the comments would otherwise end up below what is added.
            if let Some(comments) =
                document.trailing().as_str().filter(|rest| document.is_empty() && !rest.trim().is_empty())
            {
                let heading = format!("{}\n\n", comments.trim_end());
                document.set_trailing("");
                document.decor_mut().set_prefix(heading);
            }
            Syntax::Toml(document.into())
        } else {
            Syntax::Json(CstRootNode::parse(text, &JSONC).map_err(|error| left_unchanged(path, error))?)
        };
        Ok(Self { path: path.into(), original: original.into(), syntax, edits: Vec::new() })
    }

    /// Returns whether the file, as it was read, is JSON with no comment or trailing comma.
    pub fn is_plain_json(&self) -> bool {
        serde_json::from_str::<Value>(split_bom(&self.original).1).is_ok()
    }

    pub fn get(&self, key: &[&str]) -> Option<Value> {
        let whole = match &self.syntax {
            Syntax::Json(root) => root.to_serde_value()?,
            Syntax::Toml(document) => {
                serde_json::to_value(document.to_string().parse::<toml::Table>().ok()?).ok()?
            }
        };
        key.iter().try_fold(&whole, |value, name| value.get(name)).cloned()
    }

    pub fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        let Some((name, parents)) = key.split_last().filter(|_| self.get(key).as_ref() != Some(value)) else {
            return Ok(());
        };
        let done = match &mut self.syntax {
            Syntax::Json(root) => object(root, parents).map(|object| match object.get(name) {
                Some(known) => known.set_value(input(value)),
                None => drop(object.append(name, input(value))),
            }),
            Syntax::Toml(document) => table(document, parents)
                .zip(value.serialize(toml_edit::ser::ValueSerializer::new()).ok())
                .map(|(table, mut value)| {
                    let entry = table.entry(name).or_insert(Item::None);
                    *value.decor_mut() = entry.as_value().map(|old| old.decor().clone()).unwrap_or_default();
                    *entry = value.into();
                }),
        };
        self.edits.push(redacted(&format!("+ {} = {value}", key.join("."))));
        // Of two keys with one name, a client reads the last.
        let is_set = done.is_some() && self.get(key).as_ref() == Some(value);
        if is_set {
            Ok(())
        } else {
            Err(left_unchanged(
                &self.path,
                format_args!("it has something else, or has it twice, on the way to `{}`", key.join(".")),
            ))
        }
    }

    pub fn remove(&mut self, key: &[&str]) {
        let Some((name, parents)) = key.split_last().filter(|_| self.get(key).is_some()) else { return };
        match &mut self.syntax {
            Syntax::Json(root) => {
                if let Some(known) = object(root, parents).and_then(|object| object.get(name)) {
                    known.remove();
                }
            }
            Syntax::Toml(document) => {
                if let Some(Item::Table(removed)) =
                    table(document, parents).and_then(|table| table.remove(name))
                {
                    keep_comments_above(&removed, document);
                }
            }
        }
        self.edits.push(format!("- {}", key.join(".")));
    }

    /// Appends the entries that a list lacks. This works only for JSON.
    pub fn add_to_list(&mut self, key: &[&str], entries: &[String]) -> Result<()> {
        let known = self.get(key).unwrap_or_default();
        for entry in entries.iter().filter(|entry| {
            !known.as_array().is_some_and(|known| known.iter().any(|known_entry| known_entry == *entry))
        }) {
            let list = self.list(key).ok_or_else(|| {
                left_unchanged(&self.path, format_args!("its `{}` is not a list", key.join(".")))
            })?;
            if list.elements().is_empty() {
                list.ensure_multiline();
            }
            list.append(entry.as_str().into());
            self.edits.push(format!("+ {}: {entry:?}", key.join(".")));
        }
        Ok(())
    }

    /// Removes entries from a list, and the list if it is then empty. This works only for JSON.
    pub fn remove_from_list(&mut self, key: &[&str], entries: &[String]) {
        let Some(list) = self.get(key).and_then(|_| self.list(key)) else { return };
        let is_listed = |value: Value| entries.iter().any(|entry| value == *entry);
        for element in
            list.elements().into_iter().filter(|element| element.to_serde_value().is_some_and(is_listed))
        {
            self.edits.push(format!("- {}: {}", key.join("."), element.to_serde_value().unwrap_or_default()));
            element.remove();
        }
        // To Cursor an empty list is not the same as none.
        if !self.edits.is_empty() && list.elements().is_empty() {
            self.remove(key);
        }
    }

    fn list(&self, key: &[&str]) -> Option<jsonc_parser::cst::CstArray> {
        let (name, parents) = key.split_last()?;
        let Syntax::Json(root) = &self.syntax else { return None };
        object(root, parents)?.array_value_or_create(name)
    }

    /// Returns the edited text, or `None` if nothing was changed.
    pub fn into_text(self) -> Option<String> {
        let text = match &self.syntax {
            _ if self.edits.is_empty() => return None,
            Syntax::Json(root) => root.to_string(),
            Syntax::Toml(document) if self.original.contains("\r\n") => {
                document.to_string().replace('\n', "\r\n")
            }
            Syntax::Toml(document) => document.to_string(),
        };
        let (bom, _) = split_bom(&self.original);
        Some(format!("{bom}{text}"))
    }
}

/// Returns the JSON object at a key, and creates it if it is missing.
fn object(root: &CstRootNode, key: &[&str]) -> Option<CstObject> {
    key.iter().try_fold(root.object_value_or_create()?, |object, name| object.object_value_or_create(name))
}

/// Returns the TOML table at a key, and creates it if it is missing.
fn table<'a>(document: &'a mut DocumentMut, key: &[&str]) -> Option<&'a mut dyn TableLike> {
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let step = |(table, is_inline): (&'a mut dyn TableLike, bool), name: &&str| {
        let inner = table.entry(name).or_insert(if is_inline {
            toml_edit::InlineTable::new().into()
        } else {
            implicit.clone().into()
        });
        let is_inline = inner.is_inline_table();
        Some((inner.as_table_like_mut()?, is_inline))
    };
    key.iter().try_fold((document.as_table_mut() as &mut dyn TableLike, false), step).map(|(table, _)| table)
}

/// Moves the comments above a removed table to the next table. The parser stores them with the table, but they may be
/// about anything.
fn keep_comments_above(removed: &Table, document: &mut DocumentMut) {
    let comments_above = |table: &Table| {
        table.decor().prefix().and_then(|prefix| prefix.as_str()).unwrap_or_default().to_owned()
    };
    let Some(comments) = Some(comments_above(removed)).filter(|text| text.contains('#')) else { return };
    let mut later = Vec::new();
    each_table(document, &mut |table| {
        later.extend(table.position().filter(|place| Some(*place) > removed.position()))
    });
    match later.into_iter().min() {
        None => document.set_trailing(comments + document.trailing().as_str().unwrap_or_default()),
        next => each_table(document, &mut |table| {
            if table.position() == next {
                let prefix = comments.clone() + &comments_above(table);
                table.decor_mut().set_prefix(prefix);
            }
        }),
    }
}

fn each_table(parent: &mut Table, visit: &mut dyn FnMut(&mut Table)) {
    for (_, item) in parent.iter_mut() {
        let tables = match item {
            Item::Table(table) => vec![table],
            Item::ArrayOfTables(tables) => tables.iter_mut().collect(),
            _ => continue,
        };
        for table in tables {
            visit(table);
            each_table(table, visit);
        }
    }
}

/// Converts a value for the JSON editor. Only strings and lists of strings are ever set.
fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        text => text.as_str().unwrap_or_default().into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const KEY: [&str; 3] = ["servers", "fumehood", "args"];

    fn with(file: &str, text: &str, value: &Value) -> Result<String> {
        let mut document = Document::parse(file.as_ref(), text.as_bytes())?;
        document.set(&KEY, value).map(|()| document.into_text().unwrap_or(text.into()))
    }

    #[test]
    fn what_no_client_could_read_is_refused() {
        for text in [
            "[]",
            "{",
            "{a: 1}",
            r#"{"a": 1 "b": 2}"#,
            r#"{"servers": []}"#,
            r#"{"servers": {}, "servers": {}}"#,
            "{} {}",
            "{\0}\0",
        ] {
            assert!(
                with("a.json", text, &json!([])).unwrap_err().message.contains("left as it is"),
                "{text}"
            );
        }
        assert!(with("a.toml", "servers = 1", &json!([])).is_err());
    }

    #[test]
    fn comments_above_a_removed_table_stay() {
        for rest in ["", "[[other.list]]\n[servers.last]\n"] {
            let text = format!("a = 1\n# mine\n[servers.fumehood]\nargs = []\n{rest}");
            let mut document = Document::parse("a.toml".as_ref(), text.as_bytes()).unwrap();
            document.remove(&KEY[..2]);
            assert_eq!(document.into_text().unwrap(), format!("a = 1\n# mine\n{rest}"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_byte_stays_and_a_second_time_changes_none(
            (file, text) in prop_oneof![
                (Just("a.json"), r#"(// top\n)?(\{\n(  "n": 1\.50, /\* why \*/\n)?\t"servers": \{\n(    "other": \{"url": "//é"\},? // mine\n)?  \},?\n\}\n?)?"#),
                (Just("a.toml"), r"(# top\n)?(n = 1\.50 # why\n)?(\[servers\.other\]\nurl = '//é' # mine\n|servers = \{ other = \{\} \}\n|servers\.other\.a = 1\n)?"),
            ],
            mark in "\u{feff}?",
            ending in "\r?\n",
            word in "[a\"'\\\\é ]{0,6}",
        ) {
            let (text, value) = (mark + &text.replace('\n', &ending), json!([word]));
            let changed = with(file, &text, &value).unwrap();
            let mut rest = changed.chars();
            prop_assert!(text.chars().all(|kept| rest.any(|found| found == kept)), "{}", changed);
            prop_assert!(!text.contains('\r') || !changed.replace("\r\n", "").contains('\n'), "{:?}", changed);
            prop_assert_eq!(Document::parse(file.as_ref(), changed.as_bytes()).unwrap().get(&KEY), Some(value.clone()));
            prop_assert_eq!(with(file, &changed, &value).unwrap(), changed);
        }
    }
}
