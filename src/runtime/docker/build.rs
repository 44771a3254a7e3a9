//! Builds a Dockerfile with the user's own `docker` command, since only that command handles BuildKit, `.dockerignore`
//! and logins as the user expects. A build's steps run outside any sandbox, with the engine's network.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::Engine;
use crate::api::{Caller, Error, Progress, Result};
use crate::gate::{Build, Permit};

const MAX_LINE: u64 = 4096;
const BUILD_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

impl Engine {
    /// Builds the image and returns its tag, which the caller must remove. Dropping the future ends the build.
    pub async fn build(
        &self,
        caller: &Caller,
        permit: Permit<Build>,
        output: &mpsc::Sender<Progress>,
    ) -> Result<String> {
        let Build { context, dockerfile, options, .. } = permit.into_inner();
        let tag = format!("fumehood.invalid/build:{:x}", getrandom::u64().map_err(Error::internal)?);
        // `util::program` cannot stream standard output and standard error as one, in the order they were written.
        let run = async {
            let (lines, both) = io::pipe()?;
            let mut command = self.command(caller);
            command
                .args(["build", "--force-rm", "--tag", &tag, "--file"])
                .arg(&dockerfile)
                .args(options)
                .arg(context);
            let mut child = command
                .stdin(Stdio::null())
                .stdout(both.try_clone()?)
                .stderr(both)
                .kill_on_drop(true)
                .spawn()?;
            drop(command);
            let mut lines = BufReader::new(tokio::net::unix::pipe::Receiver::from_owned_fd(lines.into())?);
            let mut line = Vec::new();
            while (&mut lines).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0 {
                // The build goes on even if nobody reads its output.
                let _ = output.send(Progress::Line(String::from_utf8_lossy(&line).trim_end().into())).await;
                line.clear();
            }
            child.wait().await
        };
        let outcome = tokio::time::timeout(BUILD_TIMEOUT, run).await.map_err(|_| {
            Error::unavailable(format!(
                "the build of {} did not finish within {}. Its output says where it stopped",
                dockerfile.display(),
                humantime::format_duration(BUILD_TIMEOUT)
            ))
        })?;
        let status = outcome.map_err(|error: io::Error| {
            Error::unavailable(format!(
                "a build needs the `docker` command, which cannot be run: {error}. Put it on PATH"
            ))
        })?;
        status.success().then_some(tag).ok_or_else(|| {
            Error::invalid(format!(
                "the build of {} failed ({status}). Its output says why",
                dockerfile.display()
            ))
        })
    }

    /// Returns the `docker` or `podman` command, pointed at this engine.
    fn command(&self, caller: &Caller) -> Command {
        let path = caller.variable("PATH").unwrap_or_default();
        let has_docker = std::env::split_paths(path).any(|folder| folder.join("docker").is_file());
        let mut command = Command::new(if self.is_podman() && !has_docker { "podman" } else { "docker" });
        command.envs(&caller.variables).env("HOME", &caller.home).env_remove("DOCKER_CONTEXT");
        command.env("DOCKER_HOST", &self.endpoint.address).env("CONTAINER_HOST", &self.endpoint.address);
        if let Some(folder) = &self.endpoint.certificates {
            command.env("DOCKER_TLS_VERIFY", "1").env("DOCKER_CERT_PATH", folder);
        }
        command
    }
}
