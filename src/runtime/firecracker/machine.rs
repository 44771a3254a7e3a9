//! One virtual machine: booting it, saving it and restoring it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::api::{Action, Extent, Memory, Request, State};
use super::kernel::Kernel;
use super::monitor::{Monitor, failed};
use super::saved::{self, DISK, MEMORY, Maker, STATE};
use super::{Firecracker, disk};
use crate::api::{Error, Result, SandboxId, abridged, printable};
use crate::runtime::Machine;
use crate::util::{self, blocking};
use crate::wire::machine::{self, Abilities, Greeting, Moment, Setup};
use crate::wire::{self, SetupError, Timestamp, Transport};

// A saved machine remembers these names, and finds its own files under them wherever it is restored.
const ROOT: &str = "root";
const VSOCK: &str = "vsock";
const KERNEL: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";
const NEXT_STATE: &str = "state.next";
const NEXT_MEMORY: &str = "memory.next";

/// A panic or a reboot ends the monitor. The rest spares the search for hardware that is not there.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=k pci=off swiotlb=noforce \
                                i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests raid=noautodetect";
/// A save gets a second more for each so many bytes of memory.
const SLOW_DISK: u64 = 20 << 20;

#[derive(Clone)]
pub struct Vm(Arc<Parts>);

struct Parts {
    monitor: Monitor,
    maker: Maker,
    disk: File,
    memory_bytes: u64,
    /// Held for as long as a save takes.
    base: Mutex<Base>,
}

/// What the memory was when Firecracker last began to note which pages are written.
enum Base {
    Zeros,
    File(File),
    /// A save failed, and may have used up those notes.
    Unknown,
}

/// The kernel and its tables come on top of what the sandbox may use.
fn memory_bytes(setup: &Setup) -> u64 {
    (setup.boot.memory_bytes + setup.boot.memory_bytes / 32 + (128 << 20)).next_multiple_of(2 << 20)
}

/// One, or an even number. The sandbox's cgroup holds it to the exact figure.
fn vcpus(setup: &Setup) -> u64 {
    match setup.cpu_millis.div_ceil(1000) {
        ..=1 => 1,
        several => several.next_multiple_of(2).min(32),
    }
}

impl Vm {
    /// It is ready for its first [`Machine::dial`].
    pub async fn boot(
        runtime: &Firecracker,
        id: &SandboxId,
        root: PathBuf,
        kernel: Kernel,
        setup: Setup,
    ) -> Result<(Self, Abilities)> {
        let (formatter, size) = (disk::formatter()?, disk::size_for(setup.boot.disk_bytes));
        let vm = Self::start(runtime, id, vec![(ROOT, root), (KERNEL, kernel.image())], &setup, Base::Zeros)
            .await?;
        let booting = async {
            let initramfs = vm.0.monitor.create(INITRAMFS).map_err(failed)?;
            vm.with_files(move |parts| {
                disk::format(&formatter, &parts.disk, size)?;
                kernel.write_initramfs(&initramfs)
            })
            .await?;
            for request in boot_requests(&setup) {
                vm.0.monitor.ask(request).await?;
            }
            let (_, abilities) = vm.greet(|moment| Greeting::Boot(moment, setup.clone())).await?;
            let _ = fs::remove_file(vm.0.monitor.path(INITRAMFS));
            Ok(abilities)
        };
        vm.unless_failed(booting.await).await
    }

    /// `setup` is what it was booted with.
    pub async fn restore(
        runtime: &Firecracker,
        id: &SandboxId,
        root: PathBuf,
        folder: &Path,
        setup: &Setup,
    ) -> Result<(Self, Abilities)> {
        let open = |name| File::open(folder.join(name)).map_err(failed);
        let (memory, saved_disk) = (open(MEMORY)?, open(DISK)?);
        let shown = vec![(ROOT, root), (STATE, folder.join(STATE)), (MEMORY, folder.join(MEMORY))];
        let vm = Self::start(runtime, id, shown, setup, Base::File(memory)).await?;
        let restoring = async {
            vm.with_files(move |parts| disk::copy(&saved_disk, &parts.disk)).await?;
            let mem_backend = Memory::File(MEMORY);
            let load =
                Request::Load { snapshot_path: STATE, mem_backend, track_dirty_pages: true, resume_vm: true };
            vm.0.monitor.ask(load).await?;
            // It is frozen already. This only waits until it answers.
            Ok(vm.greet(|_| Greeting::Freeze).await?.1)
        };
        vm.unless_failed(restoring.await).await
    }

    async fn start(
        runtime: &Firecracker,
        id: &SandboxId,
        shown: Vec<(&str, PathBuf)>,
        setup: &Setup,
        base: Base,
    ) -> Result<Self> {
        let monitor = Monitor::start(&runtime.keepers, &runtime.installation, id, shown).await?;
        let (disk, maker) = (monitor.create(DISK).map_err(failed)?, runtime.maker());
        Ok(Self(Arc::new(Parts {
            monitor,
            maker,
            disk,
            memory_bytes: memory_bytes(setup),
            base: base.into(),
        })))
    }

    async fn unless_failed<T>(&self, outcome: Result<T>) -> Result<(Self, T)> {
        match outcome {
            Ok(found) => Ok((self.clone(), found)),
            Err(error) => Err(self.0.monitor.give_up(error).await),
        }
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Parts) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let parts = self.0.clone();
        blocking(move || work(&parts).map_err(failed)).await
    }

    /// Waits for the steward to listen, and has it obey.
    async fn greet(&self, greeting: impl Fn(Moment) -> Greeting + Sync) -> Result<(UnixStream, Abilities)> {
        let monitor = &self.0.monitor;
        let attempt = async |moment| -> std::result::Result<_, wire::Error> {
            let connecting = tokio::time::timeout(monitor.patience / 10, self.connect());
            let mut connection = connecting.await.map_err(io::Error::from)??;
            wire::send(&mut connection, &greeting(moment)).await?;
            let answer: std::result::Result<_, SetupError> = wire::receive(&mut connection, 16 << 10).await?;
            Ok(answer.map(|abilities| (connection, abilities)))
        };
        let exchange = async {
            // Until the guest has its driver, and again after a restore, connections are refused or reset.
            loop {
                let Ok(answer) = attempt(now()?).await else {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                    continue;
                };
                return answer.map_err(|error| {
                    monitor.failure(&format!("the guest {}", printable(&abridged(&error.to_string(), 600))))
                });
            }
        };
        monitor.awaiting("the virtual machine did not answer", monitor.patience, exchange).await
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let mut socket = self.0.monitor.connect(VSOCK).await?;
        socket.write_all(format!("CONNECT {}\n", machine::PORT).as_bytes()).await?;
        // The line is `OK` and a number.
        for _ in 0..32 {
            if socket.read_u8().await? == b'\n' {
                return Ok(socket);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    /// Whatever becomes of the save, the machine is ready for a dial afterwards, or is ended.
    async fn save(self, folder: PathBuf) -> Result<()> {
        let (monitor, mut base) = (&self.0.monitor, self.0.base.lock().await);
        let (state, memory) =
            (monitor.create(NEXT_STATE).map_err(failed)?, monitor.create(NEXT_MEMORY).map_err(failed)?);
        let saving = async {
            let extent = self.lay_base(&base, &memory).await?;
            self.greet(|_| Greeting::Freeze).await?;
            let written = async {
                monitor.ask(Request::Become { state: State::Paused }).await?;
                *base = Base::Unknown;
                self.write_out(extent, folder.join(DISK)).await?;
                memory.try_clone().map(|memory| *base = Base::File(memory)).map_err(failed)
            };
            let written = written.await;
            let resumed = async {
                monitor.ask(Request::Become { state: State::Resumed }).await?;
                self.greet(|_| Greeting::Freeze).await
            };
            if let Err(error) = resumed.await {
                return Err(monitor.give_up(written.err().unwrap_or(error)).await);
            }
            written?;
            self.with_files(move |parts| {
                saved::keep(&state, &folder.join(STATE))?;
                saved::keep(&memory, &folder.join(MEMORY))?;
                parts.maker.sign(&folder)
            })
            .await
        };
        let outcome = saving.await;
        [NEXT_STATE, NEXT_MEMORY].iter().for_each(|name| drop(fs::remove_file(monitor.path(name))));
        outcome
    }

    /// Firecracker writes only the changed pages, over a copy of what the memory was.
    async fn lay_base(&self, base: &Base, memory: &File) -> Result<Extent> {
        let Base::File(base) = base else {
            return Ok(if matches!(base, Base::Zeros) { Extent::Diff } else { Extent::Full });
        };
        let (base, memory) = (base.try_clone().map_err(failed)?, memory.try_clone().map_err(failed)?);
        self.with_files(move |_| disk::copy(&base, &memory)).await.map(|()| Extent::Diff)
    }

    async fn write_out(&self, snapshot_type: Extent, disk_copy: PathBuf) -> Result<()> {
        let patience = self.0.monitor.patience + Duration::from_secs(self.0.memory_bytes / SLOW_DISK);
        let save = Request::Save { snapshot_type, snapshot_path: NEXT_STATE, mem_file_path: NEXT_MEMORY };
        self.0.monitor.ask_within(patience, save).await?;
        self.with_files(move |parts| disk::copy(&parts.disk, &File::create_new(disk_copy)?)).await
    }

    pub fn has_ended(&self) -> bool {
        self.0.monitor.keeper.ended.is_cancelled()
    }
}

fn boot_requests(setup: &Setup) -> [Request; 6] {
    let drive = |name, is_read_only| Request::Drive {
        drive_id: name,
        path_on_host: name,
        is_root_device: false,
        is_read_only,
    };
    let boot_args = format!("{KERNEL_ARGUMENTS} rdinit={} -- {}", machine::INIT_PATH, machine::MODE);
    [
        Request::Machine {
            vcpu_count: vcpus(setup),
            mem_size_mib: memory_bytes(setup) >> 20,
            track_dirty_pages: true,
        },
        Request::BootSource { kernel_image_path: KERNEL, initrd_path: INITRAMFS, boot_args },
        drive(ROOT, true),
        drive(DISK, false),
        Request::Vsock { guest_cid: 3, uds_path: VSOCK },
        Request::Act { action_type: Action::InstanceStart },
    ]
}

fn now() -> Result<Moment> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(Error::internal)?;
    let time = SystemTime::UNIX_EPOCH.elapsed().map_err(Error::internal)?;
    Ok(Moment {
        time: Timestamp { seconds: time.as_secs().cast_signed(), nanos: time.subsec_nanos().into() },
        seed,
    })
}

#[async_trait]
impl Machine for Vm {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        // A save would cut the connection.
        let _no_save = self.0.base.lock().await;
        Ok(Box::new(self.greet(Greeting::Wake).await?.0))
    }

    fn can_save(&self) -> bool {
        true
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        // A caller that gives up must not leave the machine paused.
        util::spawn(self.clone().save(folder.into())).await.map_err(Error::internal)?
    }

    fn kill(&self) {
        self.0.monitor.keeper.let_go();
    }

    async fn ended(&self) {
        self.0.monitor.keeper.ended.cancelled().await;
    }

    fn fate(&self) -> Option<String> {
        self.has_ended().then(|| format!("its virtual machine stopped{}", self.0.monitor.last_words()))
    }
}
