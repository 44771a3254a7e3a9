//! Starting the daemon so that it owes nothing to the client: not its process tree, session, working
//! folder, descriptors, environment, signal settings or soft limits.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit};
use tokio::io::AsyncReadExt;

use crate::api::{Error, Result};

/// The hidden subcommand that runs the daemon.
pub const COMMAND: &str = "daemon";
pub const LOG: &str = "daemon.log";
const MAX_LOG: u64 = 4 << 20;
/// macOS refuses more than its `OPEN_MAX`.
const MAX_DESCRIPTORS: u64 = if cfg!(target_os = "macos") { 10240 } else { 65536 };
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

fn this_program(state: &Path) -> io::Result<Command> {
    let mut command = crate::util::program::this_program()?;
    command.arg(COMMAND).arg(state).stdin(Stdio::null());
    Ok(command)
}

/// Starts a daemon, and returns once it listens, or has found that another has the job.
///
/// The daemon closes its stdout at that point. Anything that it writes there first is why it failed.
pub async fn start(state: &Path) -> Result<()> {
    let attempt = async {
        super::socket::secure_folder(state)?;
        let log = File::options().append(true).create(true).open(state.join(LOG))?;
        if log.metadata()?.len() > MAX_LOG {
            log.set_len(0)?;
        }
        let mut command = tokio::process::Command::from(this_program(state)?);
        command
            .arg("--detach")
            .env_clear()
            .env("PATH", SYSTEM_PATH)
            .current_dir("/")
            .stdout(Stdio::piped())
            .stderr(log);
        let mut launcher = command.spawn()?;
        let mut complaint = String::new();
        launcher.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?.read_to_string(&mut complaint).await?;
        launcher.wait().await?;
        if complaint.is_empty() { Ok(()) } else { Err(io::Error::other(complaint.trim_end().to_owned())) }
    };
    attempt.await.map_err(|error| {
        Error::unavailable(format!(
            "cannot start in the state folder {}: {error}. Mend that, or set FUMEHOOD_HOME",
            state.display()
        ))
    })
}

/// The step between the client and the daemon. Once it has exited, the daemon is nobody's child.
pub fn detach(state: &Path) -> io::Result<()> {
    rustix::process::setsid()?;
    // Commands descend from the daemon only on Linux.
    #[cfg(target_os = "linux")]
    {
        // A kernel too old for this is too old for sandboxes, and the daemon must start to say so.
        let _ = crate::sys::close_inherited_on_exec();
        crate::sys::reset_signals();
    }
    raise_limits();
    this_program(state)?.spawn().map(drop)
}

/// The first client's `ulimit` must not bind the sandboxes of all the rest. And the usual 1024
/// descriptors would run out long before the limit on sandboxes.
pub fn raise_limits() {
    for resource in
        [Resource::Cpu, Resource::As, Resource::Data, Resource::Fsize, Resource::Nproc, Resource::Nofile]
    {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let current = if resource == Resource::Nofile {
            Some(maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS))
        } else {
            maximum
        };
        let _ = rustix::process::setrlimit(resource, Rlimit { current, maximum });
    }
}
