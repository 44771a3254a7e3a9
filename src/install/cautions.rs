//! Settings that were there before, and that defeat what `install` has just written.

use serde_json::{Value, json};

use super::document::Document;
use super::{Client, NAME, Setup};

/// By these an entry chooses what the server loads, and which config it obeys.
const STEERING: [&str; 4] = ["env", "envFile", "env_vars", "cwd"];

impl Setup<'_> {
    pub fn cautions(&self) -> Vec<String> {
        let Ok((file, is_projects)) = self.server_file() else { return Vec::new() };
        let (client, Ok(document)) = (self.client, Document::read(&file)) else { return Vec::new() };
        let entry = document.get(&[client.servers_key(), NAME]).unwrap_or_default();
        let lists_us = |list: &str| Some(document.get(&["mcp", list])?.as_array()?.contains(&json!(NAME)));
        let is_off = entry["enabled"] == false
            || entry["disabled"] == true
            || lists_us("allowed") == Some(false)
            || lists_us("excluded") == Some(true);
        let is_strict = matches!(client, Client::ClaudeCode | Client::ClaudeDesktop);

        let (file, mut cautions) = (file.display(), Vec::new());
        for key in
            STEERING.iter().filter(|key| is_projects && !entry[key].is_null() && entry[key] != json!({}))
        {
            cautions.push(format!(
                "the entry in {file} sets `{key}`, which can change what the server loads and allows. The check left it out. Read it before you let {client} start the server"
            ));
        }
        if is_off {
            cautions
                .push(format!("{file} turns Fumehood off, so {client} will not start it. Turn it on there"));
        }
        if is_strict && !document.is_plain_json() {
            cautions.push(format!(
                "{file} has comments or trailing commas, which {client} does not read. Take them out"
            ));
        }
        cautions.extend(self.blanket_permission().map(|rule| {
            format!("{client}'s rule {rule} pre-approves `apply` too. Remove it to be asked before each one")
        }));
        cautions
    }

    fn blanket_permission(&self) -> Option<Value> {
        let allowed = Document::read(&self.permissions_file()?).ok()?.get(&["permissions", "allow"])?;
        let blankets = ["", "__*"].map(|rest| json!(format!("mcp__{NAME}{rest}")));
        allowed.as_array()?.iter().find(|rule| blankets.contains(rule)).cloned()
    }
}
