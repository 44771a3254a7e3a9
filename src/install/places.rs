//! Where each client keeps its settings, on each system.

use std::path::PathBuf;

use super::{Client, Setup, advice, on_path};
use crate::api::{Error, Result};

/// The system that a client runs on.
#[derive(Clone)]
pub struct Machine {
    pub home: PathBuf,
    /// Where its graphical programs keep their settings.
    pub applications: PathBuf,
    /// If it is Windows: the distribution that Fumehood is in.
    pub wsl: Option<String>,
}

impl Machine {
    pub fn this(caller: &crate::api::Caller) -> Self {
        let applications = if cfg!(target_os = "macos") {
            caller.home.join("Library/Application Support")
        } else {
            caller.settings_folder()
        };
        Self { home: caller.home.clone(), applications, wsl: None }
    }

    fn variable(&self, name: &str) -> Option<PathBuf> {
        std::env::var_os(name).filter(|value| !value.is_empty() && self.wsl.is_none()).map(PathBuf::from)
    }

    /// Each folder that the client may have for the user, the usual one first.
    fn folders(&self, client: Client) -> Vec<PathBuf> {
        let Self { home, applications, .. } = self;
        match client {
            Client::ClaudeCode => vec![self.variable("CLAUDE_CONFIG_DIR").unwrap_or(home.join(".claude"))],
            Client::ClaudeDesktop => vec![applications.join("Claude")],
            Client::Codex => vec![self.variable("CODEX_HOME").unwrap_or(home.join(".codex"))],
            Client::Cursor => vec![home.join(".cursor")],
            Client::Gemini => vec![self.variable("GEMINI_CLI_HOME").as_ref().unwrap_or(home).join(".gemini")],
            Client::Vscode => vec![applications.join("Code/User"), applications.join("Code - Insiders/User")],
            // The second is its folder since it became Devin Desktop.
            Client::Windsurf => vec![
                home.join(".codeium/windsurf"),
                if self.wsl.is_some() { applications.join("devin") } else { home.join(".config/devin") },
            ],
        }
    }

    pub fn has(&self, client: Client) -> bool {
        let program = match client {
            Client::ClaudeCode => "claude",
            Client::ClaudeDesktop => "claude-desktop",
            Client::Codex => "codex",
            Client::Cursor => "cursor",
            Client::Gemini => "gemini",
            Client::Vscode => "code",
            Client::Windsurf => "windsurf",
        };
        let has_state = client == Client::ClaudeCode && self.home.join(".claude.json").exists();
        has_state
            || self.folders(client).iter().any(|folder| folder.is_dir())
            || on_path(program).next().is_some()
    }
}

impl Setup<'_> {
    /// Never empty.
    pub(super) fn server_files(&self) -> Result<Vec<PathBuf>> {
        let Self { client, machine, project, .. } = *self;
        let (of_user, of_project) = match client {
            Client::ClaudeCode => (".claude.json", Some(".mcp.json")),
            Client::ClaudeDesktop => ("claude_desktop_config.json", None),
            Client::Codex => ("config.toml", Some(".codex/config.toml")),
            Client::Cursor => ("mcp.json", Some(".cursor/mcp.json")),
            Client::Gemini => ("settings.json", Some(".gemini/settings.json")),
            Client::Vscode => ("mcp.json", Some(".vscode/mcp.json")),
            Client::Windsurf => ("mcp_config.json", None),
        };
        let mut folders = match (client, project, of_project) {
            (_, Some(project), Some(file)) => return Ok(vec![project.join(file)]),
            (Client::ClaudeDesktop, Some(_), _) => {
                return Err(Error::invalid(
                    "Claude Desktop has no settings for a project. Leave --scope out, and name folders with --root",
                ));
            }
            (Client::ClaudeCode, ..) => {
                vec![machine.variable("CLAUDE_CONFIG_DIR").unwrap_or(machine.home.clone())]
            }
            _ => machine.folders(client),
        };
        match folders.iter().any(|folder| folder.is_dir()) {
            true => folders.retain(|folder| folder.is_dir()),
            false => folders.truncate(1),
        }
        Ok(folders.into_iter().map(|folder| folder.join(of_user)).collect())
    }

    fn own_folder(&self, in_project: &str) -> PathBuf {
        self.project.map_or_else(
            || self.machine.folders(self.client).swap_remove(0),
            |project| project.join(in_project),
        )
    }

    /// The skill or the rules, and where they go.
    pub(super) fn advice(&self) -> Option<(PathBuf, String)> {
        let skill = |folder| (self.own_folder(folder).join("skills/fumehood/SKILL.md"), advice::SKILL.into());
        match (self.client, self.project) {
            (Client::ClaudeCode, _) => Some(skill(".claude")),
            (Client::Codex, _) => Some(skill(".codex")),
            (Client::Gemini, _) => Some(skill(".gemini")),
            (Client::Cursor, Some(project)) => {
                Some((project.join(".cursor/rules/fumehood.mdc"), advice::cursor_rules()))
            }
            (Client::Windsurf, Some(project)) => {
                Some((project.join(".windsurf/rules/fumehood.md"), advice::windsurf_rules()))
            }
            _ => None,
        }
    }

    pub fn permissions_file(&self) -> Option<PathBuf> {
        match self.client {
            Client::ClaudeCode => Some(self.own_folder(".claude").join("settings.json")),
            Client::Cursor => Some(self.own_folder(".cursor").join("permissions.json")),
            _ => None,
        }
    }
}
