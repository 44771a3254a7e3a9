//! Builds the manifests of a pod and its claim. The pod meets the `restricted` Pod Security Standard.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::status::SAVE_PERIOD;
use crate::api::{Isolation, Limits, SandboxId};
use crate::image::ARCHITECTURE;
use crate::policy::KubernetesPolicy;
use crate::wire::pod::{GATEWAY_MODE, GUEST_MODE, NODE_VARIABLE, USER, VOLUME, VOLUME_MODE};
use crate::wire::{GUEST_PATH, HOSTNAME, WORKDIR};

pub const GATEWAY_CONTAINER: &str = "door";
/// A pod ends itself once it has had no host for this much longer than its `ttl_seconds`.
const ORPHAN_MARGIN_SECONDS: u64 = 15;
/// The time in which the work of an evicted sandbox is saved. A pod that its host has left ends at once.
const GRACE_SECONDS: u64 = 60;
/// The memory above the limit, for the moment before the guest kills a command. gVisor needs as much again for itself.
const HEADROOM_MB: u64 = 256;
/// The guest enforces the disk limit. The kubelet evicts the pod past twice that limit plus this margin.
const DISK_MARGIN_MB: u64 = 8 << 10;

pub struct Manifest<'a> {
    pub settings: &'a KubernetesPolicy,
    pub labels: BTreeMap<String, String>,
    pub id: &'a SandboxId,
    pub image: String,
    pub limits: Limits,
    /// The sandbox whose claim has the workspace.
    pub claim: Option<&'a SandboxId>,
}

/// Returns the name of a sandbox's pod, which is also the name of its claim.
pub fn name_of(id: &SandboxId) -> String {
    format!("fumehood-{}", id.replace('_', "-"))
}

impl Manifest<'_> {
    pub fn pod(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": self.metadata(self.id), "spec": self.spec()})
    }

    /// Returns the same pod as an agent-sandbox resource, whose controller creates the pod.
    pub fn sandbox(&self) -> Value {
        let end = SystemTime::now() + self.settings.lifetime + SAVE_PERIOD;
        json!({
            "apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "metadata": self.metadata(self.id),
            "spec": {
                "podTemplate": {"metadata": {"labels": self.labels}, "spec": self.spec()},
                "service": false,
                "shutdownTime": humantime::format_rfc3339_seconds(end).to_string(),
                "shutdownPolicy": "Delete",
            },
        })
    }

    pub fn claim(&self) -> Option<Value> {
        Some(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": self.metadata(self.claim?),
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.settings.storage_class,
                "resources": {"requests": {"storage": mebibytes(self.limits.disk_mb.get())}},
            },
        }))
    }

    fn metadata(&self, id: &SandboxId) -> Value {
        json!({"name": name_of(id), "labels": self.labels})
    }

    fn spec(&self) -> Value {
        let settings = self.settings;
        let orphan_timeout = (self.limits.ttl_seconds.get() + ORPHAN_MARGIN_SECONDS).to_string();
        let mut sandbox = self.container("sandbox", &[GUEST_MODE], self.resources());
        sandbox["env"] =
            json!([{"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}}]);
        let mut spec = json!({
            "containers": [self.container(GATEWAY_CONTAINER, &[GATEWAY_MODE, &orphan_timeout], helper_resources()), sandbox],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": (settings.lifetime + SAVE_PERIOD).as_secs(),
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "runtimeClassName": settings.runtime_class,
            "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": ARCHITECTURE},
            "imagePullSecrets": Value::from_iter(settings.pull_secret.iter().map(|name| json!({"name": name}))),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": HOSTNAME,
            // The guest is the name server.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.53"]},
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
                "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
            },
        });
        if let Some(claim) = self.claim {
            let mut helper = self.container("volume", &[VOLUME_MODE], helper_resources());
            helper["volumeMounts"] = json!([{"name": "workspace", "mountPath": VOLUME.0}]);
            spec["initContainers"] = json!([helper]);
            spec["containers"][1]["volumeMounts"] =
                json!([{"name": "workspace", "mountPath": WORKDIR, "subPath": VOLUME.1}]);
            spec["volumes"] =
                json!([{"name": "workspace", "persistentVolumeClaim": {"claimName": name_of(claim)}}]);
            spec["securityContext"]["fsGroup"] = USER.into();
            // Otherwise each start would change every file's mode.
            spec["securityContext"]["fsGroupChangePolicy"] = "OnRootMismatch".into();
        }
        spec
    }

    fn container(&self, name: &str, arguments: &[&str], resources: Value) -> Value {
        json!({
            "name": name, "image": self.image, "command": [GUEST_PATH], "args": arguments, "resources": resources,
            "imagePullPolicy": "IfNotPresent",
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        })
    }

    fn resources(&self) -> Value {
        let millicpus = self.limits.cpus.share_of(Duration::from_secs(1)).as_millis().try_into().unwrap_or(0);
        let memory = self.limits.memory_mb.get();
        let disk = self.limits.disk_mb.get();
        let headroom = HEADROOM_MB * if self.settings.isolation == Isolation::UserKernel { 2 } else { 1 };
        let share = |whole: u64| (whole * self.settings.reserve_percent).div_ceil(100);
        json!({
            "requests": amounts(share(millicpus), share(memory), share(disk)),
            "limits": amounts(millicpus, memory + headroom, 2 * disk + DISK_MARGIN_MB),
        })
    }
}

/// Returns the resources of a container that runs only the guest binary. All of a sandbox's traffic passes the gateway.
fn helper_resources() -> Value {
    json!({"requests": amounts(10, 16, 1), "limits": amounts(500, 64, 64)})
}

fn amounts(millicpus: u64, memory_mb: u64, disk_mb: u64) -> Value {
    json!({"cpu": format!("{millicpus}m"), "memory": mebibytes(memory_mb), "ephemeral-storage": mebibytes(disk_mb)})
}

fn mebibytes(count: u64) -> String {
    format!("{count}Mi")
}
