//! `fumehood serve` and `fumehood console`: starts the HTTP server, and tells the user where it is.

use std::path::PathBuf;

use super::terminal::{self, print, print_note};
use crate::api::Lines;
use crate::frontends::http::{self, Folders};
use crate::frontends::{named_folders, project_in};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
}

pub async fn serve(
    options: http::Options,
    project: Option<PathBuf>,
    roots: Vec<PathBuf>,
    format: Format,
) -> anyhow::Result<()> {
    let folders = Folders {
        is_named: project.is_some() || !roots.is_empty(),
        paths: named_folders(project.or(Some(".".into())), roots),
    };
    http::serve(options, folders, |listening| announce(&listening, format)).await
}

pub async fn console(
    options: http::console::Options,
    project: Option<PathBuf>,
    format: Format,
) -> anyhow::Result<()> {
    let print_link = |link: &str| {
        if format == Format::Json {
            return Ok(terminal::print_json(&serde_json::json!({"url": link}).to_string())?);
        }
        print_note(
            "this link logs in once. The console ends at Ctrl-C, or five minutes after its page has closed",
        );
        Ok(print(link)?)
    };
    http::console::open(options, project_in(project.as_slice())?, print_link).await
}

fn announce(listening: &http::Listening, format: Format) -> anyhow::Result<()> {
    let http::Listening { url, project, token_file, token } = listening;
    if format == Format::Json || token.is_some() {
        return Ok(terminal::print_json(&serde_json::to_string(listening)?)?);
    }
    let token = token_file.as_ref().map_or("FUMEHOOD_TOKEN".into(), |file| file.display().to_string());
    let reach = project
        .as_ref()
        .map_or("can name no folder".into(), |project| format!("is for the project {}", project.display()));
    Ok(print(Lines::from_iter([
        format!("Listening on {url}/mcp, and for older clients on {url}/sse"),
        format!("The REST API is at {url}/v1, and the console at {url}/"),
        format!("The server's own token is in {token}, and {reach}"),
    ]))?)
}
