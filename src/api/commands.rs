//! Requests and results for running commands and following their output.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Blocked, CommandLine, Content, Env, GuestPath, Name, Reference, Seconds, UserName, WaitSeconds};

/// Run a shell command in a sandbox. Each call is a fresh bash: files and running
/// processes last, `cd` and `export` do not. A non-zero exit is a normal result. If `running` is true,
/// follow the command with `process`. Long output keeps its start and end, and names a file that holds
/// the rest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub sandbox_id: Reference,
    pub command: CommandLine,
    /// Default /workspace.
    pub cwd: Option<GuestPath>,
    /// Variables for this command.
    pub env: Option<Env>,
    /// Text for standard input.
    pub stdin: Option<Content>,
    /// Kill the command and all it started after this long. Default 600; raise it for a server.
    pub timeout_seconds: Option<Seconds>,
    /// Return after this long, leaving the command running. Default 45.
    pub wait_seconds: Option<WaitSeconds>,
    /// Return at once with a process_id: for servers and watchers.
    pub background: Option<bool>,
    /// Give it a terminal, and return at its prompt: for REPLs and debuggers.
    pub tty: Option<bool>,
    /// Such as root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<UserName>,
}

impl Exec {
    pub fn new(sandbox_id: Reference, command: CommandLine) -> Self {
        Self {
            sandbox_id,
            command,
            cwd: None,
            env: None,
            stdin: None,
            timeout_seconds: None,
            wait_seconds: None,
            background: None,
            tty: None,
            user: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommandResult {
    /// Absent while it runs. 128 plus the signal's number if it was killed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub timed_out: bool,
    pub truncated: bool,
    pub running: bool,
    pub process_id: ProcessId,
    pub duration_ms: u64,
    /// What the user's network policy refused meanwhile, or holds for their approval.
    pub blocked: Vec<Blocked>,
    /// Ports that have begun to listen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listening: Vec<u16>,
    /// Limits that the sandbox ran into meanwhile, and files that the user has changed too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Follow commands that `exec` left running. `read` returns new output, and the exit code once there is
/// one. `write` gives input to a `tty` or `background` command. `signal` signals a command and all it
/// started. `list` shows services and recent commands.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Process {
    pub sandbox_id: Reference,
    pub action: ProcessAction,
    pub process_id: Option<ProcessId>,
    /// End a line with \n. Without it, `write` ends the input.
    pub input: Option<Content>,
    /// TERM (default), KILL, INT, HUP, QUIT, USR1, USR2, STOP or CONT.
    pub signal: Option<Signal>,
    /// Wait up to this long for its end or its prompt; keep it under 50. Default 0 for read.
    pub wait_seconds: Option<WaitSeconds>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcessAction {
    List,
    Read,
    Write,
    Signal,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProcessResult {
    #[serde(flatten)]
    pub command: Option<CommandResult>,
    /// For `list`, oldest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<Vec<ProcessInfo>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ProcessInfo {
    pub process_id: ProcessId,
    pub command: String,
    /// The service that it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<Name>,
    pub running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    pub duration_ms: u64,
}

// A process id is written as `p7`, so that no model takes it for a number that `kill` would accept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct ProcessId(pub u32);

impl TryFrom<String> for ProcessId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.strip_prefix('p').unwrap_or(&text).parse();
        number.map(Self).map_err(|_| "a process id looks like `p7`, and comes from exec")
    }
}

impl From<ProcessId> for String {
    fn from(id: ProcessId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "p{}", self.0)
    }
}

// Signals are numbered as on Linux, whatever the host's system is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Signal(i32);

impl Signal {
    pub const INT: Self = Self(2);
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);
    const NAMES: [(&str, i32); 9] = [
        ("HUP", 1),
        ("INT", 2),
        ("QUIT", 3),
        ("KILL", 9),
        ("USR1", 10),
        ("USR2", 12),
        ("TERM", 15),
        ("CONT", 18),
        ("STOP", 19),
    ];

    pub fn number(self) -> i32 {
        self.0
    }
}

impl TryFrom<String> for Signal {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.to_ascii_uppercase();
        let wanted = text.trim_start_matches('-').trim_start_matches("SIG");
        let found =
            Self::NAMES.iter().find(|(name, number)| *name == wanted || wanted.parse() == Ok(*number));
        found
            .map(|(_, number)| Self(*number))
            .ok_or_else(|| format!("use one of {}", Self::NAMES.map(|(name, _)| name).join(", ")))
    }
}

impl From<Signal> for String {
    fn from(signal: Signal) -> Self {
        signal.0.to_string()
    }
}
