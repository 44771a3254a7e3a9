//! Sandboxes made of Linux namespaces, with no other software and no root.
//!
//! This side decides what a sandbox gets. The walls are built by its keeper, in [`crate::jail`].

mod cgroup;
mod layout;
mod machine;
mod remedy;
mod unpack;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use self::cgroup::Hierarchy;
use self::layout::Layout;
use self::machine::Jailed;
use super::keeper::{CGROUPS_FILE, Keepers};
use super::{Runtime, Seat, Spec, Started};
use crate::api::{Check, CheckStatus, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::image::{Image, Meter};
use crate::jail::{self, Plan, Root, Shared};
use crate::threads::blocking;

pub struct Embedded {
    keepers: Arc<Keepers>,
    hierarchy: Hierarchy,
    has_tun: bool,
}

impl Embedded {
    pub fn new(keepers: Arc<Keepers>) -> Self {
        Self { keepers, hierarchy: Hierarchy::find(), has_tun: jail::network::can_make_tun() }
    }

    pub fn probe() -> Check {
        match remedy::old_kernel() {
            Some(remedy) => Check::new("kernel", CheckStatus::Failed, remedy),
            None => Check::new("kernel", CheckStatus::Ok, remedy::kernel_release()),
        }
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
        Some(self.keepers.host_ids)
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(unpack::is_done(image))
    }

    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()> {
        let (image, owner, meter) = (image.clone(), self.keepers.host_ids, meter.clone());
        blocking(move || unpack::unpack(&image, owner, &meter)).await
    }

    async fn start(&self, spec: &Spec<'_>) -> Result<Started> {
        if let Some(remedy) = remedy::old_kernel() {
            return Err(Error::unavailable(remedy));
        }
        let (limits, folder) = (spec.limits, self.keepers.folder.join(&**spec.id));
        let group = self.hierarchy.group(&format!("fumehood-{}", spec.id));
        let Layout { account, overlay, mounts, env, folders } = Layout::of(spec, &folder, self.has_tun)?;
        let bytes =
            |paths: &[PathBuf]| paths.iter().map(|path| path.as_os_str().as_encoded_bytes().into()).collect();
        let root = Root {
            shared: match spec.seat {
                Seat::Shared { folder, sealed, hidden } => {
                    Some(Shared { folder: folder.into(), sealed: bytes(sealed), hidden: bytes(hidden) })
                }
                _ => None,
            },
            overlay,
            mounts: [mounts, group.mounts()].concat(),
            // Shared memory is charged to the sandbox, and no kill frees it. Half leaves room to clean up.
            shm_bytes: limits.memory_mb.get() << 19,
        };
        let plan = Plan {
            used_bytes: if let Seat::Adopted(_, bytes) = spec.seat { bytes } else { 0 },
            account,
            root,
            env,
            folder,
            host_ids: self.keepers.host_ids,
            cgroups: group.cgroups(),
            has_tun: self.has_tun,
            pids: limits.pids.get(),
            disk_bytes: limits.disk_mb.get() << 20,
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
        let machine = Jailed::start(&self.keepers, &plan, prepare, group.counters()).await?;
        Ok(Started {
            machine: Box::new(machine),
            isolation: Isolation::SharedKernel,
            limits: enforced,
            reserves_ports: !self.has_tun,
            warnings,
        })
    }
}
