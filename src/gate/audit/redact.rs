//! Keeping secrets out of all that the daemon stores or sends on.
//!
//! A secret is known by its value, if it is a credential, a variable's value or was spelled out in an earlier command.
//! Any other is found by its form. Values are remembered in memory only, and for each project apart, so that one
//! user of a shared server can neither guess at another's secrets nor blot out another's log.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::api::{Env, Secret};
use crate::policy::secret_text::{self, Found, SHORTEST_UNNAMED, is_common_word, is_secret_value};
use crate::threads::lock;

/// For one project, and for the user's credentials. The oldest values are forgotten first.
const MAX_VALUES: usize = 2048;
const MAX_BYTES: usize = 4 << 20;
/// A shorter value would blot out ordinary words, whatever its name says.
const SHORTEST: usize = 4;
/// A value that is shorter than this counts only as a whole word. So much of a value counts where a text was cut.
const DISTINCT: usize = 8;
/// No message keeps more than this of a text that it cuts.
const MAX_PART: usize = 4096;
const ELLIPSIS: &[u8] = "…".as_bytes();
const ENCODED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Default)]
pub struct Redactor {
    credentials: Mutex<Values>,
    projects: Mutex<HashMap<String, Values>>,
}

#[derive(Default)]
struct Values {
    /// Each with its name, the latest first.
    known: VecDeque<Arc<(String, Secret)>>,
    /// How many have ever been added.
    added: u64,
}

impl Values {
    fn has(&self, value: &str) -> bool {
        self.known.iter().any(|known| known.1.reveal() == value)
    }

    fn add(&mut self, name: &str, value: &str) {
        if self.has(value) {
            return;
        }
        for spelling in spellings(value) {
            if !self.has(&spelling) {
                self.known.push_front(Arc::new((name.into(), Secret::new(spelling))));
                self.added += 1;
            }
        }
        self.known.truncate(MAX_VALUES);
        let mut bytes = 0;
        self.known.retain(|known| {
            bytes += known.1.reveal().len();
            bytes <= MAX_BYTES
        });
    }
}

/// The value as it is, as a URL, a shell, JSON and a host's name write it, each of its long lines, and any secret inside it.
fn spellings(value: &str) -> Vec<String> {
    const MAX_PARTS: usize = 64;
    let json = serde_json::Value::from(value).to_string();
    let encoded = [
        utf8_percent_encode(value, ENCODED_IN_URLS).to_string(),
        value.replace('\'', r"'\''"),
        json[1..json.len() - 1].into(),
        if value.contains(['/', ' ']) { value.into() } else { value.to_ascii_lowercase() },
    ];
    let lines = value.lines().map(str::trim).filter(|line| line.len() >= 2 * DISTINCT);
    let inner = secret_text::find(value.as_bytes()).into_iter().filter_map(|found| value.get(found.range));
    let parts = inner.chain(lines).take(MAX_PARTS).map(String::from);
    let mut all = Vec::from_iter(parts.chain(encoded).chain([value.trim().into(), value.into()]));
    all.retain(|spelling| spelling.len() >= SHORTEST && !is_common_word(spelling));
    all.dedup();
    all
}

/// Where the value is in the text, and where a part of it is that ends or begins at a cut.
fn occurrences(text: &[u8], value: &[u8], cuts: &[usize]) -> Vec<Range<usize>> {
    let is_word = |at: Option<usize>| at.and_then(|at| text.get(at)).is_some_and(u8::is_ascii_alphanumeric);
    let stands_alone = |range: &Range<usize>| {
        let follows_option = range.start >= 2 && text[range.start - 2] == b'-';
        (follows_option || !is_word(range.start.checked_sub(1))) && !is_word(Some(range.end))
    };
    let whole = memmem::find_iter(text, value).map(|start| start..start + value.len());
    let mut found = Vec::from_iter(whole.filter(|range| value.len() >= DISTINCT || stands_alone(range)));
    for &cut in cuts {
        let (before, after) = (&text[..cut], &text[cut + ELLIPSIS.len()..]);
        let longest = |most: usize, fits: &dyn Fn(usize) -> bool| {
            (DISTINCT..value.len().min(most.min(MAX_PART) + 1)).rfind(|&length| fits(length))
        };
        let head = longest(before.len(), &|length| before.ends_with(&value[..length]));
        let tail = longest(after.len(), &|length| after.starts_with(&value[value.len() - length..]));
        found.extend(head.map(|length| cut - length..cut));
        found.extend(tail.map(|length| text.len() - after.len()..text.len() - after.len() + length));
    }
    found
}

impl Redactor {
    /// One of the user's own credentials, which is a secret in every project.
    pub fn learn(&self, secret: &Secret) {
        if secret.reveal().trim().len() >= SHORTEST_UNNAMED {
            lock(&self.credentials).add("credential", secret.reveal());
        }
    }

    pub fn learn_env(&self, project: &str, env: &Env) {
        for (name, value) in env.iter().filter(|(name, value)| is_secret_value(name, value)) {
            lock(&self.projects).entry(project.into()).or_default().add(&name, &value);
        }
    }

    /// What `DB_PASS=x make` spells out may come again without its name, such as in the processes that it starts.
    pub fn learn_command(&self, project: &str, command: &str) {
        const MAX_FOUND: usize = 64;
        for Found { range, name } in secret_text::find(command.as_bytes()).into_iter().take(MAX_FOUND) {
            let is_name = |value: &str| value.chars().all(|c| c.is_ascii_lowercase() || "._".contains(c));
            let is_code = !command[..range.start].ends_with(['=', '\'', '"']) && name != "secret";
            let value = command.get(range).filter(|value| value.len() >= SHORTEST_UNNAMED);
            if let Some(value) = value.filter(|value| !(is_code && is_name(value))) {
                lock(&self.projects).entry(project.into()).or_default().add(&name, value);
            }
        }
    }

    /// It grows whenever the project's text may have a secret that [`Self::find_known`] did not find before.
    pub fn generation(&self, project: &str) -> u64 {
        let own = lock(&self.projects).get(project).map_or(0, |values| values.added);
        own + lock(&self.credentials).added
    }

    /// The secrets that are known by their value.
    pub fn find_known(&self, project: &str, text: &[u8]) -> Vec<Found> {
        const MAX_CUTS: usize = 4;
        let mut known = lock(&self.projects).get(project).map(|own| own.known.clone()).unwrap_or_default();
        known.extend(lock(&self.credentials).known.iter().cloned());
        if known.is_empty() {
            return Vec::new();
        }
        let cuts = Vec::from_iter(memmem::find_iter(text, ELLIPSIS).take(MAX_CUTS));
        let of_value = |known: &Arc<(String, Secret)>| {
            let ranges = occurrences(text, known.1.reveal().as_bytes(), &cuts);
            Vec::from_iter(ranges.into_iter().map(|range| Found { range, name: known.0.clone() }))
        };
        known.iter().flat_map(of_value).collect()
    }

    pub fn redact(&self, project: &str, text: &mut String) {
        let found = [self.find_known(project, text.as_bytes()), secret_text::find(text.as_bytes())].concat();
        if !found.is_empty() {
            *text = secret_text::hide(text, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::api::{abridged, shell_word};

    fn knowing(variables: &[(&str, &str)]) -> Redactor {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
        let redactor = Redactor::default();
        redactor.learn_env("p", &BTreeMap::from_iter(variables).try_into().unwrap());
        redactor
    }

    fn redacted(redactor: &Redactor, project: &str, text: &str) -> String {
        let mut text = text.to_owned();
        redactor.redact(project, &mut text);
        text
    }

    #[test]
    fn a_variables_value_is_hidden_in_its_project_and_a_credential_in_all() {
        let redactor = knowing(&[("A", "hunter2"), ("NODE_ENV", "production"), ("B", "pg://me:inside@db")]);
        redactor.learn(&Secret::new("the user's own\n"));
        let text = "tool -xhunter2 hunter2s production inside the user's own";
        assert_eq!(
            redacted(&redactor, "p", text),
            "tool -x[redacted] hunter2s production [redacted] [redacted]"
        );
        assert_eq!(redacted(&redactor, "q", text), "tool -xhunter2 hunter2s production inside [redacted]");
    }

    #[test]
    fn what_a_command_spelled_out_is_known_afterwards() {
        let redactor = Redactor::default();
        redactor.learn_command("p", "DB_PASS=hunter2 PASSWORD=testing make; token = self.token");
        assert_eq!(
            redacted(&redactor, "p", "a hunter2 testing self.token"),
            "a [redacted] testing self.token"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_is_hidden_when_it_is_quoted_encoded_or_cut(value in "Z{8}[ -~é\n]{0,12}Z{8}", limit in 0usize..60) {
            let redactor = knowing(&[("A", &value)]);
            let forms = [
                shell_word(&value),
                serde_json::json!(value).to_string(),
                utf8_percent_encode(&value, ENCODED_IN_URLS).to_string(),
                abridged(&format!("tool {value} end"), limit).into(),
            ];
            for form in forms {
                prop_assert!(!redacted(&redactor, "p", &form).contains("ZZZZZZZZ"), "{}", form);
            }
        }
    }
}
