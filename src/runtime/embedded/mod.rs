//! Sandboxes made of Linux namespaces, with no other software and no root.
//!
//! This side decides what a sandbox gets. The walls are built by its keeper, in [`crate::jail`].

mod cgroup;
mod keeper;
mod layout;
mod remedy;
mod unpack;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, SealFlags};

use self::cgroup::Hierarchy;
use self::keeper::Keeper;
use self::layout::Layout;
use super::{GUEST, Runtime, Seat, Spec, Started};
use crate::api::{Check, CheckStatus, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::image::{Image, Meter};
use crate::jail::{self, Cgroups, Plan, Shared};
use crate::threads::blocking;

/// Lists a sandbox's cgroups, for a later daemon that may live in another cgroup itself.
const CGROUPS_FILE: &str = "cgroups.json";

pub struct Embedded {
    /// Holds a folder for each sandbox.
    folder: PathBuf,
    guest: File,
    hierarchy: Arc<Hierarchy>,
    host_ids: (u32, u32),
    has_tun: bool,
    /// What was in `folder` before this daemon made anything.
    leftovers: Vec<PathBuf>,
}

impl Embedded {
    pub fn new(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let leftovers = fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        Ok(Self {
            folder,
            guest: sealed_guest()?,
            hierarchy: Arc::new(Hierarchy::find()),
            host_ids: host_ids(),
            has_tun: jail::network::can_make_tun(),
            leftovers,
        })
    }

    pub fn probe() -> Check {
        match remedy::old_kernel() {
            Some(remedy) => Check::new("kernel", CheckStatus::Failed, remedy),
            None => Check::new("kernel", CheckStatus::Ok, remedy::kernel_release()),
        }
    }

    pub fn sweep(&self) {
        self.leftovers.iter().for_each(|folder| clean_up(folder));
    }
}

#[async_trait]
impl Runtime for Embedded {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Embedded
    }

    fn shelf(&self) -> String {
        self.name().to_string()
    }

    fn adopts_from(&self) -> Option<(u32, u32)> {
        Some(self.host_ids)
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(unpack::is_done(image))
    }

    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()> {
        let (image, owner, meter) = (image.clone(), self.host_ids, meter.clone());
        blocking(move || unpack::unpack(&image, owner, &meter)).await
    }

    async fn start(&self, spec: &Spec<'_>) -> Result<Started> {
        if let Some(remedy) = remedy::old_kernel() {
            return Err(Error::unavailable(remedy));
        }
        let (limits, folder) = (spec.limits, self.folder.join(&**spec.id));
        let group = self.hierarchy.group(&format!("fumehood-{}", spec.id));
        let Layout { account, overlay, mounts, env, folders } = Layout::of(spec, &folder, self.has_tun)?;
        let bytes =
            |paths: &[PathBuf]| paths.iter().map(|path| path.as_os_str().as_encoded_bytes().into()).collect();
        let plan = Plan {
            shared: match spec.seat {
                Seat::Shared { folder, sealed, hidden } => {
                    Some(Shared { folder: folder.into(), sealed: bytes(sealed), hidden: bytes(hidden) })
                }
                _ => None,
            },
            used_bytes: if let Seat::Adopted(_, bytes) = spec.seat { bytes } else { 0 },
            account,
            overlay,
            mounts: [mounts, group.mounts()].concat(),
            env,
            folder,
            host_ids: self.host_ids,
            cgroups: group.cgroups(),
            has_tun: self.has_tun,
            pids: limits.pids.get(),
            disk_bytes: limits.disk_mb.get() << 20,
            // Shared memory is charged to the sandbox, and no kill frees it. Half leaves room to clean up.
            shm_bytes: limits.memory_mb.get() << 19,
        };
        let enforced = EnforcedLimits {
            cpus: group.limits_cpu().then_some(limits.cpus),
            memory_mb: group.limits_memory().then_some(limits.memory_mb),
            disk_mb: Some(limits.disk_mb),
            pids: Some(limits.pids),
            ttl_seconds: limits.ttl_seconds,
        };
        let mut warnings = enforced.warnings(self.hierarchy.remedy());
        warnings.extend(remedy::inherited_restrictions());

        let prepare = || {
            fs::create_dir(&plan.folder)?;
            folders.make(plan.host_ids)?;
            if let Seat::Adopted(ready, _) = spec.seat {
                fs::rename(ready, plan.folder.join(layout::WORKSPACE))?;
            }
            fs::write(plan.folder.join(CGROUPS_FILE), serde_json::to_vec(&plan.cgroups)?)?;
            group.create(&limits)
        };
        let keeper = Keeper::start(&self.guest, &plan, prepare, group.counters()).await?;
        Ok(Started {
            machine: Box::new(keeper),
            isolation: Isolation::SharedKernel,
            limits: enforced,
            reserves_ports: !self.has_tun,
            warnings,
        })
    }
}

/// Removes a sandbox's folder and cgroups, if its keeper has not.
fn clean_up(folder: &Path) {
    let listed = fs::read(folder.join(CGROUPS_FILE)).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let cgroups: Cgroups = listed.unwrap_or_default();
    if let Err(error) = jail::clean_up(&cgroups, folder) {
        tracing::warn!(folder = %folder.display(), %error, "a sandbox's remains stay until the next start");
    }
}

/// The guest, in memory that every sandbox shares and none can change.
fn sealed_guest() -> io::Result<File> {
    let create = |flags| {
        rustix::fs::memfd_create("fumehood-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | flags)
    };
    let mut file = File::from(match create(MemfdFlags::EXEC) {
        // Before Linux 6.3 every such file is executable, and the flag is unknown.
        Err(rustix::io::Errno::INVAL) => create(MemfdFlags::empty()),
        result => result,
    }?);
    file.write_all(GUEST)?;
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}

/// An ordinary user can map only itself. Root must not, and takes an id that owns nothing: one from the
/// range that no distribution hands out, or `nobody` in a container that lacks that range.
fn host_ids() -> (u32, u32) {
    const UNUSED: u32 = 0x7000_f00d;
    const NOBODY: u32 = 65534;
    let user = rustix::process::geteuid();
    if !user.is_root() {
        return (user.as_raw(), rustix::process::getegid().as_raw());
    }
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let id = if map.split_whitespace().eq(["0", "0", "4294967295"]) { UNUSED } else { NOBODY };
    (id, id)
}
