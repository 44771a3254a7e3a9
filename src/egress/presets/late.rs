//! Presets that are allowed while a sandbox runs, by an approval or by a change to the config.
//!
//! A preset's registries and logins are never given to a sandbox before policy allows that preset.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Findings, metadata};
use crate::api::Preset;
use crate::egress::Egress;
use crate::policy::network::Registry;
use crate::util::lock;

impl Egress {
    /// Returns what a preset would stand for in this sandbox. It opens nothing.
    pub async fn registries_of(&self, preset: Preset) -> Vec<Registry> {
        let mut known = self.survey.findings().registries();
        known.retain(|registry| registry.preset == preset);
        if !known.is_empty() {
            return known;
        }
        let found = self.finder.find([preset].into()).await.registries();
        if !found.is_empty() {
            // The package manager may have been installed since it was last asked.
            Arc::make_mut(&mut lock(&self.survey.findings)).presets.remove(&preset);
        }
        found
    }

    /// Gives the proxy the registries and logins of each preset that has been allowed since the last call.
    pub async fn load_new_presets(&self) {
        if self.new_presets().is_empty() {
            return;
        }
        let _turn = self.survey.loading.lock().await;
        let presets = self.new_presets();
        if presets.is_empty() {
            return;
        }
        let found = self.finder.find(presets).await;
        self.survey.unread.lock().await.extend(metadata::usual_pages(&found));
        Arc::make_mut(&mut lock(&self.reach)).registries.extend(found.registries());
        let Findings { presets, settings, warnings } = found;
        let mut findings = lock(&self.survey.findings);
        let findings = Arc::make_mut(&mut findings);
        findings.presets.extend(presets);
        findings.settings.extend(settings);
        findings.warnings.extend(warnings);
    }

    fn new_presets(&self) -> BTreeSet<Preset> {
        let allowed = self.policy().map(|policy| policy.presets(&self.reach())).unwrap_or_default();
        &allowed - &self.survey.findings().presets
    }
}
