//! Recognising the files that are well known to hold secrets.
//!
//! This spares users the usual accidents. It is not a scanner: a token pasted into source code goes in.

use std::path::Path;
use std::sync::LazyLock;

use globset::{GlobBuilder, GlobSet};

use crate::policy::is_credential_folder;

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

#[cfg(test)]
mod tests {
    use super::*;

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
