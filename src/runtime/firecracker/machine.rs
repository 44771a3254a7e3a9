//! Boots, saves and restores one virtual machine.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::api::{Action, Memory, Request, SnapshotType, VmState};
use super::disk;
use super::installation::Installation;
use super::kernel::Kernel;
use super::monitor::{Monitor, failed};
use super::saved::{self, DISK, MEMORY, STATE, SnapshotManifest};
use crate::api::{Error, Result, SandboxId, abridged, printable};
use crate::runtime::Machine;
use crate::runtime::shim::Shims;
use crate::util::{self, blocking};
use crate::wire::machine::{self, ClockAndSeed, InitRequest, KernelFeatures, Setup};
use crate::wire::{self, SetupError, Timestamp, Transport};

// A saved machine remembers these names, and finds its own files under them wherever it is restored.
const ROOT: &str = "root";
const VSOCK: &str = "vsock";
const KERNEL: &str = "vmlinux";
const INITRAMFS: &str = "initramfs";
const NEXT_STATE: &str = "state.next";
const NEXT_MEMORY: &str = "memory.next";

/// With these arguments, a panic or a reboot ends the monitor. The rest spare the search for hardware that is not
/// there.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=k pci=off swiotlb=noforce \
                                i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests raid=noautodetect";
/// A save gets one more second of timeout for each so many bytes of memory.
const SLOW_DISK_BYTES_PER_SECOND: u64 = 20 << 20;

/// What starts Firecracker processes on this host.
pub struct Launcher {
    pub installation: Installation,
    pub shims: Arc<Shims>,
}

impl Launcher {
    /// Returns the manifest of a snapshot that is saved here.
    pub fn manifest(&self) -> SnapshotManifest {
        SnapshotManifest::here(&self.installation.version)
    }
}

/// A handle on a running microVM.
#[derive(Clone)]
pub struct Vm(Arc<Inner>);

struct Inner {
    monitor: Monitor,
    manifest: SnapshotManifest,
    disk: File,
    memory_bytes: u64,
    /// This lock is held for as long as a save takes.
    base: Mutex<BaseMemory>,
}

/// What the memory held when Firecracker last began to track dirty pages.
enum BaseMemory {
    Zeros,
    File(File),
    /// A save failed, and may have reset the list of dirty pages.
    Unknown,
}

/// Returns the machine's memory size. The kernel and its tables come on top of what the sandbox may use.
fn memory_bytes(setup: &Setup) -> u64 {
    (setup.boot.memory_bytes + setup.boot.memory_bytes / 32 + (128 << 20)).next_multiple_of(2 << 20)
}

/// Returns the number of vCPUs, which is one or an even number. The sandbox's cgroup enforces the exact limit.
fn vcpus(setup: &Setup) -> u64 {
    match setup.cpu_millis.div_ceil(1000) {
        ..=1 => 1,
        several => several.next_multiple_of(2).min(32),
    }
}

impl Vm {
    /// Boots a new machine, and returns once it is ready for its first [`Machine::dial`].
    pub async fn boot(
        launcher: &Launcher,
        id: &SandboxId,
        root: PathBuf,
        kernel: Kernel,
        setup: Setup,
    ) -> Result<(Self, KernelFeatures)> {
        let mkfs = disk::mkfs()?;
        let size = disk::size_for(setup.boot.disk_bytes);
        let vm = Self::start(
            launcher,
            id,
            vec![(ROOT, root), (KERNEL, kernel.image())],
            &setup,
            BaseMemory::Zeros,
        )
        .await?;
        let booting = async {
            let initramfs = vm.0.monitor.create(INITRAMFS).map_err(failed)?;
            let is_privileged = setup.is_privileged;
            vm.with_files(move |inner| {
                disk::format(&mkfs, &inner.disk, size)?;
                kernel.write_initramfs(&initramfs, is_privileged)
            })
            .await?;
            for request in boot_requests(&setup) {
                vm.0.monitor.request(request).await?;
            }
            let (_, abilities) = vm.handshake(|moment| InitRequest::Boot(moment, setup.clone())).await?;
            // The kernel has read the initramfs. If the file stays, it is removed with the machine's folder.
            let _ = fs::remove_file(vm.0.monitor.path(INITRAMFS));
            Ok(abilities)
        };
        vm.abort_on_error(booting.await).await
    }

    /// Restores the machine that was saved in `folder`. `setup` is what that machine was booted with.
    pub async fn restore(
        launcher: &Launcher,
        id: &SandboxId,
        root: PathBuf,
        folder: &Path,
        setup: &Setup,
    ) -> Result<(Self, KernelFeatures)> {
        let open = |name| File::open(folder.join(name)).map_err(failed);
        let memory = open(MEMORY)?;
        let saved_disk = open(DISK)?;
        let shown = vec![(ROOT, root), (STATE, folder.join(STATE)), (MEMORY, folder.join(MEMORY))];
        let vm = Self::start(launcher, id, shown, setup, BaseMemory::File(memory)).await?;
        let restoring = async {
            vm.with_files(move |inner| disk::copy(&saved_disk, &inner.disk)).await?;
            let mem_backend = Memory::File(MEMORY);
            let load =
                Request::Load { snapshot_path: STATE, mem_backend, track_dirty_pages: true, resume_vm: true };
            vm.0.monitor.request(load).await?;
            // The guest is frozen already. This handshake only waits until it answers.
            Ok(vm.handshake(|_| InitRequest::Freeze).await?.1)
        };
        vm.abort_on_error(restoring.await).await
    }

    async fn start(
        launcher: &Launcher,
        id: &SandboxId,
        shown: Vec<(&str, PathBuf)>,
        setup: &Setup,
        base: BaseMemory,
    ) -> Result<Self> {
        let monitor = Monitor::start(&launcher.shims, &launcher.installation, id, shown).await?;
        let disk = monitor.create(DISK).map_err(failed)?;
        let manifest = launcher.manifest();
        Ok(Self(Arc::new(Inner {
            monitor,
            manifest,
            disk,
            memory_bytes: memory_bytes(setup),
            base: base.into(),
        })))
    }

    async fn abort_on_error<T>(&self, outcome: Result<T>) -> Result<(Self, T)> {
        match outcome {
            Ok(found) => Ok((self.clone(), found)),
            Err(error) => Err(self.0.monitor.abort(error).await),
        }
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Inner) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let inner = self.0.clone();
        blocking(move || work(&inner).map_err(failed)).await
    }

    /// Waits for the VM init to listen, sends it the greeting, and returns the connection and the answer.
    async fn handshake(
        &self,
        greeting: impl Fn(ClockAndSeed) -> InitRequest + Sync,
    ) -> Result<(UnixStream, KernelFeatures)> {
        let monitor = &self.0.monitor;
        let attempt = async |moment| -> std::result::Result<_, wire::Error> {
            let connecting = tokio::time::timeout(monitor.timeout / 10, self.connect());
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
        monitor.wait_for("the virtual machine did not answer", monitor.timeout, exchange).await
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

    /// Saves the machine into `folder`. Whether or not the save succeeds, the machine is then ready for a dial, or is
    /// ended.
    async fn save(self, folder: PathBuf) -> Result<()> {
        let monitor = &self.0.monitor;
        let mut base = self.0.base.lock().await;
        let state = monitor.create(NEXT_STATE).map_err(failed)?;
        let memory = monitor.create(NEXT_MEMORY).map_err(failed)?;
        let saving = async {
            let snapshot_type = self.copy_base_memory(&base, &memory).await?;
            self.handshake(|_| InitRequest::Freeze).await?;
            let written = async {
                monitor.request(Request::SetState { state: VmState::Paused }).await?;
                *base = BaseMemory::Unknown;
                self.write_out(snapshot_type, folder.join(DISK)).await?;
                memory.try_clone().map(|memory| *base = BaseMemory::File(memory)).map_err(failed)
            };
            let written = written.await;
            let resumed = async {
                monitor.request(Request::SetState { state: VmState::Resumed }).await?;
                self.handshake(|_| InitRequest::Freeze).await
            };
            if let Err(error) = resumed.await {
                return Err(monitor.abort(written.err().unwrap_or(error)).await);
            }
            written?;
            self.with_files(move |inner| {
                saved::link_read_only(&state, &folder.join(STATE))?;
                saved::link_read_only(&memory, &folder.join(MEMORY))?;
                inner.manifest.write_and_sync(&folder)
            })
            .await
        };
        let outcome = saving.await;
        for name in [NEXT_STATE, NEXT_MEMORY] {
            // A file that stays is replaced by the next save, or removed with the machine's folder.
            let _ = fs::remove_file(monitor.path(name));
        }
        outcome
    }

    /// Copies the base memory into `memory`, so that Firecracker need write only the dirty pages over it. Returns the
    /// type of snapshot to ask for.
    async fn copy_base_memory(&self, base: &BaseMemory, memory: &File) -> Result<SnapshotType> {
        let BaseMemory::File(base) = base else {
            return Ok(if matches!(base, BaseMemory::Zeros) {
                SnapshotType::Diff
            } else {
                SnapshotType::Full
            });
        };
        let base = base.try_clone().map_err(failed)?;
        let memory = memory.try_clone().map_err(failed)?;
        self.with_files(move |_| disk::copy(&base, &memory)).await.map(|()| SnapshotType::Diff)
    }

    async fn write_out(&self, snapshot_type: SnapshotType, disk_copy: PathBuf) -> Result<()> {
        let timeout =
            self.0.monitor.timeout + Duration::from_secs(self.0.memory_bytes / SLOW_DISK_BYTES_PER_SECOND);
        let save = Request::Save { snapshot_type, snapshot_path: NEXT_STATE, mem_file_path: NEXT_MEMORY };
        self.0.monitor.request_within(timeout, save).await?;
        self.with_files(move |inner| disk::copy(&inner.disk, &File::create_new(disk_copy)?)).await
    }

    pub fn has_ended(&self) -> bool {
        self.0.monitor.shim.ended.is_cancelled()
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
        Request::Action { action_type: Action::InstanceStart },
    ]
}

fn now() -> Result<ClockAndSeed> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(Error::internal)?;
    let time = SystemTime::UNIX_EPOCH.elapsed().map_err(Error::internal)?;
    Ok(ClockAndSeed {
        time: Timestamp { seconds: time.as_secs().cast_signed(), nanos: time.subsec_nanos().into() },
        seed,
    })
}

#[async_trait]
impl Machine for Vm {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        // A save would cut the connection.
        let _no_save = self.0.base.lock().await;
        Ok(Box::new(self.handshake(InitRequest::Wake).await?.0))
    }

    fn can_save(&self) -> bool {
        true
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        // A caller that gives up must not leave the machine paused.
        util::spawn(self.clone().save(folder.into())).await.map_err(Error::internal)?
    }

    fn kill(&self) {
        self.0.monitor.shim.stop();
    }

    async fn ended(&self) {
        self.0.monitor.shim.ended.cancelled().await;
    }

    fn exit_cause(&self) -> Option<String> {
        self.has_ended().then(|| format!("its virtual machine stopped{}", self.0.monitor.console_tail()))
    }
}
