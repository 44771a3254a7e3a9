//! The format of an agent's file, and where such files are found. `docs/agents.md` describes each key.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::api::{self, Caller, Env, Error, GuestPath, Name, Result, Whole};
use crate::config::files::read_optional;
use crate::policy::{self, HttpScope, Words};

/// The files in `sandboxes/agents`, by their names.
pub const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/agents.rs"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentFile {
    #[serde(rename = "version")]
    _version: Option<Whole<1, 1>>,
    pub program: String,
    /// The command that installs the program, for messages.
    pub install: Option<String>,
    /// Shell commands that run in the sandbox just before the program, whose path is in `$program`. `set --` gives it arguments.
    #[serde(default)]
    pub prepare: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Env,
    /// The user's variables that the agent gets too.
    #[serde(default)]
    pub pass_env: Vec<String>,
    #[serde(default)]
    pub routes: Vec<Route<url::Url>>,
    #[serde(default)]
    pub link_hosts: Vec<String>,
    #[serde(default)]
    pub moved: Vec<MovedPath>,
    #[serde(default)]
    pub show: Vec<HomePath>,
    #[serde(default)]
    pub copy: Vec<HomePath>,
    #[serde(default)]
    pub settings: BTreeMap<HomePath, SettingsFile>,
    #[serde(default)]
    pub set: Overrides,
    #[serde(default)]
    pub conversations: BTreeMap<Name, HomePath>,
    #[serde(default)]
    pub models: Vec<Model>,
    pub login: Option<Login>,
    /// The user accepts that a request to a model may have its provider fetch any URL.
    #[serde(default)]
    pub provider_may_fetch: bool,
}

/// Values to put into settings files.
pub type Overrides = BTreeMap<HomePath, Map<String, Value>>;

/// A variable that gives a path another place on the host.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MovedPath {
    pub path: HomePath,
    pub variable: String,
    /// The path's name in the variable's folder, unless it is that folder.
    pub name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsFile {
    /// The only keys that go in.
    pub keep: Option<Vec<Vec<String>>>,
    pub drop: Vec<Vec<String>>,
    /// Each is the key of a list, and then an entry that stays out.
    pub drop_entries: Vec<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// Without a default, the model counts only if the user has set its URL. It is then the only model, and needs no key unless the
    /// user has named one.
    pub url: Option<BaseUrl>,
    #[serde(default)]
    pub url_from: Vec<Source>,
    pub routes: Vec<Route<String>>,
    #[serde(default)]
    pub keys: Vec<Key>,
    /// A base URL that the user has set gets the login's token too.
    #[serde(default)]
    pub takes_login: bool,
    #[serde(default)]
    pub env: Env,
    #[serde(default)]
    pub set: Overrides,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    /// The variable that holds the placeholder inside.
    pub variable: Source,
    pub header: Option<String>,
    /// Where the key is on the host. The default is that variable.
    pub from: Option<Vec<Source>>,
}

/// A variable's name, or a place in one of the user's files.
#[derive(Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a variable's name, or a table with `file` and `key`")]
pub enum Source {
    Variable(String),
    Setting { file: HomePath, key: Vec<String> },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// The arguments with which the program logs in.
    pub args: Vec<String>,
    /// The files in which the program keeps its login. They hold only placeholders.
    pub files: Vec<HomePath>,
    /// OAuth's token endpoint.
    pub token_url: BaseUrl,
    /// The other requests that logging in takes.
    #[serde(default)]
    pub setup_routes: Vec<Route<url::Url>>,
    /// The requests that get the access token.
    pub routes: Vec<Route<url::Url>>,
    #[serde(default)]
    pub env: Env,
    #[serde(default)]
    pub set: Overrides,
}

/// A path beneath the home folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "GuestPath")]
pub struct HomePath(pub GuestPath);

impl TryFrom<GuestPath> for HomePath {
    type Error = &'static str;

    fn try_from(path: GuestPath) -> std::result::Result<Self, Self::Error> {
        if path.starts_with("~/") { Ok(Self(path)) } else { Err("a path here begins with `~/`") }
    }
}

impl HomePath {
    pub fn relative(&self) -> &Path {
        Path::new(&self.0["~/".len()..])
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct BaseUrl(pub url::Url);

impl TryFrom<String> for BaseUrl {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let is_plain = |url: &url::Url| {
            ["http", "https"].contains(&url.scheme())
                && api::Destination::of_url(url).is_some()
                && url.username().is_empty()
                && url.password().or(url.query()).or(url.fragment()).is_none()
        };
        text.trim()
            .parse()
            .ok()
            .filter(is_plain)
            .map(Self)
            .ok_or("a base URL begins with http:// or https://, and has no login or query")
    }
}

impl BaseUrl {
    pub fn text(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }
}

/// Requests that an agent may send, written as `GET,POST /path` or with a whole URL.
#[derive(Deserialize)]
#[serde(try_from = "String", bound = "Self: TryFrom<String, Error = String>")]
pub struct Route<Target> {
    pub methods: Vec<String>,
    pub target: Target,
}

fn split_route(text: &str) -> std::result::Result<(Vec<String>, &str), String> {
    let (methods, target) =
        text.split_once(' ').ok_or("a route is a method and a path or URL, such as \"POST /v1/messages\"")?;
    Ok((methods.split(',').map(Into::into).collect(), target.trim()))
}

impl TryFrom<String> for Route<String> {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let (methods, path) = split_route(&text)?;
        HttpScope::new(Some(Words::Many(methods.clone())), Some(Words::One(path.into())))?;
        Ok(Self { methods, target: path.into() })
    }
}

impl TryFrom<String> for Route<url::Url> {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        let (methods, url) = split_route(&text)?;
        let BaseUrl(target) = BaseUrl::try_from(url.to_owned())
            .map_err(|_| "this route needs a whole URL, with no login or query")?;
        HttpScope::new(Some(Words::Many(methods.clone())), Some(Words::One(target.path().into())))?;
        Ok(Self { methods, target })
    }
}

impl AgentFile {
    /// Returns the user's own file of this name or else the built-in one, and its name for messages.
    pub fn find(caller: &Caller, name: &Name) -> Result<(Self, String)> {
        let folder = caller.settings_folder().join("fumehood/agents");
        let own = folder.join(format!("{name}.toml"));
        let built_in = BUILT_IN.iter().find(|(known, _)| *known == &**name);
        let (source, bytes) = match (read_optional(&own)?, built_in) {
            (Some(bytes), _) => (own.to_string_lossy().into_owned(), bytes),
            (None, Some((_, text))) => (format!("the built-in agent {name}"), text.as_bytes().into()),
            (None, None) => {
                let files = std::fs::read_dir(&folder).into_iter().flatten().flatten();
                let users = files
                    .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
                let all =
                    BTreeSet::from_iter(BUILT_IN.iter().map(|(name, _)| (*name).to_owned()).chain(users));
                let all = Vec::from_iter(all).join(", ");
                return Err(Error::not_found(format!(
                    "there is no agent `{name}`. Name one of {all}, or describe it in {}",
                    own.display()
                )));
            }
        };
        let text = crate::util::text::decode(&bytes);
        Ok((policy::parse_toml(source.as_ref(), text.as_deref().map_or(&bytes, str::as_bytes))?, source))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_built_in_file_is_valid() {
        assert!(BUILT_IN.len() >= 4);
        for (name, text) in BUILT_IN {
            let file: AgentFile = policy::parse_toml(name.as_ref(), text.as_bytes()).unwrap();
            assert!(!file.models.is_empty(), "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_path_leads_out_of_the_home_folder(text in r"~?(/(a|\.|\.\.|~|)){0,5}") {
            if let Some(path) = text.parse::<GuestPath>().ok().and_then(|path| HomePath::try_from(path).ok()) {
                let mut parts = path.relative().components().peekable();
                prop_assert!(parts.peek().is_some() && parts.all(|part| matches!(part, std::path::Component::Normal(_))));
            }
        }
    }
}
