//! Holds one sandbox's resolved presets, and learns from its registries' responses where their files are.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use http::{Response, header};
use hyper::body::Incoming;
use url::{Position, Url};

use super::resolved::ResolvedPresets;
use crate::api::{Destination, Preset};
use crate::egress::admission::Admission;
use crate::egress::mask::Mask;
use crate::egress::target::Target;
use crate::policy::network::{self, Registry};
use crate::util::lock;

pub struct Registries {
    admission: Arc<Admission>,
    presets: Mutex<Arc<ResolvedPresets>>,
    /// The page of the package that the sandbox last looked at, for a private registry that lacks the usual pages.
    latest_page: Mutex<Option<(Preset, Url)>>,
}

impl Registries {
    pub fn new(admission: Arc<Admission>, presets: ResolvedPresets) -> Self {
        Self { admission, presets: Mutex::new(Arc::new(presets)), latest_page: Mutex::default() }
    }

    pub fn presets(&self) -> Arc<ResolvedPresets> {
        lock(&self.presets).clone()
    }

    /// Returns the presets that policy allows and that have not been resolved for this sandbox.
    pub fn unresolved(&self) -> BTreeSet<Preset> {
        let allowed =
            self.admission.policy().map(|policy| policy.presets(&self.admission.reach())).unwrap_or_default();
        &allowed - &self.presets().presets
    }

    /// Makes a preset count as unresolved, so that its package manager is asked again.
    pub fn mark_unresolved(&self, preset: Preset) {
        Arc::make_mut(&mut lock(&self.presets)).presets.remove(&preset);
    }

    /// Gives the sandbox the registries and logins of newly allowed presets.
    pub fn add(&self, found: ResolvedPresets) {
        self.admission.base_reach.add_registries(found.registries());
        let mut known = lock(&self.presets);
        let known = Arc::make_mut(&mut known);
        known.presets.extend(found.presets);
        known.settings.extend(found.settings);
        known.warnings.extend(found.warnings);
    }

    pub fn take_latest_page(&self) -> Option<(Preset, Url)> {
        lock(&self.latest_page).take()
    }

    /// Forgets the latest page if it is `page`, which the proxy has just read itself.
    pub fn mark_read(&self, page: &Url) {
        lock(&self.latest_page).take_if(|(_, latest)| latest == page);
    }

    /// Notes what a registry's response tells: the package that the sandbox looked at, or the target of a redirect.
    pub fn learn_from(
        &self,
        target: &Target,
        seen: &network::Request,
        response: &Response<Incoming>,
        mask: Option<&Mask>,
    ) -> Option<()> {
        // With a query, the sandbox could choose where a careless registry redirects to.
        let is_source = |known: &&Registry| {
            known.at == target.to
                && known
                    .redirect_target
                    .as_ref()
                    .map_or(!seen.target.contains('?'), |only| *only == seen.target)
        };
        let preset =
            self.admission.reach().registries.iter().find(is_source).filter(|_| seen.is_download())?.preset;
        let url = Url::parse(&target.uri(&seen.target).ok()?.to_string()).ok()?;
        if response.status().is_success() {
            let is_package = |(preset, index): &(Preset, &Url)| {
                let name = url
                    .as_str()
                    .strip_prefix(index.as_str().trim_end_matches('/'))
                    .and_then(|rest| rest.strip_prefix('/'));
                let is_plain = |name: &str| {
                    !name.is_empty() && !name.replacen("%2f", "", 1).contains(['/', '%', '\\', ';'])
                };
                matches!(preset, Preset::Pip | Preset::Npm)
                    && name.is_some_and(|name| is_plain(name.trim_end_matches('/')))
            };
            let (preset, _) = self.presets().indexes().find(is_package)?;
            *lock(&self.latest_page) = Some((preset, url));
            return Some(());
        }
        let location =
            response.headers().get(header::LOCATION).filter(|_| response.status().is_redirection())?;
        let next = url
            .join(
                location
                    .to_str()
                    .ok()
                    .filter(|text| !mask.is_some_and(|mask| mask.finds_any(text.as_bytes())))?,
            )
            .ok()?;
        let at = Destination::of_url(&next)
            .filter(|at| !seen.target.to_lowercase().contains(&at.host.to_string()))?;
        self.admission.base_reach.add_file_host(
            preset,
            at,
            Some(next[Position::BeforePath..Position::AfterQuery].into()),
        );
        Some(())
    }
}
