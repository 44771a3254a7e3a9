//! What one language needs in one folder of a project, and the reading of that folder's manifests.

use std::path::Path;

use crate::api::Preset;
use crate::store::read_settings;
use crate::util::text;

/// The longest version, or range of versions, that is taken from a file.
const MAX_VERSION: usize = 64;

/// The part of a project that is in one language and one folder.
pub struct Component {
    pub preset: Preset,
    /// The built-in template that has its tools.
    pub template: Option<&'static str>,
    /// A command that succeeds where the tools are installed.
    pub check: &'static str,
    pub setup: Vec<String>,
    /// The files that `setup` reads, or `None` if it may read anything.
    pub(super) inputs: Option<Vec<String>>,
}

/// A folder that is searched for manifests.
pub struct Folder<'a>(pub &'a Path);

impl Folder<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).is_file()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let bytes = read_settings(&self.0.join(name)).ok()?;
        Some(String::from_utf8_lossy(text::strip_bom(&bytes)).replace('\0', ""))
    }

    /// Returns whether this folder's component also covers the folders below.
    pub fn covers(&self, component: &Component) -> bool {
        match component.preset {
            Preset::Npm => {
                self.has("pnpm-workspace.yaml")
                    || self.text("package.json").is_some_and(|text| text.contains("\"workspaces\""))
            }
            Preset::Pip => !component.setup.is_empty(),
            _ => true,
        }
    }

    /// Detects a Rust component. It has no set-up: Cargo fetches as it builds, and cannot fetch from its manifests
    /// alone.
    pub fn rust(&self) -> Option<Component> {
        self.has("Cargo.toml").then_some(Component {
            preset: Preset::Cargo,
            template: Some("rust"),
            check: "cargo --version",
            setup: Vec::new(),
            inputs: None,
        })
    }

    pub fn go(&self) -> Option<Component> {
        let inputs = Some(["go.mod", "go.sum", "go.work*"].map(Into::into).into());
        self.has("go.mod").then(|| Component {
            preset: Preset::Go,
            template: Some("go"),
            check: "go version",
            setup: vec!["go mod download".into()],
            inputs,
        })
    }

    pub fn conda(&self) -> Option<Component> {
        let is_used = self.has("environment.yml") || self.has("environment.yaml");
        is_used.then_some(Component {
            preset: Preset::Conda,
            template: None,
            check: "true",
            setup: Vec::new(),
            inputs: None,
        })
    }
}

/// Returns whether the text is a version or a range of versions, and so names no URL, path or other package.
pub fn is_version(text: &str) -> bool {
    text.len() <= MAX_VERSION
        && text
            .trim_start_matches(['^', '~', '<', '>', '=', '!', ' '])
            .starts_with(|first: char| first.is_ascii_digit())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-^~<>=!*|, ".contains(letter))
}
