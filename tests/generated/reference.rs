//! The tool reference, as Markdown.

use rmcp::model::Tool;
use serde_json::{Value, json};

const HEADING: &str = "# Tool reference

Generated from [the schemas](../tool-schemas). [Tools](tools.md) has what a schema cannot say. A name in bold is required,
or always returned.
";

pub fn of(tools: &[Tool]) -> String {
    let section = |tool: &Tool| {
        let [arguments, results] =
            [("argument", json!(tool.input_schema)), ("result", json!(tool.output_schema))].map(
                |(heading, schema)| match rows("", &schema) {
                    rows if rows.is_empty() => rows,
                    rows => format!("\n| {heading} | type | |\n| --- | --- | --- |\n{rows}"),
                },
            );
        format!("\n## `{}`\n\n{}\n{arguments}{results}", tool.name, tool.description.as_deref().unwrap())
    };
    HEADING.to_owned() + &String::from_iter(tools.iter().map(section))
}

fn rows(above: &str, schema: &Value) -> String {
    let row = |(name, field): (&String, &Value)| {
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        let (path, bold) = (format!("{above}{name}"), if is_required { "**" } else { "" });
        let about = field["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', r"\|");
        let inner = rows(&format!("{path}."), field) + &rows(&format!("{path}[]."), &field["items"]);
        format!("| {bold}`{path}`{bold} | {} | {about} |\n{inner}", kind(field))
    };
    schema["properties"].as_object().into_iter().flatten().map(row).collect()
}

fn kind(field: &Value) -> String {
    match (field["enum"].as_array(), field["type"].as_str().unwrap()) {
        (Some(words), _) => {
            Vec::from_iter(words.iter().map(|word| format!("`{}`", word.as_str().unwrap()))).join(", ")
        }
        (None, "array") => format!("list of {}", kind(&field["items"])),
        (None, other) => other.into(),
    }
}
