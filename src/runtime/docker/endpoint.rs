//! Finds the engine's address. The user's settings for the `docker` command decide. Without any, the usual sockets are
//! tried.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::api::{Caller, Digest, Error, Result};
use crate::image::docker_folder;
use crate::util::text::strip_bom;

pub const VARIABLES: [&str; 5] =
    ["DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "CONTAINER_HOST"];

/// The sockets of Docker, Docker Desktop, Colima, OrbStack, Rancher Desktop, rootless Docker, and Podman. A relative
/// path is in the user's runtime folder.
const DEFAULT_SOCKETS: [&str; 11] = [
    "/var/run/docker.sock",
    "~/.docker/run/docker.sock",
    "~/.docker/desktop/docker.sock",
    "~/.colima/default/docker.sock",
    "~/.config/colima/default/docker.sock",
    "~/.orbstack/run/docker.sock",
    "~/.rd/docker.sock",
    "docker.sock",
    "podman/podman.sock",
    "~/.local/share/containers/podman/machine/podman.sock",
    "/run/podman/podman.sock",
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: String,
    /// Holds ca.pem, cert.pem and key.pem, if the engine speaks TLS.
    pub certificates: Option<PathBuf>,
    /// Where the address came from, for messages.
    pub origin: String,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.address, self.origin)
    }
}

/// Returns the endpoints to try, in order. An engine that the user has named is the only candidate.
pub fn candidates(caller: &Caller) -> Result<Vec<Endpoint>> {
    let folder = docker_folder(caller);
    let plain = |address: &str, origin: &str| Endpoint {
        address: address.into(),
        certificates: None,
        origin: origin.into(),
    };
    if let Some(address) = caller.variable("DOCKER_HOST") {
        let certificates = caller.variable("DOCKER_CERT_PATH").map_or(folder, |path| caller.expand(path));
        let certificates = caller.variable("DOCKER_TLS_VERIFY").map(|_| certificates);
        return Ok(vec![Endpoint { certificates, ..plain(address, "from DOCKER_HOST") }]);
    }
    let current = || json(&folder.join("config.json"))?["currentContext"].as_str().map(str::to_owned);
    let context = caller.variable("DOCKER_CONTEXT").map(str::to_owned).or_else(current);
    if let Some(name) = context.filter(|name| !["", "default"].contains(&name.as_str())) {
        return of_context(&folder.join("contexts"), &name).map(|endpoint| vec![endpoint]);
    } else if let Some(address) = caller.variable("CONTAINER_HOST") {
        return Ok(vec![plain(address, "from CONTAINER_HOST")]);
    }
    let usual_runtime_folder = format!("/run/user/{}", rustix::process::getuid().as_raw());
    let runtime_folder = Path::new(caller.variable("XDG_RUNTIME_DIR").unwrap_or(&usual_runtime_folder));
    let sockets = DEFAULT_SOCKETS.iter().map(|socket| runtime_folder.join(caller.expand(socket)));
    Ok(sockets
        .filter(|socket| socket.exists())
        .map(|socket| plain(&format!("unix://{}", socket.display()), "a usual place"))
        .collect())
}

fn of_context(contexts: &Path, name: &str) -> Result<Endpoint> {
    let id = Digest::of(name.as_bytes());
    let meta = json(&contexts.join("meta").join(id.hex()).join("meta.json"));
    let address =
        meta.as_ref().and_then(|meta| meta["Endpoints"]["docker"]["Host"].as_str()).ok_or_else(|| {
            Error::unavailable(format!(
                "the Docker context {name:?} is not in {}. Run `docker context ls`",
                contexts.display()
            ))
        })?;
    let certificates =
        Some(contexts.join("tls").join(id.hex()).join("docker")).filter(|folder| folder.is_dir());
    Ok(Endpoint { address: address.into(), certificates, origin: format!("from the context {name:?}") })
}

fn json(file: &Path) -> Option<serde_json::Value> {
    let text = crate::store::read_settings(file).ok()?;
    serde_json::from_slice(strip_bom(&text)).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::api::Frontend;

    fn addresses(home: &Path, variables: &[(&str, &str)]) -> Result<Vec<String>> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let caller = Caller { frontend: Frontend::Cli, home: home.into(), variables, ..Caller::default() };
        Ok(candidates(&caller)?.into_iter().map(|endpoint| endpoint.address).collect())
    }

    fn write(home: &Path, path: &str, content: &str) {
        fs::create_dir_all(home.join(path).parent().unwrap()).unwrap();
        fs::write(home.join(path), content).unwrap();
    }

    #[test]
    fn the_variable_beats_the_context_and_the_context_beats_the_usual_places() {
        let scratch = tempfile::tempdir().unwrap();
        let home = scratch.path();
        let run = scratch.path().join("run");
        let usual = [".colima/default/docker.sock", "run/podman/podman.sock"];
        for socket in &usual {
            write(home, socket, "");
        }
        let mut found = addresses(home, &[("XDG_RUNTIME_DIR", run.to_str().unwrap())]).unwrap();
        found.retain(|address| address.contains(home.to_str().unwrap()));
        assert_eq!(found, usual.map(|socket| format!("unix://{}", home.join(socket).display())));

        write(home, ".docker/config.json", r#"{"currentContext": "work"}"#);
        assert!(addresses(home, &[]).unwrap_err().message.contains("\"work\""));
        let meta = format!(".docker/contexts/meta/{}/meta.json", Digest::of(b"work").hex());
        write(home, &meta, r#"{"Endpoints": {"docker": {"Host": "unix:///work.sock"}}}"#);
        assert_eq!(addresses(home, &[]).unwrap(), ["unix:///work.sock"]);
        assert_eq!(
            addresses(home, &[("DOCKER_HOST", "unix:///named.sock")]).unwrap(),
            ["unix:///named.sock"]
        );
    }
}
