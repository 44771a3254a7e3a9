//! The `host` template: which of this machine's folders a sandbox is shown. `sandboxes/host.toml` is the list.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::Deserialize;

use crate::api::Caller;

pub const NAME: &str = "host";

static RECIPE: LazyLock<Recipe> = LazyLock::new(|| {
    toml::from_str(include_str!("../../sandboxes/host.toml")).expect("the built-in template is valid")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    description: String,
    show: Vec<PathBuf>,
    hide: Vec<PathBuf>,
    path: Vec<PathBuf>,
    toolchains: Vec<Toolchain>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Toolchain {
    variable: String,
    #[serde(default)]
    export: bool,
    folders: Vec<PathBuf>,
    show: Vec<PathBuf>,
    path: Option<PathBuf>,
}

pub fn description() -> &'static str {
    &RECIPE.description
}

/// The variables by which a client tells where its toolchains are.
pub fn variables() -> impl Iterator<Item = &'static str> {
    RECIPE.toolchains.iter().map(|toolchain| toolchain.variable.as_str())
}

/// The host, as one caller has it.
pub struct Machine<'a> {
    pub caller: &'a Caller,
    /// Further folders that the user wants shown.
    pub extra: &'a [PathBuf],
    /// The user's own folders and files, which stay hidden even where they lie under `/usr`.
    pub private: &'a [&'a Path],
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct View {
    /// Each is shown at its own path, and none lies inside another.
    pub shown: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub path: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
}

impl View {
    pub fn of(machine: &Machine<'_>) -> Self {
        let caller = machine.caller;
        let mut view = Self { env: super::quiet_env(), ..Self::default() };
        let listings = &mut BTreeMap::new();
        view.show(RECIPE.show.iter().flat_map(|pattern| expand(pattern, listings)));
        view.show(machine.extra.iter().cloned());

        let mut toolchain_path = Vec::new();
        for toolchain in &RECIPE.toolchains {
            let named =
                caller.variable(&toolchain.variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
            let mut candidates =
                named.into_iter().chain(toolchain.folders.iter().map(|folder| caller.expand(folder)));
            let Some(folder) = candidates.find(|folder| folder.is_dir() && !caller.home.starts_with(folder))
            else {
                continue;
            };
            view.show(toolchain.show.iter().map(|part| folder.join(part).components().collect()));
            toolchain_path.extend(
                toolchain.path.iter().filter_map(|pattern| expand(&folder.join(pattern), listings).pop()),
            );
            if toolchain.export {
                view.env.insert(toolchain.variable.clone(), folder.display().to_string());
            }
        }

        view.path = [toolchain_path, RECIPE.path.clone()].concat();
        let secrets = RECIPE.hide.iter().map(PathBuf::as_path).chain(machine.private.iter().copied());
        view.hidden =
            secrets.filter(|path| view.surrounds(path) && path.exists()).map(Path::to_owned).collect();

        // The client's own order decides between versions. Toolchains that it left out come next, and
        // before the system's folders if its PATH was bare.
        let is_seen = |folder: &PathBuf| {
            view.shows(folder) && !view.hidden.iter().any(|hidden| folder.starts_with(hidden))
        };
        let own = std::env::split_paths(caller.variable("PATH").unwrap_or_default());
        let own = Vec::from_iter(own.filter(|folder| is_seen(folder) && !RECIPE.path.contains(folder)));
        for folder in own.into_iter().chain(std::mem::take(&mut view.path)) {
            if !view.path.contains(&folder) {
                view.path.push(folder);
            }
        }
        view
    }

    fn show(&mut self, paths: impl Iterator<Item = PathBuf>) {
        for path in paths {
            if !self.shows(&path) && path.exists() {
                self.shown.retain(|shown| !shown.starts_with(&path));
                self.shown.push(path);
            }
        }
    }

    fn shows(&self, path: &Path) -> bool {
        self.shown.iter().any(|shown| path.starts_with(shown))
    }

    /// Whether `path` would come into view as part of something larger. A client may call `/usr/bin`
    /// its project, and that must not take the programs away.
    fn surrounds(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.shows(parent))
            && !self.path.iter().any(|folder| folder.starts_with(path))
    }
}

/// What a pattern with at most one `*` matches, lowest version first. Each folder is listed once.
fn expand(pattern: &Path, listings: &mut BTreeMap<String, Vec<String>>) -> Vec<PathBuf> {
    let Some((before, after)) = pattern.to_str().and_then(|text| text.split_once('*')) else {
        return vec![pattern.into()];
    };
    let (folder, prefix) = before.rsplit_once('/').unwrap_or_default();
    let listing = listings.entry(folder.into()).or_insert_with(|| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    });
    let mut names = Vec::from_iter(listing.iter().filter(|name| name.starts_with(prefix)));
    names.sort_by_cached_key(|name| {
        name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect::<Vec<u64>>()
    });
    names.iter().map(|name| format!("{folder}/{name}{after}").into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Door;

    fn view(home: &Path, path: &str, extra: &[PathBuf], private: &[&Path]) -> View {
        let variables = [("PATH".into(), path.into())].into();
        let caller = Caller { door: Door::Mcp, home: home.into(), variables, ..Caller::default() };
        View::of(&Machine { caller: &caller, extra, private })
    }

    fn home_with(folders: &[&str]) -> tempfile::TempDir {
        let home = tempfile::tempdir().unwrap();
        folders.iter().for_each(|folder| fs::create_dir_all(home.path().join(folder)).unwrap());
        home
    }

    #[test]
    fn a_toolchain_is_shown_without_what_lies_beside_it() {
        let home = home_with(&[".cargo/bin", ".cargo/credentials.toml", "bin"]);
        let view = view(home.path(), &format!("{}/bin:/usr/bin", home.path().display()), &[], &[]);
        let from_home: Vec<_> = view.shown.iter().filter(|path| path.starts_with(home.path())).collect();
        assert_eq!(from_home, [&home.path().join(".cargo/bin")]);
        assert!(!view.path.contains(&home.path().join("bin")));
    }

    #[test]
    fn the_clients_node_comes_first_or_else_the_newest() {
        let home = home_with(&[".nvm/versions/node/v9.1.0/bin", ".nvm/versions/node/v20.1.0/bin"]);
        let node = |version| home.path().join(format!(".nvm/versions/node/{version}/bin"));
        assert_eq!(view(home.path(), "/usr/bin", &[], &[]).path[0], node("v20.1.0"));
        assert_eq!(view(home.path(), node("v9.1.0").to_str().unwrap(), &[], &[]).path[0], node("v9.1.0"));
    }

    #[test]
    fn a_private_folder_inside_a_shown_one_is_hidden() {
        let home = home_with(&["opt/state"]);
        let (opt, state) = (home.path().join("opt"), home.path().join("opt/state"));
        let view = view(home.path(), state.join(".venv/bin").to_str().unwrap(), &[opt], &[&state]);
        assert!(view.hidden.contains(&state) && !view.path.iter().any(|folder| folder.starts_with(&state)));
    }
}
