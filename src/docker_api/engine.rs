//! What one sandbox's engine has: its containers, networks, volumes and images, and the events about them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore, broadcast, mpsc, watch};

use super::container::Container;
use super::filters::Labels;
use super::http_io::{Call, no_such};
use super::settings::DEFAULT_NETWORK;
use crate::api::{self, Digest, Error, Exec, ImageRef, Result};
use crate::gate::{CallContext, DockerRequest, Permit};
use crate::image::Image;
use crate::manager::{ManagedSandbox, Resolver};
use crate::runtime::{Runtime, RuntimeRequest};
use crate::util::lock;
use crate::wire::{self, Input};

/// Stopped containers count too, since each has a machine.
pub const MAX_CONTAINERS: usize = 24;
/// The most networks, the most volumes and the most images.
pub const MAX_OF_A_KIND: usize = 256;
pub const MAX_UPLOADS: usize = 32;
/// The network of a container that has none.
pub const NO_NETWORK: &str = "none";

pub struct Engine {
    pub head: Arc<ManagedSandbox>,
    pub resolver: Arc<Resolver>,
    runtime: OnceCell<Arc<dyn Runtime>>,
    pub state: Mutex<State>,
    pub slots: Arc<Semaphore>,
    /// Each archive that is on its way out holds a thread, and may hold a file on the host.
    pub downloads: Arc<Semaphore>,
    /// Each archive that is on its way in holds a thread. None waits for its turn, since a download may be feeding it.
    pub uploads: Semaphore,
    /// It is held while the list of volumes is read or written, and says whether that has been read.
    pub has_volume_list: tokio::sync::Mutex<bool>,
    /// It is held from the check of a container's copied volumes until the container runs.
    pub copying: tokio::sync::Mutex<()>,
    pub events: broadcast::Sender<Value>,
}

#[derive(Default)]
pub struct State {
    /// The oldest is first.
    pub containers: Vec<Arc<Container>>,
    pub execs: VecDeque<Arc<Execution>>,
    pub networks: BTreeMap<String, Network>,
    pub volumes: BTreeMap<String, Volume>,
    /// The images that have passed the gate, by their full names.
    pub images: BTreeMap<String, (ImageRef, Arc<Image>)>,
}

#[derive(Clone)]
pub struct Network {
    pub id: String,
    pub labels: Labels,
    pub created: SystemTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub labels: Labels,
    pub created: SystemTime,
    /// Where volumes are copied, this container has the latest files.
    #[serde(skip)]
    pub last_writer: Option<String>,
}

/// A further program in a container.
pub struct Execution {
    pub id: String,
    pub container: std::sync::Weak<Container>,
    pub config: bollard::models::ExecConfig,
    pub input: mpsc::Sender<Input>,
    /// The other end of the input, which the start takes.
    pub unstarted: Mutex<Option<mpsc::Receiver<Input>>>,
    pub exit_code: watch::Sender<Option<i32>>,
}

impl Network {
    pub fn new(labels: Labels) -> Result<Self> {
        Ok(Self { id: api::random_secret()?, labels, created: SystemTime::now() })
    }
}

pub fn check_room<T>(kind: &str, all: &BTreeMap<String, T>) -> Result<()> {
    if all.len() < MAX_OF_A_KIND {
        return Ok(());
    }
    Err(Error::limit(format!("this sandbox has {MAX_OF_A_KIND} {kind}, which is the most. Remove some")))
}

pub fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Engine {
    pub fn new(head: Arc<ManagedSandbox>, resolver: Arc<Resolver>) -> Self {
        let built_in = |name: &str| {
            let id = Digest::of(name.as_bytes()).hex().into();
            (name.to_owned(), Network { id, labels: Labels::new(), created: SystemTime::now() })
        };
        Self {
            head,
            resolver,
            runtime: OnceCell::new(),
            state: Mutex::new(State {
                networks: [DEFAULT_NETWORK, NO_NETWORK].map(built_in).into(),
                ..State::default()
            }),
            slots: Arc::new(Semaphore::new(MAX_CONTAINERS)),
            downloads: Arc::new(Semaphore::new(4)),
            uploads: Semaphore::new(MAX_UPLOADS),
            has_volume_list: Default::default(),
            copying: Default::default(),
            events: broadcast::Sender::new(256),
        }
    }

    /// Returns whether a container can mount the sandbox's files.
    pub fn shares_files(&self) -> bool {
        self.head.guest.machine().jail().is_some()
    }

    /// Starts work that ends with the sandbox.
    pub fn spawn(&self, work: impl Future + Send + 'static) {
        self.head.guest.network_tasks().spawn(work);
    }

    /// Returns the context that the sandbox was started in, under the policy as it is now.
    pub fn context(&self) -> Result<CallContext> {
        Ok(CallContext {
            request: self.head.journal.creator.with_current_policy()?,
            ..self.head.started_by.clone()
        })
    }

    pub async fn runtime(&self, context: &CallContext) -> Result<Arc<dyn Runtime>> {
        let wanted = RuntimeRequest {
            is_privileged: false,
            runtime: self.head.info.runtime,
            floor: context.policy.min_isolation,
            mounts: false,
        };
        let choose = || async {
            self.resolver.runtimes.choose(context, wanted, false).await.map(|chosen| chosen.runtime)
        };
        self.runtime.get_or_try_init(choose).await.cloned()
    }

    pub async fn admit(&self, request: DockerRequest) -> Result<Permit<DockerRequest>> {
        self.resolver.launcher.gate.admit(&*self.context()?, Some(self.head.id()), request).await
    }

    /// Describes a call for the gate.
    pub fn request(&self, call: &Call, image: Option<ImageRef>) -> DockerRequest {
        let is_image_known =
            image.as_ref().is_some_and(|image| lock(&self.state).images.contains_key(&image.to_string()));
        DockerRequest {
            method: call.method.to_string(),
            path: call.path.clone(),
            image,
            is_image_known,
            objection: None,
        }
    }

    /// Takes a container's program through the gate, as the command that a shell would run it by.
    pub async fn admit_program(
        &self,
        container: &Container,
        command: &wire::Command,
    ) -> Result<Permit<Exec>> {
        let words =
            Vec::from_iter(command.modifier.arguments.iter().flatten().map(|word| api::shell_word(word)));
        let line = words
            .join(" ")
            .try_into()
            .map_err(|cause| Error::invalid(format!("the container's command: {cause}")))?;
        let id = container.sidecar().id().clone();
        let env = BTreeMap::from_iter(command.env.clone()).try_into().map_err(Error::invalid)?;
        let request = Exec { env: Some(env), ..Exec::new(id.clone().into(), line) };
        self.resolver.launcher.gate.admit(&*self.context()?, Some(&id), request).await
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        lock(&self.state).containers.clone()
    }

    /// Finds a container by its name, or by the start of its id.
    pub fn container(&self, wanted: &str) -> Result<Arc<Container>> {
        let all = self.containers();
        let by_id = Vec::from_iter(
            all.iter().filter(|container| !wanted.is_empty() && container.id.starts_with(wanted)),
        );
        let by_name = all.iter().find(|container| container.name() == wanted.trim_start_matches('/'));
        by_name
            .or(by_id.first().copied().filter(|_| by_id.len() == 1))
            .cloned()
            .ok_or_else(|| no_such("container", wanted))
    }

    pub fn announce(&self, container: &Container, action: &str) {
        let (now, image) = (SystemTime::now(), &container.settings.config.image);
        let mut attributes = json!(container.settings.labels);
        attributes["name"] = container.name().into();
        attributes["image"] = json!(image);
        if action == "die" {
            attributes["exitCode"] = container.status().exit_code.to_string().into();
        }
        let nanos =
            u64::try_from(now.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()).unwrap_or_default();
        let event = json!({
            "Type": "container", "Action": action, "Actor": {"ID": container.id, "Attributes": attributes}, "scope": "local",
            "status": action, "id": container.id, "from": image, "time": seconds(now), "timeNano": nanos,
        });
        // Nobody may be listening.
        self.events.send(event).ok();
    }
}
