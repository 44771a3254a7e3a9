//! Recognising the files that are well known to hold secrets.
//!
//! This spares users the usual accidents. It is not a scanner: a token pasted into source code goes in.

use std::path::Path;
use std::sync::LazyLock;

use globset::{GlobBuilder, GlobSet};
use regex::Regex;

use super::is_credential_folder;

/// How much of a file [`has_secret_content`] looks at.
const SNIFFED: usize = 16 << 10;

#[rustfmt::skip]
const SECRET_NAMES: &[&str] = &[
    ".env", ".env[-._~]*", "*.env", ".envrc", ".envrc.*", ".dev.vars", "secret*.tfvars",
    "id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk",
    "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.kdbx", "master.key",
    "[._]netrc", ".htpasswd", ".pgpass", ".pypirc", ".git-credentials", ".vault-token", "*.tfstate{,.backup}",
];
/// Samples that projects commit on purpose.
const SAMPLE_NAMES: [&str; 2] =
    ["*[-._]{example,sample,template,dist,defaults}", "{example,sample,template}.env"];

/// Settings files that are secret only when they hold a login, and how a login looks in each.
const LOGINS: [(&str, &[&str]); 8] = [
    (".npmrc", &["_authToken=", "_auth=", "_password="]),
    (".yarnrc.yml", &["npmAuthToken:", "npmAuthIdent:"]),
    ("credentials", &["aws_secret_access_key=", "token="]),
    ("credentials.toml", &["token="]),
    ("credentials.json", &["\"client_secret\":", "\"refresh_token\":"]),
    ("config.json", &["\"auth\":\"", "\"identitytoken\":"]),
    ("auth.json", &["\"password\":", "\"github-oauth\":"]),
    ("kubeconfig", &["client-key-data:", "token:"]),
];

fn names(patterns: &[&str]) -> GlobSet {
    let globs = patterns
        .iter()
        .map(|pattern| GlobBuilder::new(pattern).case_insensitive(true).empty_alternates(true).build());
    globs.collect::<Result<Vec<_>, _>>().and_then(GlobSet::new).expect("the built-in patterns are valid")
}

pub fn has_secret_name(path: &Path, is_folder: bool) -> bool {
    static SECRET: LazyLock<GlobSet> = LazyLock::new(|| names(SECRET_NAMES));
    static SAMPLE: LazyLock<GlobSet> = LazyLock::new(|| names(&SAMPLE_NAMES));
    // An editor's backup or swap file holds the same.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let swapped =
        name.strip_prefix('.').and_then(|rest| rest.strip_suffix(".swp").or(rest.strip_suffix(".swo")));
    let bare = name
        .trim_matches(['#', '~'])
        .trim_end_matches(".swp")
        .trim_end_matches(".bak")
        .trim_end_matches(".orig");
    let is_secret = |name: &str| SECRET.is_match(name) && !SAMPLE.is_match(name);
    if is_folder { is_credential_folder(path) } else { is_secret(bare) || swapped.is_some_and(is_secret) }
}

pub fn has_secret_content(name: &Path, start: &[u8]) -> bool {
    let start = &start[..start.len().min(SNIFFED)];
    let extension = name.extension().and_then(|extension| extension.to_str());
    // Source code may quote a key, so only comments may come before one.
    let mut lines = start.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with(b"#")).unwrap_or_default();
    let holds_key = first.starts_with(b"-----BEGIN ") || matches!(extension, Some("pem" | "key" | "json"));
    let login = LOGINS.iter().find(|(file, _)| name == Path::new(file));
    if !holds_key && login.is_none() {
        return false;
    }
    let text = String::from_utf8_lossy(start);
    let has_key = text.contains("PRIVATE KEY-----") || text.contains("PRIVATE KEY BLOCK-----");
    // A line that takes its value from a variable holds nothing.
    let mut lines =
        text.lines().filter(|line| !line.contains("${")).map(|line| line.replace([' ', '\t'], ""));
    has_key || login.is_some_and(|(_, marks)| lines.any(|line| marks.iter().any(|mark| line.contains(mark))))
}

/// Whether a file's name alone gives cause to look for a key or a login in it.
pub fn is_worth_reading(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "pem" || extension == "key")
        || LOGINS.iter().any(|(file, _)| name == Path::new(file))
}

/// Whether the name of a variable or a setting says that its value is a secret.
pub fn is_secret_variable(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["token", "secret", "pass", "pwd", "credential", "key", "auth", "private", "dsn", "salt"]
        .iter()
        .any(|word| name.contains(word))
}

/// Whether the text has a URL with a password or a token before its host.
pub fn has_login(text: &str) -> bool {
    static LOGIN: LazyLock<Regex> = LazyLock::new(|| {
        let part = r#"[[:graph:]&&[^/@"'$]]"#;
        Regex::new(&format!("://(?:{part}*:{part}+|{part}{{16,}})@|https?://{part}+@"))
            .expect("the pattern is valid")
    });
    LOGIN.is_match(text)
}

/// A URL without its user, password and query. A token often stands where the user's name would.
pub fn without_login(value: &str) -> String {
    let Some((scheme, rest)) = value.split_once("://") else { return value.to_owned() };
    let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    let user = if scheme == "ssh" && !login.is_empty() && !login.contains(':') {
        format!("{login}@")
    } else {
        String::new()
    };
    format!("{scheme}://{user}{}", place.split(['?', '#']).next().unwrap_or_default())
}

/// Whether the text has a long word with digits in it, as a token is.
pub fn has_token(text: &str) -> bool {
    const TOKEN_LENGTH: usize = 20;
    let is_random = |word: &str| word.len() >= TOKEN_LENGTH && word.contains(|c: char| c.is_ascii_digit());
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
}

/// Whether `NAME=value` gives a secret a value, or has a value that looks like one.
fn assigns_secret(assignment: &str) -> bool {
    let Some((name, value)) = assignment.split_once('=') else { return true };
    let value = value.trim().trim_matches(['"', '\'']);
    is_secret_variable(name) && !value.is_empty() && !value.starts_with('$')
        || has_login(value)
        || has_token(value)
}

/// Whether a script spells out a secret, as people have a wrapper or a virtual environment's `activate` do.
pub fn script_holds_secret(script: &[u8]) -> bool {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r#"(?m)(?:^|[ \t;])(export[ \t]+)?([A-Za-z_][A-Za-z0-9_]*)[ \t]*=[ \t]*["']?([^ \t\r\n"';]+)"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    ASSIGNMENT.captures_iter(&String::from_utf8_lossy(script)).any(|found| {
        let (is_exported, name, value) = (found.get(1).is_some(), &found[2], &found[3]);
        // A path may have a hash in it, and what is computed is no secret itself.
        let is_literal = !value.starts_with(['/', '~', '.']) && !value.contains(['$', '`', '(']);
        let is_switch = value.len() < 2 || ["true", "false", "yes", "no", "on", "off"].contains(&value);
        let is_secret = match is_exported {
            true => is_secret_variable(name) || has_token(value),
            false => is_secret_variable(name) && has_token(value),
        };
        has_login(value) || is_literal && is_secret && !is_switch && !name.starts_with("VIRTUAL_ENV")
    })
}

/// Whether a committed file that looks like a secret is test data, or an environment file of harmless defaults.
pub fn is_meant_for_all(path: &Path, content: &[u8]) -> bool {
    #[rustfmt::skip]
    const TEST_FOLDERS: [&str; 10] =
        ["test", "tests", "__tests__", "spec", "fixtures", "__fixtures__", "testdata", "test-data", "example", "examples"];
    let is_test_folder = |folder: &Path| TEST_FOLDERS.iter().any(|name| folder.ends_with(name));
    let is_harmless = || {
        let text = String::from_utf8_lossy(content);
        let mut lines = text.lines().map(|line| line.trim().trim_start_matches(['#', ' ', '\u{feff}']));
        let is_prose = |line: &str| line.is_empty() || !line.contains('=') && line.contains(' ');
        lines.all(|line| is_prose(line) || !assigns_secret(line))
    };
    let is_environment = path.file_name().is_some_and(|name| name.to_string_lossy().contains(".env"));
    path.ancestors().skip(1).any(is_test_folder) || is_environment && is_harmless()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_holds_a_secret_only_where_it_spells_one_out() {
        let token = "abc123".repeat(4);
        for (script, holds) in [
            ("export API_KEY=word; exec tool".into(), true),
            (format!("export GH_PAT='ghp_{token}'"), true),
            (format!("#!/usr/bin/python3\nAPI_KEY = \"{token}\""), true),
            (format!("TOKEN={token} exec tool"), true),
            ("URL=https://me:word@example.com".into(), true),
            ("export API_KEY=\"$(pass show api)\"\nexport USE_KEYRING=0".into(), false),
            (format!("export NODE_PATH=\"/store/{token}/lib\"\nSHA256={token}"), false),
            ("key=value\nsorted(items, key=len)".into(), false),
        ] {
            let script: String = script;
            assert_eq!(script_holds_secret(script.as_bytes()), holds, "{script}");
        }
    }

    #[test]
    fn names_tell_secrets_from_samples() {
        for name in [
            ".env",
            ".ENV",
            ".env.local",
            ".env~",
            "#.env#",
            "..env.swp",
            ".netrc~",
            ".id_rsa.swp",
            ".env-prod",
            "_netrc",
            "prod.env",
            "id_ed25519",
            "a.tfstate",
            "a.tfstate.backup",
        ] {
            assert!(has_secret_name(name.as_ref(), false), "{name}");
        }
        for name in [".env.example", "sample.env", "id_ed25519.pub", "environment.py", "key.rs"] {
            assert!(!has_secret_name(name.as_ref(), false), "{name}");
        }
        assert!(has_secret_name(".ssh".as_ref(), true) && !has_secret_name(".env".as_ref(), true));
    }

    #[test]
    fn test_data_and_harmless_defaults_are_told_from_secrets() {
        let cases = [
            ("tests/apps/.env", "TOKEN=abc", true),
            (".env", "# The port to listen on\r\nPORT=3000\r\nAPI_KEY=\r\nPASSWORD=${OTHER}\r\n", true),
            (".env", "PORT=3000\nAPI_KEY=abc", false),
            (".env", "# API_KEY=abc", false),
            (".env", "DATABASE_URL=postgres://me:abc@example.com/app", false),
            (".env", "SERVICE=a1b2c3d4e5f6a7b8c9d0e1f2", false),
            ("contest/id_rsa", "", false),
        ];
        for (path, content, expected) in cases {
            assert_eq!(is_meant_for_all(path.as_ref(), content.as_bytes()), expected, "{path} {content}");
        }
    }

    #[test]
    fn a_login_is_told_from_an_address() {
        for text in
            ["url = https://me:abc@example.com/", "https://abc@example.com", "redis://:abc@example.com"]
        {
            assert!(has_login(text), "{text}");
        }
        for text in [
            "https://example.com/@scope/name",
            "git+ssh://git@example.com/a",
            "https://${A}:${B}@example.com",
        ] {
            assert!(!has_login(text), "{text}");
        }
    }

    #[test]
    fn content_tells_keys_and_logins_from_their_neighbours() {
        let key = format!("-----BEGIN OPENSSH {} KEY-----\nabc", "PRIVATE");
        let cases = [
            ("deploy", format!("# for staging\n{key}"), true),
            ("site.pem", format!("Bag Attributes\n{key}"), true),
            ("account.json", format!("{{\"private_key\": {key:?}}}"), true),
            ("ca.pem", "-----BEGIN CERTIFICATE-----".into(), false),
            ("parser.py", format!("HEADER = {key:?}"), false),
            (".npmrc", "//example.com/:_authToken = abc".into(), true),
            (".npmrc", "save-exact=true\n//example.com/:_authToken=${TOKEN}".into(), false),
        ];
        for (name, content, secret) in cases {
            assert_eq!(has_secret_content(name.as_ref(), content.as_bytes()), secret, "{name}");
        }
    }
}
