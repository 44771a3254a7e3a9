//! Setting up the programs that agents live in, and their projects. Nothing here runs in the daemon.
//!
//! Every change to a user's file is worked out in full before any is written.

pub mod advice;
mod cautions;
mod document;
mod places;
mod probe;
mod program;
pub mod project;
mod revision;
pub mod wsl;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use self::document::Document;
pub use self::places::Machine;
pub use self::probe::probe;
pub use self::program::Program;
pub use self::revision::Revision;
use crate::api::{Error, Result};

/// The server's key in every client's file.
const NAME: &str = "fumehood";
const OPEN_FOLDER: &str = "${workspaceFolder}";
/// They choose the daemon and its config, which must be the same for the client as for the user's shell.
const PASSED_ON: [&str; 6] = [
    "FUMEHOOD_HOME",
    "FUMEHOOD_CONFIG",
    "FUMEHOOD_IMAGES",
    "XDG_STATE_HOME",
    "XDG_CONFIG_HOME",
    "DOCKER_HOST",
];

/// With a command beside them, these make an entry invalid. Its other keys are the user's.
const HTTP_KEYS: [&str; 10] = [
    "url",
    "serverUrl",
    "httpUrl",
    "headers",
    "http_headers",
    "env_http_headers",
    "bearer_token",
    "bearer_token_env_var",
    "oauth",
    "oauth_resource",
];

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Codex,
    Cursor,
    Gemini,
    Vscode,
    Windsurf,
}

impl std::fmt::Display for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::ClaudeCode => "Claude Code",
            Self::ClaudeDesktop => "Claude Desktop",
            Self::Codex => "Codex",
            Self::Cursor => "Cursor",
            Self::Gemini => "Gemini CLI",
            Self::Vscode => "VS Code",
            Self::Windsurf => "Windsurf",
        })
    }
}

impl Client {
    /// It is started from a desktop, and not from the user's shell.
    pub fn is_graphical(self) -> bool {
        matches!(self, Self::ClaudeDesktop | Self::Cursor | Self::Vscode | Self::Windsurf)
    }

    fn servers_key(self) -> &'static str {
        match self {
            Self::Vscode => "servers",
            Self::Codex => "mcp_servers",
            _ => "mcpServers",
        }
    }
}

/// How a client starts the server.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Launch {
    pub command: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// One client, at one scope.
pub struct Setup<'a> {
    pub client: Client,
    pub machine: &'a Machine,
    pub program: &'a Path,
    /// At project scope.
    pub project: Option<&'a Path>,
}

impl Setup<'_> {
    /// With `folders`, the client works on those, whatever it has open.
    pub fn install(&self, folders: &[PathBuf], with_permissions: bool) -> Result<Vec<Revision>> {
        let (Launch { command, args, env }, key) = (self.launch(folders)?, self.client.servers_key());
        let add_server = |document: &mut Document| {
            HTTP_KEYS.iter().for_each(|other| document.remove(&[key, NAME, other]));
            if matches!(self.client, Client::ClaudeCode | Client::Cursor | Client::Vscode)
                || document.get(&[key, NAME, "type"]).is_some()
            {
                document.set(&[key, NAME, "type"], &json!("stdio"))?;
            }
            document.set(&[key, NAME, "command"], &json!(command))?;
            document.set(&[key, NAME, "args"], &json!(args))?;
            env.iter().try_for_each(|(name, value)| document.set(&[key, NAME, "env", name], &json!(value)))
        };
        let mut revisions = self
            .server_files()?
            .iter()
            .map(|file| Revision::of_document(file, add_server))
            .collect::<Result<Vec<_>>>()?;
        if let Some((file, text)) = self.advice() {
            revisions.push(Revision::new(&file, |_| Ok(Some(text)))?);
        }
        if let Some(file) = self.permissions_file().filter(|_| with_permissions) {
            let lists = advice::permissions(self.client);
            revisions.push(Revision::of_document(&file, |document| {
                lists.iter().try_for_each(|(key, entries)| document.add_to_list(key, entries))
            })?);
        }
        self.checked(revisions)
    }

    pub fn uninstall(&self) -> Result<Vec<Revision>> {
        // Windsurf has the one entry for all projects.
        let files = self
            .server_files()?
            .into_iter()
            .filter(|_| self.client != Client::Windsurf || self.project.is_none());
        let remove_server = |document: &mut Document| {
            document.remove(&[self.client.servers_key(), NAME]);
            Ok(())
        };
        let mut revisions =
            files.map(|file| Revision::of_document(&file, remove_server)).collect::<Result<Vec<_>>>()?;
        revisions.extend(self.advice().map(|(file, _)| Revision::new(&file, |_| Ok(None))).transpose()?);
        let withdraw = |document: &mut Document| {
            // What is denied stays so: the user may have written it, or still have the plugin.
            advice::permissions(self.client)
                .iter()
                .filter(|(key, _)| !key.contains(&"deny"))
                .for_each(|(key, entries)| document.remove_from_list(key, entries));
            Ok(())
        };
        revisions
            .extend(self.permissions_file().map(|file| Revision::of_document(&file, withdraw)).transpose()?);
        self.checked(revisions)
    }

    /// The first file that has the server, and whether that is the project's, which anyone may have written.
    fn server_file(&self) -> Result<(PathBuf, bool)> {
        let file = self.server_files()?.swap_remove(0);
        let is_projects = self.project.is_some_and(|project| file.starts_with(project));
        Ok((file, is_projects))
    }

    /// As its file has it now, but for a project's variables: those could load any code into the server.
    pub fn installed(&self) -> Result<Launch> {
        let (file, is_projects) = self.server_file()?;
        let entry = Document::read(&file)?.get(&[self.client.servers_key(), NAME]).unwrap_or_default();
        let launch: Launch = serde_json::from_value(entry).map_err(|error| {
            let error = crate::policy::secret_text::without_values(&error.to_string());
            Error::invalid(format!(
                "the entry `{NAME}` in {} cannot be used: {error}. Correct it",
                file.display()
            ))
        })?;
        Ok(if is_projects { Launch { env: BTreeMap::new(), ..launch } } else { launch })
    }

    /// Those that the user's own entry names.
    pub fn folders(&self) -> Vec<PathBuf> {
        let is_users = self.server_file().is_ok_and(|(_, is_projects)| !is_projects);
        let args = self.installed().ok().filter(|_| is_users).map(|launch| launch.args).unwrap_or_default();
        let is_flag = |word: &String| ["--project", "--root"].contains(&word.as_str());
        let named = args.iter().skip_while(|word| !is_flag(word));
        named.filter(|word| !is_flag(word) && *word != OPEN_FOLDER).map(Into::into).collect()
    }

    /// A stranger's repository could have a link where its settings would be.
    fn checked(&self, revisions: Vec<Revision>) -> Result<Vec<Revision>> {
        let misleads = |one: &&Revision| {
            self.project.is_some_and(|project| {
                one.path.starts_with(project) && (one.path.is_symlink() || !one.target().starts_with(project))
            })
        };
        match revisions.iter().find(misleads) {
            Some(one) => Err(Error::denied(format!(
                "{} is a link, or lies outside the project, so nothing was written. Remove that link",
                one.path.display()
            ))),
            None => revisions.iter().try_for_each(Revision::check).map(|()| revisions),
        }
    }

    fn launch(&self, folders: &[PathBuf]) -> Result<Launch> {
        let text = |path: &Path| {
            path.to_str().map(String::from).ok_or_else(|| {
                Error::invalid(format!("{} is not UTF-8, which a client's file cannot hold", path.display()))
            })
        };
        let mut args = vec!["mcp".to_owned()];
        for (folder, flag) in folders.iter().zip(["--project"].into_iter().chain(std::iter::repeat("--root")))
        {
            args.extend([flag.into(), text(folder)?]);
        }
        if folders.is_empty() && matches!(self.client, Client::Cursor | Client::Vscode) {
            args.extend(["--project".into(), OPEN_FOLDER.into()]);
        }
        // Its own has none of the user's toolchains.
        let path = (self.client == Client::ClaudeDesktop || self.machine.wsl.is_some()).then_some("PATH");
        let names = PASSED_ON.into_iter().chain(path).filter(|_| self.project.is_none());
        let env: BTreeMap<_, _> = names.filter_map(|name| Some((name.into(), variable(name)?))).collect();
        let launch = Launch { command: text(self.program)?, args, env };
        Ok(self.machine.wsl.as_deref().map_or(launch.clone(), |distribution| wsl::wrap(distribution, launch)))
    }
}

/// As it would read from any working folder.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty())?;
    match name {
        "PATH" => std::env::join_paths(std::env::split_paths(&value).filter(|folder| folder.is_absolute()))
            .ok()?
            .into_string()
            .ok(),
        _ if name.starts_with("FUMEHOOD_") && !value.starts_with('~') => {
            std::path::absolute(value).ok()?.to_str().map(Into::into)
        }
        _ => Some(value),
    }
}

/// Each program of this name on the `PATH`.
pub fn on_path(name: &str) -> impl Iterator<Item = PathBuf> {
    let folders = Vec::from_iter(std::env::split_paths(&variable("PATH").unwrap_or_default()));
    folders.into_iter().map(move |folder| folder.join(name)).filter(|program| program.is_file())
}
