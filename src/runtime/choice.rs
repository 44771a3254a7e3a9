//! Which runtime a sandbox gets.

use std::sync::Arc;

use super::docker::{Docker, Engine, Fleet, Kernel};
use super::{Berth, Machine, Runtime, Wanted, kubernetes};
#[cfg(target_os = "linux")]
use super::{embedded::Embedded, firecracker::Firecracker, keeper::Keepers};
use crate::api::{Check, Error, Isolation, Result, RuntimeChoice};
use crate::gate::Asker;
#[cfg(target_os = "linux")]
use crate::image::Library;
use crate::store::StateFolder;
use crate::util::BackgroundTasks;

/// Off Linux an engine runs in a virtual machine, so the kernel that a container shares is not the user's.
const IS_LINUX: bool = cfg!(target_os = "linux");

/// Every runtime of this build.
pub struct Runtimes {
    #[cfg(target_os = "linux")]
    embedded: Arc<Embedded>,
    #[cfg(target_os = "linux")]
    keepers: Arc<Keepers>,
    #[cfg(target_os = "linux")]
    state: StateFolder,
    fleet: Arc<Fleet>,
    clusters: Arc<kubernetes::Fleet>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Wish {
    pub runtime: RuntimeChoice,
    pub floor: Isolation,
    /// The user's own folder is to be its workspace, which only the embedded runtime can guard.
    pub mounts: bool,
}

#[derive(Clone)]
pub struct Chosen {
    pub runtime: Arc<dyn Runtime>,
    pub warning: Option<String>,
}

enum Unready {
    /// The machine never had it.
    Absent(Error),
    /// The user may be counting on it, so passing it over calls for a warning.
    Broken(Error),
}

impl Wish {
    /// Whether the `host` template, which only the embedded runtime has, can be had.
    pub fn admits_host(self) -> bool {
        !self.candidates(true, IS_LINUX).is_empty()
    }

    /// What to try, strongest first.
    fn candidates(self, is_host_template: bool, is_linux: bool) -> Vec<RuntimeChoice> {
        use RuntimeChoice::{Auto, Docker, DockerRunc, Embedded, Firecracker, Kubernetes};
        let mut candidates = match self.runtime {
            Auto if is_linux => vec![Firecracker, Docker, Embedded],
            Auto => vec![Docker, DockerRunc],
            named => vec![named],
        };
        // A cluster's isolation is its RuntimeClass's, and is checked with that.
        candidates.retain(|&runtime| runtime.isolation() >= self.floor || runtime == Kubernetes);
        candidates.retain(|&runtime| !(is_host_template || self.mounts) || runtime == Embedded && is_linux);
        candidates
    }
}

impl Runtimes {
    /// Work that must outlive its caller goes to `chores`.
    pub fn new(state: &StateFolder, chores: &BackgroundTasks) -> std::io::Result<Self> {
        #[cfg(target_os = "linux")]
        let keepers = Arc::new(Keepers::new(state.sandboxes(), state.trash())?);
        Ok(Self {
            #[cfg(target_os = "linux")]
            embedded: Arc::new(Embedded::new(keepers.clone())),
            #[cfg(target_os = "linux")]
            keepers,
            #[cfg(target_os = "linux")]
            state: state.clone(),
            fleet: Arc::new(Fleet::new(state, chores.clone())?),
            clusters: Arc::new(kubernetes::Fleet::new(state, chores.clone())),
        })
    }

    /// Removes what an earlier daemon left and is not wanted, in the background.
    pub fn sweep(&self, wanted: Wanted) {
        #[cfg(target_os = "linux")]
        {
            let keepers = self.keepers.clone();
            tokio::task::spawn_blocking(move || keepers.sweep());
        }
        self.fleet.sweep();
        self.clusters.sweep(wanted);
    }

    /// False once a machine that an earlier daemon left is known to have ended.
    pub fn may_have(&self, berth: &Berth) -> bool {
        self.clusters.may_have(berth)
    }

    /// Lets go of a machine that an earlier daemon left. That ends it, unless it has been adopted.
    pub fn release(&self, berth: &Berth) {
        self.clusters.release(berth);
    }

    /// A hold on a machine that an earlier daemon left. Until its release, dropping that does not end it. `None` if
    /// it has ended.
    pub async fn adopt(&self, berth: &Berth) -> Result<Option<Box<dyn Machine>>> {
        self.clusters.adopt(berth).await
    }

    /// Findings that `doctor` cannot learn by starting a sandbox.
    pub async fn probe(&self, asker: &Asker) -> Vec<Check> {
        let (caller, mut checks) = (asker.caller(), Vec::new());
        #[cfg(target_os = "linux")]
        checks.push(Embedded::probe());
        checks.extend(super::docker::probe(caller, &self.fleet).await);
        #[cfg(target_os = "linux")]
        if let Ok(library) = Library::of(caller, &self.state) {
            checks.extend(super::firecracker::probe(caller, &library).await);
        }
        checks.extend(kubernetes::probe(asker, &self.clusters).await);
        checks
    }

    /// The strongest that is ready. If none is, the error is the last one's.
    pub async fn choose(&self, asker: &Asker, wish: Wish, is_host_template: bool) -> Result<Chosen> {
        let mut failure = if wish.mounts {
            Error::unavailable(
                "`mount` is only for the embedded runtime, on Linux. Use the workspace_mode `copy`",
            )
        } else if is_host_template {
            Error::unavailable(format!(
                "the `host` template is only for the embedded runtime, on Linux, with {} isolation. Use another template, such as `base`",
                Isolation::SharedKernel
            ))
        } else {
            Error::unavailable(format!("this Fumehood has no runtime with {} isolation", wish.floor))
        };
        let mut warning = None;
        let candidates = wish.candidates(is_host_template, IS_LINUX);
        for &candidate in &candidates {
            match self.ready(asker, candidate, candidates.len() == 1).await {
                Ok(runtime) => {
                    if candidate == RuntimeChoice::DockerRunc && wish.runtime != candidate {
                        warning = Some("the engine has no gVisor, so this is a plain container. It shares the kernel of the engine's virtual machine, and not this machine's".into());
                    }
                    return Ok(Chosen { runtime, warning });
                }
                Err(Unready::Absent(error)) => failure = error,
                Err(Unready::Broken(error)) => {
                    let lack = match candidate {
                        RuntimeChoice::Firecracker => "is no virtual machine",
                        _ => "shares the host's kernel, and has no gVisor",
                    };
                    let cause = format!("this sandbox {lack}: {}", error.message);
                    warning = Some(
                        warning.map_or_else(|| cause.clone(), |earlier| format!("{earlier}. And {cause}")),
                    );
                    failure = error;
                }
            }
        }
        Err(failure)
    }

    /// Firecracker is first set up only when it `is_alone` in meeting the wish.
    async fn ready(
        &self,
        asker: &Asker,
        runtime: RuntimeChoice,
        #[cfg_attr(not(target_os = "linux"), expect(unused_variables))] is_alone: bool,
    ) -> std::result::Result<Arc<dyn Runtime>, Unready> {
        let caller = asker.caller();
        let kernel = match runtime {
            #[cfg(target_os = "linux")]
            RuntimeChoice::Embedded => return Ok(self.embedded.clone()),
            #[cfg(target_os = "linux")]
            RuntimeChoice::Firecracker => {
                let library = Library::of(caller, &self.state).map_err(Unready::Absent)?;
                if !is_alone && !Firecracker::is_expected(&library) {
                    return Err(Unready::Absent(Error::unavailable("Firecracker has not been set up")));
                }
                let found = Firecracker::find(caller, library, self.keepers.clone()).await;
                return Ok(Arc::new(found.map_err(Unready::Broken)?));
            }
            RuntimeChoice::Kubernetes => {
                let found = kubernetes::Kubernetes::find(asker, &self.clusters).await;
                return Ok(Arc::new(found.map_err(Unready::Absent)?));
            }
            RuntimeChoice::Docker => Kernel::Gvisor,
            RuntimeChoice::DockerRunc => Kernel::Shared,
            other => {
                return Err(Unready::Absent(Error::unavailable(format!(
                    "this Fumehood has no {other} runtime. `fumehood doctor` on the host shows what it has"
                ))));
            }
        };
        let unready =
            |error| if Engine::is_expected(caller) { Unready::Broken(error) } else { Unready::Absent(error) };
        let engine = Engine::find(caller).await.map_err(unready)?;
        Ok(Arc::new(Docker::new(engine, kernel, self.fleet.clone()).map_err(Unready::Absent)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Isolation::{SharedKernel, UserKernel, Vm};
    use crate::api::RuntimeChoice::{Auto, Docker, DockerRunc, Embedded, Firecracker};

    #[test]
    fn nothing_weaker_than_was_asked_for_is_ever_tried() {
        let cases: [(_, _, _, _, &[_]); 11] = [
            (Auto, SharedKernel, false, true, &[Firecracker, Docker, Embedded]),
            (Auto, SharedKernel, true, true, &[Embedded]),
            (Auto, SharedKernel, false, false, &[Docker, DockerRunc]),
            (Auto, SharedKernel, true, false, &[]),
            (Auto, UserKernel, false, false, &[Docker]),
            (Auto, UserKernel, true, true, &[]),
            (Auto, Vm, false, true, &[Firecracker]),
            (Auto, Vm, false, false, &[]),
            (Firecracker, Vm, true, true, &[]),
            (Docker, SharedKernel, false, false, &[Docker]),
            (DockerRunc, SharedKernel, false, true, &[DockerRunc]),
        ];
        for (runtime, floor, is_host_template, is_linux, expected) in cases {
            assert_eq!(
                Wish { runtime, floor, mounts: false }.candidates(is_host_template, is_linux),
                expected
            );
        }
    }
}
