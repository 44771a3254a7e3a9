//! Requests and results for a coding agent that runs inside a sandbox.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::macros::display_as_serialized;
use super::{Attach, Blocked, Branch, Env, Name, Reference, SandboxId, SnapshotId};

/// This variable is set in a sandbox that has an agent inside. Such a sandbox has the use of the user's key or login, so
/// only the user may call on it, or make a sandbox from its files.
pub const AGENT_VARIABLE: &str = "FUMEHOOD_AGENT";

impl Env {
    pub fn has_agent_inside(&self) -> bool {
        self.iter().any(|(name, _)| name == AGENT_VARIABLE)
    }
}

/// What the sandboxes of a client that runs an agent may reach, besides what the config allows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentAccess {
    pub name: Name,
    /// The agent's file, for messages.
    pub source: String,
    /// Rules, credentials and folders to show, as a config file has them.
    pub config: String,
    /// One route to each of the agent's models.
    pub models: Vec<ModelRoute>,
    /// The hosts and path patterns at which no request may have the provider fetch anything.
    pub checked_routes: Vec<(String, String)>,
    pub login: Option<LoginAccess>,
}

/// A subscription's login, whose OAuth tokens the proxy holds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoginAccess {
    /// The host and path that issue and renew the tokens.
    pub token_route: (String, String),
    pub access_file: PathBuf,
    pub refresh_file: PathBuf,
    /// The sandbox is for logging in, and has no project in it. Any other can only renew the tokens.
    pub is_new: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelRoute {
    pub method: String,
    pub url: String,
    /// Where the user has set the base URL, if they have. The host may then have a private address.
    pub set_by: Option<String>,
    pub has_key: bool,
}

/// Runs an agent as [`Attach`] runs a command. A detached agent sends `Ready`, and no output.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunAgent {
    pub command: Attach,
    pub description: AgentDescription,
    pub files: Vec<HomeFile>,
    /// The branch that its work is for. A name that cannot be used is refused before the agent starts.
    pub branch: Option<Branch>,
}

/// What is known of an agent from its start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentDescription {
    pub agent: Name,
    pub is_detached: bool,
    /// What the user has asked to be done with its work, as a flag.
    pub disposition: Option<String>,
    /// The hosts to which its terminal may show links.
    pub link_hosts: Vec<String>,
}

/// A file for a sandbox's home folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct HomeFile {
    /// The path from the home folder.
    pub path: String,
    pub is_executable: bool,
    pub base64: String,
}

/// Joins an agent's terminal. It sends the latest output and then what follows, as `Output` parcels, until the agent's sandbox has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinAgent {
    pub sandbox_id: Reference,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentEnded {
    /// There is none if the sandbox ended first.
    pub exit_code: Option<i32>,
    pub cause: String,
    /// Why its work did not go where it was to.
    pub failure: Option<String>,
    /// It has the work that was not applied.
    pub snapshot_id: Option<SnapshotId>,
    pub blocked: Vec<Blocked>,
    pub notes: Vec<String>,
}

/// Says why a detached agent's work did not go where it was to.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportAgentFailure {
    pub sandbox_id: SandboxId,
    pub failure: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListAgents;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentInfo {
    pub sandbox_id: SandboxId,
    /// The sandbox's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
    pub project: String,
    pub started_at: String,
    #[serde(flatten)]
    pub description: AgentDescription,
    pub state: AgentState,
    /// How many of its requests wait for approval.
    pub approvals: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Why its work did not go where it was to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    pub blocked: Vec<Blocked>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentState {
    Working,
    /// The agent waits for an approval, or for the user's next message.
    Waiting,
    Done,
}

display_as_serialized!(AgentState);
