//! JSON Schemas that every client can read, and arguments as those clients really send them.
//!
//! Type arrays, `anyOf` and `$ref` each break some client, so a schema here has none of them.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value};

/// Returns the schema of an operation's arguments.
pub fn of_input<T: JsonSchema>() -> Map<String, Value> {
    generate::<T>(SchemaSettings::default().for_deserialize())
}

/// Returns the schema of an operation's result. Results may gain fields, so the schema allows unknown ones.
pub fn of_output<T: JsonSchema>() -> Map<String, Value> {
    generate::<T>(SchemaSettings::default().for_serialize())
}

fn generate<T: JsonSchema>(mut settings: SchemaSettings) -> Map<String, Value> {
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    flatten(&mut schema);
    let Value::Object(mut schema) = schema else { unreachable!("an operation's types are structs") };
    schema.entry("properties").or_insert_with(|| Map::new().into());
    schema
}

fn flatten(schema: &mut Value) {
    let Value::Object(schema) = schema else { return };
    schema.retain(|keyword, _| !matches!(keyword.as_str(), "title" | "format" | "default"));
    // An optional value is absent, never null.
    if let Some(Value::Array(types)) = schema.get("type") {
        let only = types.iter().find(|kind| *kind != "null").cloned().unwrap_or_default();
        schema.insert("type".into(), only);
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(flatten),
            ("items" | "additionalProperties", nested) => flatten(nested),
            _ => {}
        }
    }
}

/// Undoes what clients do to arguments: `null` or `""` for an absent one, and a number, boolean,
/// object or list sent as a string. What still does not fit is left for the parser to name.
pub fn coerce(arguments: &mut Map<String, Value>, schema: &Map<String, Value>) {
    let required = |name: &str| {
        schema.get("required").and_then(Value::as_array).is_some_and(|all| all.contains(&name.into()))
    };
    arguments.retain(|name, value| !value.is_null() && (value != "" || required(name)));
    for (name, value) in arguments {
        if let Some(property) = schema.get("properties").and_then(|properties| properties.get(name)) {
            coerce_value(value, property);
        }
    }
}

fn coerce_value(value: &mut Value, schema: &Value) {
    let wanted = schema["type"].as_str().unwrap_or_default();
    if let (Value::String(text), false) = (&*value, wanted == "string") {
        let spelled = if wanted == "boolean" { &text.to_ascii_lowercase() } else { text };
        let fits = |parsed: &Value| wanted != "array" || parsed.is_array();
        if let Some(parsed) = serde_json::from_str(spelled).ok().filter(fits) {
            *value = parsed;
        }
    }
    match (wanted, &mut *value) {
        ("string", Value::Number(_) | Value::Bool(_)) => *value = value.to_string().into(),
        // Some clients have only floats, and send 5 as 5.0.
        ("integer", Value::Number(number)) => {
            if let Some(whole) =
                number.to_string().strip_suffix(".0").and_then(|digits| digits.parse::<i64>().ok())
            {
                *value = whole.into();
            }
        }
        ("array", Value::String(_)) => *value = vec![value.take()].into(),
        ("object", Value::Object(members)) => {
            members.values_mut().for_each(|member| coerce_value(member, &schema["additionalProperties"]));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::api::{Exec, TOOLS};

    fn coerced(arguments: Value) -> Value {
        let Value::Object(mut arguments) = arguments else { panic!() };
        coerce(&mut arguments, &of_input::<Exec>());
        arguments.into()
    }

    #[test]
    fn schemas_hold_nothing_that_breaks_a_client() {
        for operation in TOOLS {
            for schema in [(operation.input_schema)(), (operation.output_schema)()] {
                let text = Value::from(schema).to_string();
                for banned in ["anyOf", "oneOf", "allOf", "$ref", "\"type\":[", "\"format\"", "null"] {
                    assert!(!text.contains(banned), "{} has {banned}: {text}", operation.name);
                }
            }
        }
    }

    #[test]
    fn arguments_are_taken_as_clients_send_them() {
        let sent = json!({
            "command": "123", "cwd": null, "stdin": "", "background": "True", "wait_seconds": 5.0,
            "timeout_seconds": " 30", "env": r#"{"PORT": 80, "JSON": "{}"}"#,
        });
        let meant = json!({
            "command": "123", "background": true, "wait_seconds": 5, "timeout_seconds": 30,
            "env": {"PORT": "80", "JSON": "{}"},
        });
        assert_eq!(coerced(sent), meant);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_that_looks_like_json_stays_text(command in r#"[\[\]{}"0-9:, ]*|true|null"#, seconds: u32) {
            let sent = json!({"command": command, "timeout_seconds": seconds.to_string()});
            prop_assert_eq!(coerced(sent), json!({"command": command, "timeout_seconds": seconds}));
        }
    }
}
