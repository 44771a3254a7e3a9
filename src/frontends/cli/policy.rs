//! `fumehood policy`: shows what the config allows, and trusts a project's file.

use std::process::ExitCode;

use super::arguments::PolicyCommand;
use super::context::Context;
use super::{report, terminal};
use crate::api::{Error, Lines, PolicyCheck, PolicyTask, Scope, Setting, Settings, Standing};

#[derive(PartialEq)]
enum Confirmation {
    Ask,
    Skip,
}

pub async fn policy(context: &Context, command: PolicyCommand) -> anyhow::Result<ExitCode> {
    let Context { client, project, .. } = context;
    match command {
        PolicyCommand::Check { url, method, setup } => {
            let ruling =
                client.call(project, PolicyCheck { target: url, method, during_setup: setup }, drop).await?;
            context.show(&ruling, report::ruling(&ruling), &[])?;
            return Ok(u8::from(!ruling.allowed).into());
        }
        PolicyCommand::Show => {
            let settings = client.call(project, PolicyTask::Show, drop).await?;
            context.show(&settings, table(settings.settings.iter()), &[])?;
        }
        PolicyCommand::Trust { revoke: true, .. } => {
            let settings = client.call(project, PolicyTask::Trust(None), drop).await?;
            context.show(&settings, "This project's file is not trusted, and only tightens.", &[])?;
        }
        PolicyCommand::Trust { yes, .. } => {
            trust(context, if yes { Confirmation::Skip } else { Confirmation::Ask }).await?
        }
        PolicyCommand::Schema => {
            terminal::print_json(&serde_json::to_string_pretty(&crate::policy::schema())?)?
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn trust(context: &Context, confirmation: Confirmation) -> anyhow::Result<()> {
    let Settings { settings, project_file } =
        context.client.call(&context.project, PolicyTask::Show, drop).await?;
    let file = project_file.ok_or_else(|| {
        Error::not_found(format!(
            "{} has no .fumehood.toml. Run this in the project, or give --project",
            context.project.folder.display()
        ))
    })?;
    if confirmation == Confirmation::Ask && !file.is_trusted && terminal::is_interactive() {
        let lines = of_project(&settings).map(|Setting { key, value, .. }| format!("  {key} = {value}"));
        let has_env =
            of_project(&settings).any(|setting| ["env", "services"].contains(&setting.key.as_str()));
        let warning = has_env.then_some("The values of `env` are not shown: read them in the file.");
        let question = Lines::from(format!("{} sets:", file.path))
            .and(Lines::from_iter(lines))
            .and(Lines::from_iter(warning))
            .and("Trust it?");
        let is_confirmed = terminal::confirm(question).await?;
        anyhow::ensure!(is_confirmed, "it was not trusted");
    }
    let settings = context.client.call(&context.project, PolicyTask::Trust(Some(file.digest)), drop).await?;
    context.show(
        &settings,
        Lines::paragraphs([
            table(of_project(&settings.settings)),
            format!("{} is trusted until it changes.", file.path).into(),
        ]),
        &[],
    )
}

fn of_project(settings: &[Setting]) -> impl Iterator<Item = &Setting> {
    settings.iter().filter(|setting| setting.scope == Scope::Project)
}

fn table<'a>(settings: impl Iterator<Item = &'a Setting>) -> Lines {
    let mut settings: Vec<_> = settings.collect();
    settings.sort_by_key(|setting| &setting.key);
    let rows = settings.into_iter().map(|Setting { key, value, scope, source, standing }| {
        let from = if matches!(scope, Scope::Default | Scope::Profile) {
            source.clone()
        } else {
            format!("{scope}: {source}")
        };
        let note = if *standing == Standing::Effective { String::new() } else { format!("  ({standing})") };
        [key.clone(), from, format!("{value}{note}")]
    });
    report::table(["KEY", "FROM", "VALUE"], rows).unwrap_or_default()
}
