//! Converts a request for approval into an elicitation form, and the client's reply into an answer.

use rmcp::model::{ElicitRequest, ElicitRequestParams};
use serde_json::{Value, json};

use crate::api::{Answer, Approval};

const FIELD: &str = "approve";

pub fn question(approval: &Approval) -> Option<ElicitRequest> {
    let meanings: String = approval
        .choices
        .iter()
        .map(|&extent| format!("\n- {extent}: {}", approval.meaning(extent)))
        .collect();
    let field = json!({"type": "string", "title": "Approve", "enum": approval.choices, "default": approval.choices.first()});
    let params: ElicitRequestParams = serde_json::from_value(json!({
        "message": format!("{approval}\n\nDecline to deny it, or approve it:{meanings}"),
        "requestedSchema": {"type": "object", "properties": {FIELD: field}},
    }))
    .ok()?;
    Some(ElicitRequest::new(params))
}

/// Reads the client's reply. Anything but a clear yes or no leaves the request waiting.
pub fn answer(reply: &Value) -> Answer {
    match (reply["action"].as_str(), &reply["content"][FIELD]) {
        (Some("decline"), _) | (Some("accept"), Value::Bool(false)) => Answer::Decline,
        (Some("accept"), Value::Null | Value::Bool(true)) => Answer::Approve(None),
        (Some("accept"), extent) => {
            serde_json::from_value(extent.clone()).map_or(Answer::Dismiss, Answer::Approve)
        }
        _ => Answer::Dismiss,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Extent;

    #[test]
    fn only_a_clear_yes_approves() {
        let accept = |value: Value| answer(&json!({"action": "accept", "content": {FIELD: value}}));
        assert_eq!(answer(&json!({"action": "accept"})), Answer::Approve(None));
        assert_eq!(accept("always".into()), Answer::Approve(Some(Extent::Always)));
        assert_eq!(
            [accept(false.into()), accept("no".into()), accept(0.into())],
            [Answer::Decline, Answer::Dismiss, Answer::Dismiss]
        );
        assert_eq!([answer(&json!({"action": "cancel"})), answer(&Value::Null)], [Answer::Dismiss; 2]);
    }
}
