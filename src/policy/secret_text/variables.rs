//! Decides whether an environment variable, or a service's definition, holds a secret.

use super::keywords::{has_random_word, is_secret_variable};
use super::names::{SHORTEST_UNNAMED, certainty, is_among, is_common_word, is_switch, looks_secret};
use super::search::find;
use crate::api::{Env, ServiceSpec};

/// Returns whether a service's variables or commands hold a secret, or the secret value of a variable in `env`.
pub fn service_holds_secret(spec: &ServiceSpec, env: &Env) -> bool {
    let lines = [&spec.command, &spec.health].into_iter().flatten().map(|line| line.to_string());
    let words = spec.arguments.iter().flatten().cloned().chain(spec.env.iter().map(|(_, value)| value));
    let text = Vec::from_iter(lines.chain(words)).join(" ");
    spec.env.iter().any(|(name, value)| is_secret_value(&name, &value))
        || env.iter().any(|(name, value)| is_secret_value(&name, &value) && text.contains(&value))
        || !find(text.as_bytes()).is_empty()
}

/// Returns whether a variable's value must be kept out of what is stored. Every value must, but a plain setting.
pub fn is_secret_value(name: &str, value: &str) -> bool {
    let is_named =
        is_secret_variable(name) && !["PWD", "OLDPWD"].contains(&name) || certainty(name).is_some();
    let names_folders = ["PATH", "DIR", "HOME", "ROOT", "PWD"].iter().any(|end| name.ends_with(end))
        && value.starts_with(['/', '.', '~']);
    let is_harmless = value.len() < SHORTEST_UNNAMED || is_common_word(value) || names_folders;
    !(value.trim().is_empty() || is_switch(value) || is_harmless && !is_named || is_setting(name, value))
}

/// Returns whether the name is of a well-known family of settings, and the value holds nothing like a secret.
fn is_setting(name: &str, value: &str) -> bool {
    /// The values of these settings have digits and punctuation, as `clang-18` and `en_US.UTF-8` do.
    const TECHNICAL: &str = "region zone flags opts options args cc cxx cpp fc ld ar rustc compiler linker wrapper toolchain \
        target arch platform os goos goarch generator lang language locale encoding pythonioencoding tz timezone term \
        colorterm shell editor visual pager frontend log level loglevel debug backtrace warnings pythonwarnings version \
        port timeout interval ttl jobs threads workers concurrency retries size limit devices display";
    /// The values of these settings are words.
    const DESCRIPTIVE: &str = "mode env environment stage profile type format color backend driver provider engine \
        adapter module features app project service name namespace branch browser";
    let last = name.rsplit('_').next().unwrap_or(name);
    let is_technical = is_among(last, TECHNICAL)
        || last.ends_with("FLAGS")
        || ["LC_", "CC_", "CXX_", "CFLAGS_"].iter().any(|start| name.starts_with(start))
            && !is_secret_variable(name);
    let is_plain = if is_technical && !is_secret_variable(name) {
        !value.split(|c: char| !c.is_ascii_alphanumeric()).any(has_random_word)
    } else {
        (is_technical || is_among(last, DESCRIPTIVE)) && !value.split(' ').any(looks_secret)
    };
    is_plain && certainty(name).is_none() && find(value.as_bytes()).is_empty()
}
