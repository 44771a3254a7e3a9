//! Where a registry keeps its files, as it tells itself: in its index, or by a redirect.
//!
//! Only fields that the registry writes are read. What a package's author writes could name any host.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use url::{Position, Url};

use super::Findings;
use crate::api::{Destination, Preset};
use crate::egress::clearance::Cleared;
use crate::egress::exchange::Target;
use crate::egress::mask::Mask;
use crate::egress::upstream::Dialect;
use crate::egress::{Egress, relay};
use crate::policy::network::{self, Attempt, Registry};
use crate::util::lock;

const PAGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAGE: usize = 16 << 20;
const MAX_REDIRECTS: usize = 512;
const MAX_FILE_HOSTS: usize = 8;

/// A sandbox's registries, and the pages that may name more.
#[derive(Default)]
pub struct Survey {
    pub(super) findings: Mutex<Arc<Findings>>,
    /// It is held while the package managers are asked about newly allowed presets.
    pub(super) loading: tokio::sync::Mutex<()>,
    /// Pages that most registries have. Each is read once, when some host is first refused.
    pub(super) unread: tokio::sync::Mutex<Vec<(Preset, Url)>>,
    /// The package that the sandbox last looked at, for a private registry that lacks those.
    latest: Mutex<Option<(Preset, Url)>>,
}

impl Survey {
    pub fn new(findings: Findings) -> Self {
        Self { unread: usual_pages(&findings).into(), findings: Arc::new(findings).into(), ..Self::default() }
    }

    pub fn findings(&self) -> Arc<Findings> {
        lock(&self.findings).clone()
    }
}

/// Returns a page of each registry that is likely to name the hosts of its files.
pub(super) fn usual_pages(findings: &Findings) -> Vec<(Preset, Url)> {
    let page = |(preset, registry): (Preset, &Url)| {
        let name = match preset {
            Preset::Pip => "pip/",
            Preset::Npm => "npm/latest",
            Preset::Cargo => "config.json",
            _ => return None,
        };
        Some((preset, Url::parse(&format!("{}/{name}", registry.as_str().trim_end_matches('/'))).ok()?))
    };
    indexes(findings).filter_map(page).collect()
}

fn indexes(findings: &Findings) -> impl Iterator<Item = (Preset, &Url)> {
    findings.settings.iter().flat_map(|settings| settings.registries.iter().map(|url| (settings.preset, url)))
}

impl Egress {
    /// Before a host is refused, the registries get to say that it is theirs.
    pub(in crate::egress) async fn ask_registries_about(self: &Arc<Self>, attempt: &Attempt) {
        self.load_new_presets().await;
        self.read_registry_pages(attempt).await;
        self.learn_hints_for(attempt).await;
    }

    async fn read_registry_pages(self: &Arc<Self>, attempt: &Attempt) {
        let survey = &self.survey;
        let is_settled = || {
            self.reach().registries.iter().any(|known| {
                known.only.is_none()
                    && known.at.host == attempt.host
                    && attempt.port.is_none_or(|port| port == known.at.port)
            }) || self.would_allow(attempt)
        };
        if survey.findings().settings.is_empty() || is_settled() {
            return;
        }
        let mut unread = survey.unread.lock().await;
        unread.extend(lock(&survey.latest).take());
        while let Some((preset, page)) = unread.last().cloned().filter(|_| !is_settled()) {
            let content = tokio::time::timeout(PAGE_TIMEOUT, self.fetch(&page))
                .await
                .ok()
                .flatten()
                .unwrap_or_default();
            unread.pop();
            lock(&survey.latest).take_if(|(_, latest)| *latest == page);
            for at in file_hosts(preset, &page, &String::from_utf8_lossy(&content)) {
                self.add_registry(preset, at, None);
            }
        }
    }

    async fn fetch(self: &Arc<Self>, page: &Url) -> Option<hyper::body::Bytes> {
        let target = Target { to: Destination::of_url(page)?, is_tls: page.scheme() == "https" };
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
        let Cleared { permit, mask, .. } = self.clear(&target, seen, &mut request, None).await.ok()??;
        let response = self.send(permit, &target, Dialect::Any, request, mask.as_ref()).await.ok()?;
        let body = response.status().is_success().then(|| response.into_body())?;
        Some(Limited::new(body, MAX_PAGE).collect().await.ok()?.to_bytes())
    }

    /// Notes what an answer tells of a registry.
    pub(in crate::egress) fn learn_from(
        &self,
        target: &Target,
        seen: &network::Request,
        response: &Response<Incoming>,
        mask: Option<&Mask>,
    ) -> Option<()> {
        // With a query, the sandbox could choose where a careless registry redirects to.
        let is_source = |known: &&Registry| {
            known.at == target.to
                && known.only.as_ref().map_or(!seen.target.contains('?'), |only| *only == seen.target)
        };
        let preset = self.reach().registries.iter().find(is_source).filter(|_| seen.is_download())?.preset;
        let url = Url::parse(&target.uri(&seen.target).ok()?.to_string()).ok()?;
        if response.status().is_success() {
            let survey = &self.survey;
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
            let (preset, _) = indexes(&survey.findings()).find(is_package)?;
            *lock(&survey.latest) = Some((preset, url));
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
        self.add_registry(preset, at, Some(next[Position::BeforePath..Position::AfterQuery].into()));
        Some(())
    }

    fn add_registry(&self, preset: Preset, at: Destination, only: Option<String>) {
        let mut reach = lock(&self.reach);
        let is_known = |known: &Registry| {
            known.preset == preset && known.at == at && (known.only.is_none() || known.only == only)
        };
        if reach.registries.iter().any(is_known) {
            return;
        }
        let registries = &mut Arc::make_mut(&mut reach).registries;
        if registries.len() > MAX_REDIRECTS
            && let Some(oldest) = registries.iter().position(|known| known.only.is_some())
        {
            registries.remove(oldest);
        }
        let is_pinned = registries
            .iter()
            .any(|known| known.is_pinned && known.at.host == at.host && !at.host.is_loopback());
        if registries.len() <= MAX_REDIRECTS {
            registries.push(Registry { preset, at, is_pinned, only });
        }
    }
}

fn file_hosts(preset: Preset, page: &Url, content: &str) -> Vec<Destination> {
    let json = || serde_json::from_str::<Value>(content).unwrap_or_default();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let links: Vec<String> = match preset {
        Preset::Cargo => text(&json()["dl"]).into_iter().collect(),
        Preset::Npm => {
            let package = json();
            let versions = package["versions"].as_object().into_iter().flat_map(|versions| versions.values());
            versions.chain([&package]).filter_map(|version| text(&version["dist"]["tarball"])).collect()
        }
        _ => {
            let is_file =
                |link: &&str| [".whl", ".tar.gz", ".zip"].iter().any(|ending| link.ends_with(ending));
            content
                .split(" href=\"")
                .skip(1)
                .filter_map(|rest| rest.split(['"', '#', '?']).next())
                .filter(is_file)
                .map(Into::into)
                .collect()
        }
    };
    let mut hosts = Vec::new();
    for at in links.iter().flat_map(|link| page.join(link)).filter_map(|url| Destination::of_url(&url)) {
        if hosts.len() < MAX_FILE_HOSTS && !hosts.contains(&at) {
            hosts.push(at);
        }
    }
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_registrys_own_fields_name_hosts() {
        let cases = [
            (Preset::Cargo, r#"{"dl": "https://files.test/{crate}", "api": "https://other.test"}"#),
            (
                Preset::Npm,
                r#"{"readme": "https://other.test", "versions": {"1": {"dist": {"tarball": "https://files.test/a"}, "x": {"tarball": "https://other.test"}}}}"#,
            ),
            (
                Preset::Pip,
                r#"<a href="//files.test/a.whl#sha256=0">a</a> <a href="https://other.test/">home</a> https://other.test/a.whl"#,
            ),
        ];
        for (preset, content) in cases {
            let hosts = file_hosts(preset, &"https://index.test/a/".parse().unwrap(), content);
            assert_eq!(Vec::from_iter(hosts.iter().map(ToString::to_string)), ["files.test:443"]);
        }
    }
}
