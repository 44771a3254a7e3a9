//! Finds the way to a cluster, from the user's kubeconfig or from a pod's service account.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use kube::config::{Config, ExecInteractiveMode, KubeConfigOptions, Kubeconfig};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::{Error, Result};
use crate::gate::RequestContext;
use crate::image::registry::causes;
use crate::store::read_settings;

pub const VARIABLES: [&str; 3] = ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"];
/// What the usual credential plugins need to find their logins, besides `HOME` and `PATH`.
const FOR_PLUGINS: [&str; 4] =
    ["AWS_PROFILE", "CLOUDSDK_CONFIG", "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS"];
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// How to reach a cluster. It is stored, so that a later daemon can find the same cluster, and it holds no secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Route {
    source: Source,
    context: Option<String>,
    namespace: Option<String>,
    plugin_env: Vec<(String, String)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Files(Vec<PathBuf>),
    /// The service account of the pod that the daemon runs in, with the API server's URL.
    Inside(String),
}

/// Where a route leads today.
pub struct Destination {
    /// The route with its context and its namespace filled in, since the user may switch to others.
    pub route: Route,
    pub config: Config,
    /// A hash that changes whenever the login may have changed.
    pub fingerprint: blake3::Hash,
}

impl Destination {
    /// Identifies the namespace and its API server. The id is stored, so what it is made from must never change.
    pub fn id(&self) -> String {
        let place = format!("{} {}", self.address(), self.config.default_namespace);
        format!("{:.16}", blake3::hash(place.as_bytes()).to_hex())
    }

    fn address(&self) -> String {
        let url = &self.config.cluster_url;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}{port}{}", url.host().unwrap_or_default(), url.path().trim_end_matches('/'))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the namespace {} at {}", self.config.default_namespace, self.address())
    }
}

impl Route {
    pub fn of(context: &RequestContext) -> Result<Self> {
        let caller = context.caller();
        let settings = &context.policy.kubernetes;
        let usual = caller.home.join(".kube/config");
        let [listed, host, port] = VARIABLES.map(|name| caller.variable(name));
        let source = match (&settings.kubeconfig, listed, host.zip(port)) {
            (Some(file), ..) => Source::Files(vec![caller.expand(file)]),
            (_, Some(listed), _) => {
                Source::Files(std::env::split_paths(listed).map(|file| caller.expand(file)).collect())
            }
            _ if usual.exists() => Source::Files(vec![usual]),
            (.., Some((host, port))) if host.contains(':') => {
                Source::Inside(format!("https://[{host}]:{port}"))
            }
            (.., Some((host, port))) => Source::Inside(format!("https://{host}:{port}")),
            _ => return Err(unusable(format!("{} does not exist, and this is no pod", usual.display()))),
        };
        let path = std::env::join_paths(caller.path_outside(&context.project)).unwrap_or_default();
        let own = [("HOME", caller.home.to_string_lossy()), ("PATH", path.to_string_lossy())];
        let passed = FOR_PLUGINS.into_iter().filter_map(|name| Some((name, caller.variable(name)?.into())));
        let plugin_env =
            own.into_iter().chain(passed).map(|(name, value)| (name.into(), value.into())).collect();
        Ok(Self {
            source,
            context: settings.context.clone(),
            namespace: settings.namespace.clone(),
            plugin_env,
        })
    }

    pub async fn resolve(mut self) -> Result<Destination> {
        let (kubeconfig, mut login) = match &self.source {
            Source::Files(files) => read(files)?,
            Source::Inside(server) => (of_account(server)?, blake3::Hasher::new()),
        };
        self.context = self.context.or(kubeconfig.current_context.clone());
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .map_err(|error| unusable(causes(&error)))?;
        config.default_namespace = self.namespace.get_or_insert(config.default_namespace.clone()).clone();
        if let Some(plugin) = &mut config.auth_info.exec {
            let variable = |(name, value): &(String, String)| {
                HashMap::from([("name".into(), name.clone()), ("value".into(), value.clone())])
            };
            plugin.env.get_or_insert_default().splice(..0, self.plugin_env.iter().map(variable));
            plugin.interactive_mode = Some(ExecInteractiveMode::Never);
            login.update(json!(self.plugin_env).to_string().as_bytes());
        }
        let fingerprint = login.update(json!(self.context).to_string().as_bytes()).finalize();
        Ok(Destination { route: self, config, fingerprint })
    }
}

/// Merges kubeconfig files, and hashes them. As in kubectl, the first file to set a value wins, and an absent file is
/// skipped.
fn read(files: &[PathBuf]) -> Result<(Kubeconfig, blake3::Hasher)> {
    let mut merged = None::<Kubeconfig>;
    let mut hash = blake3::Hasher::new();
    for file in files.iter().filter(|file| !file.as_os_str().is_empty()) {
        let broken = |cause: &str| unusable(format!("{}: {cause}", file.display()));
        if file.is_relative() {
            return Err(broken("it must begin with `/` or `~/`"));
        }
        match read_settings(file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            text => hash.update(&text.map_err(|error| broken(&error.to_string()))?),
        };
        // A parser's complaint would quote the file, which holds secrets.
        let one = Kubeconfig::read_from(file)
            .map_err(|_| broken("it is no kubeconfig. `kubectl config view` tells why"))?;
        merged = Some(merged.unwrap_or_default().merge(one).map_err(|error| broken(&error.to_string()))?);
    }
    let absent =
        || unusable(format!("{} does not exist", std::env::join_paths(files).unwrap_or_default().display()));
    Ok((merged.ok_or_else(absent)?, hash))
}

fn of_account(server: &str) -> Result<Kubeconfig> {
    let file = |name| Path::new(ACCOUNT).join(name);
    let namespace = std::fs::read_to_string(file("namespace"))
        .map_err(|error| unusable(format!("this pod has no service account in {ACCOUNT}: {error}")))?;
    let kubeconfig = json!({
        "current-context": "pod",
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod", "namespace": namespace.trim()}}],
        "clusters": [{"name": "pod", "cluster": {"server": server, "certificate-authority": file("ca.crt")}}],
        "users": [{"name": "pod", "user": {"tokenFile": file("token")}}],
    });
    serde_json::from_value(kubeconfig).map_err(Error::internal)
}

fn unusable(cause: String) -> Error {
    Error::unavailable(format!(
        "there is no usable kubeconfig: {cause}. The user must set KUBECONFIG, or kubernetes.kubeconfig and kubernetes.context"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_of_the_first_version_open_and_keep_their_names() {
        let inside = r#"{"source": {"inside": "https://example.com:6443"}, "context": null, "namespace": null,
            "plugin_env": []}"#;
        crate::assert_opens::<Route>(inside);
        crate::assert_opens::<Route>(
            r#"{"source": {"files": ["/kubeconfig"]}, "context": "work", "namespace": "sandboxes",
            "plugin_env": [["PATH", "/usr/bin"]]}"#,
        );
        let destination = Destination {
            route: serde_json::from_str(inside).unwrap(),
            config: Config::new("https://example.com:6443/prefix/".parse().unwrap()),
            fingerprint: blake3::hash(b""),
        };
        assert_eq!(destination.id(), "a4399707b49a4f6e");
    }
}
