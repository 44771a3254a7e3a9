//! The plan of one embedded sandbox, which the daemon sends to its shim.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::account::Account;
use super::neighbour::Neighbour;
use super::shared::Shared;
use crate::wire::SetupError;

/// The caches that could only be mounted read-only, or the step at which the start failed.
pub type Outcome = Result<Vec<PathBuf>, SetupError>;

/// All that makes one sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// This folder is removed with the sandbox, unless it is marked to be kept. It holds all that the sandbox writes, unless `persistent_folder` does.
    pub folder: PathBuf,
    /// Where `folder` is moved to be removed, so that nobody waits for the removal.
    pub trash: PathBuf,
    /// A folder that outlives the sandbox and holds what it writes. The shim locks it, and does not remove it.
    #[serde(rename = "kept")]
    pub persistent_folder: Option<PathBuf>,
    /// When the sandbox's files began to differ from the image, if that was before now.
    pub epoch: Option<(i64, i64)>,
    /// The sandbox's only user, and the host's user and group behind it.
    pub account: Account,
    pub host_ids: (u32, u32),
    pub cgroups: Cgroups,
    /// The cgroups are this sandbox's, and stay.
    pub neighbour: Option<Neighbour>,
    pub root: Root,
    pub env: Vec<(String, String)>,
    /// Whether the host lets this user make a tun device, by which the sandbox needs no reserved port.
    pub has_tun: bool,
    pub pids: u64,
    /// The memory limit, if no cgroup enforces it.
    pub memory_bytes: Option<u64>,
    /// The only cores that the sandbox may run on, if no cgroup limits its CPU time.
    pub cores: Option<Vec<usize>>,
    pub disk_bytes: u64,
    /// The size of what is in `folder` already. With `None` that is measured, and is allowed even if it is over the limit.
    pub used_bytes: Option<u64>,
}

/// What a sandbox's file system is made of.
#[derive(Debug, Serialize, Deserialize)]
pub struct Root {
    /// The image that is the root. Without an image, the root is empty and read-only.
    pub overlay: Option<Overlay>,
    pub mounts: Vec<Mount>,
    pub shared: Option<Shared>,
    /// The layer that a root without an image gets when the sandbox asks for it.
    pub system: Option<SystemLayer>,
    /// Where the workspace is mounted a second time.
    pub workdir: Option<PathBuf>,
    /// Whether the workspace is an overlay over a copy that other sandboxes have too.
    pub has_layered_workspace: bool,
    pub shm_bytes: u64,
}

/// The folders of one overlay mount. For an image as the root, `upper` must already hold a folder for /dev, /proc, /sys
/// and each writable mount. Those folders hide any link of the image's, which would lead out to the host while the root
/// is built.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    /// The lower layers, lowest first.
    pub layers: Vec<PathBuf>,
    pub upper: PathBuf,
    /// The upper layer is this folder beneath `upper`, and is made if need be. A sandbox may have written on the way.
    pub within_upper: PathBuf,
    pub work: PathBuf,
    /// Whether the overlay may be mounted again, even after a crash. That costs the host a sync of its disk at the
    /// unmount.
    pub is_durable: bool,
}

impl Overlay {
    /// Describes an overlay that is mounted only once.
    pub fn new(layers: Vec<PathBuf>, upper: PathBuf, work: PathBuf) -> Self {
        Self { layers, upper, within_upper: PathBuf::new(), work, is_durable: false }
    }
}

/// Where a system layer's files are on the host.
#[derive(Debug, Serialize, Deserialize)]
pub struct SystemLayer {
    /// Holds what the sandbox writes, in a folder for each overlay.
    pub upper: PathBuf,
    /// The same folder of the snapshot that the sandbox shares with other forks.
    pub shared: Option<PathBuf>,
}

/// Ready-made cgroups to join, and to remove afterwards.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Cgroups {
    pub v1: Vec<PathBuf>,
    pub v2: Option<PathBuf>,
}

/// One addition to the root, made in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Mount {
    ReadOnly {
        host: PathBuf,
        at: PathBuf,
    },
    Writable {
        host: PathBuf,
        at: PathBuf,
    },
    /// A writable overlay over files that other sandboxes have too.
    Layered {
        overlay: Overlay,
        at: PathBuf,
    },
    /// A writable overlay whose lowest layer is a folder of the user's. If the overlay cannot be mounted, the folder is
    /// mounted read-only.
    Cache {
        overlay: Overlay,
        at: PathBuf,
    },
    /// Covers something that an earlier mount shows.
    Hide {
        at: PathBuf,
    },
    /// A symbolic link, which replaces an earlier link and nothing else.
    Link {
        at: PathBuf,
        target: PathBuf,
    },
    /// A file, which is written only if the path is free.
    File {
        at: PathBuf,
        content: String,
    },
}

impl Mount {
    pub fn at(&self) -> &Path {
        match self {
            Self::ReadOnly { at, .. }
            | Self::Writable { at, .. }
            | Self::Layered { at, .. }
            | Self::Cache { at, .. }
            | Self::Hide { at }
            | Self::Link { at, .. }
            | Self::File { at, .. } => at,
        }
    }
}

impl Root {
    pub(super) fn caches(&self) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().filter(|mount| matches!(mount, Mount::Cache { .. })).map(|mount| mount.at().into())
    }

    /// Lists the mount point of each writable file system.
    pub(super) fn writable(&self) -> impl Iterator<Item = PathBuf> {
        let mounted = self.mounts.iter().filter_map(|mount| match mount {
            Mount::Writable { at, .. } | Mount::Layered { at, .. } | Mount::Cache { at, .. } => {
                Some(at.clone())
            }
            _ => None,
        });
        self.overlay.iter().map(|_| "/".into()).chain(mounted)
    }
}
