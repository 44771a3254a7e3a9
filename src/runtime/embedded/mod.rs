//! The embedded runtime: sandboxes made of Linux namespaces, with no other software and no root.
//!
//! This module decides what a sandbox gets. The sandbox's shim sets up the isolation, in [`crate::jail`].

mod cgroup;
mod cores;
mod layout;
mod machine;
mod overlays;
mod remedy;
mod unpack;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use self::cgroup::Hierarchy;
use self::layout::{HostFolders, Layout};
use self::machine::JailedMachine;
use self::overlays::Overlays;
use super::shim::{CGROUPS_FILE, Shims, cgroups_of};
use super::{ContainerSetup, Jail, MachineSpec, Runtime, SharedPath, Started, WorkspaceMount, WritableLayer};
use crate::api::{
    Check, CheckStatus, EnforcedLimits, Error, Isolation, Result, RuntimeChoice, SandboxId, note_about_paths,
};
use crate::image::{Image, ProgressMeter};
use crate::jail::{self, Bind, Mount, Neighbour, Plan, Root, Shared};
use crate::util::blocking;
use crate::wire::SUDO_PATHS;

pub struct Embedded {
    shims: Arc<Shims>,
    hierarchy: Hierarchy,
    has_tun: bool,
    overlays: Overlays,
}

impl Embedded {
    pub fn new(shims: Arc<Shims>) -> Self {
        Self {
            overlays: Overlays::probe(&shims.folder),
            shims,
            hierarchy: Hierarchy::find(),
            has_tun: jail::network::can_make_tun(),
        }
    }

    pub fn probe() -> Check {
        match remedy::old_kernel() {
            Some(remedy) => Check::new("kernel", CheckStatus::Failed, remedy),
            None => Check::new("kernel", CheckStatus::Ok, super::version::kernel_release()),
        }
    }
}

/// The file in a sandbox's folder whose time is that of the folder's first use.
const EPOCH_FILE: &str = "epoch";

/// Waits until the last machine has left its folder, and makes that ready for the next.
async fn take_over(folder: PathBuf) -> Result<()> {
    blocking(move || {
        let cleared = jail::lock(&folder).and_then(|_lock| {
            jail::remove_cgroups(&cgroups_of(&folder))?;
            layout::remove_work_folders(&folder)
        });
        cleared.map_err(|error| Error::unavailable(format!("cannot use {}: {error}", folder.display())))
    })
    .await
}

/// Returns when a folder that outlives its sandbox was first used. Creates the folder if it is missing.
fn epoch_of(kept: &Path) -> Result<(i64, i64)> {
    let mark = kept.join(EPOCH_FILE);
    let make = |_| fs::create_dir_all(kept).and_then(|()| fs::File::create(&mark)?.metadata());
    let found = fs::metadata(&mark).or_else(make).map(|mark| (mark.mtime(), mark.mtime_nsec()));
    found.map_err(|error| {
        Error::unavailable(format!("cannot write in {}: {error}. Check that", kept.display()))
    })
}

fn neighbour(jail: &Jail, ContainerSetup { hostname, shared }: &ContainerSetup) -> Neighbour {
    let bind = |SharedPath { source, target, is_read_only, is_filled }: &SharedPath| Bind {
        source: source.into(),
        target: target.into(),
        is_read_only: *is_read_only,
        is_filled: *is_filled,
    };
    Neighbour {
        pid: jail.pid,
        ids: jail.ids,
        hostname: hostname.clone(),
        binds: shared.iter().map(bind).collect(),
    }
}

#[async_trait]
impl Runtime for Embedded {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Embedded
    }

    fn image_store(&self) -> String {
        self.name().to_string()
    }

    fn prepared_workspace_owner(&self) -> Option<(u32, u32)> {
        Some(self.shims.host_ids)
    }

    fn has_overlays(&self) -> bool {
        self.overlays.are_supported()
    }

    fn mounts_workdir(&self) -> bool {
        true
    }

    fn supports_layer_folders(&self) -> bool {
        true
    }

    fn has_one_user(&self) -> bool {
        true
    }

    fn has_account(&self, image: &Image, name: &str) -> bool {
        unpack::account_file(image, "passwd").lines().any(|line| line.split(':').next() == Some(name))
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(unpack::is_unpacked(image))
    }

    async fn install(&self, image: &Arc<Image>, meter: &ProgressMeter) -> Result<()> {
        let image = image.clone();
        let owner = self.shims.host_ids;
        let meter = meter.clone();
        blocking(move || unpack::unpack(&image, owner, &meter)).await
    }

    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started> {
        if let Some(remedy) = remedy::old_kernel() {
            return Err(Error::unavailable(remedy));
        }
        let limits = spec.limits;
        let folder = spec.continued.map_or_else(|| self.shims.folder.join(&**spec.id), Into::into);
        if spec.continued.is_some() {
            take_over(folder.clone()).await?;
        }
        let group =
            self.hierarchy.group(&format!("fumehood-{}", spec.beside.map_or(spec.id, |(jail, _)| &jail.id)));
        let (kept, epoch) = match spec.writable_layer {
            WritableLayer::Temporary => (None, spec.continued.map(epoch_of).transpose()?),
            WritableLayer::Persistent(kept) | WritableLayer::SharedLower(kept) => {
                (Some(kept.to_owned()), Some(epoch_of(kept)?))
            }
            WritableLayer::OverSharedLower(shared_lower) => (None, Some(epoch_of(shared_lower)?)),
            WritableLayer::VolumeClaim(_) => {
                return Err(Error::internal("the embedded runtime has no claims"));
            }
        };
        let files = kept.clone().unwrap_or_else(|| folder.clone());
        let Layout { account, overlay, system, mounts, env, folders } =
            Layout::of(spec, HostFolders { files: &files, scratch: &folder }, self.has_tun)?;
        let bytes =
            |paths: &[PathBuf]| paths.iter().map(|path| path.as_os_str().as_encoded_bytes().into()).collect();
        let sudo =
            self.shims.guest_file.clone().map(|host| Mount::ReadOnly { host, at: SUDO_PATHS[1].into() });
        let root = Root {
            shared: match spec.workspace_mount {
                WorkspaceMount::Shared { folder, sealed, hidden } => {
                    Some(Shared { folder: folder.into(), sealed: bytes(sealed), hidden: bytes(hidden) })
                }
                _ => None,
            },
            overlay,
            system,
            workdir: spec.workdir.map(Into::into),
            has_layered_workspace: matches!(spec.workspace_mount, WorkspaceMount::Layered(_)),
            mounts: [
                mounts,
                Vec::from_iter(sudo),
                group.mounts(),
                Vec::from_iter(group.memory_limit_file(limits.memory_mb.get() << 20)),
            ]
            .concat(),
            // Shared memory is charged to the sandbox, and no kill frees it. Half leaves room to clean up.
            shm_bytes: limits.memory_mb.get() << 19,
        };
        let pinning = (!group.limits_cpu()).then(|| cores::pinning(limits.cpus));
        let enforces_cpus = pinning.as_ref().is_none_or(|pinning| pinning.is_exact);
        let plan = Plan {
            used_bytes: match (spec.workspace_mount, spec.writable_layer) {
                (WorkspaceMount::Prepared(_, bytes), _) => Some(bytes),
                (_, WritableLayer::Persistent(_)) => Some(limits.disk_mb.get() << 20),
                _ => spec.continued.is_none().then_some(0),
            },
            persistent_folder: kept,
            epoch,
            account,
            root,
            env,
            folder,
            trash: self.shims.trash.join(SandboxId::random()?.replace('_', "-")),
            host_ids: self.shims.host_ids,
            cgroups: group.cgroups(),
            neighbour: spec.beside.map(|(jail, setup)| neighbour(jail, setup)),
            has_tun: self.has_tun,
            pids: limits.pids.get(),
            memory_bytes: (!group.limits_memory()).then_some(limits.memory_mb.get() << 20),
            cores: spec
                .beside
                .map_or(pinning.and_then(|pinning| pinning.cores), |(jail, _)| jail.cores.clone()),
            disk_bytes: limits.disk_mb.get() << 20,
        };
        let enforced = EnforcedLimits {
            cpus: enforces_cpus.then_some(limits.cpus),
            memory_mb: Some(limits.memory_mb),
            disk_mb: Some(limits.disk_mb),
            pids: Some(limits.pids),
            ttl_seconds: limits.ttl_seconds,
        };
        let mut warnings = enforced
            .warnings(&format!("it is rounded up to whole cores, because {}", self.hierarchy.remedy()));
        warnings.extend(remedy::inherited_restrictions());

        let prepare = || {
            if spec.continued.is_none() {
                fs::create_dir(&plan.folder)?;
                fs::write(plan.folder.join(EPOCH_FILE), "")?;
            }
            folders.make(plan.host_ids)?;
            if let WorkspaceMount::Prepared(ready, _) = spec.workspace_mount {
                fs::rename(ready, files.join(layout::WORKSPACE))?;
            }
            if spec.beside.is_some() {
                return Ok(());
            }
            fs::write(plan.folder.join(CGROUPS_FILE), serde_json::to_vec(&plan.cgroups)?)?;
            group.create(&limits)
        };
        let started = JailedMachine::start(&self.shims, spec.id, &plan, prepare, group.counters()).await?;
        let (machine, read_only_caches) = started.map_err(|failure| {
            if plan.root.has_layered_workspace {
                self.overlays.record_failure(&failure);
            }
            match spec.beside {
                // The sandbox beside it has shown that this machine can start one.
                Some(_) => Error::invalid(format!(
                    "the container could not be set up: {failure}. Correct its mounts"
                )),
                None => Error::unavailable(remedy::for_setup(&failure)),
            }
        })?;
        warnings.extend(note_about_paths(
            &read_only_caches,
            "these folders are read-only, because this machine cannot mount an overlay on them",
            "Install elsewhere",
        ));
        Ok(Started {
            machine: Box::new(machine),
            isolation: Isolation::SharedKernel,
            limits: enforced,
            reserves_ports: !self.has_tun,
            warnings,
        })
    }
}
