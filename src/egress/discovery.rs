//! Discovers registries while a sandbox runs: those of newly allowed presets, and the hosts of their files.
//!
//! An approval or a change to the config can allow a preset at any time. A preset's registries and logins are never
//! given to a sandbox before policy allows that preset.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, Limited};
use url::Url;

use super::admission::Admission;
use super::authorize::{Authorized, Authorizer};
use super::client::HttpClient;
use super::presets::{self, Hints, Registries, RegistryFinder};
use super::relay::{self, Tasks};
use super::target::Target;
use super::upstream::HttpVersion;
use crate::api::{Destination, Preset};
use crate::policy::network::{self, Attempt, Registry};

const PAGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE: usize = 16 << 20;

pub struct Discovery {
    admission: Arc<Admission>,
    registries: Arc<Registries>,
    authorizer: Arc<Authorizer>,
    client: Arc<HttpClient>,
    finder: Arc<dyn RegistryFinder>,
    hints: Hints,
    /// This lock is held while the package managers are asked about newly allowed presets.
    loading_lock: tokio::sync::Mutex<()>,
    /// Pages that most registries have. Each page is read once, when some host is first about to be refused.
    unread_pages: tokio::sync::Mutex<Vec<(Preset, Url)>>,
}

impl Discovery {
    pub fn new(
        admission: Arc<Admission>,
        registries: Arc<Registries>,
        authorizer: Arc<Authorizer>,
        client: Arc<HttpClient>,
        finder: Arc<dyn RegistryFinder>,
        tasks: Tasks,
    ) -> Self {
        Self {
            hints: Hints::new(admission.clone(), finder.clone(), tasks),
            loading_lock: tokio::sync::Mutex::default(),
            unread_pages: presets::usual_pages(&registries.presets()).into(),
            admission,
            registries,
            authorizer,
            client,
            finder,
        }
    }

    /// Gives the registries the chance to name the attempt's host as theirs, before that host is refused.
    pub async fn discover_for(&self, attempt: &Attempt) {
        self.load_new_presets().await;
        self.read_registry_pages(attempt).await;
        self.hints.learn_for(attempt).await;
    }

    /// Guesses a destination's preset from the `User-Agent`. With a lock file, a package manager goes straight to the
    /// host of the files, which no setting names, so nothing else tells the preset.
    pub fn guess_preset(&self, to: &Destination, headers: &HeaderMap) {
        let user_agent = headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
        if let Some(preset) = user_agent.and_then(presets::preset_of_user_agent) {
            self.admission.base_reach.add_guess(preset, to.clone());
        }
    }

    /// Returns the registries that a preset would stand for in this sandbox, without allowing them.
    pub async fn registries_of(&self, preset: Preset) -> Vec<Registry> {
        let mut known = self.registries.presets().registries();
        known.retain(|registry| registry.preset == preset);
        if !known.is_empty() {
            return known;
        }
        let found = self.finder.find([preset].into()).await.registries();
        if !found.is_empty() {
            // The package manager may have been installed since it was last asked.
            self.registries.mark_unresolved(preset);
        }
        found
    }

    /// Loads the registries and logins of each preset that has been allowed since the last call.
    pub async fn load_new_presets(&self) {
        if self.registries.unresolved().is_empty() {
            return;
        }
        let _guard = self.loading_lock.lock().await;
        let unresolved = self.registries.unresolved();
        if unresolved.is_empty() {
            return;
        }
        let found = self.finder.find(unresolved).await;
        self.unread_pages.lock().await.extend(presets::usual_pages(&found));
        self.registries.add(found);
    }

    /// Reads the unread pages until the attempt's host is known or allowed.
    async fn read_registry_pages(&self, attempt: &Attempt) {
        let is_known = || {
            self.admission.reach().registries.iter().any(|known| {
                known.redirect_target.is_none()
                    && known.at.host == attempt.host
                    && attempt.port.is_none_or(|port| port == known.at.port)
            }) || self.admission.would_allow(attempt)
        };
        if self.registries.presets().settings.is_empty() || is_known() {
            return;
        }
        let mut unread = self.unread_pages.lock().await;
        unread.extend(self.registries.take_latest_page());
        while let Some((preset, page)) = unread.last().cloned().filter(|_| !is_known()) {
            let content = tokio::time::timeout(PAGE_TIMEOUT, self.fetch(&page))
                .await
                .ok()
                .flatten()
                .unwrap_or_default();
            unread.pop();
            self.registries.mark_read(&page);
            for at in presets::file_hosts(preset, &page, &String::from_utf8_lossy(&content)) {
                self.admission.base_reach.add_file_host(preset, at, None);
            }
        }
    }

    async fn fetch(&self, page: &Url) -> Option<hyper::body::Bytes> {
        let target = Target::new(Destination::of_url(page)?, page.scheme() == "https");
        let seen = network::Request {
            methods: vec!["GET".into()],
            target: page.path().into(),
            ..Default::default()
        };
        let request = Request::get("/")
            .header(header::ACCEPT, "application/vnd.npm.install-v1+json, text/html, */*;q=0.5");
        let mut request = request
            .header(header::USER_AGENT, concat!("fumehood/", env!("CARGO_PKG_VERSION")))
            .body(relay::empty())
            .ok()?;
        let Authorized { permit, mask, .. } =
            self.authorizer.authorize(&target, seen, &mut request, None).await.ok()??;
        let response =
            self.client.send(permit, &target, HttpVersion::Any, request, mask.as_ref()).await.ok()?;
        let body = response.status().is_success().then(|| response.into_body())?;
        Some(relay::boxed(Limited::new(body, MAX_PAGE)).collect().await.ok()?.to_bytes())
    }
}
