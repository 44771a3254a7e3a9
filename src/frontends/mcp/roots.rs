//! Which project a client is in: `--project`, else the client's roots, else the working folder.
#![expect(
    deprecated,
    reason = "the 2026 revision deprecates roots, but clients still say where they are with them"
)]

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{InputRequest, InputRequiredResult, InputResponses, ListRootsRequest, ListRootsResult};
use rmcp::service::RequestContext;
use tokio::sync::Mutex;

use crate::api::Project;
use crate::install::wsl;

const QUESTION: &str = "roots";
/// Some clients declare roots and then never answer.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Roots {
    fallback: Project,
    /// The user named the project, so the client is not asked.
    fixed: bool,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    project: Option<Project>,
    is_current: bool,
}

pub enum Answer {
    Project(Project),
    AskClient(InputRequiredResult),
}

impl Roots {
    pub fn new(fallback: Project, fixed: bool) -> Self {
        Self { fallback, fixed, known: Mutex::default() }
    }

    pub async fn forget(&self) {
        self.known.lock().await.is_current = false;
    }

    /// For a request that cannot be answered with a question.
    pub async fn unasked(&self, context: &RequestContext<RoleServer>) -> Project {
        match self.project(None, context).await {
            Answer::Project(project) => project,
            Answer::AskClient(_) => self.fallback.clone(),
        }
    }

    pub async fn project(
        &self,
        responses: Option<InputResponses>,
        context: &RequestContext<RoleServer>,
    ) -> Answer {
        if self.fixed || context.client_capabilities().is_none_or(|capabilities| capabilities.roots.is_none())
        {
            return Answer::Project(self.fallback.clone());
        }
        let mut known = self.known.lock().await;
        if !known.is_current {
            let listed = match responses {
                Some(mut responses) => {
                    responses.remove(QUESTION).and_then(|roots| serde_json::from_value(roots).ok())
                }
                None if super::is_stateless(context) => {
                    let question =
                        [(QUESTION.to_owned(), InputRequest::ListRoots(ListRootsRequest::default()))];
                    return Answer::AskClient(InputRequiredResult::from_input_requests(question.into()));
                }
                None => {
                    tokio::time::timeout(PATIENCE, context.peer.list_roots()).await.ok().and_then(Result::ok)
                }
            };
            // Without an answer the project stays as it was, and so do the client's sandboxes.
            if let Some(listed) = listed {
                known.project = project_of(&listed, known.project.as_ref());
            }
            known.is_current = true;
        }
        Answer::Project(known.project.as_ref().unwrap_or(&self.fallback).clone())
    }
}

/// The first root is the project. When roots change it stays so while it is among them, since the
/// client's sandboxes belong to it.
fn project_of(listed: &ListRootsResult, before: Option<&Project>) -> Option<Project> {
    let folders =
        listed.roots.iter().filter_map(|root| wsl::linux_path(&path_of(&root.uri)?).canonicalize().ok());
    let mut other_roots: Vec<_> = folders.filter(|folder| folder.is_dir()).collect();
    let main = other_roots
        .iter()
        .position(|folder| before.is_some_and(|before| before.folder == *folder))
        .unwrap_or(0);
    (!other_roots.is_empty()).then(|| Project { folder: other_roots.remove(main), other_roots })
}

/// Some clients send a bare path where the URI should be.
fn path_of(uri: &str) -> Option<PathBuf> {
    let path = match uri.strip_prefix("file://") {
        Some(rest) => percent_encoding::percent_decode_str(rest.trim_start_matches("localhost")).collect(),
        None => uri.as_bytes().to_vec(),
    };
    path.starts_with(b"/").then(|| OsString::from_vec(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_folders_are_roots() {
        assert_eq!(path_of("file:///a%20b/%C3%A9"), Some("/a b/é".into()));
        assert_eq!(path_of("file://localhost/a"), Some("/a".into()));
        assert_eq!(path_of("/a%20b"), Some("/a%20b".into()));
        assert_eq!(path_of("file://example.com/a"), None);
        assert_eq!(path_of("https://example.com/a"), None);
    }
}
