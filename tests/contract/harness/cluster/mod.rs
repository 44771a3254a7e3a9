//! A Kubernetes cluster, and a namespace in it as the manifests make it. The benchmark uses this too.

pub mod blank;
mod kubelet;
mod node;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use self::node::Node;

pub struct Cluster {
    /// The folder of kubectl, and of the control plane's programs.
    programs: PathBuf,
    kubeconfig: PathBuf,
    client: kube::Client,
    pub node: Option<Arc<Node>>,
    runtime: tokio::runtime::Runtime,
    control_plane: Option<Mutex<Child>>,
}

impl Cluster {
    /// Uses the cluster that a kubeconfig names. The kubeconfig must be an administrator's.
    pub fn at(programs: &Path, kubeconfig: &Path) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let client = runtime
            .block_on(async { kube::config::Kubeconfig::read_from(kubeconfig).unwrap().try_into().unwrap() });
        Self {
            programs: programs.into(),
            kubeconfig: kubeconfig.into(),
            client,
            node: None,
            runtime,
            control_plane: None,
        }
    }

    /// Starts a real control plane on loopback, with one fake [`Node`].
    pub fn start(programs: &Path, engine: &Path) -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port().to_string());
        let folder =
            std::env::temp_dir().join(format!("fumehood-cluster-{}-{}", std::process::id(), ports[0]));
        let mut command = Command::new("bash");
        command.args(["-c", include_str!("../../../cluster/control-plane.sh"), "control-plane"]);
        command
            .arg(programs)
            .arg(&folder)
            .arg("127.0.0.1")
            .args(ports)
            .env_clear()
            .env("PATH", "/usr/bin:/bin");
        // Otherwise the API server would speak SPDY to the node.
        command.env("API_FLAGS", "--feature-gates=TranslateStreamCloseWebsocketRequests=false");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        await_line(&mut child);
        let mut cluster = Self::at(programs, &folder.join("admin.yaml"));
        cluster.control_plane = Some(child.into());
        cluster.node = Some(cluster.runtime.block_on(Node::join(cluster.client.clone(), engine, &folder)));
        cluster
    }

    /// Kills the API server, and starts it again after `meanwhile`.
    pub fn without_api_server(&self, meanwhile: impl FnOnce()) {
        let mut child = self.control_plane.as_ref().unwrap().lock().unwrap();
        let mut toggle = || writeln!(child.stdin.as_ref().unwrap()).map(|()| await_line(&mut child)).unwrap();
        toggle();
        meanwhile();
        toggle();
    }

    /// Gets an object from the API server. For a list, returns its `items`.
    pub fn get(&self, path: &str) -> Value {
        let mut answer =
            self.runtime.block_on(call(&self.client, "GET", path, Value::Null)).unwrap_or_default();
        answer.get_mut("items").map(Value::take).unwrap_or(answer)
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str], input: &str) -> String {
        let mut command = Command::new(self.programs.join("kubectl"));
        command.env("KUBECONFIG", &self.kubeconfig).arg("--cache-dir=").args(arguments);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let [said, complaint] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success() && !complaint.contains("PodSecurity"), "{arguments:?}: {complaint}");
        said
    }

    #[track_caller]
    pub fn add(&self, objects: impl ToString) {
        self.kubectl(&["create", "--validate=false", "--filename=-"], &objects.to_string());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(child) = &mut self.control_plane {
            let _ = child.get_mut().unwrap().wait();
        }
        let _ = self.node.as_ref().map(|node| std::fs::remove_dir_all(&node.volumes));
    }
}

fn await_line(child: &mut Child) {
    let read = BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new());
    assert!(read.unwrap() > 0, "the control plane has ended");
}

async fn call(client: &kube::Client, method: &str, path: &str, body: Value) -> kube::Result<Value> {
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
    client
        .request(request.body(if body.is_null() { Vec::new() } else { body.to_string().into() }).unwrap())
        .await
}

pub struct Namespace {
    pub cluster: Arc<Cluster>,
    pub name: String,
    /// A kubeconfig with the token of the one account that has the manifests' role.
    pub kubeconfig: Value,
}

impl Namespace {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let name = format!("fumehood-test-{:x}", getrandom::u32().unwrap());
        let manifests = include_str!("../../../../packaging/kubernetes/sandboxes.yaml");
        cluster.add(manifests.replace("fumehood-sandboxes", &name).replace("fumehood-server", &name));
        let kubeconfig = cluster
            .kubectl(&["config", "view", "--minify", "--flatten", "--output=json"], "")
            .parse()
            .unwrap();
        let mut own = Self { cluster, name, kubeconfig };
        own.send("POST", "serviceaccounts", json!({"metadata": {"name": "fumehood"}}));
        let token =
            own.send("POST", "serviceaccounts/fumehood/token", json!({"spec": {"expirationSeconds": 36000}}));
        own.kubeconfig["users"][0]["user"] = json!({"token": token["status"]["token"]});
        own.kubeconfig["contexts"][0]["context"]["namespace"] = own.name.clone().into();
        own.set_quota("pods", "100");
        own.wait_until(|| own.get("serviceaccounts/default").is_object());
        own
    }

    pub fn get(&self, path: &str) -> Value {
        self.cluster.get(&format!("/api/v1/namespaces/{}/{path}", self.name))
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: Value) -> Value {
        let path = format!("/api/v1/namespaces/{}/{path}", self.name);
        self.cluster.runtime.block_on(call(&self.cluster.client, method, &path, body)).unwrap()
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        self.cluster
            .kubectl(&Vec::from_iter(["--namespace", &self.name].into_iter().chain(words.split(' '))), "")
    }

    /// Stops a pod as a node does when it shuts down. The API server learns nothing until the pod has ended.
    pub fn tell_to_stop(&self, pod: &str) {
        let node = self.cluster.node.as_ref().unwrap();
        self.cluster.runtime.block_on(node.tell_to_stop(&node.pod(&self.name, pod).unwrap()));
    }

    pub fn set_quota(&self, resource: &str, most: &str) {
        self.send("PATCH", "resourcequotas/fumehood", json!({"spec": {"hard": {resource: most}}}));
        self.wait_until(|| self.get("resourcequotas/fumehood")["status"]["hard"][resource] == most);
    }

    /// Returns the names of the namespace's objects of one kind, such as `pods`.
    pub fn names(&self, kind: &str) -> Vec<String> {
        let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().into();
        self.get(kind).as_array().into_iter().flatten().map(name).collect()
    }

    /// Returns the calls of that account that the API server has logged, each in the form `create pods`.
    pub fn calls(&self) -> Vec<String> {
        let log = std::fs::read_to_string(self.cluster.kubeconfig.with_file_name("audit.log")).unwrap();
        let call = |line: &str| {
            let entry: Value = line.parse().ok()?;
            let object = [&entry["objectRef"]["resource"], &entry["objectRef"]["subresource"]];
            let object = Vec::from_iter(object.into_iter().filter_map(Value::as_str)).join("/");
            Some(format!("{} {object}", entry["verb"].as_str()?))
        };
        log.lines()
            .filter(|line| line.contains(&format!(":{}:fumehood", self.name)))
            .filter_map(call)
            .collect()
    }

    fn wait_until(&self, holds: impl Fn() -> bool) {
        let waited =
            (0..2000).position(|_| holds() || (std::thread::sleep(Duration::from_millis(30)), false).1);
        assert!(waited.is_some(), "the cluster's controllers do nothing");
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        for path in ["/pods", ""].map(|rest| format!("/api/v1/namespaces/{}{rest}", self.name)) {
            let _ = self.cluster.runtime.block_on(call(&self.cluster.client, "DELETE", &path, Value::Null));
        }
        if self.cluster.node.is_some() && !std::thread::panicking() {
            self.wait_until(|| self.names("pods").is_empty());
        }
    }
}
