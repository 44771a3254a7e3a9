//! Which runtime a sandbox gets.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::Runtime;
use super::docker::{Docker, Engine, Fleet, Kernel};
#[cfg(target_os = "linux")]
use super::embedded::Embedded;
use crate::api::{Caller, Check, Error, Isolation, Result, RuntimeChoice};
use crate::store::StateFolder;

/// Off Linux an engine runs in a virtual machine, so the kernel that a container shares is not the user's.
const IS_LINUX: bool = cfg!(target_os = "linux");

/// Every runtime of this build.
pub struct Runtimes {
    #[cfg(target_os = "linux")]
    embedded: Arc<Embedded>,
    fleet: Arc<Fleet>,
}

#[derive(Debug, Clone, Copy)]
pub struct Wish {
    pub runtime: RuntimeChoice,
    pub floor: Isolation,
    /// The user's own folder is to be its workspace, which only the embedded runtime can guard.
    pub mounts: bool,
}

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
        use RuntimeChoice::{Auto, Docker, DockerRunc, Embedded};
        let mut candidates = match self.runtime {
            Auto => vec![Docker, if is_linux { Embedded } else { DockerRunc }],
            named => vec![named],
        };
        candidates.retain(|&runtime| runtime.isolation() >= self.floor);
        candidates.retain(|&runtime| !(is_host_template || self.mounts) || runtime == Embedded && is_linux);
        candidates
    }
}

impl Runtimes {
    /// Work that must outlive its caller goes to `chores`.
    pub fn new(state: &StateFolder, chores: &TaskTracker) -> std::io::Result<Self> {
        Ok(Self {
            #[cfg(target_os = "linux")]
            embedded: Arc::new(Embedded::new(state.sandboxes())?),
            fleet: Arc::new(Fleet::new(state, chores.clone())?),
        })
    }

    /// Removes what an earlier daemon left, in the background.
    pub fn sweep(&self) {
        #[cfg(target_os = "linux")]
        {
            let embedded = self.embedded.clone();
            tokio::task::spawn_blocking(move || embedded.sweep());
        }
        self.fleet.sweep();
    }

    /// Findings that `doctor` cannot learn by starting a sandbox.
    pub async fn probe(&self, caller: &Caller) -> Vec<Check> {
        let mut checks = Vec::new();
        #[cfg(target_os = "linux")]
        checks.push(Embedded::probe());
        checks.extend(super::docker::probe(caller, &self.fleet).await);
        checks
    }

    /// The strongest that is ready. If none is, the error is the last one's.
    pub async fn choose(&self, caller: &Caller, wish: Wish, is_host_template: bool) -> Result<Chosen> {
        let mut failure = if wish.mounts {
            Error::unavailable(
                "`mount` is only for the embedded runtime, on Linux. Use the workspace_mode `copy`",
            )
        } else if is_host_template && wish.floor < Isolation::Vm {
            Error::unavailable(format!(
                "the `host` template is only for the embedded runtime, on Linux, with {} isolation. Use another template, such as `base`",
                Isolation::SharedKernel
            ))
        } else {
            Error::unavailable(format!("this Fumehood has no runtime with {} isolation", wish.floor))
        };
        let mut warning = None;
        for candidate in wish.candidates(is_host_template, IS_LINUX) {
            match self.ready(caller, candidate).await {
                Ok(runtime) => {
                    if candidate == RuntimeChoice::DockerRunc && wish.runtime != candidate {
                        warning = Some("the engine has no gVisor, so this is a plain container. It shares the kernel of the engine's virtual machine, and not this machine's".into());
                    }
                    return Ok(Chosen { runtime, warning });
                }
                Err(Unready::Absent(error)) => failure = error,
                Err(Unready::Broken(error)) => {
                    warning = Some(format!(
                        "this sandbox shares the host's kernel, and has no gVisor: {}",
                        error.message
                    ));
                    failure = error;
                }
            }
        }
        Err(failure)
    }

    async fn ready(
        &self,
        caller: &Caller,
        runtime: RuntimeChoice,
    ) -> std::result::Result<Arc<dyn Runtime>, Unready> {
        let kernel = match runtime {
            #[cfg(target_os = "linux")]
            RuntimeChoice::Embedded => return Ok(self.embedded.clone()),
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
    use crate::api::RuntimeChoice::{Auto, Docker, DockerRunc, Embedded};

    #[test]
    fn nothing_weaker_than_was_asked_for_is_ever_tried() {
        let cases: [(_, _, _, _, &[_]); 9] = [
            (Auto, SharedKernel, false, true, &[Docker, Embedded]),
            (Auto, SharedKernel, true, true, &[Embedded]),
            (Auto, SharedKernel, false, false, &[Docker, DockerRunc]),
            (Auto, SharedKernel, true, false, &[]),
            (Auto, UserKernel, false, false, &[Docker]),
            (Auto, UserKernel, true, true, &[]),
            (Auto, Vm, false, true, &[]),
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
