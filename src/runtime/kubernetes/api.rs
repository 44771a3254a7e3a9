//! Calls one namespace of an API server, and turns its refusals into remedies.

use std::fmt::{self, Debug};
use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

use super::route::Destination;
use crate::api::{Error, Result};
use crate::image::registry::causes;
use crate::util::{blocking, lock};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Api {
    /// The client, with the fingerprint of the kubeconfig that it was made from.
    client: Mutex<(Client, blake3::Hash)>,
    name: String,
}

impl fmt::Display for Api {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

impl Api {
    pub async fn new(destination: &Destination) -> Result<Self> {
        Ok(Self {
            client: Mutex::new((log_in(destination).await?, destination.fingerprint)),
            name: destination.to_string(),
        })
    }

    /// Logs in again if the kubeconfig has changed or a plugin's certificate has expired. A login for another address
    /// is ignored, since the pods are still at this address.
    pub async fn renew(&self, destination: &Destination) -> Result<()> {
        let has_expired = self.client().valid_until().is_some_and(|end| end < Timestamp::now());
        if destination.to_string() == self.name
            && (has_expired || lock(&self.client).1 != destination.fingerprint)
        {
            let client = log_in(destination).await?;
            self.check_permissions(kube::Api::default_namespaced(client.clone())).await?;
            *lock(&self.client) = (client, destination.fingerprint);
        }
        Ok(())
    }

    /// Checks that a login can do what running sandboxes depend on. The API server checks rights before it looks for a
    /// pod.
    async fn check_permissions(&self, pods: kube::Api<Pod>) -> Result<()> {
        const ABSENT: &str = "fumehood-absent";
        self.call("list pods", pods.list_metadata(&ListParams::default().limit(1))).await?;
        self.try_to("exec in a pod", &[404], pods.get_subresource("exec", ABSENT)).await?;
        self.try_to("delete", &[404], pods.delete(ABSENT, &DeleteParams::default().dry_run())).await.map(drop)
    }

    pub fn client(&self) -> Client {
        lock(&self.client).0.clone()
    }

    pub fn of<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::default_namespaced(self.client())
    }

    /// Returns the API of the agent-sandbox project's Sandbox resources.
    pub fn sandboxes(&self) -> kube::Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("agents.x-k8s.io", "v1beta1", "Sandbox");
        kube::Api::default_namespaced_with(
            self.client(),
            &ApiResource::from_gvk_with_plural(&kind, "sandboxes"),
        )
    }

    /// Runs a call with a timeout. Returns `None` if the answer has one of the `expected` status codes.
    pub async fn try_to<T>(
        &self,
        action: &str,
        expected: &[u16],
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>> {
        match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if expected.contains(&status.code) => Ok(None),
            Ok(Err(kube::Error::Api(status))) => Err(self.refusal(action, status.code, &status.message)),
            // The error's own text would quote what the plugin printed.
            Ok(Err(kube::Error::Auth(_))) => Err(no_login()),
            Ok(Err(error)) => {
                Err(self.unreachable(action, &causes(std::error::Error::source(&error).unwrap_or(&error))))
            }
            Err(_) => Err(self.unreachable(action, "the API server does not answer")),
        }
    }

    pub async fn call<T>(&self, action: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        self.try_to(action, &[], call).await?.ok_or_else(|| Error::internal("no answer"))
    }

    /// Deletes an object. Returns false if it was not there.
    pub async fn delete<K: Clone + Debug + DeserializeOwned>(
        &self,
        resource: kube::Api<K>,
        name: &str,
    ) -> Result<bool> {
        let deleted = self.try_to("delete", &[404], resource.delete(name, &DeleteParams::background())).await;
        deleted.map(|answer| answer.is_some())
    }

    fn unreachable(&self, action: &str, cause: &str) -> Error {
        Error::unavailable(format!(
            "cannot {action} in {self}: {cause}. Check that the cluster is up, and try again"
        ))
    }

    fn refusal(&self, action: &str, code: u16, reason: &str) -> Error {
        let message =
            |remedy| format!("cannot {action} in {self}: {}. {remedy}", super::status::quoted(reason));
        if reason.contains("exceeded quota") {
            return Error::limit(message(
                "Destroy a sandbox, ask for lower limits, or have the user raise that quota",
            ));
        }
        Error::unavailable(message(match code {
            401 => "The user must renew the kubeconfig's login",
            403 if reason.contains("RuntimeClass") => {
                "The user must add that class, or correct kubernetes.runtime_class"
            }
            403 if reason.contains("cannot ") => {
                "The user must bind the `fumehood` role of the manifests to that account"
            }
            404 => "The user must check kubernetes.namespace",
            400..500 => "The user must take that up with the cluster's administrator",
            _ => "Try again",
        }))
    }
}

/// Creates a client, which may run a credential plugin.
async fn log_in(destination: &Destination) -> Result<Client> {
    let config = destination.config.clone();
    let client = blocking(|| {
        Client::try_from(config).map_err(|error| match error {
            kube::Error::Auth(_) => no_login(),
            error => Error::unavailable(format!(
                "the kubeconfig is unusable: {}. The user must mend it",
                causes(&error)
            )),
        })
    });
    tokio::time::timeout(TIMEOUT, client).await.map_err(|_| no_login())?
}

fn no_login() -> Error {
    Error::unavailable(
        "the kubeconfig's login does not work. The user must run `kubectl get pods`, which tells why",
    )
}
