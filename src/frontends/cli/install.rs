//! `fumehood install` and `uninstall`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use serde_json::json;

use super::Shell;
use super::progress::watcher;
use super::terminal::{self, complain, remark, say};
use crate::api::{Allowance, Caller, CheckStatus, Door, Error, Grant, Preset, Result};
use crate::install::{self, Client, Machine, Program, Revision, Setup, wsl};
use crate::policy::{self, Places};
use crate::store::StateFolder;
use crate::{daemon, frontends};

/// Each preset, and the program whose presence suggests it.
const MANAGERS: [(Preset, &str); 5] = [
    (Preset::Pip, "python3"),
    (Preset::Npm, "npm"),
    (Preset::Cargo, "cargo"),
    (Preset::Go, "go"),
    (Preset::Conda, "conda"),
];

#[derive(Args)]
pub struct Targets {
    /// [default: each one that is installed]
    #[arg(value_name = "CLIENT", ignore_case = true)]
    clients: Vec<Client>,
    /// Whose settings: yours, or this project's
    #[arg(long, value_enum, default_value_t = Scope::User)]
    scope: Scope,
    /// In WSL2, where the client runs [default: windows for an app, linux for a command line]
    #[arg(long, value_enum)]
    side: Option<Side>,
    /// Show what would change, and write nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
pub struct Extras {
    /// Work on these folders, whatever the client has open. Claude Desktop needs one. Name clients before this flag
    #[arg(long, value_name = "DIR", num_args = 1..)]
    root: Vec<PathBuf>,
    /// Let sandboxes reach these, such as @pip,@npm. They are added to your config
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', value_parser = |text: &str| Allowance::try_from(text.to_owned()))]
    allow: Vec<Allowance>,
    /// Pre-approve every tool but apply, and deny the client's shell `fumehood approve`
    #[arg(long)]
    permissions: bool,
    /// Ask nothing, and do only what the flags say
    #[arg(long, short)]
    yes: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scope {
    User,
    Project,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    Linux,
    Windows,
}

impl Targets {
    fn find(&self, caller: &Caller) -> Result<Vec<(Client, Machine)>> {
        let (here, windows) =
            (Machine::this(caller), wsl::windows().filter(|_| self.side != Some(Side::Linux)));
        if self.side == Some(Side::Windows) && windows.is_none() {
            return Err(Error::unavailable(
                "Windows cannot be reached from here. Run this in WSL2, with cmd.exe on the PATH",
            ));
        }
        let place = |client: &Client| {
            (
                *client,
                windows
                    .as_ref()
                    .filter(|_| client.is_graphical() || self.side.is_some())
                    .unwrap_or(&here)
                    .clone(),
            )
        };
        if !self.clients.is_empty() {
            return Ok(self.clients.iter().map(place).collect());
        }
        let fits = |client: Client| self.scope == Scope::User || client != Client::ClaudeDesktop;
        let found = Vec::from_iter(
            Client::value_variants()
                .iter()
                .map(place)
                .filter(|(client, machine)| fits(*client) && machine.has(*client)),
        );
        let names = Vec::from_iter(
            Client::value_variants()
                .iter()
                .filter_map(|client| Some(client.to_possible_value()?.get_name().to_owned())),
        );
        if found.is_empty() {
            Err(Error::not_found(format!("no client was found here. Name one: {}", names.join(", "))))
        } else {
            Ok(found)
        }
    }
}

/// What has been done so far. One client's failure does not stop the others.
struct Progress<'a> {
    shell: &'a Shell,
    is_dry: bool,
    files: Vec<serde_json::Value>,
    errors: Vec<String>,
    places: Places,
}

impl<'a> Progress<'a> {
    fn new(shell: &'a Shell, targets: &Targets) -> Result<Self> {
        let places = places()?;
        if targets.scope == Scope::Project {
            usable(&shell.project.folder, &places)?;
        }
        Ok(Self { shell, is_dry: targets.dry_run, files: Vec::new(), errors: Vec::new(), places })
    }

    fn tell(&self, text: impl std::fmt::Display) {
        let _ = (!self.shell.json).then(|| say(text));
    }

    fn attempt<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.errors.push(error.to_string())).map_err(complain).ok()
    }

    fn write(&mut self, heading: impl std::fmt::Display, revisions: Result<Vec<Revision>>) -> Option<()> {
        self.tell(heading);
        self.attempt(revisions)?.iter().try_for_each(|revision| {
            let (action, path) = (revision.action(), &revision.path);
            let backup = if self.is_dry { None } else { self.attempt(write(revision, &self.shell.project.folder, &self.places))? };
            let beside = |backup: &'_ PathBuf| backup.strip_prefix(path.parent().unwrap_or(path)).unwrap_or(backup).to_owned();
            let kept = backup.as_ref().map(|backup| format!(" (backup: {})", beside(backup).display()));
            if revision.path.exists() || !revision.is_idle() {
                self.tell(format_args!("  {}{action} {}{}", if self.is_dry && !revision.is_idle() { "would be " } else { "" }, path.display(), kept.unwrap_or_default()));
            }
            if self.is_dry && !revision.is_idle() {
                revision.edits.iter().for_each(|edit| self.tell(format_args!("    {edit}")));
            }
            self.files.push(json!({"path": path.to_string_lossy(), "action": action, "backup": backup.as_deref().map(Path::to_string_lossy)}));
            Some(())
        })
    }

    fn finish(self) -> anyhow::Result<ExitCode> {
        if self.shell.json {
            self.shell.show(
                &json!({"files": self.files, "dry_run": self.is_dry, "ok": self.errors.is_empty(), "errors": self.errors}),
                "",
                &[],
            )?;
        }
        Ok(u8::from(!self.errors.is_empty()).into())
    }
}

impl Shell {
    fn setup<'a>(
        &'a self,
        targets: &Targets,
        (client, machine): &'a (Client, Machine),
        program: &'a Program,
    ) -> Setup<'a> {
        Setup {
            client: *client,
            machine,
            program: &program.path,
            project: (targets.scope == Scope::Project).then_some(&self.project.folder),
        }
    }

    pub(super) fn uninstall(&self, targets: &Targets) -> anyhow::Result<ExitCode> {
        let mut progress = Progress::new(self, targets)?;
        let program = Program::find(&progress.places.state)?;
        for found in &targets.find(&daemon::surroundings(Door::Cli)?.1)? {
            progress.write(found.0, self.setup(targets, found, &program).uninstall());
        }
        progress.finish()
    }

    pub(super) async fn install(&self, targets: &Targets, extras: Extras) -> anyhow::Result<ExitCode> {
        let (caller, mut progress) = (daemon::surroundings(Door::Cli)?.1, Progress::new(self, targets)?);
        let (found, may_ask) = (targets.find(&caller)?, !extras.yes && !self.json && terminal::is_attended());
        let pinned = (self.has_project && targets.scope == Scope::User).then(|| self.project.folder.clone());
        let roots = pinned
            .iter()
            .chain(&extras.root)
            .map(|folder| usable(folder, &progress.places))
            .collect::<Result<Vec<_>>>()?;

        let allowed =
            if extras.allow.is_empty() { offer_presets(&caller, may_ask).await? } else { extras.allow };
        if !allowed.is_empty() {
            let hosts = allowed.into_iter().filter(|host| *host != Allowance::Nothing);
            let edits = Vec::from_iter(hosts.clone().map(|host| format!("+ network.allow: \"{host}\"")));
            let grants = Vec::from_iter(hosts.map(Grant::Host));
            let amend = |old: Option<&[u8]>| {
                policy::with_grants(&caller.config.to_string_lossy(), old.unwrap_or_default(), &grants)
                    .map(Some)
            };
            let revision =
                Revision::new(&caller.config, amend).map(|revision| vec![revision.described(edits)]);
            progress.write("Fumehood", revision);
        }
        let program = Program::find(&progress.places.state)?;
        if program.is_copy() && !targets.dry_run {
            daemon::secure_folder(&progress.places.state)?;
            program.install()?;
            progress.tell(format_args!(
                "Clients will start a copy of Fumehood, {}, since this package may be removed. Run `fumehood install` again after an upgrade.",
                program.path.display()
            ));
        }
        for one in &found {
            let (setup, client) = (self.setup(targets, one, &program), one.0);
            let kept =
                Vec::from_iter(setup.folders().iter().flat_map(|folder| usable(folder, &progress.places)));
            let folders = match client {
                _ if !roots.is_empty() => roots.clone(),
                Client::ClaudeDesktop if setup.project.is_none() => {
                    self.desktops_folders(kept, &progress.places, may_ask).await?
                }
                _ => kept,
            };
            let question = format!("Let {client} use Fumehood's tools without asking, all but `apply`?");
            let with_permissions = extras.permissions
                || may_ask && setup.permissions_file().is_some() && terminal::confirm(question).await?;
            if extras.permissions && setup.permissions_file().is_none() {
                remark(format_args!(
                    "--permissions is for Claude Code and Cursor. {client} has its own settings for that"
                ));
            }
            if progress.write(client, setup.install(&folders, with_permissions)).is_some() && !targets.dry_run
            {
                let started =
                    async { install::probe(client, &setup.installed()?, &self.project.folder).await };
                progress.attempt(started.await).inspect(|tools| {
                    progress.tell(format_args!(
                        "  The server starts, with {tools} tools. Restart {client} to use it."
                    ))
                });
                setup.cautions().into_iter().for_each(remark);
            }
        }
        if !targets.dry_run && progress.errors.is_empty() {
            for check in self
                .client
                .doctor(&self.project, watcher())
                .await?
                .iter()
                .filter(|check| check.name == "sandbox" || check.status == CheckStatus::Failed)
            {
                match check.status {
                    CheckStatus::Ok => progress.tell(format_args!("A sandbox {}.", check.detail)),
                    CheckStatus::Warning => complain(&check.detail),
                    CheckStatus::Failed => {
                        progress.attempt::<()>(Err(Error::unavailable(&check.detail)));
                    }
                }
            }
        }
        progress.finish()
    }

    /// It has no open folder. Unless the user says otherwise, it keeps those that it has, or gets this one.
    async fn desktops_folders(
        &self,
        mut usual: Vec<PathBuf>,
        places: &Places,
        may_ask: bool,
    ) -> anyhow::Result<Vec<PathBuf>> {
        if usual.is_empty() {
            usual.extend(usable(&self.project.folder, places));
        }
        let (mut typed, shown) =
            (Vec::new(), Vec::from_iter(usual.iter().map(|folder| folder.to_string_lossy())).join(", "));
        loop {
            let question = match (typed.is_empty(), shown.is_empty()) {
                _ if !may_ask => break,
                (true, false) => format!("A project folder for Claude Desktop [{shown}]:"),
                (true, true) => "A project folder for Claude Desktop:".into(),
                (false, _) => "Another, or Enter to go on:".into(),
            };
            match terminal::ask_exactly(question).await?.trim_matches(['\'', '"']) {
                "" => break,
                folder => typed.extend(usable(folder.as_ref(), places).map_err(remark)),
            }
        }
        let folders = if typed.is_empty() { usual } else { typed };
        match folders.first() {
            Some(first) => {
                remark(format_args!("Claude Desktop's project is {}. --root names others", first.display()))
            }
            None => remark(
                "Claude Desktop has no project, so each folder will need your approval. Name some with --root",
            ),
        }
        Ok(folders)
    }
}

pub(super) fn places() -> Result<Places> {
    let (state, Caller { home, config, .. }) = daemon::surroundings(Door::Cli)?;
    Ok(Places { home: home.canonicalize().unwrap_or(home), state, config })
}

/// Returns the backup. That of a project's file may hold tokens, so it is kept where git does not look.
pub(super) fn write(revision: &Revision, project: &Path, places: &Places) -> Result<Option<PathBuf>> {
    if !revision.path.starts_with(project) || places.objection(project).is_some() {
        return revision.write(None);
    }
    daemon::secure_folder(&places.state).map_err(Error::internal)?;
    revision.write(Some(&StateFolder(places.state.clone()).backups()))
}

pub(super) fn usable(given: &Path, places: &Places) -> Result<PathBuf> {
    let folder = frontends::project_in(&[given.into()])
        .map_err(|_| Error::not_found(format!("{} is not a folder. Check its path", given.display())))?
        .folder;
    match places.objection(&folder) {
        Some(objection) => Err(Error::denied(format!(
            "{} cannot be a project: {objection}. Name a project's own folder",
            folder.display()
        ))),
        None => Ok(folder),
    }
}

/// Those that the user's config does not mention yet.
async fn offer_presets(caller: &Caller, may_ask: bool) -> anyhow::Result<Vec<Allowance>> {
    let config = std::fs::read_to_string(&caller.config).unwrap_or_default();
    let is_new = |(preset, program): &(Preset, &str)| {
        install::on_path(program).next().is_some() && !config.contains(&format!("@{preset}"))
    };
    let offered =
        Vec::from_iter(MANAGERS.into_iter().filter(is_new).map(|(preset, _)| Allowance::Preset(preset)));
    let names = Vec::from_iter(offered.iter().map(Allowance::to_string)).join(",");
    if !offered.is_empty() && !may_ask {
        remark(format_args!(
            "to let sandboxes download from your package registries, add --allow {names}, or run `fumehood init` in a project"
        ));
    }
    let is_taken = !offered.is_empty()
        && may_ask
        && terminal::confirm(format_args!(
            "Let sandboxes download from your own package registries ({names})?"
        ))
        .await?;
    Ok(if is_taken { offered } else { Vec::new() })
}
