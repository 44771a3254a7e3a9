//! Holds what presets resolve to: registries, logins, and settings for the sandbox's own package managers.

use std::collections::BTreeSet;

use url::Url;

use crate::api::{Destination, Preset};
use crate::policy::network::{Credential, Registry};

/// The settings that one package manager reported.
#[derive(Debug, Clone)]
pub struct Settings {
    pub(super) preset: Preset,
    /// Whether the user chose these settings, and not a caller.
    pub(super) is_pinned: bool,
    /// The registries' URLs, without their logins.
    pub(super) registries: Vec<Url>,
    /// Each login comes with the length of the path that it is for. The longest match is sent.
    pub(super) logins: Vec<(usize, Credential)>,
    pub(super) warnings: Vec<String>,
    /// These variables and files point the sandbox's own package manager at the registries.
    pub(in crate::egress) env: Vec<(String, String)>,
    pub(in crate::egress) files: Vec<(String, String)>,
}

/// The settings of all the package managers that were asked.
#[derive(Default, Clone)]
pub struct ResolvedPresets {
    /// The presets that were asked about, whatever the answer was.
    pub(super) presets: BTreeSet<Preset>,
    pub(in crate::egress) settings: Vec<Settings>,
    pub(in crate::egress) warnings: Vec<String>,
}

impl ResolvedPresets {
    pub fn registries(&self) -> Vec<Registry> {
        let mut registries = Vec::new();
        for Settings { preset, is_pinned, registries: urls, .. } in &self.settings {
            for at in urls.iter().flat_map(Destination::of_url) {
                let registry = Registry { preset: *preset, at, is_pinned: *is_pinned, redirect_target: None };
                if !registries.contains(&registry) {
                    registries.push(registry);
                }
            }
        }
        registries
    }

    /// Returns the logins in the order in which they are tried: the one for the longest path comes first.
    pub(in crate::egress) fn logins(&self) -> Vec<Credential> {
        let mut logins: Vec<_> = self.settings.iter().flat_map(|settings| &settings.logins).collect();
        logins.sort_by_key(|(length, _)| std::cmp::Reverse(*length));
        logins.into_iter().map(|(_, login)| login.clone()).collect()
    }

    /// Returns each registry's URL with its preset.
    pub(super) fn indexes(&self) -> impl Iterator<Item = (Preset, &Url)> {
        self.settings.iter().flat_map(|settings| settings.registries.iter().map(|url| (settings.preset, url)))
    }

    pub fn urls(&self) -> Vec<&str> {
        self.settings.iter().flat_map(|settings| &settings.registries).map(Url::as_str).collect()
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
