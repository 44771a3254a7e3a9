//! The checked strings that arguments are made of. Each limit on a size is stated here.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub(super) use super::macros::display_as_serialized;

pub const WORKDIR: &str = "/workspace";
/// The home folder of a sandbox that cannot use the user's home path. In any other `host` sandbox, this path is a link
/// to the user's home path.
pub const SANDBOX_HOME: &str = "/home/agent";

/// Returns whether a sandbox can mount a folder at this host path without hiding anything that it needs.
pub fn may_be_mounted_at(path: &std::path::Path) -> bool {
    const NEEDED: [&str; 6] =
        ["/tmp", "/var/tmp", "/usr/local/bin", "/usr/local/lib", "/usr/share", "/usr/include"];
    const NEEDED_WHOLE: [&str; 12] = [
        WORKDIR,
        "/dev",
        "/proc",
        "/sys",
        "/etc",
        "/bin",
        "/sbin",
        "/lib",
        "/lib64",
        "/usr/bin",
        "/usr/sbin",
        "/usr/lib",
    ];
    path.is_absolute()
        && !NEEDED.iter().any(|needed| std::path::Path::new(needed).starts_with(path))
        && !NEEDED_WHOLE.iter().any(|needed| path.starts_with(needed))
}

/// Linux takes 128 KiB in one argument or variable.
const MAX_COMMAND: usize = 120 << 10;
const MAX_ENV: usize = 120 << 10;
const MAX_PATH: usize = 4095;
pub const MAX_CONTENT: usize = 16 << 20;

/// Defines a string type whose values have passed `$check`, which may also normalize them.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let check: fn(String) -> Result<String, String> = $check;
                check(text).map(Self)
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                text.to_owned().try_into()
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string"})
            }
        }
    };
}

fn check_size(text: String, limit: usize, advice: &str) -> Result<String, String> {
    if text.len() > limit {
        return Err(format!("{} bytes is over the limit of {limit}{advice}", text.len()));
    }
    Ok(text)
}

/// Checks that a system call would accept the text: it is not empty, holds no NUL, and fits the limit.
fn check_c_string(text: String, limit: usize, advice: &str) -> Result<String, String> {
    if text.is_empty() {
        Err("it is empty".into())
    } else if text.contains('\0') {
        Err("it holds a NUL character".into())
    } else {
        check_size(text, limit, advice)
    }
}

macro_rules! random_id {
    ($name:ident, $prefix:literal) => {
        checked_string!($name, |text| match text.strip_prefix($prefix) {
            Some(digits) if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) => Ok(text),
            _ => Err(concat!("an id is ", $prefix, " and hex digits").into()),
        });

        impl $name {
            pub const PREFIX: &str = $prefix;

            pub fn random() -> super::Result<Self> {
                let random = getrandom::u64().map_err(super::Error::internal)?;
                Ok(Self(format!("{}{:012x}", $prefix, random >> 16)))
            }
        }
    };
}

random_id!(SandboxId, "sb_");
random_id!(SnapshotId, "snap_");
random_id!(ApprovalId, "ask_");
random_id!(UndoId, "undo_");

/// Returns 256 random bits, in hex.
pub fn random_secret() -> super::Result<String> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(super::Error::internal)?;
    Ok(Digest::from_sha256(secret).hex().into())
}

checked_string!(UserName, |text| {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-:$".contains(c));
    if is_plain && (1..=130).contains(&text.len()) {
        Ok(text)
    } else {
        Err("a user is a name or a number, such as root".into())
    }
});

checked_string!(Branch, |text| {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
            && !(part.contains("..") || part.ends_with('.') || part.ends_with(".lock"))
    };
    let is_reserved = text.ends_with("HEAD")
        || ["refs/", "heads/", "tags/", "remotes/"].iter().any(|start| text.starts_with(start));
    if text.len() <= 200 && text.split('/').all(is_part) && !is_reserved {
        Ok(text)
    } else {
        Err("a branch is up to 200 letters, digits, `.`, `_`, `-` and `/`, that git takes as a name, such as agent/fix-login"
            .into())
    }
});

checked_string!(
    /// What a caller calls a sandbox or a snapshot. It never looks like an id.
    Name,
    |text| {
        let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !plain || text.len() > 63 || !text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            Err("a name is 1 to 63 letters, digits, `.`, `_` and `-`, and begins with a letter or digit".into())
        } else if text.starts_with(SandboxId::PREFIX) || text.starts_with(SnapshotId::PREFIX) {
            Err("only ids begin with `sb_` or `snap_`; choose another name".into())
        } else {
            Ok(text)
        }
    }
);

checked_string!(
    /// An id or a name, not yet looked up.
    Reference,
    |text| check_c_string(text.trim().to_owned(), 512, "")
);

impl From<SnapshotId> for Reference {
    fn from(id: SnapshotId) -> Self {
        Self(id.0)
    }
}

impl From<SandboxId> for Reference {
    fn from(id: SandboxId) -> Self {
        Self(id.0)
    }
}

checked_string!(
    /// A SHA-256, as images spell it. It is safe in a file's name.
    Digest,
    |text| match text.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) => Ok(text),
        _ => Err("a digest is `sha256:` and 64 lower-case hex digits".into()),
    }
);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_sha256(<sha2::Sha256 as sha2::Digest>::digest(bytes).into())
    }

    pub fn from_sha256(hash: [u8; 32]) -> Self {
        Self(hash.iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}")))
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }
}

checked_string!(CommandLine, |text| check_c_string(
    text,
    MAX_COMMAND,
    "; put the script in a file with write_file, and run that"
));
checked_string!(Content, |text| check_size(
    text,
    MAX_CONTENT,
    "; send it in parts, with write_file and `append`"
));
checked_string!(NameList, |text| check_c_string(text, 4096, ""));
checked_string!(Reason, |text| check_c_string(text, 500, "; say it in a sentence"));
checked_string!(
    /// A URL in its normal form, with no login, query or fragment. An `ssh://` URL may name a user.
    Place,
    |text| match url::Url::parse(&text) {
        Ok(mut url)
            if (url.username().is_empty() || url.scheme() == "ssh")
                && url.query().or(url.fragment()).or(url.password()).is_none() =>
        {
            let host = url.host_str().and_then(|host| host.parse::<super::Host>().ok()).ok_or("a URL needs a host")?;
            url.set_host(Some(&host.to_string())).map_err(|error| error.to_string())?;
            Ok(url.into())
        }
        _ => Err("give a whole URL with no login or query, such as https://git.example.com/app.git".into()),
    }
);
checked_string!(IdempotencyKey, |text| check_c_string(text, 255, ""));
checked_string!(HostPath, |text| check_c_string(text, MAX_PATH, ""));

checked_string!(
    /// A path in a sandbox, beginning with `/` or `~`, with no `.` or `..` left in it.
    GuestPath,
    |text| {
        let text = check_c_string(text, MAX_PATH, "")?;
        let (mut parts, rest) = match text.split_at_checked(1) {
            Some(("~", rest)) if rest.is_empty() || rest.starts_with('/') => (vec!["~"], rest),
            Some(("/", rest)) => (vec![""], rest),
            _ => (WORKDIR.split('/').collect(), &text[..]),
        };
        for part in rest.split('/') {
            match (part, &parts[..]) {
                ("..", ["~"]) => return Err("`..` cannot lead out of `~`; give an absolute path".into()),
                ("" | ".", _) | ("..", [_]) => {}
                ("..", _) => drop(parts.pop()),
                _ => parts.push(part),
            }
        }
        check_size(if parts == [""] { "/".into() } else { parts.join("/") }, MAX_PATH, "")
    }
);

impl GuestPath {
    /// Returns the path relative to the workspace, or `None` if the path is outside it.
    pub fn in_workspace(&self) -> Option<&std::path::Path> {
        std::path::Path::new(&self.0).strip_prefix(WORKDIR).ok()
    }

    /// Replaces the leading folder `from` with `to`, which is another name for the same folder. Returns `None` if the
    /// path does not start with `from`.
    pub fn replace_prefix(&self, from: &str, to: &str) -> Option<Self> {
        let rest = self.0.strip_prefix(from).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
        Some(Self(format!("{to}{rest}")))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Env(BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, String>> for Env {
    type Error = String;

    fn try_from(variables: BTreeMap<String, String>) -> Result<Self, String> {
        let size: usize = variables.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
        if size > MAX_ENV {
            return Err(format!("{size} bytes of variables is over the limit of {MAX_ENV}"));
        }
        match variables
            .iter()
            .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
        {
            Some((name, _)) => Err(format!(
                "{name:?} cannot be set: a name needs a character and no `=`, and nothing may hold NUL"
            )),
            None => Ok(Self(variables)),
        }
    }
}

impl Env {
    pub fn iter(&self) -> impl Iterator<Item = (String, String)> {
        self.0.clone().into_iter()
    }

    /// Keeps the variables for which `value` returns a new value, and gives each that value.
    pub fn filter_map(&self, value: impl Fn(&str, &str) -> Option<String>) -> Self {
        Self(self.0.iter().filter_map(|(name, old)| Some((name.clone(), value(name, old)?))).collect())
    }

    /// Returns these variables merged with those of `other`, which take precedence.
    pub fn with(&self, other: &Self) -> Result<Self, String> {
        self.iter().chain(other.iter()).collect::<BTreeMap<_, _>>().try_into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn guest_paths_take_one_form() {
        let cases = [
            ("a/b", "/workspace/a/b"),
            (".", "/workspace"),
            ("./a//b/../c/", "/workspace/a/c"),
            ("../../../etc", "/etc"),
            ("/..", "/"),
            ("~", "~"),
            ("~/.config/./x", "~/.config/x"),
            ("~backup", "/workspace/~backup"),
            ("é", "/workspace/é"),
        ];
        for (given, normal) in cases {
            assert_eq!(&*given.parse::<GuestPath>().unwrap(), normal);
        }
        for bad in ["", "a\0b", "~/../x"] {
            assert!(bad.parse::<GuestPath>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_name_never_looks_like_an_id() {
        assert!("build-1.x".parse::<Name>().is_ok());
        for bad in ["", "-x", "a b", "a/b", "sb_12", "snap_x", &"n".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_normal_path_has_no_dots_and_stays_as_it_is(text in "[a~./é]{1,16}") {
            if let Ok(path) = text.parse::<GuestPath>() {
                prop_assert!(path.starts_with(['/', '~']));
                prop_assert!(path.split('/').all(|part| part != "." && part != ".."));
                prop_assert_eq!(path.parse::<GuestPath>().unwrap(), path);
            }
        }
    }
}
