//! Runs sandboxes in Firecracker microVMs, each with a kernel of its own and no network device.
//!
//! The first machine of a template boots, and is saved before anything of a sandbox's is in it. Later machines are
//! restored from that boot snapshot. No file of a machine's is ever mounted or parsed on the host.

mod api;
mod disk;
mod doctor;
mod installation;
mod kernel;
mod machine;
mod monitor;
mod root;
mod saved;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;

pub use self::doctor::probe;
use self::installation::Installation;
pub use self::installation::VARIABLES;
use self::kernel::{Kernel, Origin};
use self::machine::{Launcher, Vm};
use self::monitor::failed;
use self::saved::BootSnapshot;
use super::guest::{boot_config, guest_binary};
use super::shim::Shims;
use super::{Machine, MachineSpec, PendingChange, Runtime, Started, WorkspaceMount};
use crate::api::{Caller, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::image::{ConfiguredImage, Image, Library, ProgressMeter, Template};
use crate::util::blocking;
use crate::wire;
use crate::wire::machine::{KernelFeatures, Setup};

pub struct Firecracker {
    launcher: Launcher,
    caller: Caller,
    library: Library,
}

impl Firecracker {
    pub async fn find(caller: &Caller, library: Library, shims: Arc<Shims>) -> Result<Self> {
        installation::kvm(caller)?;
        let launcher = Launcher { installation: Installation::find(caller).await?, shims };
        Ok(Self { launcher, caller: caller.clone(), library })
    }

    /// Returns whether a machine has booted here, so that the user may be counting on Firecracker.
    pub fn is_expected(library: &Library) -> bool {
        Kernel::has_any_booted(library)
    }

    async fn replace_kernel(&self, origin: Origin, meter: &ProgressMeter) -> Result<kernel::PendingKernel> {
        let library = self.library.clone();
        let caller = self.caller.clone();
        let meter = meter.clone();
        blocking(move || Kernel::replace(&library, &origin, &caller, &meter)).await
    }

    /// Restores the template's boot snapshot, or else boots a machine and saves one. Also returns a warning if later
    /// machines will be slow to start.
    async fn start_new(
        &self,
        spec: &MachineSpec<'_>,
        image: &Image,
        setup: Setup,
    ) -> Result<((Vm, KernelFeatures), Option<String>)> {
        static GUEST_DIGEST: LazyLock<blake3::Hash> = LazyLock::new(|| blake3::hash(&guest_binary()));
        let kernel = Kernel::of(&self.library).ok_or_else(|| failed("its kernel has gone"))?;
        if setup.is_privileged {
            kernel.check_engine_modules()?;
        }
        let all = wire::encode(&(&setup, &kernel, self.launcher.manifest(), GUEST_DIGEST.as_bytes()))
            .map_err(Error::internal)?;
        let boot_snapshot = BootSnapshot::of(&self.library.for_machines(&image.id), &all);
        if kernel.has_booted() && boot_snapshot.mark_used() {
            match Vm::restore(&self.launcher, spec.id, root::place(image), &boot_snapshot.0, &setup).await {
                Ok(restored) => return Ok((restored, None)),
                // If the snapshot is not at fault, the boot meets the same error.
                Err(_) => boot_snapshot.discard(),
            }
        }
        let (vm, abilities) =
            Vm::boot(&self.launcher, spec.id, root::place(image), kernel.clone(), setup).await?;
        kernel.mark_booted();
        match self.cache_boot_snapshot(&vm, boot_snapshot).await {
            Err(error) if vm.has_ended() => Err(error),
            kept => {
                let warning = |error: Error| {
                    format!("the booted template was not saved, so the next one boots too: {}", error.message)
                };
                Ok(((vm, abilities), kept.err().map(warning)))
            }
        }
    }

    async fn cache_boot_snapshot(&self, vm: &Vm, boot_snapshot: BootSnapshot) -> Result<()> {
        // When many machines boot at once, only one needs to be saved.
        static SAVING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let Some(_saving) = SAVING.try_lock().ok().filter(|_| !boot_snapshot.0.exists()) else {
            return Ok(());
        };
        let scratch = self.library.scratch()?;
        Machine::save(vm, &scratch.path).await?;
        blocking(move || boot_snapshot.insert(&scratch.path).map_err(failed)).await
    }

    async fn resume(
        &self,
        spec: &MachineSpec<'_>,
        image: &Image,
        folder: &Path,
        setup: &Setup,
    ) -> Result<(Vm, KernelFeatures)> {
        self.launcher.manifest().check(folder)?;
        let restored = Vm::restore(&self.launcher, spec.id, root::place(image), folder, setup).await;
        restored.map_err(|error| saved::unrestorable(&error.message))
    }
}

fn setup(spec: &MachineSpec<'_>, configured: &ConfiguredImage) -> Setup {
    let limits = spec.limits;
    Setup {
        boot: boot_config(Some(configured), limits),
        env: configured.env.clone().into_iter().collect(),
        cpu_millis: limits.cpus.share_of(Duration::from_secs(1)).as_millis().try_into().unwrap_or(u64::MAX),
        is_workspace_sealed: matches!(spec.workspace_mount, WorkspaceMount::Sealed),
        is_privileged: configured.is_privileged,
    }
}

impl PendingChange for kernel::PendingKernel {
    fn commit(self: Box<Self>) {
        self.keep();
    }
}

#[async_trait]
impl Runtime for Firecracker {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Firecracker
    }

    fn image_store(&self) -> String {
        self.name().to_string()
    }

    fn shares_folders(&self) -> bool {
        false
    }

    async fn install_kernel(
        &self,
        kernel: Option<PathBuf>,
        meter: &ProgressMeter,
    ) -> Result<Option<Box<dyn PendingChange>>> {
        let is_due = || !Kernel::of(&self.library).is_some_and(|kernel| kernel.has_booted());
        match kernel.map(Origin::File).or_else(|| is_due().then_some(Origin::Distribution)) {
            Some(origin) => Ok(Some(Box::new(self.replace_kernel(origin, meter).await?))),
            None => Ok(None),
        }
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(root::place(image).exists() && Kernel::of(&self.library).is_some())
    }

    async fn install(&self, image: &Arc<Image>, meter: &ProgressMeter) -> Result<()> {
        if Kernel::of(&self.library).is_none() {
            self.replace_kernel(Origin::Host, meter).await?.keep();
        }
        let image = image.clone();
        let meter = meter.clone();
        blocking(move || if root::place(&image).exists() { Ok(()) } else { root::build(&image, &meter) })
            .await
    }

    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started> {
        let (Template::Image(configured), WorkspaceMount::Empty | WorkspaceMount::Sealed) =
            (spec.template, spec.workspace_mount)
        else {
            return Err(Error::internal("a virtual machine needs an image, and shares no folder"));
        };
        let setup = setup(spec, configured);
        let limits = spec.limits;
        let ((vm, abilities), warning) = match spec.saved {
            Some(folder) => (self.resume(spec, &configured.image, folder, &setup).await?, None),
            None => self.start_new(spec, &configured.image, setup).await?,
        };
        Ok(Started {
            machine: Box::new(vm),
            isolation: Isolation::Vm,
            limits: EnforcedLimits {
                cpus: Some(limits.cpus),
                memory_mb: Some(limits.memory_mb),
                disk_mb: Some(limits.disk_mb),
                pids: Some(limits.pids),
                ttl_seconds: limits.ttl_seconds,
            },
            reserves_ports: !abilities.has_tun,
            warnings: self.launcher.installation.warning().into_iter().chain(warning).collect(),
        })
    }
}
