//! Keeps secrets out of a recording, and puts them back for a replay.
//!
//! A placeholder stands where each secret was, and names it. The values stay in memory, and end with the sandbox.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem;
use serde_json::Value;

use crate::api::{self, Secret, Secrets};
use crate::gate::AuditLog;
use crate::policy::secret_text::{self, REDACTED, SecretMatch, Syntax, is_common_word, is_secret_value};
use crate::policy::{Policy, secrets};

/// These keys say what a line is or whose it is, and are read before any value is put back.
const STRUCTURE: [&str; 4] = ["step", "project", "name", "placeholder"];
/// Later input is searched as a file is, unless it comes in pieces as small as typing does.
const MAX_SEARCHED_INPUT: usize = 64 << 10;
const MAX_TYPED: usize = 256;
const END: &str = "}}";

/// What a piece of a recording's line is.
#[derive(Clone, Copy)]
enum Part<'a> {
    Variable(&'a str),
    /// A shell or an interpreter may read this text, so it is searched for every form of a secret.
    Command(Option<Syntax>),
    Stdin,
    /// This text is searched for known values, well-known tokens and private keys.
    Other,
}

impl Part<'_> {
    fn under(key: &str) -> Self {
        match key {
            "command" | "health" => Self::Command(Some(Syntax::Shell)),
            "code" => Self::Command(Some(Syntax::Code)),
            "text" | "arguments" => Self::Command(None),
            "stdin" => Self::Stdin,
            _ => Self::Other,
        }
    }
}

/// Such a file is searched as piped input is. In source code, what looks like a password is mostly test data.
fn is_settings_file(path: &str) -> bool {
    const EXTENSIONS: [&str; 9] = ["cfg", "cnf", "conf", "ini", "json", "properties", "toml", "yaml", "yml"];
    let path = Path::new(path);
    secrets::has_secret_name(path, false)
        || secrets::may_hold_secret(path)
        || path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known))
}

/// Returns the config's variables, by the names that a recording has for them.
pub fn configured(policy: &Policy) -> Secrets {
    let own = policy.env.iter().map(|(name, value)| (format!("env.{name}"), value));
    let of_services = policy.services.iter().flat_map(|(service, spec)| {
        spec.env.iter().map(move |(name, value)| (format!("services.{service}.env.{name}"), value))
    });
    own.chain(of_services).map(|(name, value)| (name, Secret::new(value))).collect()
}

pub struct Placeholders {
    /// How each placeholder begins. It is random, so that no text of a sandbox's can pass for one.
    pub prefix: String,
    /// The secrets, by their names.
    pub values: Secrets,
    names: HashMap<String, String>,
    /// How many values each variable has had.
    counts: HashMap<String, usize>,
    audit_log: Arc<AuditLog>,
    project: String,
}

impl Placeholders {
    pub fn new(audit_log: Arc<AuditLog>, project: String, policy: &Policy) -> api::Result<Self> {
        let prefix = format!("{{{{{:.16}:", api::random_secret()?);
        let values = configured(policy);
        let names = values.iter().map(|(name, value)| (value.reveal().into(), name.clone())).collect();
        Ok(Self { prefix, values, names, counts: HashMap::new(), audit_log, project })
    }

    /// Returns a number that grows when a line that was masked earlier may hold what is now known to be a secret.
    pub fn generation(&self) -> u64 {
        self.audit_log.redactor.generation(&self.project)
    }

    pub fn mask(&mut self, line: &mut Value) {
        let is_input = line["step"] == "input";
        let is_settings = line["request"]["path"].as_str().is_some_and(is_settings_file);
        visit_line(line, &mut |text, part| match part {
            _ if is_input => self.mask_text(text, Part::Command(None)),
            Part::Other if is_settings => self.mask_text(text, Part::Stdin),
            part => self.mask_text(text, part),
        });
    }

    /// Masks what is streamed to a command, after `earlier` bytes of its input.
    pub fn mask_input(&mut self, bytes: &[u8], earlier: usize) -> Option<Vec<u8>> {
        let is_bulk = earlier >= MAX_SEARCHED_INPUT && bytes.len() > MAX_TYPED;
        self.mask_text(bytes, if is_bulk { Part::Other } else { Part::Command(None) })
    }

    /// Returns whether a line that was masked earlier holds what has since turned out to be a secret.
    pub fn is_stale(&self, line: &mut Value) -> bool {
        let mut is_stale = false;
        visit_line(line, &mut |text, _| {
            is_stale |= !self.audit_log.redactor.find_known(&self.project, text, None).is_empty();
            None
        });
        is_stale
    }

    fn mask_text(&mut self, text: &[u8], part: Part<'_>) -> Option<Vec<u8>> {
        let syntax = if let Part::Command(syntax) = part { syntax } else { None };
        let mut found = self.audit_log.redactor.find_known(&self.project, text, syntax);
        let by_form = |text: &[u8]| {
            let mut found = secret_text::find(text);
            found.retain(|one| !is_common_word(&String::from_utf8_lossy(&text[one.range.clone()])));
            found
        };
        match part {
            Part::Variable(name) if is_secret_value(name, &String::from_utf8_lossy(text)) => {
                found = vec![SecretMatch { range: 0..text.len(), name: name.into() }];
            }
            Part::Other => found.extend(secret_text::find_tokens(text)),
            Part::Stdin if text.len() > MAX_SEARCHED_INPUT => {
                found.extend([by_form(&text[..MAX_SEARCHED_INPUT]), secret_text::find_tokens(text)].concat());
            }
            _ => found.extend(by_form(text)),
        }
        found.retain(|one| str::from_utf8(&text[one.range.clone()]).is_ok());
        let placeholder = |one: &SecretMatch| {
            let name = self.name_of(&one.name, &String::from_utf8_lossy(&text[one.range.clone()]));
            format!("{}{name}{END}", self.prefix)
        };
        (!found.is_empty()).then(|| secret_text::replace(text, found, placeholder))
    }

    /// One value has one name. A later value of the same variable is `NAME#2`.
    fn name_of(&mut self, variable: &str, value: &str) -> String {
        if let Some(name) = self.names.get(value) {
            return name.clone();
        }
        let variable = variable.replace(['}', '=', '#'], "_");
        let count = self.counts.entry(variable.clone()).or_insert(self.values.contains_key(&variable).into());
        *count += 1;
        let name = if *count == 1 { variable } else { format!("{variable}#{count}") };
        self.names.insert(value.into(), name.clone());
        self.values.insert(name.clone(), Secret::new(value));
        name
    }
}

/// Puts the values back. Each name that has none goes into `missing`, with the command that it first stood in.
pub fn restore(
    line: &mut Value,
    prefix: &str,
    values: &Secrets,
    missing: &mut BTreeMap<String, Option<String>>,
) {
    visit_line(line, &mut |text, part| {
        let placeholder = |start: usize| {
            let name = &text[start + prefix.len()..];
            let name = &name[..memmem::find(name, END.as_bytes())?];
            let range = start..start + prefix.len() + name.len() + END.len();
            Some(SecretMatch { range, name: String::from_utf8_lossy(name).into() })
        };
        let found = Vec::from_iter(memmem::find_iter(text, prefix).filter_map(placeholder));
        let command = (matches!(part, Part::Command(_) | Part::Stdin) && !found.is_empty()).then(|| {
            api::abridged(&secret_text::hide(&String::from_utf8_lossy(text), found.clone()), 80).into_owned()
        });
        for SecretMatch { name, .. } in found.iter().filter(|one| !values.contains_key(&one.name)) {
            missing.entry(name.clone()).or_insert_with(|| command.clone());
        }
        let value = |one: &SecretMatch| values.get(&one.name).map_or(REDACTED, Secret::reveal).to_owned();
        (!found.is_empty()).then(|| secret_text::replace(text, found, value))
    });
}

/// Returns the new text, if there is one.
type Change<'a> = dyn FnMut(&[u8], Part<'_>) -> Option<Vec<u8>> + 'a;

fn visit_line(line: &mut Value, change: &mut Change<'_>) {
    for (key, value) in line.as_object_mut().into_iter().flatten() {
        match (key.as_str(), value) {
            (key, _) if STRUCTURE.contains(&key) => {}
            // A template's variables are no caller's, so a replay could not be given them.
            ("basis", Value::Object(fields)) => {
                fields.values_mut().for_each(|field| visit("", field, change))
            }
            // The paths are its keys.
            ("files", Value::Object(files)) => {
                let rename = |(mut path, digest): (String, Value)| {
                    change_text(&mut path, Part::Other, change);
                    (path, digest)
                };
                *files = std::mem::take(files).into_iter().map(rename).collect();
            }
            (key, value) => visit(key, value, change),
        }
    }
}

fn visit(key: &str, value: &mut Value, change: &mut Change<'_>) {
    match value {
        Value::String(text) if key == "base64" => {
            let compact = text.replace(|c: char| c.is_ascii_whitespace(), "");
            if let Some(bytes) =
                BASE64_STANDARD.decode(compact).ok().and_then(|old| change(&old, Part::Other))
            {
                *text = BASE64_STANDARD.encode(bytes);
            }
        }
        Value::String(text) => change_text(text, Part::under(key), change),
        Value::Array(items) => items.iter_mut().for_each(|item| visit(key, item, change)),
        Value::Object(fields) => {
            let is_encoded = fields.get("encoding").is_some_and(|encoding| encoding == "base64");
            for (name, field) in fields {
                match field {
                    Value::String(text) if key == "env" => change_text(text, Part::Variable(name), change),
                    _ => visit(if is_encoded && name == "content" { "base64" } else { name }, field, change),
                }
            }
        }
        _ => {}
    }
}

fn change_text(text: &mut String, part: Part<'_>, change: &mut Change<'_>) {
    if let Some(bytes) = change(text.as_bytes(), part) {
        *text = String::from_utf8_lossy(&bytes).into();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::gate::tests::{context_for, gate};

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn a_line_has_no_secret_and_comes_back_whole(value in "CANARY[ -~é\n]{2,9}", around in "[ -~…]{0,9}") {
            let folder = tempfile::tempdir().unwrap();
            let (audit_log, text) = (gate(folder.path()).audit_log, format!("{around}{value}{around}"));
            let env = json!({"A": value, "NODE_ENV": "production"});
            audit_log.redactor.learn_env("p", &serde_json::from_value(env.clone()).unwrap());
            let mut placeholders = Placeholders::new(audit_log, "p".into(), &context_for("").0.policy).unwrap();
            let original = json!({
                "request": {"env": env, "command": format!("mysql -pCANARY2; cat <<'E'\n{text}"), "cwd": text},
                "base64": BASE64_STANDARD.encode(&text),
                "files": {&text: null},
            });
            let mut line = original.clone();
            placeholders.mask(&mut line);
            let input = BASE64_STANDARD.decode(line["base64"].as_str().unwrap()).unwrap();
            let stored = format!("{line}{}", String::from_utf8_lossy(&input));
            prop_assert!(!stored.contains("CANARY") && stored.contains("production"), "{}", stored);

            let mut missing = BTreeMap::new();
            restore(&mut line.clone(), &placeholders.prefix, &Secrets::new(), &mut missing);
            prop_assert!(missing.contains_key("A") && missing.contains_key("secret"));
            restore(&mut line, &placeholders.prefix, &placeholders.values, &mut missing);
            prop_assert_eq!(line, original);
        }
    }
}
