//! `--login`: the user logs in once, in a sandbox that has none of a project's files or settings.

use std::path::Path;

use super::start::{client_for, create, has_terminal, run_on_terminal};
use crate::agents::{KeptLogin, Launch, LaunchOptions, LoginChoice, LoginFiles};
use crate::api::{Caller, Code, Create, Destroy, Encoding, Env, Name, ReadFile, WORKDIR};
use crate::daemon::Output;
use crate::frontends::cli::context::Context;
use crate::frontends::cli::exec;
use crate::frontends::cli::terminal::{self, print_note};

/// Of the user's request, only the choice of runtime and of programs holds for this sandbox.
pub async fn log_in(
    caller: &Caller,
    name: &Name,
    kept: &KeptLogin,
    users: &Create,
    env: &Env,
) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let project = crate::frontends::project_in(&[folder.path().into()])?;
    let Create { template, runtime, setup, allow_hosts, .. } = users;
    let has_own_files = template.is_some() || setup.is_some();
    let options = LaunchOptions {
        name,
        args: &[],
        workdir: Path::new(WORKDIR),
        login: LoginChoice::New,
        has_own_files,
    };
    let mut launch = Launch::prepare(caller, &project, kept, &options)?;
    launch.volumes.clear();
    launch.notes = vec![format!(
        "log in to {name}, in a sandbox without your project. If {name} then stays open, quit it"
    )];
    let paths = std::mem::take(&mut launch.login_files);
    kept.forget()?;

    let context =
        &Context { client: client_for(&launch, false)?, project, is_project_named: true, json: false };
    let request = Create {
        template: template.clone(),
        runtime: *runtime,
        setup: setup.clone(),
        allow_hosts: allow_hosts.clone(),
        ..Create::default()
    };
    let (created, run) = create(context, launch, request, env, has_terminal()).await?;
    let id = created.sandbox_id;
    let result = if has_terminal() {
        run_on_terminal(context, &id, run).await?
    } else {
        // Standard output is for the agent's work, which follows.
        let to_stderr = async |(Output::Stdout(bytes) | Output::Stderr(bytes))| Ok(Output::Stderr(bytes));
        exec::stream(context, run, async || terminal::next_input().await, to_stderr).await?.0
    };
    exec::conclude(context, &result)?;
    let mut files = LoginFiles::new();
    for (name, path) in paths {
        let read = ReadFile {
            sandbox_id: id.clone().into(),
            path,
            offset: None,
            user: None,
            limit: None,
            encoding: Some(Encoding::Base64),
        };
        match context.call(read).await {
            Ok(file) => files.extend(file.content.filter(|_| !file.truncated).map(|content| (name, content))),
            Err(error) if error.code == Code::NotFound => {}
            Err(error) => return Err(error.into()),
        }
    }
    context.call(Destroy { sandbox_id: Some(id.into()), ..Destroy::default() }).await?;
    kept.keep(&files)?;
    print_note(format_args!("the login is kept for {name}, in all your projects"));
    Ok(())
}
