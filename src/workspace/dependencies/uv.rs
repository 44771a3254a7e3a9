//! Keeps a project that uv has installed into its virtual environment fresh in a copy.
//!
//! uv records when the project's manifests last changed and when its `src` folder was made, and builds the project
//! again if either time differs. No copy can keep those times, so uv's cache file is rewritten with the copy's own.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Dependencies;
use crate::wire::{Times, Timestamp};
use crate::workspace::{Tree, host_file};

const CACHE_FILE: &str = "uv_cache.json";
const ORIGIN: &str = "direct_url.json";
const MANIFESTS: [&str; 3] = ["pyproject.toml", "setup.py", "setup.cfg"];

/// A package from a folder of the project, which is up to date on the host. Its paths are from the project's top.
#[derive(Clone)]
pub struct UvInstall {
    pub cache_file: PathBuf,
    /// The manifests, and then `src` if there is one.
    pub inputs: Vec<PathBuf>,
    content: Value,
}

impl UvInstall {
    /// Finds the project's packages that are installed and up to date in its virtual environments. This blocks.
    pub fn find(top: &Path, dependencies: &Dependencies) -> Vec<Self> {
        let environments = (dependencies.roots.iter()).filter_map(|(path, _, node)| {
            Some((path.join("lib"), node.folder()?.get("lib".as_ref())?.folder()?))
        });
        let sites = environments.flat_map(|(path, lib)| folders(path, lib)).filter_map(|(path, python)| {
            Some((path.join("site-packages"), python.get("site-packages".as_ref())?.folder()?))
        });
        let packages = sites.flat_map(|(path, site)| folders(path, site));
        let local = packages.filter(|(_, package)| package.nodes.contains_key(OsStr::new(ORIGIN)));
        local.filter_map(|(path, _)| Self::read(top, &path)).collect()
    }

    fn read(top: &Path, package: &Path) -> Option<Self> {
        let parse = |name| {
            serde_json::from_slice::<Value>(&host_file::read_small(&top.join(package).join(name)).ok()?).ok()
        };
        let source = url::Url::parse(parse(ORIGIN)?["url"].as_str()?).ok()?.to_file_path().ok()?;
        let folder = source.strip_prefix(top).ok()?;
        // Such a project has uv go by other files.
        let manifest = host_file::read_small(&source.join(MANIFESTS[0])).unwrap_or_default();
        if String::from_utf8_lossy(&manifest).contains("cache-keys") {
            return None;
        }
        let manifests = MANIFESTS.iter().filter(|name| source.join(name).is_file());
        let src = source.join("src").is_dir().then_some(&"src");
        let inputs = Vec::from_iter(manifests.chain(src).map(|name| folder.join(name)));
        let times_on_host = |path: &PathBuf| top.join(path).metadata().ok().map(|found| Times::of(&found));
        let times: Vec<_> = inputs.iter().map(times_on_host).collect::<Option<_>>()?;
        let install = Self { cache_file: package.join(CACHE_FILE), inputs, content: parse(CACHE_FILE)? };
        (install.cache_info_for(&times) == install.content).then_some(install)
    }

    /// Returns the cache info that uv would write where the inputs have these times.
    pub fn cache_info_for(&self, times: &[Times]) -> Value {
        let as_json =
            |time: Timestamp| json!({"secs_since_epoch": time.seconds, "nanos_since_epoch": time.nanos});
        let mut info = self.content.clone();
        let mut latest = Timestamp::default();
        for (input, times) in self.inputs.iter().zip(times) {
            if !input.ends_with("src") {
                latest = if times.changed > latest { times.changed } else { latest };
            } else if let Some(src) = info.pointer_mut("/directories/src") {
                *src = as_json(times.born);
            }
        }
        let Some(timestamp) = info.get_mut("timestamp") else { return Value::Null };
        *timestamp = as_json(latest);
        info
    }
}

fn folders(path: PathBuf, tree: &Tree) -> impl Iterator<Item = (PathBuf, &Tree)> {
    tree.nodes.iter().filter_map(move |(name, node)| node.folder().map(|inner| (path.join(name), inner)))
}
