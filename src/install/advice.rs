//! What an agent is taught, and allowed, in each client's own form. The skill is the one source.

use super::{Client, NAME};
use crate::api::{Apply, OPERATIONS, Operation};

pub const SKILL: &str = include_str!("../../claude-skill/skills/fumehood/SKILL.md");

/// By these an agent with the host's shell would answer its own requests, or widen its own reach.
const FOR_THE_USER: [&str; 8] =
    ["approve", "console", "token", "serve", "policy trust", "init", "install", "uninstall"];

/// The skill without its heading of fields.
pub fn body() -> &'static str {
    SKILL.splitn(3, "---").last().unwrap_or(SKILL).trim_start()
}

pub fn cursor_rules() -> String {
    format!("---\ndescription: Run code in a Fumehood sandbox\nalwaysApply: true\n---\n\n{}", body())
}

pub fn windsurf_rules() -> String {
    format!("---\ntrigger: always_on\n---\n\n{}", body())
}

/// The user has not edited it, so it needs no backup.
pub fn is_ours(content: &[u8]) -> bool {
    [SKILL.into(), cursor_rules(), windsurf_rules()].iter().any(|text| text.as_bytes() == content)
}

/// Each list of the client's settings, by its path, and what belongs in it.
pub fn permissions(client: Client) -> Vec<(&'static [&'static str], Vec<String>)> {
    let tools = OPERATIONS.iter().map(|operation| operation.name).filter(|name| *name != Apply::NAME);
    match client {
        Client::ClaudeCode => {
            // These cover a full path or a variable before it, and a flag between.
            let denied = FOR_THE_USER.iter().flat_map(|words| {
                [
                    format!("Bash({NAME} {words}:*)"),
                    format!("Bash(*{NAME} {words}*)"),
                    format!("Bash(*{NAME} --* {words}*)"),
                ]
            });
            vec![
                (&["permissions", "allow"], tools.map(|tool| format!("mcp__{NAME}__{tool}")).collect()),
                (&["permissions", "deny"], denied.collect()),
            ]
        }
        Client::Cursor => vec![(&["mcpAllowlist"], tools.map(|tool| format!("{NAME}:{tool}")).collect())],
        _ => Vec::new(),
    }
}
