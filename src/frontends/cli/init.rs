//! `fumehood init`.

use clap::Args;
use serde_json::json;

use super::terminal::{self, remark, say};
use super::{Shell, install};
use crate::api::{self, Create, Destroy, Error, Exec, Lines, PolicyTask, Preset};
use crate::install::Revision;
use crate::install::project::{self, Part};
use crate::policy::PROJECT_FILE;

#[derive(Args)]
pub struct Options {
    /// Trust the file that is written, without a question
    #[arg(long, short)]
    yes: bool,
    /// Show the proposal, and write nothing
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Replace the file if there is one
    #[arg(long)]
    force: bool,
}

impl Shell {
    pub(super) async fn init(&self, Options { yes, dry_run, force }: Options) -> anyhow::Result<()> {
        let places = install::places()?;
        install::usable(&self.project.folder, &places)?;
        let (path, parts) = (self.project.folder.join(PROJECT_FILE), project::parts(&self.project.folder));
        if path.is_symlink() || path.exists() && !(force || dry_run) {
            let remedy = "`fumehood policy trust` trusts it, --dry-run shows what would be proposed, and --force replaces a file";
            return Err(Error::conflict(format!(
                "{} exists, and was left as it is. {remedy}",
                path.display()
            ))
            .into());
        }
        let text = self.propose(&parts).await;
        if !self.json {
            say(Lines::trusted(text.trim_end()))?;
        }
        let mut is_trusted = false;
        if !dry_run {
            let backup = install::write(
                &Revision::new(&path, |_| Ok(Some(text.clone())))?,
                &self.project.folder,
                &places,
            )?;
            backup.inspect(|backup| remark(format_args!("the old file is kept as {}", backup.display())));
            let question = Lines::from("")
                .and(format!("This is now {}. Trust it, so that it takes effect?", path.display()));
            is_trusted = yes || terminal::is_attended() && terminal::confirm(question).await?;
            if is_trusted {
                self.client
                    .policy(&self.project, PolicyTask::Trust(Some(api::Digest::of(text.as_bytes()))))
                    .await?;
            }
            let rest = if is_trusted {
                "and is trusted"
            } else {
                "and takes effect once you run `fumehood policy trust`"
            };
            remark(format_args!("{} was written, {rest}", path.display()));
        }
        if self.json {
            self.show(&json!({"path": path.to_string_lossy(), "content": text, "written": !dry_run, "trusted": is_trusted}), "", &[])?;
        }
        Ok(())
    }

    /// The user's own toolchains are best, as long as a sandbox has them all.
    async fn propose(&self, parts: &[Part]) -> String {
        let on_host = self.try_tools(parts).await.unwrap_or_default();
        let lacking = parts
            .iter()
            .enumerate()
            .find(|(place, part)| part.template.is_some() && on_host.get(*place) != Some(&true));
        let template = lacking.and_then(|(_, part)| part.template);
        let (served, unserved): (Vec<_>, Vec<_>) = parts
            .iter()
            .partition(|part| template.is_none() || part.template.is_none() || part.template == template);
        for name in unserved.iter().filter_map(|part| part.template) {
            remark(format_args!(
                "the template has no {name}, so that is not set up. Install the missing tools here, or make a template with all of them"
            ));
        }
        if parts.iter().any(|part| part.preset == Preset::Pip)
            && !parts.iter().any(|part| part.preset == Preset::Pip && !part.setup.is_empty())
        {
            remark(
                "no list of this project's Python packages was found. If it has any, add the command that installs them to `setup`",
            );
        }
        if let Some(wrapper) = project::jvm_wrapper(&self.project.folder) {
            remark(format_args!(
                "./{wrapper} gets no set-up, since no preset stands for its repositories. For downloads, add their hosts to network.allow"
            ));
        } else if parts.is_empty() {
            remark("no manifest of Node, Python, Rust, Go or conda was found here");
        }
        let presets =
            Vec::from_iter(parts.iter().map(|part| part.preset).chain(template.map(|_| Preset::Apt)));
        project::proposal(&served, &presets, template)
    }

    /// Whether each part's tools work in the `host` template.
    async fn try_tools(&self, parts: &[Part]) -> api::Result<Vec<bool>> {
        let (client, project) = (&self.client, &self.project);
        let created = client.trial(project, api::parse::<Create>(json!({"template": "host"}))?).await?;
        let checks: String =
            parts.iter().map(|part| format!("({}) >/dev/null 2>&1; echo $?\n", part.check)).collect();
        let exec: Exec = api::parse(
            json!({"sandbox_id": created.sandbox_id, "command": checks + "true", "timeout_seconds": 30}),
        )?;
        let result = client.call(project, exec, drop).await;
        client
            .call(
                project,
                Destroy { sandbox_id: Some(created.sandbox_id.into()), ..Destroy::default() },
                drop,
            )
            .await?;
        Ok(result?.stdout.lines().map(|code| code == "0").collect())
    }
}
