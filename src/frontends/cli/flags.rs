//! The flags that several commands share, and the requests that they stand for.

use std::collections::BTreeMap;

use clap::Args;

use crate::api::{
    Allowance, CommandLine, Cpus, Create, DiskMb, Env, Error, Exec, GuestPath, HostPath, MAX_SECONDS,
    MemoryMb, Name, Pids, Reference, Result, RuntimeChoice, Seconds, WorkspaceMode, shell_word,
};

#[derive(Args)]
pub struct SandboxFlags {
    /// Copy this folder to /workspace
    #[arg(long, value_name = "DIR", conflicts_with = "from_snapshot")]
    workspace: Option<HostPath>,
    /// copy, read_only, or mount, which is the folder itself [default: copy]
    #[arg(long, value_name = "MODE")]
    workspace_mode: Option<WorkspaceMode>,
    /// Start from this snapshot's files
    #[arg(long, value_name = "SNAPSHOT")]
    from_snapshot: Option<Reference>,
    /// A name for the sandbox
    #[arg(long)]
    name: Option<Name>,
    /// What the sandbox has in it: a template or an image [default: host, or base where that cannot run]
    #[arg(long)]
    template: Option<Reference>,
    /// What isolates it: embedded, docker, docker-runc, firecracker or kubernetes [default: auto]
    #[arg(long)]
    runtime: Option<RuntimeChoice>,
    /// Run this first, and cache its files; may be repeated
    #[arg(long, value_name = "COMMAND")]
    setup: Option<Vec<CommandLine>>,
    /// Start the services of this compose file beside it
    #[arg(long, value_name = "FILE")]
    compose: Option<GuestPath>,
    /// Give it a cache that the project's sandboxes pass on; may be repeated
    #[arg(long, value_name = "NAME=DIR", value_parser = volume)]
    volume: Vec<(Name, GuestPath)>,
    /// Narrow the network to these of the allowed hosts; '' closes it
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', value_parser = |text: &str| Allowance::try_from(text.to_owned()))]
    allow_hosts: Option<Vec<Allowance>>,
    /// Most CPUs
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// Most memory
    #[arg(long, value_name = "MB")]
    memory_mb: Option<MemoryMb>,
    /// Most disk space
    #[arg(long, value_name = "MB")]
    disk_mb: Option<DiskMb>,
    /// Most processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<Pids>,
    /// End the sandbox after this long idle
    #[arg(long, value_name = "SECONDS")]
    ttl_seconds: Option<Seconds>,
}

#[derive(Args)]
pub struct EnvFlags {
    /// Set a variable; may be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = assignment)]
    env: Vec<(String, String)>,
}

#[derive(Args)]
pub struct CommandFlags {
    #[command(flatten)]
    env: EnvFlags,
    /// Where the command starts [default: /workspace]
    #[arg(long, value_name = "DIR")]
    cwd: Option<GuestPath>,
    /// Kill the command after this long [default: a week]
    #[arg(long, value_name = "SECONDS")]
    timeout_seconds: Option<Seconds>,
    /// Give the command a terminal, for a REPL or an editor
    #[arg(long, short, conflicts_with = "json")]
    tty: bool,
    /// Run it as this user, such as root
    #[arg(long, short)]
    user: Option<crate::api::UserName>,
    /// A program and its arguments, or one shell line
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<String>,
}

fn assignment(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

/// Parses `NAME=VALUE`, or takes the value of a bare `NAME` from this process's environment.
pub fn secret(text: &str) -> std::result::Result<(String, crate::api::Secret), &'static str> {
    let inherited = |_| std::env::var(text).map(|value| (text.into(), value));
    let (name, value) = assignment(text)
        .or_else(inherited)
        .map_err(|_| "your shell does not export it; write it as NAME=VALUE")?;
    Ok((name, crate::api::Secret::new(value)))
}

fn volume(text: &str) -> std::result::Result<(Name, GuestPath), String> {
    let (name, folder) = text.split_once('=').ok_or("write it as NAME=DIR")?;
    Ok((name.parse()?, folder.parse()?))
}

impl EnvFlags {
    pub fn parsed(self) -> Result<Env> {
        BTreeMap::from_iter(self.env).try_into().map_err(Error::invalid)
    }
}

impl SandboxFlags {
    pub fn request(self, env: Option<Env>) -> Create {
        let Self {
            workspace,
            workspace_mode,
            from_snapshot,
            name,
            template,
            runtime,
            setup,
            compose,
            volume,
            allow_hosts,
            cpus,
            memory_mb,
            disk_mb,
            pids,
            ttl_seconds,
        } = self;
        Create {
            workspace,
            workspace_mode,
            from_snapshot,
            name,
            template,
            runtime,
            setup,
            compose,
            volumes: (!volume.is_empty()).then(|| volume.into_iter().collect()),
            persistent: None,
            allow_hosts,
            env,
            cpus,
            memory_mb,
            disk_mb,
            pids,
            ttl_seconds,
        }
    }
}

impl CommandFlags {
    pub fn request(self, sandbox_id: Reference) -> Result<Exec> {
        let line = match &self.words[..] {
            [line] => line.clone(),
            words => words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" "),
        };
        let command = line.try_into().map_err(|cause| Error::invalid(format!("the command: {cause}")))?;
        Ok(Exec {
            cwd: self.cwd,
            env: Some(self.env.parsed()?),
            timeout_seconds: Some(self.timeout_seconds.unwrap_or(Seconds::of::<MAX_SECONDS>())),
            tty: self.tty.then_some(true),
            user: self.user,
            ..Exec::new(sandbox_id, command)
        })
    }

    /// Returns the flags that start an interactive shell.
    pub fn shell() -> Self {
        let words = vec!["command -v bash >/dev/null && exec bash; exec sh".into()];
        Self {
            env: EnvFlags { env: Vec::new() },
            cwd: None,
            timeout_seconds: None,
            tty: true,
            user: None,
            words,
        }
    }
}
