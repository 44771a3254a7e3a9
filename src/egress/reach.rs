//! Holds what a sandbox may reach, which grows as its registries and the hints about presets are discovered.

use std::sync::{Arc, Mutex};

use crate::api::{Destination, Preset};
use crate::policy::network::{NetworkAccess, PresetHint, Registry};
use crate::util::lock;

const MAX_REDIRECTS: usize = 512;
/// The most destinations for which a `User-Agent` is remembered.
const MAX_GUESSES: usize = 64;

/// A copy-on-write [`NetworkAccess`], so that each decision works on a snapshot.
pub struct SharedReach(Mutex<Arc<NetworkAccess>>);

impl SharedReach {
    pub fn new(reach: NetworkAccess) -> Self {
        Self(Mutex::new(Arc::new(reach)))
    }

    pub fn snapshot(&self) -> Arc<NetworkAccess> {
        lock(&self.0).clone()
    }

    /// Adds the registries that the package managers have named.
    pub fn add_registries(&self, registries: Vec<Registry>) {
        Arc::make_mut(&mut lock(&self.0)).registries.extend(registries);
    }

    /// Adds a host that a registry has named for its files. `only` limits it to the target of one redirect.
    pub fn add_file_host(&self, preset: Preset, at: Destination, only: Option<String>) {
        let mut reach = lock(&self.0);
        let is_known = |known: &Registry| {
            known.preset == preset
                && known.at == at
                && (known.redirect_target.is_none() || known.redirect_target == only)
        };
        if reach.registries.iter().any(is_known) {
            return;
        }
        let registries = &mut Arc::make_mut(&mut reach).registries;
        if registries.len() > MAX_REDIRECTS
            && let Some(oldest) = registries.iter().position(|known| known.redirect_target.is_some())
        {
            registries.remove(oldest);
        }
        let is_pinned = registries
            .iter()
            .any(|known| known.is_pinned && known.at.host == at.host && !at.host.is_loopback());
        if registries.len() <= MAX_REDIRECTS {
            registries.push(Registry { preset, at, is_pinned, redirect_target: only });
        }
    }

    pub fn add_hints(&self, hints: Vec<PresetHint>) {
        Arc::make_mut(&mut lock(&self.0)).hints.extend(hints);
    }

    /// Adds a hint that rests only on a `User-Agent`.
    pub fn add_guess(&self, preset: Preset, at: Destination) {
        let guess = PresetHint { preset, at, is_certain: false };
        let mut reach = lock(&self.0);
        let guesses = reach.hints.iter().filter(|hint| !hint.is_certain).count();
        if guesses < MAX_GUESSES && !reach.hints.contains(&guess) {
            Arc::make_mut(&mut reach).hints.push(guess);
        }
    }
}
