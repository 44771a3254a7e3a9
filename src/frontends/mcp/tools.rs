//! The API's operations as MCP tools.

use std::sync::{Arc, LazyLock};

use rmcp::ErrorData;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};

use crate::api::{self, Call, Impact, TOOLS, ToolDescription, schema};

/// The tools, in the order of [`TOOLS`].
static MCP_TOOLS: LazyLock<Vec<Tool>> = LazyLock::new(|| TOOLS.iter().map(tool).collect());

pub fn all() -> Vec<Tool> {
    MCP_TOOLS.clone()
}

fn tool(operation: &ToolDescription) -> Tool {
    let mut input = (operation.input_schema)();
    let description = input.shift_remove("description").and_then(|text| text.as_str().map(str::to_owned));
    let annotations = ToolAnnotations::new()
        .read_only(operation.impact == Impact::Reads)
        .destructive(matches!(operation.impact, Impact::Alters | Impact::Removes))
        .idempotent(operation.impact != Impact::Adds)
        .open_world(false);
    Tool::new(operation.name, description.unwrap_or_default(), input)
        .with_title(operation.title)
        .with_raw_output_schema(Arc::new((operation.output_schema)()))
        .with_annotations(annotations)
}

/// Parses a tool call. An unknown tool is a protocol error. Bad arguments are the tool's own error, which the model
/// gets to see.
pub fn parse(name: &str, mut arguments: JsonObject) -> Result<api::Result<Call>, ErrorData> {
    let Some((operation, tool)) = TOOLS.iter().zip(&*MCP_TOOLS).find(|(operation, _)| operation.name == name)
    else {
        let known: Vec<_> = TOOLS.iter().map(|operation| operation.name).collect();
        let message = format!(
            "not_found: there is no tool `{}`. The tools are {}",
            api::abridged(name, 64),
            known.join(", ")
        );
        return Err(ErrorData::invalid_params(message, None));
    };
    schema::coerce(&mut arguments, &tool.input_schema);
    Ok((operation.parse)(arguments.into()))
}
