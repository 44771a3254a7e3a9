//! Sandboxes in Firecracker microVMs, each with a kernel of its own and no network device.
//!
//! The first machine of a template boots, and is saved before anything of a sandbox's is in it. Later ones
//! are restored from that. No file of a machine's is ever mounted or parsed on the host.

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
use self::machine::Vm;
use self::monitor::failed;
use self::saved::{Booted, Maker};
use super::keeper::Keepers;
use super::{Machine, Probation, Runtime, Seat, Spec, Started, guest_binary};
use crate::api::{Caller, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::image::{Fitted, Image, Library, Meter, Template};
use crate::util::blocking;
use crate::wire;
use crate::wire::machine::{Abilities, Setup};

pub struct Firecracker {
    installation: Installation,
    caller: Caller,
    library: Library,
    keepers: Arc<Keepers>,
}

impl Firecracker {
    pub async fn find(caller: &Caller, library: Library, keepers: Arc<Keepers>) -> Result<Self> {
        installation::kvm(caller)?;
        Ok(Self { installation: Installation::find(caller).await?, caller: caller.clone(), library, keepers })
    }

    /// Whether a machine has booted here, so that the user may be counting on it.
    pub fn is_expected(library: &Library) -> bool {
        Kernel::has_any_booted(library)
    }

    fn maker(&self) -> Maker {
        Maker::here(&self.installation.version)
    }

    async fn adopt(&self, origin: Origin, meter: &Meter) -> Result<kernel::Probation> {
        let (library, caller, meter) = (self.library.clone(), self.caller.clone(), meter.clone());
        blocking(move || Kernel::adopt(&library, &origin, &caller, &meter)).await
    }

    /// With a warning, if later machines will be slow to start.
    async fn afresh(
        &self,
        spec: &Spec<'_>,
        image: &Image,
        setup: Setup,
    ) -> Result<((Vm, Abilities), Option<String>)> {
        static GUEST_DIGEST: LazyLock<blake3::Hash> = LazyLock::new(|| blake3::hash(&guest_binary()));
        let kernel = Kernel::of(&self.library).ok_or_else(|| failed("its kernel has gone"))?;
        let all = wire::encode(&(&setup, &kernel, self.maker(), GUEST_DIGEST.as_bytes()))
            .map_err(Error::internal)?;
        let booted = Booted::of(&self.library.for_machines(&image.id), &all);
        if kernel.is_proven() && booted.mark_used() {
            match Vm::restore(self, spec.id, root::place(image), &booted.0, &setup).await {
                Ok(restored) => return Ok((restored, None)),
                // If the fault is not the saved machine's, the boot meets it too.
                Err(_) => booted.discard(),
            }
        }
        let (vm, abilities) = Vm::boot(self, spec.id, root::place(image), kernel.clone(), setup).await?;
        kernel.mark_proven();
        match self.keep_booted(&vm, booted).await {
            Err(error) if vm.has_ended() => Err(error),
            kept => {
                let warning = |error: Error| {
                    format!("the booted template was not saved, so the next one boots too: {}", error.message)
                };
                Ok(((vm, abilities), kept.err().map(warning)))
            }
        }
    }

    async fn keep_booted(&self, vm: &Vm, booted: Booted) -> Result<()> {
        // Of many that boot at once, one is enough.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let Some(_turn) = TURN.try_lock().ok().filter(|_| !booted.0.exists()) else { return Ok(()) };
        let scratch = self.library.scratch()?;
        Machine::save(vm, &scratch.path).await?;
        blocking(move || booted.take(&scratch.path).map_err(failed)).await
    }

    async fn resume(
        &self,
        spec: &Spec<'_>,
        image: &Image,
        folder: &Path,
        setup: &Setup,
    ) -> Result<(Vm, Abilities)> {
        self.maker().check(folder)?;
        let restored = Vm::restore(self, spec.id, root::place(image), folder, setup).await;
        restored.map_err(|error| saved::unrestorable(&error.message))
    }
}

fn setup(spec: &Spec<'_>, fitted: &Fitted) -> Setup {
    let limits = spec.limits;
    Setup {
        boot: super::boot_of(Some(fitted), limits, false),
        env: fitted.env.clone().into_iter().collect(),
        cpu_millis: limits.cpus.share_of(Duration::from_secs(1)).as_millis().try_into().unwrap_or(u64::MAX),
        is_workspace_sealed: matches!(spec.seat, Seat::Sealed),
    }
}

impl Probation for kernel::Probation {
    fn pass(self: Box<Self>) {
        self.keep();
    }
}

#[async_trait]
impl Runtime for Firecracker {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Firecracker
    }

    fn shelf(&self) -> String {
        self.name().to_string()
    }

    fn shares_folders(&self) -> bool {
        false
    }

    async fn equip(&self, kernel: Option<PathBuf>, meter: &Meter) -> Result<Option<Box<dyn Probation>>> {
        let is_due = || !Kernel::of(&self.library).is_some_and(|kernel| kernel.is_proven());
        match kernel.map(Origin::File).or_else(|| is_due().then_some(Origin::Distribution)) {
            Some(origin) => Ok(Some(Box::new(self.adopt(origin, meter).await?))),
            None => Ok(None),
        }
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(root::place(image).exists() && Kernel::of(&self.library).is_some())
    }

    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()> {
        if Kernel::of(&self.library).is_none() {
            self.adopt(Origin::Host, meter).await?.keep();
        }
        let (image, meter) = (image.clone(), meter.clone());
        blocking(move || if root::place(&image).exists() { Ok(()) } else { root::build(&image, &meter) })
            .await
    }

    async fn start(&self, spec: &Spec<'_>) -> Result<Started> {
        let (Template::Image(fitted), Seat::Empty | Seat::Sealed) = (spec.template, spec.seat) else {
            return Err(Error::internal("a virtual machine needs an image, and shares no folder"));
        };
        let (setup, limits) = (setup(spec, fitted), spec.limits);
        let ((vm, abilities), warning) = match spec.saved {
            Some(folder) => (self.resume(spec, &fitted.image, folder, &setup).await?, None),
            None => self.afresh(spec, &fitted.image, setup).await?,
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
            warnings: self.installation.warning().into_iter().chain(warning).collect(),
        })
    }
}
