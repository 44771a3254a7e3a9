//! Turns a client's own shell on the host off, and on again. A record in the state folder has what was changed, so that a
//! setting of the user's own outlasts `uninstall`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::{Client, NAME};
use super::document::Document;
use super::file_edit::FileEdit;
use super::installation::Installation;
use super::instructions::GEMINI_POLICY;
use crate::api::{Digest, Error, Result};
use crate::store::StateFolder;
use crate::util::atomic_file;

enum ShellSetting {
    Entries(&'static [&'static str], &'static [&'static str]),
    Switch(&'static [&'static str]),
    File(&'static str),
}

/// It is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// The entries that the list did not have.
    added: Vec<String>,
    /// The switch's value before.
    former: Option<Value>,
}

/// An edit that turns the shell off or on, and the change to its record.
pub struct StrictEdit {
    pub edits: Vec<FileEdit>,
    record_path: PathBuf,
    record: Option<Record>,
}

impl StrictEdit {
    /// Stores the record of an edit that turns the shell off, which is to be done before that edit is written. For any other edit,
    /// it removes the record, which is to be done afterwards.
    pub fn update_record(&self) -> Result<()> {
        let updated = match &self.record {
            Some(record) => {
                atomic_file::write(&self.record_path, &serde_json::to_vec(record).map_err(Error::internal)?)
            }
            None if self.record_path.exists() => std::fs::remove_file(&self.record_path),
            None => Ok(()),
        };
        updated.map_err(|error| {
            Error::unavailable(format!(
                "cannot write {}: {error}. Check that folder",
                self.record_path.display()
            ))
        })
    }
}

impl Installation<'_> {
    fn shell_setting(&self) -> Option<(PathBuf, ShellSetting)> {
        const DENY: &[&str] = &["permissions", "deny"];
        let (folder, file, setting) = match (self.client, self.project) {
            (Client::ClaudeCode, _) => (
                ".claude",
                "settings.json".into(),
                ShellSetting::Entries(DENY, &["Bash", "Monitor", "PowerShell"]),
            ),
            (Client::Codex, _) => {
                (".codex", "config.toml".into(), ShellSetting::Switch(&["features", "shell_tool"]))
            }
            (Client::Gemini, None) => {
                (".gemini", format!("policies/{NAME}.toml"), ShellSetting::File(GEMINI_POLICY))
            }
            (Client::Gemini, Some(_)) => (
                ".gemini",
                "settings.json".into(),
                // The project's settings go into sandboxes too, where this variable is set.
                ShellSetting::Entries(&["tools", "exclude"], &["${FUMEHOOD_AGENT:-run_shell_command}"]),
            ),
            (Client::Cursor, None) => {
                (".cursor", "cli-config.json".into(), ShellSetting::Entries(DENY, &["Shell(*)"]))
            }
            (Client::Cursor, Some(_)) => {
                (".cursor", "cli.json".into(), ShellSetting::Entries(DENY, &["Shell(*)"]))
            }
            (Client::ClaudeDesktop | Client::Vscode | Client::Windsurf, _) => return None,
        };
        Some((self.settings_folder(folder).join::<String>(file), setting))
    }

    /// Returns what `--strict` cannot do for this client.
    pub fn strict_note(&self) -> Option<&'static str> {
        Some(match self.client {
            Client::ClaudeDesktop => "Claude Desktop's chat has no shell on the host to turn off",
            Client::Cursor => {
                "Cursor's editor has no setting that turns its shell off, so only its command line agent has lost it"
            }
            Client::Vscode => {
                "VS Code has no setting that turns its shell off. Clear the terminal tools in the chat's tool picker"
            }
            Client::Windsurf => {
                "Windsurf has no setting that turns its shell off. Keep its automatic execution of commands disabled"
            }
            _ => return None,
        })
    }

    pub fn turn_shell_off(&self, state: &StateFolder) -> Result<Option<StrictEdit>> {
        let Some((file, setting)) = self.shell_setting() else { return Ok(None) };
        let (record_path, known) = read_record(state, &file);
        let is_first = known.is_none();
        let mut record = known.unwrap_or_default();
        let edit = match setting {
            ShellSetting::File(text) => FileEdit::new(&file, |_| Ok(Some(text.into()))),
            ShellSetting::Entries(key, entries) => FileEdit::of_document(&file, |document| {
                let known = document.get(key).unwrap_or_default();
                let lacks = |entry: &String| {
                    !known.as_array().is_some_and(|known| known.iter().any(|other| other == entry))
                };
                let added = Vec::from_iter(entries.iter().map(|&entry| entry.to_owned()).filter(lacks));
                document.add_to_list(key, &added).map(|()| record.added.extend(added))
            }),
            ShellSetting::Switch(key) => FileEdit::of_document(&file, |document| {
                if is_first {
                    record.former = document.get(key);
                }
                document.set(key, &false.into())
            }),
        };
        Ok(Some(StrictEdit { edits: self.validate(vec![edit?])?, record_path, record: Some(record) }))
    }

    pub fn turn_shell_on(&self, state: &StateFolder) -> Result<Option<StrictEdit>> {
        let Some((file, setting)) = self.shell_setting() else { return Ok(None) };
        let (record_path, record) = read_record(state, &file);
        let edit = match (setting, record) {
            (ShellSetting::File(_), _) => FileEdit::new(&file, |_| Ok(None)),
            (_, None) => return Ok(None),
            (ShellSetting::Entries(key, _), Some(Record { added, .. })) => {
                FileEdit::of_document(&file, |document| {
                    document.remove_from_list(key, &added);
                    remove_empty_table(document, key);
                    Ok(())
                })
            }
            (ShellSetting::Switch(key), Some(Record { former, .. })) => {
                FileEdit::of_document(&file, |document| restore(document, key, former))
            }
        };
        Ok(Some(StrictEdit { edits: self.validate(vec![edit?])?, record_path, record: None }))
    }
}

fn restore(document: &mut Document, key: &[&str], former: Option<Value>) -> Result<()> {
    match former {
        Some(former) => return document.set(key, &former),
        None => document.remove(key),
    }
    remove_empty_table(document, key);
    Ok(())
}

fn remove_empty_table(document: &mut Document, key: &[&str]) {
    let table = &key[..key.len() - 1];
    if document.get(table) == Some(serde_json::json!({})) {
        document.remove(table);
    }
}

fn read_record(state: &StateFolder, file: &Path) -> (PathBuf, Option<Record>) {
    let path = state
        .strict_installs()
        .join(Digest::of(file.as_os_str().as_encoded_bytes()).hex())
        .with_extension("json");
    let record = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
    (path, record)
}
