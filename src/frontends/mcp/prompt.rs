//! The skill as an MCP prompt, for the clients that take neither skills nor rules.

use rmcp::ErrorData;
use rmcp::model::{GetPromptResult, ListPromptsResult, Prompt, PromptMessage, Role};

use crate::install::instructions;

const NAME: &str = "sandbox";

pub fn list() -> ListPromptsResult {
    let prompt = Prompt::new(NAME, Some("How to work in a sandbox, and hand the changes back"), None);
    ListPromptsResult::with_all_items(vec![prompt.with_title("Work in a sandbox")])
}

pub fn get(name: &str) -> Result<GetPromptResult, ErrorData> {
    match name {
        NAME => Ok(GetPromptResult::new(vec![PromptMessage::new_text(Role::User, instructions::body())])),
        _ => Err(ErrorData::invalid_params(format!("not_found: the only prompt is `{NAME}`"), None)),
    }
}
