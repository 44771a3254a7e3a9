//! Reads the user's registry logins from where `docker login` and `podman login` keep them.
//!
//! A login goes to its own registry and nowhere else. It is never stored, logged or shown.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

use crate::api::{Caller, ImageRef};
use crate::util::program::Program;
use crate::util::text::strip_bom;

/// The variables that say where the logins are, and that the usual credential helpers need to find their own.
pub const VARIABLES: [&str; 6] = [
    "DOCKER_CONFIG",
    "REGISTRY_AUTH_FILE",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "AWS_PROFILE",
    "CLOUDSDK_CONFIG",
];
const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
/// The user name under which registries that hand out identity tokens take one as a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

pub struct Login {
    pub auth: RegistryAuth,
    /// Ends the sentence "the registry does not show the image …".
    pub account: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: HashMap<String, Stored>,
    cred_helpers: HashMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperCredentials {
    username: String,
    secret: String,
}

pub fn docker_folder(caller: &Caller) -> PathBuf {
    caller.expand(caller.variable("DOCKER_CONFIG").unwrap_or("~/.docker"))
}

pub async fn find(caller: &Caller, registry: &str) -> Login {
    let files = [
        caller.variable("REGISTRY_AUTH_FILE").map(PathBuf::from),
        Some(docker_folder(caller).join("config.json")),
        caller.variable("XDG_RUNTIME_DIR").map(|folder| PathBuf::from(folder).join("containers/auth.json")),
        Some(caller.settings_folder().join("containers/auth.json")),
    ];
    let mut account = "without a login".to_owned();
    for path in files.into_iter().flatten() {
        let Ok(text) = crate::store::read_settings(&path) else { continue };
        let found = match serde_json::from_slice::<File>(strip_bom(&text)) {
            Ok(file) => file.login(caller, registry).await,
            Err(error) => Err(format!("it is malformed at line {}", error.line())),
        };
        match found {
            Ok(Some((user, secret))) => {
                let account = format!("to the login in {}", path.display());
                return Login { auth: RegistryAuth::Basic(user, secret), account };
            }
            Ok(None) => {}
            // A public image needs no login, so the cause is reported only if the pull is refused.
            Err(cause) => account = format!("without a login, and {} gave none: {cause}", path.display()),
        }
    }
    Login { auth: RegistryAuth::Anonymous, account }
}

impl File {
    async fn login(&self, caller: &Caller, registry: &str) -> Result<Option<(String, String)>, String> {
        let helper = self.cred_helpers.iter().find(|(key, _)| is_key_of(key, registry)).map(|(_, name)| name);
        let stored = self.auths.iter().find(|(key, _)| is_key_of(key, registry));
        let from_helper = match helper.unwrap_or(&self.creds_store).as_str() {
            "" => Ok(None),
            helper => run_helper(caller, helper, stored.map_or(registry, |(key, _)| key)).await,
        };
        match (from_helper, stored.and_then(|(_, stored)| stored.login())) {
            (Ok(None) | Err(_), Some(login)) => Ok(Some(login)),
            (from_helper, _) => from_helper,
        }
    }
}

impl Stored {
    fn login(&self) -> Option<(String, String)> {
        if !self.identitytoken.is_empty() {
            return Some((TOKEN_USER.into(), self.identitytoken.clone()));
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(&self.auth).ok()?).ok()?;
        pair.split_once(':').map(|(user, secret)| (user.into(), secret.into()))
    }
}

/// Returns whether a key of the config file names the registry. A key is a host or a URL, and the default registry has
/// more than one name.
fn is_key_of(key: &str, registry: &str) -> bool {
    let host = key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next().unwrap_or_default();
    let is_host = host.contains(['.', ':']);
    host == registry
        || is_host
            && format!("{host}/any").parse::<ImageRef>().is_ok_and(|any| any.resolve_registry() == registry)
}

async fn run_helper(caller: &Caller, helper: &str, server: &str) -> Result<Option<(String, String)>, String> {
    let program = format!("docker-credential-{helper}");
    let run = async {
        let mut command = Command::new(&program);
        command.arg("get").envs(&caller.variables).env("HOME", &caller.home).stdin(Stdio::piped());
        Program::spawn(&mut command, HELPER_TIMEOUT)?.finish_async(server.into(), u64::MAX).await
    };
    let output = run.await.map_err(|error| format!("{program} cannot be run ({error})"))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(HelperCredentials { secret, .. }) if secret.is_empty() => Ok(None),
        Ok(HelperCredentials { username, secret }) if username == "<token>" => {
            Ok(Some((TOKEN_USER.into(), secret)))
        }
        Ok(HelperCredentials { username, secret }) => Ok(Some((username, secret))),
        Err(_) if output.stdout.starts_with(b"credentials not found") => Ok(None),
        Err(_) => Err(format!("{program} failed ({})", output.status)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_for_its_own_registry_alone() {
        for key in ["r.example.com", "https://r.example.com/v1/"] {
            assert!(is_key_of(key, "r.example.com"));
            assert!(
                !["example.com", "r.example.com:444", "r.example.com.example.org"]
                    .iter()
                    .any(|other| is_key_of(key, other))
            );
        }
        let default: ImageRef = "any".parse().unwrap();
        assert!(is_key_of(default.registry(), default.resolve_registry()));
        assert!(!is_key_of("intranet", default.resolve_registry()));
    }
}
