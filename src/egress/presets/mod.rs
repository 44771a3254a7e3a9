//! `@pip`, `@npm` and the rest: asking the user's own package managers where their registries are.
//!
//! No registry's host is written here. Each manager is asked by a short script, on the host and away from
//! any project, or else in a template that nothing has touched yet.

mod hints;
mod late;
mod managers;
mod metadata;

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join_all};
use url::Url;

pub(super) use self::hints::Hints;
pub use self::managers::VARIABLES;
pub use self::metadata::Survey;
use crate::api::{Caller, Destination, Digest, Preset};
use crate::policy::network::{Credential, PresetHint, Registry};
use crate::util::lock;

const SCRIPT_TIMEOUT: Duration = Duration::from_secs(20);
/// An answer is asked for again after this long, or as soon as one of the usual settings files changes.
const KEPT: Duration = Duration::from_secs(600);

/// What one manager said.
#[derive(Debug, Clone)]
pub struct Settings {
    preset: Preset,
    /// The user chose these settings, and not a caller.
    is_pinned: bool,
    /// Without their logins.
    registries: Vec<Url>,
    /// Each with the length of the path that it is for. The longest that fits is sent.
    logins: Vec<(usize, Credential)>,
    warnings: Vec<String>,
    /// What points the sandbox's own manager at them.
    pub(super) env: Vec<(String, String)>,
    pub(super) files: Vec<(String, String)>,
}

/// Asks the package managers on behalf of one running sandbox.
#[async_trait::async_trait]
pub trait RegistryFinder: Send + Sync {
    /// Finds what these presets stand for, as for a new sandbox.
    async fn find(&self, presets: BTreeSet<Preset>) -> Findings;

    /// Finds the registries of every preset. Only the host's package managers are asked.
    async fn hints(&self) -> Vec<PresetHint>;
}

#[derive(Default, Clone)]
pub struct Findings {
    /// The presets that were asked about, whatever the answer was.
    presets: BTreeSet<Preset>,
    pub(super) settings: Vec<Settings>,
    pub(super) warnings: Vec<String>,
}

pub struct OnHost<'a> {
    pub caller: &'a Caller,
    /// With nothing of the project's in it.
    pub path: OsString,
}

/// A new sandbox on an image, before any file has gone into it.
pub struct Pristine<'a> {
    pub image: &'a Digest,
    pub is_users_choice: bool,
    pub cargo_home: Option<&'a str>,
    /// A script's output, if it succeeds.
    pub run: &'a (dyn Fn(&'static str) -> BoxFuture<'a, Option<String>> + Sync),
}

/// Scripts' outputs, which may hold logins, and so stay in memory.
#[derive(Default, Clone)]
pub struct Answers(Arc<Mutex<HashMap<String, (Instant, String)>>>);

impl Answers {
    pub async fn find(
        &self,
        presets: BTreeSet<Preset>,
        host: &OnHost<'_>,
        template: Option<&Pristine<'_>>,
    ) -> Findings {
        let mut findings = Findings { presets: presets.clone(), ..Findings::default() };
        for (preset, found) in
            presets.iter().zip(join_all(presets.iter().map(|&preset| self.of(preset, host, template))).await)
        {
            if found.iter().all(|settings| settings.registries.is_empty()) {
                findings.warnings.push(format!("@{preset} allows nothing: no such package manager, on the host or in the template, named a registry"));
            }
            findings.warnings.extend(found.iter().flat_map(|settings| settings.warnings.clone()));
            findings.settings.extend(found);
        }
        findings
    }

    /// Returns each manager's registries, both with the user's settings and without them.
    pub async fn hints(&self, host: &OnHost<'_>) -> Vec<PresetHint> {
        let scripts = Preset::ALL.into_iter().flat_map(|preset| {
            let script = managers::script(preset);
            let plain = managers::without_settings(preset).map(|line| format!("{line}\n{script}"));
            [script.to_owned()].into_iter().chain(plain).map(move |script| (preset, script))
        });
        let ask = |(preset, script): (Preset, String)| async move {
            let output = self.on_host(&script, host).await?;
            Some(managers::read(preset, &output, false, None, None))
        };
        let settings = join_all(Vec::from_iter(scripts.map(ask))).await.into_iter().flatten().collect();
        let registries = Findings { settings, ..Findings::default() }.registries();
        registries
            .into_iter()
            .map(|Registry { preset, at, .. }| PresetHint { preset, at, is_certain: true })
            .collect()
    }

    async fn on_host(&self, script: &str, host: &OnHost<'_>) -> Option<String> {
        let caller = host.caller;
        let changed =
            managers::FILES.map(|file| caller.expand(file).metadata().and_then(|file| file.modified()).ok());
        let key = format!("{script} {:?} {:?} {:?} {changed:?}", caller.home, caller.variables, host.path);
        self.remembered(key, run_on_host(script, host)).await
    }

    async fn of(&self, preset: Preset, host: &OnHost<'_>, template: Option<&Pristine<'_>>) -> Vec<Settings> {
        let script = managers::script(preset);
        let on_host = self.on_host(script, host).await;
        // An image's system packages are its own, whatever the host has.
        let in_template = match template.filter(|_| on_host.is_none() || preset == Preset::Apt) {
            Some(template) => {
                self.remembered(format!("{preset} {}", template.image), async {
                    (template.run)(script).await
                })
                .await
            }
            None => None,
        };
        let cargo_home = template.and_then(|template| template.cargo_home);
        let read = |output: &str, is_pinned| {
            managers::read(preset, output, is_pinned, on_host.as_deref(), cargo_home)
        };
        let is_pinned = template.is_some_and(|template| template.is_users_choice);
        on_host
            .iter()
            .map(|output| read(output, true))
            .chain(in_template.map(|output| read(&output, is_pinned)))
            .collect()
    }

    async fn remembered(&self, key: String, ask: impl Future<Output = Option<String>>) -> Option<String> {
        lock(&self.0).retain(|_, (asked, _)| asked.elapsed() < KEPT);
        if let Some((_, known)) = lock(&self.0).get(&key) {
            return Some(known.clone());
        }
        let answer = tokio::time::timeout(SCRIPT_TIMEOUT, ask).await.ok()??;
        lock(&self.0).insert(key, (Instant::now(), answer.clone()));
        Some(answer)
    }
}

async fn run_on_host(script: &str, OnHost { caller, path }: &OnHost<'_>) -> Option<String> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command
        .args(["-c", script])
        .envs(&caller.variables)
        .env("HOME", &caller.home)
        .env("PATH", path)
        .current_dir("/");
    let output = command.stdin(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).output().await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Findings {
    pub fn registries(&self) -> Vec<Registry> {
        let mut registries = Vec::new();
        for Settings { preset, is_pinned, registries: urls, .. } in &self.settings {
            for at in urls.iter().flat_map(Destination::of_url) {
                let registry = Registry { preset: *preset, at, is_pinned: *is_pinned, only: None };
                if !registries.contains(&registry) {
                    registries.push(registry);
                }
            }
        }
        registries
    }

    /// Returns the logins in the order in which they are tried: the one for the longest path comes first.
    pub(super) fn logins(&self) -> Vec<Credential> {
        let mut logins: Vec<_> = self.settings.iter().flat_map(|settings| &settings.logins).collect();
        logins.sort_by_key(|(length, _)| std::cmp::Reverse(*length));
        logins.into_iter().map(|(_, login)| login.clone()).collect()
    }

    pub fn urls(&self) -> Vec<&str> {
        self.settings.iter().flat_map(|settings| &settings.registries).map(Url::as_str).collect()
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
