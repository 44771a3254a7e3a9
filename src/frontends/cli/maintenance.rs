//! The subcommands that look after the installation as a whole: `template`, `gc`, `doctor` and `shutdown`.

use std::process::ExitCode;

use super::arguments::TemplateCommand;
use super::context::Context;
use super::progress::reporter;
use super::report;
use crate::api::{CheckStatus, Collect, Doctor, Lines, Name};

pub async fn template(context: &Context, command: TemplateCommand) -> anyhow::Result<()> {
    let Context { client, project, .. } = context;
    let is_removal = matches!(command, TemplateCommand::Rm { .. });
    let mut templates = Vec::new();
    for task in command.tasks()? {
        templates = context.with_prompts(|watch| client.call(project, task, watch)).await?;
    }
    let removed = templates.first().filter(|_| is_removal).map(|template| template.name.clone());
    context.show(&templates, removed.map_or_else(|| report::templates(&templates), Lines::from), &[])
}

pub async fn gc(context: &Context, older_than: Option<u32>, volume: Vec<Name>) -> anyhow::Result<()> {
    let Context { client, project, .. } = context;
    let collected = client.call(project, Collect { days: older_than, volumes: volume }, drop).await?;
    context.show(&collected, report::collected(&collected), &[])
}

pub async fn doctor(context: &Context) -> anyhow::Result<ExitCode> {
    let Context { client, project, .. } = context;
    let checks = client.call(project, Doctor, reporter()).await?;
    context.show(&checks, report::checks(&checks), &[])?;
    Ok(u8::from(checks.iter().any(|check| check.status == CheckStatus::Failed)).into())
}

pub async fn shutdown(context: &Context) -> anyhow::Result<()> {
    let stopped = context.client.shut_down().await?;
    let text = if stopped { "The daemon has stopped." } else { "No daemon was running." };
    context.show(&serde_json::json!({"stopped": stopped}), text, &[])
}
