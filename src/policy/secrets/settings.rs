//! Tells a setting whose value is a secret from a setting that only names, locates or stands in for a secret.

use std::sync::LazyLock;

use regex::Regex;

use crate::policy::secret_text;
use crate::policy::secret_text::keywords::{SECRET_WORDS, has_random_word};

/// In running text, a shorter value is not taken for a secret.
const SHORTEST: usize = 6;
/// A variable whose name ends in one of these says something about a secret, and is not the secret.
#[rustfmt::skip]
const DESCRIPTIONS: [&str; 24] = [
    "file", "path", "dir", "name", "id", "env", "var", "type", "mode", "method", "provider", "backend", "driver", "user",
    "username", "host", "domain", "realm", "issuer", "audience", "header", "prefix", "algorithm", "expiry",
];
#[rustfmt::skip]
const PLACEHOLDERS: [&str; 13] = [
    "your", "xxxx", "example", "changeme", "change-me", "change_me", "placeholder", "replace", "_here", "-here", "${",
    "op://", "env:",
];
/// Source code reads a variable with one of these prefixes.
const LOOKUPS: [&str; 5] = ["os.", "process.env", "env(", "getenv(", "ENV["];

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Splits a name in any case style into its words, in lower case.
fn words(name: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| compile("[A-Z][a-z]+|[A-Z]+|[a-z]+"));
    WORD.find_iter(name).map(|word| word.as_str().to_ascii_lowercase()).collect()
}

/// Returns whether a word names a secret. `dbpassword` and `credentials` do, but `author` and `keycloak` do not.
fn is_secret_word(word: &str) -> bool {
    let endings = ["", "s", "word", "wd", "phrase", "code", "orization"];
    let mut stems = endings.iter().filter_map(|ending| word.strip_suffix(ending));
    matches!(word, "pat" | "pw") || stems.any(|stem| SECRET_WORDS.iter().any(|secret| stem.ends_with(secret)))
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_uppercase())
        && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

/// Returns whether a name says that its value is a commit's id or a checksum.
pub fn names_digest(name: &str) -> bool {
    const DIGESTS: [&str; 8] = ["commit", "sha", "rev", "revision", "ref", "digest", "checksum", "version"];
    let words = words(name);
    words.iter().any(|word| DIGESTS.contains(&word.as_str()))
        && !words.iter().any(|word| is_secret_word(word))
}

/// Returns whether some part of a value is no word and no number.
fn looks_random(value: &str) -> bool {
    value.split(|c: char| !c.is_ascii_alphanumeric()).any(|part| {
        let count = |is_kind: fn(&u8) -> bool| part.bytes().filter(is_kind).count();
        part.len() >= 8 && (1..part.len()).contains(&count(u8::is_ascii_digit))
            || part.len() >= 16 && count(u8::is_ascii_uppercase).min(count(u8::is_ascii_lowercase)) >= 5
    })
}

/// Returns whether a secret setting's value is the secret itself, and no reference, path, switch, default or
/// placeholder.
pub fn is_literal_secret(value: &str) -> bool {
    static OTHER: LazyLock<Regex> = LazyLock::new(|| {
        let forms = [
            // A variable, a command's output, or a variable's bare name.
            r"\$(?:\(.*|[A-Z_][A-Z0-9_]*(?:/.*)?|[a-z_]+)|%[A-Za-z0-9_]+%|[A-Z]+(?:_[A-Z]+[0-9]?)+",
            // A template, a table, a list or the next option.
            r"<.*>|\{\{.*|\{.*\}|\[.*\]|[{\[][A-Za-z_]*:?|--[a-z-]+",
            // A wildcard, or a tag or an alias of YAML.
            r"[*:) ]*|![A-Za-z]{1,7}|\*[a-z_-]+",
            r"(?i-u:true|false|yes|no|on|off|none|null|0|1)",
            r"(?:~|\.\.?)/.*|\.[a-z]+(?:[./].*)?",
        ];
        compile(&format!("^(?:{})$", forms.join("|")))
    });
    // A key in Base64 may begin with a slash too.
    let is_path = value.strip_prefix('/').is_some_and(|rest| {
        rest.contains(['/', '.']) && (rest.contains(['.', '-', '_']) || !looks_random(rest))
    });
    let lower = value.to_ascii_lowercase();
    !(is_path
        || OTHER.is_match(value)
        || secret_text::is_common_word(value)
        || LOOKUPS.iter().any(|start| value.starts_with(start))
        || PLACEHOLDERS.iter().any(|mark| lower.contains(mark)))
}

/// Returns whether a setting's name and value together make it a secret. A URL is judged by its own parts instead.
pub fn is_secret_setting(name: &str, value: &str) -> bool {
    let words = words(name);
    let Some((last, before)) = words.split_last() else { return false };
    if !words.iter().any(|word| is_secret_word(word)) || value.contains("://") || !is_literal_secret(value) {
        return false;
    }
    let is_plain = if value.bytes().all(|byte| byte.is_ascii_digit()) {
        is_secret_word(last) && last != "tokens"
    } else if is_variable(name) {
        !DESCRIPTIONS.contains(&last.as_str())
    } else if matches!(last.as_str(), "key" | "keys") {
        // Most keys in settings are those of a table or a keyboard, and Kubernetes calls an entry of a Secret a key.
        let is_kind = |kind: &str| before.last().is_some_and(|word| word == kind);
        ["api", "access", "private", "license"].into_iter().any(is_kind)
            || is_kind("secret") && !self::words(value).iter().any(|word| is_secret_word(word))
    } else {
        is_secret_word(last)
    };
    is_plain || looks_random(value)
}

/// Returns whether a URL has a password that is no default, or a token as its user or in its path.
fn has_secret_url(text: &str) -> bool {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        compile(
            r#"://(?:([[:graph:]&&[^/@"':]]*)(?::([[:graph:]&&[^/@"']]*))?@)?[A-Za-z0-9_.:-]*([[:graph:]&&[^"'?#\\,]]*)"#,
        )
    });
    static UUID: LazyLock<Regex> = LazyLock::new(|| compile("/[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"));
    let is_digest =
        |part: &str| matches!(part.len(), 40 | 64) && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    URL.captures_iter(text).any(|found| {
        let [user, password, path] = [1, 2, 3].map(|group| found.get(group).map_or("", |part| part.as_str()));
        let is_mcp_server = found[0].contains("mcp") || path.ends_with("/sse");
        let mut parts = path.split(|c: char| !c.is_ascii_alphanumeric());
        is_literal_secret(password)
            || (user.len() >= 16 || looks_random(user)) && is_literal_secret(user)
            || parts.any(|part| has_random_word(part) && (is_mcp_server || !is_digest(part)))
            || is_mcp_server && UUID.is_match(path)
    })
}

/// Returns whether text spells out a key or a token: as a setting, a variable, a header, an argument or part of a URL.
pub fn contains_literal_secret(text: &str) -> bool {
    /// No more of a value is looked at, so a long line takes linear time.
    const LONGEST: usize = 512;
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| compile(r#"[A-Za-z0-9_-]+(?:\\?["']?[ \t]*[:=][ \t]*|["'],[ \t\r\n]*|" value=|>)"#));
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        compile(r#"(?:Bearer |["'/](?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-))[A-Za-z0-9_.+-]+"#)
    });
    let is_secret = |found: regex::Match<'_>| {
        let end = found.as_str().find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '-'));
        let (name, between) = found.as_str().split_at(end.unwrap_or_default());
        let rest =
            text[found.end()..text.floor_char_boundary(found.end() + LONGEST)].trim_start_matches('\\');
        let value = match rest.strip_prefix(['"', '\'']) {
            Some(quoted) => quoted.split(['"', '\'', '\n']).next(),
            None if between == ">" => rest.split(['<', '\n']).next(),
            None => rest.split([' ', '\t', '\r', '\n', '"', '\'', ',', '&', '\\']).next(),
        };
        let value = value.unwrap_or_default().trim_end_matches('\\');
        let scheme = value.split_once(' ').filter(|(scheme, _)| {
            ["bearer", "basic", "token"].iter().any(|known| scheme.eq_ignore_ascii_case(known))
        });
        let value = scheme.map_or(value, |(_, token)| token);
        let is_token = || {
            let first = value.split(['/', ':', ' ']).next().unwrap_or_default();
            is_variable(name) && has_random_word(first) && !names_digest(name) && is_literal_secret(value)
        };
        // In a list, only an option is followed by its value.
        value.len() >= SHORTEST
            && (!between.contains(',') || name.starts_with('-'))
            && (is_secret_setting(name, value) || is_token())
    };
    text.contains("PRIVATE KEY-----")
        || has_secret_url(text)
        || NAME.find_iter(text).any(is_secret)
        || TOKEN
            .find_iter(text)
            .any(|found| has_random_word(found.as_str()) && is_literal_secret(found.as_str()))
}
