//! Adds the grants of an `always` answer to the text of the user's config, and leaves every other byte as it was.

use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, Value};

use super::config::Layer;
use crate::api::{Error, Grant, Result, Scope};
use crate::util::text::split_bom;

/// Returns the config's text with each grant that it lacks. `source` names the file in errors.
pub fn with_grants(source: &str, bytes: &[u8], grants: &[Grant]) -> Result<String> {
    let known = Layer::parse(Scope::User, source, bytes)?.keys.grants.unwrap_or_default();
    let text = String::from_utf8_lossy(bytes);
    let (bom, text) = split_bom(&text);
    let mut document: DocumentMut = text.replace("\r\n", "\n").parse().map_err(Error::internal)?;
    // In a file of nothing but comments, the comments would end up below what is added.
    let heading = if document.is_empty() { text.replace("\r\n", "\n") } else { String::new() };
    if document.is_empty() {
        document.set_trailing("");
    }
    for grant in grants.iter().filter(|grant| !known.contains(grant)) {
        add_grant(&mut document, grant)
            .ok_or_else(|| Error::internal(format!("{source} cannot be amended")))?;
    }
    let ending = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let gap = if heading.is_empty() || heading.ends_with('\n') { "" } else { "\n" };
    let amended = format!("{bom}{heading}{gap}{document}").replace('\n', ending);
    Layer::parse(Scope::User, source, amended.as_bytes()).map(|_| amended)
}

fn add_grant(document: &mut DocumentMut, grant: &Grant) -> Option<()> {
    let (table, key, entry) = match grant {
        Grant::Host(host) => ("network", "allow", host.to_string()),
        Grant::Folder(folder) => ("workspace", "roots", folder.clone()),
        Grant::Image(image) => ("images", "allow", image.clone()),
        _ => {
            let table = grant_table(grant)?;
            match document.entry("grants").or_insert(ArrayOfTables::new().into()) {
                Item::ArrayOfTables(tables) => tables.push(table),
                inline => inline.as_array_mut()?.push(table.into_inline_table()),
            }
            return Some(());
        }
    };
    let table = document.entry(table).or_insert(Table::new().into()).as_table_like_mut()?;
    let list = table.entry(key).or_insert(Array::new().into()).as_array_mut()?;
    if list.iter().all(|known| known.as_str() != Some(&entry)) {
        append(list, entry.into());
    }
    Some(())
}

/// Converts a grant to a table. Each value is on one line, whatever the file's line endings are. A JSON value is valid
/// TOML too, once DEL is escaped.
fn grant_table(grant: &Grant) -> Option<Table> {
    let serde_json::Value::Object(fields) = serde_json::to_value(grant).ok()? else { return None };
    let one_line =
        |value: serde_json::Value| value.to_string().replace('\x7f', r"\u007f").parse::<Value>().ok();
    fields.into_iter().map(|(key, value)| Some((key, one_line(value)?))).collect()
}

/// Appends an entry. In a list of several lines, the entry gets a line of its own, after any comment on the last entry.
fn append(list: &mut Array, entry: Value) {
    let text =
        |raw: Option<&toml_edit::RawString>| raw.and_then(|raw| raw.as_str()).unwrap_or_default().to_owned();
    let Some(last) = list.iter_mut().last() else { return list.push(entry) };
    let before = text(last.decor().prefix());
    let after = text(last.decor().suffix());
    last.decor_mut().set_suffix("");
    let after = after + &text(Some(list.trailing()));
    let (prefix, trailing) = match (before.rsplit_once('\n'), after.rsplit_once('\n')) {
        (indent, Some((comments, closing))) => {
            (format!("{comments}\n{}", indent.map_or("    ", |(_, indent)| indent)), format!("\n{closing}"))
        }
        _ => (" ".into(), after),
    };
    list.push_formatted(entry.decorated(prefix, ""));
    list.set_trailing(trailing);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Grant {
        Grant::Host("b.test".to_owned().try_into().unwrap())
    }

    #[test]
    fn comments_layout_and_line_endings_are_kept() {
        let cases = [
            ("", "[network]\nallow = [\"b.test\"]\n"),
            ("network.allow = ['a'] # mine\n", "network.allow = ['a', \"b.test\"] # mine\n"),
            ("network = { allow = ['b.test'] }\n", "network = { allow = ['b.test'] }\n"),
            (
                "\u{feff}# top\r\n[network]\r\nallow = [\r\n  'a', # why\r\n]\r\n",
                "\u{feff}# top\r\n[network]\r\nallow = [\r\n  'a', # why\r\n  \"b.test\",\r\n]\r\n",
            ),
            (
                "[network]\nallow = [\n  'a' # why\n]\n",
                "[network]\nallow = [\n  'a', # why\n  \"b.test\"\n]\n",
            ),
        ];
        for (before, after) in cases {
            assert_eq!(with_grants("c", before.as_bytes(), &[host()]).unwrap(), after);
        }
    }

    #[test]
    fn a_sandboxs_text_stays_text() {
        let subject = "\x7fx\"\n[network]\nallow = ['*']\n'''\r\n\"\"\"";
        let grant = Grant::Call { tool: "exec".into(), subject: Some(subject.into()) };
        for before in ["# mine\r\n[limits]\r\ncpus = 1\r\n", "grants = []\n", "# only a comment"] {
            let after = with_grants("c", before.as_bytes(), std::slice::from_ref(&grant)).unwrap();
            let layer = Layer::parse(Scope::User, "c", after.as_bytes()).unwrap();
            assert_eq!(
                (layer.keys.grants, layer.keys.network.allow),
                (Some(vec![grant.clone()]), None),
                "{after}"
            );
            assert!(after.starts_with(&before[..8]), "{after}");
        }
    }
}
