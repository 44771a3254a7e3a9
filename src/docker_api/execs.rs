//! Further programs in a running container.

use std::sync::{Arc, Mutex};

use bollard::models::{ExecConfig, ExecStartConfig};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::container::{self, Container};
use super::engine::{Engine, Execution};
use super::http_io::{self, Call, Reply, no_such};
use super::streams::{self, Form, InputEnd};
use super::{life, mounts, settings};
use crate::api::{self, Error, Result};
use crate::sandbox::{NEVER_STARTED, Written};
use crate::util::lock;

/// The most that are remembered. The oldest that does not run goes first.
const MAX_EXECS: usize = 128;

pub async fn create(engine: &Engine, container: &Arc<Container>, mut call: Call) -> Result<Reply> {
    let mut config: ExecConfig = call.json().await?;
    container.check_running()?;
    if config.privileged == Some(true) {
        return Err(Error::denied(
            "a sandbox's container gets no privilege. Leave that out, or use the template `docker`",
        ));
    } else if config.cmd.get_or_insert_default().is_empty() {
        return Err(Error::invalid("no exec command specified"));
    }
    let (input, unstarted) = container::new_input();
    let (id, container) = (api::random_secret()?, Arc::downgrade(container));
    let execs = &mut lock(&engine.state).execs;
    if execs.len() >= MAX_EXECS {
        let oldest = execs.iter().position(|exec| !is_running(exec));
        execs.remove(
            oldest
                .ok_or_else(|| Error::limit(format!("{MAX_EXECS} execs are running, which is the most")))?,
        );
    }
    let reply = http_io::created(&json!({"Id": id}));
    execs.push_back(Arc::new(Execution {
        id,
        container,
        config,
        input,
        unstarted: Mutex::new(unstarted),
        exit_code: watch::Sender::default(),
    }));
    Ok(reply)
}

pub fn find(engine: &Engine, id: &str) -> Result<Arc<Execution>> {
    lock(&engine.state)
        .execs
        .iter()
        .find(|exec| exec.id == id)
        .cloned()
        .ok_or_else(|| no_such("exec instance", id))
}

fn is_running(exec: &Execution) -> bool {
    lock(&exec.unstarted).is_none() && exec.exit_code.borrow().is_none()
}

pub fn describe(exec: &Execution) -> Value {
    let container = exec.container.upgrade().map(|container| container.id.clone());
    json!({"ID": exec.id, "ContainerID": container, "Running": is_running(exec), "ExitCode": *exec.exit_code.borrow(), "Pid": 0})
}

/// Where the sidecar's user stands in for the one that its server would become, it does so for any other but root.
fn user_of(container: &Container, named: Option<&str>) -> Option<String> {
    match named.filter(|user| !user.is_empty()) {
        Some(user)
            if container.default_user.is_none() || matches!(user.split(':').next(), Some("0" | "root")) =>
        {
            Some(user.into())
        }
        Some(_) => None,
        None => container.default_user.clone(),
    }
}

pub async fn start(engine: &Arc<Engine>, exec: Arc<Execution>, mut call: Call) -> Result<Reply> {
    let ExecStartConfig { detach, console_size, .. } = call.json().await?;
    let container = exec.container.upgrade().ok_or_else(|| no_such("exec instance", &exec.id))?;
    container.check_running()?;
    let config = &exec.config;
    let [has_tty, has_input, stdout, stderr] =
        [config.tty, config.attach_stdin, config.attach_stdout, config.attach_stderr]
            .map(|flag| flag == Some(true));
    let stdio =
        container::stdio(has_tty, has_input, console_size.as_deref().or(config.console_size.as_deref()));
    let (env, user) =
        (settings::variables(config.env.as_deref())?, user_of(&container, config.user.as_deref()));
    let mut command = container.command(config.cmd.clone().unwrap_or_default(), &env, stdio, user);
    if let Some(folder) = config.working_dir.as_deref().filter(|folder| !folder.is_empty()) {
        command.cwd = mounts::absolute(folder)?.to_string();
    }
    let input =
        lock(&exec.unstarted).take().ok_or_else(|| Error::conflict("this exec has been started already"))?;
    let input_end = has_input.then(|| InputEnd { sender: exec.input.clone(), is_once: true });
    let (output, written) = mpsc::channel(4);
    let started = life::start_program(engine, &container, command).await;
    engine.spawn(async move {
        // The output stays open until the exit code is known, because a client asks for that next.
        let exit_code = match started {
            Ok(program) => program.run(input, output.clone()).await,
            Err(error) => {
                output
                    .send(Written { is_stderr: !has_tty, bytes: format!("{}\n", error.message).into() })
                    .await
                    .ok();
                NEVER_STARTED
            }
        };
        exec.exit_code.send_replace(Some(exit_code));
    });
    if detach == Some(true) {
        return Ok(http_io::status(StatusCode::OK));
    }
    Ok(streams::join(engine, call, Form { has_tty, stdout, stderr }, written, input_end))
}
