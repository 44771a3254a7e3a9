//! Building a Dockerfile, by the user's own `docker` command: only that knows BuildKit, `.dockerignore` and
//! their logins as they expect. A build's steps run outside any sandbox, with the engine's network.

use std::io;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::Engine;
use crate::api::{Caller, Error, Progress, Result};
use crate::gate::{Build, Permit};

const MAX_LINE: u64 = 4096;

impl Engine {
    /// Returns a tag for the new image, which is the caller's to remove. Dropping the future ends the build.
    pub async fn build(
        &self,
        caller: &Caller,
        permit: Permit<Build>,
        output: &mpsc::Sender<Progress>,
    ) -> Result<String> {
        let Build { context, dockerfile, options, .. } = permit.into_inner();
        let tag = format!("fumehood.invalid/build:{:x}", getrandom::u64().map_err(Error::internal)?);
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
                let _ = output.send(Progress::Line(String::from_utf8_lossy(&line).trim_end().into())).await;
                line.clear();
            }
            child.wait().await
        };
        let status = run.await.map_err(|error: io::Error| {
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

    /// The command, pointed at this very engine.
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
