//! The scratch environment of one test, and the ways to run the real binary in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use super::cluster::{Cluster, Namespace};
use super::{FakeFirecracker, Mcp, Target, binary, docker, eventually, setting, text};

/// A home folder, a project and a state folder that only one test knows. Every destructive test aims here.
pub struct World {
    pub target: &'static Target,
    pub home: PathBuf,
    pub project: PathBuf,
    pub state: PathBuf,
    pub library: PathBuf,
    /// The world's own Kubernetes namespace, if its target is a cluster.
    pub namespace: Option<Namespace>,
    scratch: tempfile::TempDir,
}

impl World {
    /// Creates a world. Without a shared `library` of images, it gets an empty one of its own.
    pub fn new(target: &'static Target, library: Option<&Path>) -> Self {
        Self::in_cluster(target, library, target.cluster())
    }

    pub fn in_cluster(
        target: &'static Target,
        library: Option<&Path>,
        cluster: Option<Arc<Cluster>>,
    ) -> Self {
        let scratch = tempfile::Builder::new().prefix("fumehood-test-").tempdir().unwrap();
        let home = scratch.path().canonicalize().unwrap().join("home");
        let (project, state) = (home.join("project"), home.join(".local/state/fumehood"));
        fs::create_dir_all(&project).unwrap();
        let library = library.map_or_else(|| state.join("images"), Path::to_owned);
        let world =
            Self { target, home, project, state, library, namespace: cluster.map(Namespace::new), scratch };
        if let Some(namespace) = &world.namespace {
            world.write("../.kube/config", namespace.kubeconfig.to_string());
        }
        world.configure("");
        if target.name == "microvm" {
            world.fake_firecracker().set_script(json!({"guest": "qemu", "vsock": setting("VSOCK")}));
        }
        world
    }

    /// Writes a file, by its path from the project.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.project.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.project.join(path)).unwrap()
    }

    /// Lists every name, mode, owner, link and checksum in the project.
    pub fn inventory(&self) -> String {
        self.sh(r"(find . -printf '%p %m %U %l\n'; find . -type f -exec cksum {} +) | LC_ALL=C sort | cat -v")
    }

    /// Writes the user's config. On runtimes other than embedded the pool is off unless `config` mentions it, since
    /// each test would pay for a pooled machine.
    pub fn configure(&self, config: &str) {
        let has_pool = self.target.runtime == "embedded" || config.contains("pool");
        let pool = if has_pool { "" } else { "pool.size = 0\n" };
        // Emulated CPUs share one thread, so a second only gets in the way.
        let has_one_cpu = self.target.name == "microvm" && !config.contains("limits");
        let cpus = if has_one_cpu { "limits.cpus = 1\n" } else { "" };
        self.write(
            self.home.join(".config/fumehood/config.toml"),
            format!(
                "template = '{}'\n{pool}{cpus}{}{config}",
                self.target.template(),
                self.cluster_settings(config)
            ),
        );
    }

    /// Returns the Kubernetes settings that the target needs and `config` leaves out.
    pub fn cluster_settings(&self, config: &str) -> String {
        let class =
            setting("RUNTIME_CLASS").or((self.target.name == "kubernetes").then(|| "unfiltered".into()));
        let quoted = |value: PathBuf| (!value.as_os_str().is_empty()).then(|| format!("{value:?}"));
        let settings = [
            ("registry", setting("REGISTRY").and_then(quoted)),
            ("runtime_class", class.and_then(quoted)),
            ("reserve_percent", Some("1".into())),
            ("start_seconds", Some("600".into())),
        ];
        let line = |(key, value): (&str, Option<String>)| {
            Some(format!("kubernetes.{key} = {}\n", value.filter(|_| !config.contains(key))?))
        };
        settings.into_iter().filter(|_| self.namespace.is_some()).filter_map(line).collect()
    }

    /// Returns a command that runs with this world's home, in its project.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("HOME", &self.home).env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command.env("FUMEHOOD_RUNTIME", self.target.runtime).current_dir(&self.project).stdin(Stdio::null());
        // A test must never use the engine, the desktop or the managed config of whoever runs it.
        command.env("DBUS_SESSION_BUS_ADDRESS", format!("unix:path={}", self.bus().display()));
        command.env("FUMEHOOD_MANAGED", self.home.join("managed.toml"));
        let engine = setting("DOCKER").unwrap_or_else(|| self.home.join("no-engine"));
        command
            .env("DOCKER_HOST", format!("unix://{}", engine.display()))
            .env("FUMEHOOD_IMAGES", &self.library);
        let boot_seconds = setting("BOOT_SECONDS").unwrap_or_else(|| "60".into());
        command.env("FUMEHOOD_BOOT_SECONDS", boot_seconds);
        match setting("FIRECRACKER").filter(|_| self.target.is_real_vm()) {
            Some(real) => command.env("FUMEHOOD_FIRECRACKER", real),
            None => command
                .env("FUMEHOOD_FIRECRACKER", self.fake_firecracker().program())
                .env("FUMEHOOD_KVM", "/dev/null"),
        };
        command
    }

    pub fn namespace(&self) -> &Namespace {
        self.namespace.as_ref().unwrap()
    }

    /// Returns this world's fake Firecracker, which works once it has been given a script.
    pub fn fake_firecracker(&self) -> FakeFirecracker {
        FakeFirecracker(self.home.with_file_name("stand-in"))
    }

    /// Returns the path at which this world's desktop message bus would listen.
    pub fn bus(&self) -> PathBuf {
        self.home.with_file_name("bus")
    }

    pub fn fumehood(&self) -> Command {
        self.command(binary())
    }

    pub fn mcp(&self) -> Mcp {
        Mcp::start(self.fumehood().arg("mcp"))
    }

    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.fumehood().args(arguments).output().unwrap()
    }

    /// Runs a Fumehood command that must succeed, and returns its output.
    #[track_caller]
    pub fn cli_ok(&self, arguments: &[&str]) -> String {
        succeed(self.fumehood().args(arguments)).trim_end().into()
    }

    /// Runs a script on the host, which must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let identity = ["GIT_AUTHOR", "GIT_COMMITTER"].into_iter();
        let identity = identity.flat_map(|role| {
            [(format!("{role}_NAME"), "Test"), (format!("{role}_EMAIL"), "test@example.com")]
        });
        succeed(self.command("sh").args(["-ec", script]).envs(identity))
    }

    /// Returns a line of shell that puts the tests' own `node` on the `PATH`, and its packages in `$MODULES`.
    pub fn with_node(&self) -> String {
        let _ = std::os::unix::fs::symlink(setting("NODE_MODULES").unwrap(), self.home.join("node_modules"));
        format!(
            "PATH={}:$PATH MODULES=~/node_modules\n",
            setting("NODE").unwrap().parent().unwrap().display()
        )
    }

    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.state.join("audit/current.jsonl")).unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn cli_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.cli(&[arguments, &["--json"]].concat()).stdout).unwrap()
    }

    /// Runs a Fumehood command that must fail, and returns its stdout and stderr.
    #[track_caller]
    pub fn cli_err(&self, arguments: &[&str]) -> String {
        let output = self.cli(arguments);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    pub fn requests(&self) -> Vec<Value> {
        serde_json::from_value(self.cli_json(&["approvals"])).unwrap()
    }

    /// Waits for the one request for approval.
    #[track_caller]
    pub fn request(&self) -> Value {
        eventually("a request is raised", || !self.requests().is_empty());
        let [request] = self.requests().try_into().expect("there is one request");
        request
    }

    /// Answers the one request for approval with these words of the command line, and returns what the user is shown.
    #[track_caller]
    pub fn answer(&self, words: &str) -> String {
        let request = self.request();
        self.cli_ok(&Vec::from_iter(words.split(' ').chain([text(&request["id"])])))
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.audit().into_iter().filter(|record| record["event"] == kind).collect()
    }

    /// Returns when the latest complete checkpoint was begun, rounded down to a second.
    pub fn latest_checkpoint(&self) -> SystemTime {
        let store = rusqlite::Connection::open(self.state.join("state.db")).unwrap();
        let query = "SELECT max(created_at) FROM snapshots WHERE kind = 'checkpoint' AND complete";
        humantime::parse_rfc3339(&store.query_row(query, [], |row| row.get::<_, String>(0)).unwrap()).unwrap()
    }

    pub fn daemon(&self) -> Option<Pid> {
        let command_line = format!("fumehood\0daemon\0{}\0", self.state.display());
        let is_ours = |pid: &Pid| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|found| found == command_line.as_bytes())
        };
        processes().find(is_ours)
    }

    pub fn children_of_daemon(&self) -> Vec<Pid> {
        children_of(self.daemon().unwrap())
    }

    pub fn kill_daemon(&self) {
        rustix::process::kill_process(self.daemon().unwrap(), Signal::KILL).unwrap();
    }

    /// Lists whatever the host still has of a sandbox: files, cgroups, mounts, processes in its cgroups or its folder,
    /// a container, or a pod. The sandbox's recording is meant to stay, and is not listed.
    pub fn traces_of(&self, id: &str) -> Vec<String> {
        let mut traces = Vec::new();
        for folder in [&self.state, Path::new("/sys/fs/cgroup")] {
            let found = Command::new("find")
                .arg(folder)
                .args([
                    "-name",
                    "recordings",
                    "-prune",
                    "-o",
                    "-name",
                    &format!("*{id}*"),
                    "-prune",
                    "-print",
                ])
                .output()
                .unwrap();
            traces.extend(String::from_utf8_lossy(&found.stdout).lines().map(str::to_owned));
        }
        for pid in processes() {
            let mentions =
                |file| fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|text| text.contains(id));
            let works_there =
                fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.to_string_lossy().contains(id));
            // The fake's own children are killed a moment after it. Firecracker has none.
            let is_emulator = fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name.starts_with("qemu-system") || name.starts_with("vhost-device"));
            traces.extend(
                ((mentions("mountinfo") || mentions("cgroup") || works_there) && !is_emulator)
                    .then(|| format!("process {pid}")),
            );
        }
        if let Some(engine) = setting("DOCKER").filter(|_| self.target.runtime.starts_with("docker")) {
            let containers = docker(&engine, &["ps", "--all", "--quiet", "--filter", &format!("name={id}")]);
            traces.extend(containers.lines().map(|container| format!("container {container}")));
        }
        let objects = self
            .namespace
            .iter()
            .flat_map(|own| ["pods", "persistentvolumeclaims"].map(|kind| own.names(kind)));
        traces.extend(objects.flatten().filter(|name| name.ends_with(&id.replace('_', "-"))));
        traces
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn children_of(parent: Pid) -> Vec<Pid> {
    let line = format!("PPid:\t{parent}\n");
    let is_child = |pid: &Pid| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains(&line))
    };
    processes().filter(is_child).collect()
}

pub fn processes() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

impl Drop for World {
    fn drop(&mut self) {
        self.cli(&["shutdown"]);
        super::unlock(self.scratch.path());
        let log = fs::read_to_string(self.state.join("daemon.log")).unwrap_or_default();
        if !std::thread::panicking() {
            assert_eq!(log, "", "the daemon in {} complained", self.scratch.path().display());
            assert_eq!(self.fake_firecracker().violations(), "");
        } else if !log.is_empty() {
            eprintln!("the daemon's log:\n{log}");
        }
    }
}
