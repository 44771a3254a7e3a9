//! Runs the scripts that ask package managers for their settings, and caches their output.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join_all};

use super::managers;
use super::resolved::{ResolvedPresets, Settings};
use crate::api::{Caller, Digest, Preset};
use crate::policy::network::{PresetHint, Registry};
use crate::util::{lock, program};

const SCRIPT_TIMEOUT: Duration = Duration::from_secs(20);
/// A script is run again after this long, or as soon as one of the usual settings files changes.
const CACHE_TTL: Duration = Duration::from_secs(600);

/// Asks the package managers on behalf of one running sandbox.
#[async_trait::async_trait]
pub trait RegistryFinder: Send + Sync {
    /// Finds what these presets stand for, as for a new sandbox.
    async fn find(&self, presets: BTreeSet<Preset>) -> ResolvedPresets;

    /// Finds the registries of every preset. Only the host's package managers are asked.
    async fn hints(&self) -> Vec<PresetHint>;
}

/// The environment in which the host's package managers are asked.
pub struct HostEnvironment<'a> {
    pub caller: &'a Caller,
    /// A `PATH` that has none of the project's folders.
    pub path: OsString,
}

/// A new sandbox on an image, before any file has gone into it.
pub struct UnmodifiedTemplate<'a> {
    pub image: &'a Digest,
    pub is_users_choice: bool,
    pub cargo_home: Option<&'a str>,
    /// Runs a script in the sandbox, and returns its output if it succeeds.
    pub run: &'a (dyn Fn(&'static str) -> BoxFuture<'a, Option<String>> + Sync),
}

/// Resolves presets, and caches the scripts' output. The output may hold logins, so it stays in memory.
#[derive(Default, Clone)]
pub struct PresetResolver(Arc<Mutex<HashMap<String, (Instant, String)>>>);

impl PresetResolver {
    /// Resolves the presets on the host, and in the template where the host has no such package manager.
    pub async fn find(
        &self,
        presets: BTreeSet<Preset>,
        host: &HostEnvironment<'_>,
        template: Option<&UnmodifiedTemplate<'_>>,
    ) -> ResolvedPresets {
        let mut resolved = ResolvedPresets { presets: presets.clone(), ..ResolvedPresets::default() };
        for (preset, found) in presets
            .iter()
            .zip(join_all(presets.iter().map(|&preset| self.resolve(preset, host, template))).await)
        {
            if found.iter().all(|settings| settings.registries.is_empty()) {
                resolved.warnings.push(format!("@{preset} allows nothing: no such package manager, on the host or in the template, named a registry"));
            }
            resolved.warnings.extend(found.iter().flat_map(|settings| settings.warnings.clone()));
            resolved.settings.extend(found);
        }
        resolved
    }

    /// Returns each manager's registries, both with the user's settings and without them.
    pub async fn hints(&self, host: &HostEnvironment<'_>) -> Vec<PresetHint> {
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
        let registries = ResolvedPresets { settings, ..ResolvedPresets::default() }.registries();
        registries
            .into_iter()
            .map(|Registry { preset, at, .. }| PresetHint { preset, at, is_certain: true })
            .collect()
    }

    async fn on_host(&self, script: &str, host: &HostEnvironment<'_>) -> Option<String> {
        let caller = host.caller;
        let changed = managers::SETTINGS_FILES
            .map(|file| caller.expand(file).metadata().and_then(|file| file.modified()).ok());
        let key = format!("{script} {:?} {:?} {:?} {changed:?}", caller.home, caller.variables, host.path);
        self.cached(key, run_on_host(script, host)).await
    }

    async fn resolve(
        &self,
        preset: Preset,
        host: &HostEnvironment<'_>,
        template: Option<&UnmodifiedTemplate<'_>>,
    ) -> Vec<Settings> {
        let script = managers::script(preset);
        let on_host = self.on_host(script, host).await;
        // An image's system packages are its own, whatever the host has.
        let in_template = match template.filter(|_| on_host.is_none() || preset == Preset::Apt) {
            Some(template) => {
                self.cached(format!("{preset} {}", template.image), async { (template.run)(script).await })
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

    async fn cached(&self, key: String, ask: impl Future<Output = Option<String>>) -> Option<String> {
        lock(&self.0).retain(|_, (asked, _)| asked.elapsed() < CACHE_TTL);
        if let Some((_, known)) = lock(&self.0).get(&key) {
            return Some(known.clone());
        }
        let answer = tokio::time::timeout(SCRIPT_TIMEOUT, ask).await.ok()??;
        lock(&self.0).insert(key, (Instant::now(), answer.clone()));
        Some(answer)
    }
}

async fn run_on_host(script: &str, HostEnvironment { caller, path }: &HostEnvironment<'_>) -> Option<String> {
    // A process that the script leaves behind must not hold the pipe for standard error open.
    let script = format!("exec 2>/dev/null\n{script}");
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", &script])
        .envs(&caller.variables)
        .env("HOME", &caller.home)
        .env("PATH", path)
        .current_dir("/");
    let output = program::output_async(command.stdin(Stdio::null()), SCRIPT_TIMEOUT).await.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
