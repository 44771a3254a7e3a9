//! `fumehood policy`.

use std::process::ExitCode;

use super::arguments::PolicyCommand;
use super::{Shell, report, terminal};
use crate::api::{Error, Lines, PolicyTask, Question, Scope, Setting, Settings, Standing};

impl Shell {
    pub(super) async fn policy(&self, command: PolicyCommand) -> anyhow::Result<ExitCode> {
        let Self { client, project, .. } = self;
        match command {
            PolicyCommand::Check { url, method, setup } => {
                let ruling =
                    client.check(project, Question { target: url, method, during_setup: setup }).await?;
                self.show(&ruling, report::ruling(&ruling), &[])?;
                return Ok(u8::from(!ruling.allowed).into());
            }
            PolicyCommand::Show => {
                let settings = client.policy(project, PolicyTask::Show).await?;
                self.show(&settings, table(settings.settings.iter()), &[])?;
            }
            PolicyCommand::Trust { revoke: true, .. } => {
                let settings = client.policy(project, PolicyTask::Trust(None)).await?;
                self.show(&settings, "This project's file is not trusted, and only tightens.", &[])?;
            }
            PolicyCommand::Trust { yes, .. } => self.trust(yes).await?,
            PolicyCommand::Schema => {
                terminal::say_json(&serde_json::to_string_pretty(&crate::policy::schema())?)?
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn trust(&self, is_sure: bool) -> anyhow::Result<()> {
        let Settings { settings, project_file } = self.client.policy(&self.project, PolicyTask::Show).await?;
        let file = project_file.ok_or_else(|| {
            Error::not_found(format!(
                "{} has no .fumehood.toml. Run this in the project, or give --project",
                self.project.folder.display()
            ))
        })?;
        if !is_sure && !file.is_trusted && terminal::is_attended() {
            let lines = of_project(&settings).map(|Setting { key, value, .. }| format!("  {key} = {value}"));
            let has_env =
                of_project(&settings).any(|setting| ["env", "services"].contains(&setting.key.as_str()));
            let caution = has_env.then_some("The values of `env` are not shown: read them in the file.");
            let question = Lines::from(format!("{} sets:", file.path))
                .and(Lines::from_iter(lines))
                .and(Lines::from_iter(caution))
                .and("Trust it?");
            let is_confirmed = terminal::confirm(question).await?;
            anyhow::ensure!(is_confirmed, "it was not trusted");
        }
        let settings = self.client.policy(&self.project, PolicyTask::Trust(Some(file.digest))).await?;
        self.show(
            &settings,
            Lines::paragraphs([
                table(of_project(&settings.settings)),
                format!("{} is trusted until it changes.", file.path).into(),
            ]),
            &[],
        )
    }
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
