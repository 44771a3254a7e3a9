//! Helpers for the loosely typed values of a parsed JSON or YAML document.

use serde_json::Value;

use crate::api::{self, Result};

pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}

/// Returns the text of a string, or the spelling of a number or a boolean.
pub fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Returns a list's items, or a lone value as the only item.
pub fn as_list(value: Option<Value>) -> Vec<Value> {
    match value {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => Vec::new(),
        Some(single) => vec![single],
    }
}

/// Quotes the words and joins them into a shell command.
pub fn shell_line(words: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(words.into_iter().map(|word| api::shell_word(&word))).join(" ")
}

/// Changes each string in a document.
pub fn rewrite_strings(value: &mut Value, change: &mut impl FnMut(&str) -> Result<String>) -> Result<()> {
    match value {
        Value::String(text) => change(text).map(|changed| *text = changed),
        Value::Array(items) => items.iter_mut().try_for_each(|item| rewrite_strings(item, change)),
        Value::Object(members) => members.values_mut().try_for_each(|member| rewrite_strings(member, change)),
        _ => Ok(()),
    }
}
