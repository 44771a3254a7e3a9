//! `fumehood init`: proposes a project's config file, writes it, and offers to trust it.

use clap::Args;
use serde_json::json;

use super::context::Context;
use super::terminal::{self, print, print_note};
use super::user_files;
use crate::api::{self, Create, CreateForCheck, Destroy, Error, Exec, Lines, PolicyTask, Preset};
use crate::install::FileEdit;
use crate::install::project::{self, Component};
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

pub async fn init(context: &Context, Options { yes, dry_run, force }: Options) -> anyhow::Result<()> {
    let places = user_files::places()?;
    user_files::check_project_folder(&context.project.folder, &places)?;
    let path = context.project.folder.join(PROJECT_FILE);
    let components = project::components(&context.project.folder);
    if path.is_symlink() || path.exists() && !(force || dry_run) {
        let remedy = "`fumehood policy trust` trusts it, --dry-run shows what would be proposed, and --force replaces a file";
        return Err(
            Error::conflict(format!("{} exists, and was left as it is. {remedy}", path.display())).into()
        );
    }
    let text = propose(context, &components).await;
    if !context.json {
        print(Lines::trusted(text.trim_end()))?;
    }
    let mut is_trusted = false;
    if !dry_run {
        let backup = user_files::write(
            &FileEdit::new(&path, |_| Ok(Some(text.clone())))?,
            &context.project.folder,
            &places,
        )?;
        if let Some(backup) = backup {
            print_note(format_args!("the old file is kept as {}", backup.display()));
        }
        let question = Lines::from("")
            .and(format!("This is now {}. Trust it, so that it takes effect?", path.display()));
        is_trusted = yes || terminal::is_interactive() && terminal::confirm(question).await?;
        if is_trusted {
            context
                .client
                .call(&context.project, PolicyTask::Trust(Some(api::Digest::of(text.as_bytes()))), drop)
                .await?;
        }
        let rest = if is_trusted {
            "and is trusted"
        } else {
            "and takes effect once you run `fumehood policy trust`"
        };
        print_note(format_args!("{} was written, {rest}", path.display()));
    }
    if context.json {
        context.show(&json!({"path": path.to_string_lossy(), "content": text, "written": !dry_run, "trusted": is_trusted}), "", &[])?;
    }
    Ok(())
}

/// Returns the text of the proposed file. It names a template only if a sandbox lacks one of the user's own toolchains.
async fn propose(context: &Context, components: &[Component]) -> String {
    let on_host = check_tools(context, components).await.unwrap_or_default();
    let missing = components
        .iter()
        .enumerate()
        .find(|(index, component)| component.template.is_some() && on_host.get(*index) != Some(&true));
    let template = missing.and_then(|(_, component)| component.template);
    let (supported, unsupported): (Vec<_>, Vec<_>) = components.iter().partition(|component| {
        template.is_none() || component.template.is_none() || component.template == template
    });
    for name in unsupported.iter().filter_map(|component| component.template) {
        print_note(format_args!(
            "the template has no {name}, so that is not set up. Install the missing tools here, or make a template with all of them"
        ));
    }
    if components.iter().any(|component| component.preset == Preset::Pip)
        && !components.iter().any(|component| component.preset == Preset::Pip && !component.setup.is_empty())
    {
        print_note(
            "no list of this project's Python packages was found. If it has any, add the command that installs them to `setup`",
        );
    }
    if let Some(wrapper) = project::jvm_wrapper(&context.project.folder) {
        print_note(format_args!(
            "./{wrapper} gets no set-up, since no preset stands for its repositories. For downloads, add their hosts to network.allow"
        ));
    } else if components.is_empty() {
        print_note("no manifest of Node, Python, Rust, Go or conda was found here");
    }
    let presets = Vec::from_iter(
        components.iter().map(|component| component.preset).chain(template.map(|_| Preset::Apt)),
    );
    project::proposal(&supported, &presets, template)
}

/// Returns whether each component's tools work in the `host` template.
async fn check_tools(context: &Context, components: &[Component]) -> api::Result<Vec<bool>> {
    let Context { client, project, .. } = context;
    let created = client
        .call(project, CreateForCheck(api::parse::<Create>(json!({"template": "host"}))?), drop)
        .await?;
    let checks: String = components
        .iter()
        .map(|component| format!("({}) >/dev/null 2>&1; echo $?\n", component.check))
        .collect();
    let exec: Exec = api::parse(
        json!({"sandbox_id": created.sandbox_id, "command": checks + "true", "timeout_seconds": 30}),
    )?;
    let result = client.call(project, exec, drop).await;
    client
        .call(project, Destroy { sandbox_id: Some(created.sandbox_id.into()), ..Destroy::default() }, drop)
        .await?;
    Ok(result?.stdout.lines().map(|code| code == "0").collect())
}
