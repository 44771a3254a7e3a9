//! A fake node: it runs the pods that the real scheduler gives it in a Docker engine, with no network.
//!
//! It proves nothing about a kubelet, a container runtime, a network plugin or a storage driver. A pod's RuntimeClass
//! says what it pretends:
//!
//! | class | the pod |
//! | --- | --- |
//! | `unfiltered` | has no system call filter, as under gVisor or Kata |
//! | `gvisor` | runs under real gVisor, with its gateway in the sandbox's container, since an engine cannot join two |
//! | `wired` | has an interface, where nothing answers |
//! | `leaky` | has an interface, and something answers at the API server's address |
//! | `offline` | is asked for by a digest that the registry lacks |
//! | `stuck` | never starts |
//! | `scripted` | has no containers, and a guest that only plays one |

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::WatchEvent;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{call, kubelet};

pub const SCRIPTED: &str = "scripted";
const GVISOR: &str = "gvisor";
const NAME: &str = "stand-in";
/// This address and the next exist only on a pod's own loopback.
const API_SERVER: &str = "198.51.100.1";
const OWN_ADDRESS: &str = "127.0.0.1";

pub struct Node {
    client: kube::Client,
    engine: PathBuf,
    pub(super) volumes: PathBuf,
    /// The node's pods, by namespace and name.
    pods: Mutex<HashMap<String, (Value, CancellationToken)>>,
    /// Notifying this drops every exec connection.
    pub hang_up: Notify,
}

impl Node {
    pub async fn join(client: kube::Client, engine: &Path, folder: &Path) -> Arc<Self> {
        // As in a real cluster, volumes are on another file system than the containers.
        let (engine, volumes) = (engine.into(), Path::new("/dev/shm").join(folder.file_name().unwrap()));
        let node = Arc::new(Self { client, engine, volumes, pods: Mutex::default(), hang_up: Notify::new() });
        let room = json!({"cpu": "1000", "memory": "8Ti", "ephemeral-storage": "100Ti", "pods": "5000"});
        let labels =
            json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": fumehood::image::ARCHITECTURE});
        let status = json!({
            "capacity": room, "allocatable": room, "addresses": [{"type": "InternalIP", "address": OWN_ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet::listen(node.clone()).await}},
        });
        node.send(
            "POST",
            "/api/v1/nodes",
            json!({"metadata": {"name": NAME, "labels": labels}, "status": status}),
        )
        .await;
        node.send("PATCH", &format!("/api/v1/nodes/{NAME}"), json!({"spec": {"taints": null}})).await;
        for class in ["unfiltered", GVISOR, "wired", "leaky", "offline", "stuck", SCRIPTED] {
            let class = json!({"metadata": {"name": class}, "handler": class});
            node.send("POST", "/apis/node.k8s.io/v1/runtimeclasses", class).await;
        }
        tokio::spawn(node.clone().each::<Pod>(Self::on_pod_event));
        tokio::spawn(node.clone().each::<PersistentVolumeClaim>(Self::on_claim_event));
        node
    }

    async fn each<K>(self: Arc<Self>, see: fn(&Arc<Self>, Value, bool))
    where
        K: kube::Resource<DynamicType = ()>
            + Clone
            + std::fmt::Debug
            + serde::de::DeserializeOwned
            + serde::Serialize,
    {
        loop {
            let all = kube::Api::<K>::all(self.client.clone());
            if let Ok(now) = all.list(&Default::default()).await
                && let Ok(events) =
                    all.watch(&Default::default(), now.metadata.resource_version.as_ref().unwrap()).await
            {
                now.items.into_iter().for_each(|one| see(&self, json!(one), false));
                let mut events = std::pin::pin!(events);
                while let Some(Ok(event)) = events.next().await {
                    match event {
                        WatchEvent::Added(one) | WatchEvent::Modified(one) => see(&self, json!(one), false),
                        WatchEvent::Deleted(one) => see(&self, json!(one), true),
                        _ => {}
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Sends a request to the API server, and waits for the server if it is down.
    async fn send(&self, method: &str, path: &str, body: Value) {
        loop {
            match call(&self.client, method, path, body.clone()).await {
                Err(kube::Error::Api(status)) if [400, 422].contains(&status.code) => {
                    panic!("{}", status.message)
                }
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => return,
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                Ok(_) => return,
            }
        }
    }

    /// Gives a claim a volume, unless the claim names a storage class.
    fn on_claim_event(self: &Arc<Self>, claim: Value, _is_gone: bool) {
        let (node, Value::Object(spec), about) = (self.clone(), &claim["spec"], &claim["metadata"]) else {
            return;
        };
        let volume = json!({"metadata": {"name": about["uid"]}, "spec": {
            "capacity": spec["resources"]["requests"], "accessModes": spec["accessModes"], "hostPath": {"path": "/unused"},
            "claimRef": {"namespace": about["namespace"], "name": about["name"]},
        }});
        if !spec.contains_key("storageClassName") && !spec.contains_key("volumeName") {
            tokio::spawn(async move { node.send("POST", "/api/v1/persistentvolumes", volume).await });
        }
    }

    fn on_pod_event(self: &Arc<Self>, pod: Value, is_gone: bool) {
        let (key, mut pods) = (key_of(&pod), self.pods.lock().unwrap());
        if pod["spec"]["nodeName"] == NAME && !pods.contains_key(&key) {
            let deleted = CancellationToken::new();
            pods.insert(key.clone(), (pod.clone(), deleted.clone()));
            tokio::spawn(self.clone().run_pod(pod.clone(), deleted));
        }
        if let Some((_, deleted)) =
            pods.get(&key).filter(|_| is_gone || pod["metadata"]["deletionTimestamp"].is_string())
        {
            deleted.cancel();
        }
        if is_gone {
            pods.remove(&key);
        }
    }

    /// Finds the pod that an exec's path names.
    pub(super) fn pod(&self, namespace: &str, name: &str) -> Option<Value> {
        Some(self.pods.lock().unwrap().get(&format!("{namespace}/pods/{name}"))?.0.clone())
    }

    async fn run_pod(self: Arc<Self>, pod: Value, deleted: CancellationToken) {
        let path = format!("/api/v1/namespaces/{}", key_of(&pod));
        let tell = async |phase: &str, states: [Value; 2]| {
            let own = pod["spec"]["containers"].as_array().unwrap().iter().zip(states);
            let statuses =
                Value::from_iter(own.map(|(one, state)| json!({"name": one["name"], "state": state})));
            self.send(
                "PATCH",
                &format!("{path}/status"),
                json!({"status": {"phase": phase, "containerStatuses": statuses}}),
            )
            .await;
        };
        let (both, running) = (|state: Value| [state.clone(), state], json!({"running": {}}));
        let names = ["door", "sandbox"].map(|name| container(&pod, name));
        match class_of(&pod) {
            SCRIPTED => tell("Running", both(running)).await,
            "stuck" => self.complain(&pod).await,
            _ => match self.start(&pod).await {
                Err(waiting) => tell("Pending", both(json!({"waiting": waiting}))).await,
                Ok(()) => {
                    tell("Running", both(running)).await;
                    let pass_on = async {
                        deleted.cancelled().await;
                        self.tell_to_stop(&pod).await
                    };
                    let codes = fumehood::wire::with_background(
                        self.docker(&["wait", &names[0], &names[1]]),
                        pass_on,
                    )
                    .await;
                    let codes = Vec::from_iter(
                        codes.iter().flat_map(|codes| codes.lines()).flat_map(str::parse::<i32>),
                    );
                    let end = |number| json!({"terminated": {"exitCode": codes.get(number).unwrap_or(&137)}});
                    if !deleted.is_cancelled() {
                        tell(if codes == [0, 0] { "Succeeded" } else { "Failed" }, [0, 1].map(end)).await;
                    }
                }
            },
        }
        deleted.cancelled().await;
        if class_of(&pod) != SCRIPTED {
            let _ = self.docker(&["rm", "--force", &container(&pod, "wire"), &names[1], &names[0]]).await;
        }
        self.send(
            "DELETE",
            &path,
            json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}),
        )
        .await;
    }

    pub(super) async fn tell_to_stop(&self, pod: &Value) {
        let [gateway, sandbox] = ["door", "sandbox"].map(|name| container(pod, name));
        let _ = self.docker(&["kill", "--signal=TERM", &sandbox, &gateway]).await;
        if class_of(pod) == GVISOR {
            let _ = self.docker(&["exec", &gateway, "pkill", "--full", "[p]od-door"]).await;
        }
    }

    async fn complain(&self, pod: &Value) {
        let (namespace, name) = (&pod["metadata"]["namespace"], &pod["metadata"]["name"]);
        let event = json!({
            "metadata": {"name": name}, "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name},
            "type": "Warning", "reason": "FailedCreatePodSandBox", "message": "no runtime for \"stuck\" is configured",
        });
        self.send("POST", &format!("/api/v1/namespaces/{}/events", text(namespace)), event).await;
    }

    async fn start(&self, pod: &Value) -> Result<(), Value> {
        let (spec, class) = (&pod["spec"], class_of(pod));
        let mut image = text(&spec["containers"][0]["image"]).to_owned();
        if class == "offline" {
            image.replace_range(image.len() - 8.., "00000000");
        }
        if self.docker(&["image", "inspect", &image]).await.is_err() {
            self.docker(&["pull", &image])
                .await
                .map_err(|cause| json!({"reason": "ErrImagePull", "message": cause}))?;
        }
        let in_pod = format!("--network=container:{}", container(pod, "door"));
        let sysctl = &spec["securityContext"]["sysctls"][0];
        let own_network = format!(
            "--network=none --hostname={} --dns={} --dns-search=. --sysctl={}={}",
            text(&spec["hostname"]),
            text(&spec["dnsConfig"]["nameservers"][0]),
            text(&sysctl["name"]),
            text(&sysctl["value"])
        );
        if spec["initContainers"].is_array() {
            self.run(pod, &spec["initContainers"][0], "--rm --network=none").await?;
        }
        if class == GVISOR {
            self.run(pod, &spec["containers"][1], &format!("--detach --runtime=runsc {own_network}")).await?;
            let (name, gateway) = (container(pod, "door"), command_of(&spec["containers"][0]));
            self.docker(&Vec::from_iter(["exec", "--detach", &name].into_iter().chain(gateway)))
                .await
                .unwrap();
            return Ok(());
        }
        self.run(pod, &spec["containers"][0], &format!("--detach {own_network}")).await?;
        if ["wired", "leaky"].contains(&class) {
            self.add_interface(pod, &image, &in_pod).await;
        }
        let service = format!("--env=KUBERNETES_SERVICE_HOST={API_SERVER} --env=KUBERNETES_SERVICE_PORT=443");
        self.run(pod, &spec["containers"][1], &format!("--detach {in_pod} {service}")).await
    }

    /// Gives a pod a network interface. Returns once the interface is up, and its server, if it has one, listens.
    async fn add_interface(&self, pod: &Value, image: &str, in_pod: &str) {
        let name = container(pod, "wire");
        let flags = format!(
            "run --detach --name={name} {in_pod} --cap-add=NET_ADMIN --volume=/bin/busybox:/busybox:ro"
        );
        self.docker(&Vec::from_iter(format!("{flags} {image} /busybox sleep 600").split(' '))).await.unwrap();
        let mut script =
            format!("/busybox ip link add eth0 type veth && /busybox ip address add {API_SERVER}/32 dev lo");
        if class_of(pod) == "leaky" {
            script += " && /busybox httpd -p 443";
        }
        self.docker(&["exec", &name, "/busybox", "sh", "-c", &script]).await.unwrap();
    }

    async fn run(&self, pod: &Value, own: &Value, flags: &str) -> Result<(), Value> {
        let (who, limits) = (&pod["spec"]["securityContext"], &own["resources"]["limits"]);
        let cpus = text(&limits["cpu"]);
        let cpus = cpus
            .strip_suffix('m')
            .map_or(cpus.into(), |milli| format!("{}", milli.parse::<f64>().unwrap() / 1e3));
        let mut line = format!(
            "run {flags} --name={} --user={}:{} --cap-drop=ALL --security-opt=no-new-privileges --cpus={cpus} --memory={}B --pids-limit=2048",
            container(pod, text(&own["name"])),
            who["runAsUser"],
            who["runAsGroup"],
            text(&limits["memory"])
        );
        if class_of(pod) == "unfiltered" {
            line += " --security-opt=seccomp=unconfined --security-opt=apparmor=unconfined";
        }
        for variable in own["env"].as_array().into_iter().flatten() {
            line += &format!(" --env={}={OWN_ADDRESS}", text(&variable["name"]));
        }
        for mount in own["volumeMounts"].as_array().into_iter().flatten() {
            let volume =
                self.volumes.join(text(&pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]));
            std::fs::create_dir_all(&volume)
                .and_then(|()| std::fs::set_permissions(&volume, PermissionsExt::from_mode(0o777)))
                .unwrap();
            line += &format!(
                " --volume={}:{}",
                volume.join(text(&mount["subPath"])).display(),
                text(&mount["mountPath"])
            );
        }
        let words = Vec::from_iter(line.split(' ').chain([text(&own["image"])]).chain(command_of(own)));
        self.docker(&words)
            .await
            .map(drop)
            .map_err(|cause| json!({"reason": "RunContainerError", "message": cause}))
    }

    pub(super) fn client(&self) -> Command {
        let mut command = Command::new("/usr/bin/docker");
        command.env_clear().env("DOCKER_HOST", format!("unix://{}", self.engine.display()));
        command
    }

    async fn docker(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.client().args(arguments).output().await.unwrap();
        let [said, complaint] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(said) } else { Err(complaint) }
    }
}

pub(super) fn class_of(pod: &Value) -> &str {
    text(&pod["spec"]["runtimeClassName"])
}

pub(super) fn container(pod: &Value, name: &str) -> String {
    let name = if class_of(pod) == GVISOR && name == "door" { "sandbox" } else { name };
    format!("pod-{}-{name}", text(&pod["metadata"]["uid"]))
}

fn command_of(container: &Value) -> impl Iterator<Item = &str> {
    [&container["command"], &container["args"]]
        .into_iter()
        .flat_map(|words| words.as_array().unwrap())
        .map(text)
}

fn key_of(pod: &Value) -> String {
    format!("{}/pods/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
