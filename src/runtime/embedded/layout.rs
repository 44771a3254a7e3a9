//! Lays out a sandbox's file system and environment, as they look from inside.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use super::unpack;
use crate::api::{Error, Result, SANDBOX_HOME};
use crate::image::host::{Part, View};
use crate::image::{ConfiguredImage, Template};
use crate::jail::account::{Account, NAME};
use crate::jail::{Mount, Overlay, SystemLayer, system_request};
use crate::jail::{browsers, prepare};
use crate::runtime::{MachineSpec, WorkspaceMount, WritableLayer};
use crate::wire::{HOSTNAME, WORKDIR};

/// The user and group of the `host` template. Not root, so commands hold no capability even in their own
/// namespaces, and servers that refuse root will start.
const USER_ID: u32 = 1000;
/// The name of the workspace in a sandbox's host folder.
pub const WORKSPACE: &str = "workspace";

pub struct Layout {
    pub account: Account,
    pub overlay: Option<Overlay>,
    pub system: Option<SystemLayer>,
    pub mounts: Vec<Mount>,
    pub env: Vec<(String, String)>,
    pub folders: Folders,
}

/// The folders to create on the host, in order, each with its mode.
pub struct Folders(Vec<(PathBuf, u32)>);

/// Where a sandbox's folders are on the host.
#[derive(Clone, Copy)]
pub struct HostFolders<'a> {
    /// Holds all that the sandbox writes.
    pub files: &'a Path,
    /// Holds overlays' work folders. It is removed with the sandbox, even if the sandbox is persistent.
    pub scratch: &'a Path,
}

impl Layout {
    pub fn of(spec: &MachineSpec<'_>, host_folders: HostFolders<'_>, has_tun: bool) -> Result<Self> {
        let mut layout = match spec.template {
            Template::Host(view) => Self::of_host(view, host_folders, has_tun),
            Template::Image(configured) => Self::of_image(configured, host_folders.files)?,
        };
        layout.env.extend(layout.account.variables());
        let own = host_folders.files.join(WORKSPACE);
        let at = WORKDIR.into();
        let workspace = match spec.workspace_mount {
            WorkspaceMount::Empty | WorkspaceMount::Prepared(..) => {
                Some(Mount::Writable { host: own.clone(), at })
            }
            WorkspaceMount::Layered(layers) => {
                let work = layout.folders.add_work(host_folders.scratch);
                Some(Mount::Layered { overlay: Overlay::new(layers.into(), own.clone(), work), at })
            }
            WorkspaceMount::ReadOnly(host) => Some(Mount::ReadOnly { host: host.into(), at }),
            WorkspaceMount::Shared { .. } => None,
            WorkspaceMount::Sealed => return Err(Error::internal("a jail has no such workspace")),
        };
        layout.mounts.splice(..0, workspace);
        layout.folders.0.extend(
            matches!(spec.workspace_mount, WorkspaceMount::Empty | WorkspaceMount::Layered(_))
                .then_some((own, 0o755)),
        );
        match (spec.writable_layer, &mut layout.overlay) {
            (WritableLayer::OverSharedLower(shared_lower), _) => {
                layout.add_shared_lower_layer(shared_lower, host_folders)
            }
            (WritableLayer::Persistent(_), Some(root)) => root.is_durable = true,
            _ => {}
        }
        Ok(layout)
    }

    /// Puts the matching folder of the shared lower layer beneath each folder that the sandbox writes.
    fn add_shared_lower_layer(&mut self, shared_lower: &Path, host_folders: HostFolders<'_>) {
        let lower_for = |own: &Path| shared_lower.join(own.file_name().unwrap_or_default());
        if let Some(root) = &mut self.overlay {
            root.layers.push(lower_for(&root.upper));
        }
        if let Some(system) = &mut self.system {
            system.shared = Some(lower_for(&system.upper));
        }
        for mount in &mut self.mounts {
            match mount {
                Mount::Writable { host, at } if lower_for(host).exists() => {
                    let overlay = Overlay::new(
                        vec![lower_for(host)],
                        host.clone(),
                        self.folders.add_work(host_folders.scratch),
                    );
                    *mount = Mount::Layered { overlay, at: at.clone() };
                }
                Mount::Layered { overlay, .. } => overlay.layers.push(lower_for(&overlay.upper)),
                // The folder around the cache is now an upper layer, and no two overlays may share an upper layer.
                Mount::Cache { overlay, at } => {
                    let written = lower_for(&overlay.upper).join(std::mem::take(&mut overlay.within_upper));
                    overlay.layers.extend(written.exists().then_some(written));
                    overlay.upper = self.folders.add(host_folders.files.join(name_for("cache", at)), 0o755);
                }
                _ => {}
            }
        }
    }

    fn of_host(view: &View, host_folders: HostFolders<'_>, has_tun: bool) -> Self {
        let home = view.home.as_deref().unwrap_or(SANDBOX_HOME.as_ref());
        let mut parts = view.parts.clone();
        parts.extend(synthetic_etc_files(home, has_tun));
        add_firefox_policies(&mut parts);
        parts.extend([home, "/tmp".as_ref(), "/var/tmp".as_ref()].map(|at| (at.to_owned(), Part::Writable)));
        if !parts.keys().any(|at| at.starts_with(SANDBOX_HOME)) && !Path::new(SANDBOX_HOME).starts_with(home)
        {
            parts.insert(SANDBOX_HOME.into(), Part::Link(home.into()));
        }
        let folder_for = |at: &Path| match at.to_str() {
            _ if at == home => (host_folders.files.join("home"), 0o755),
            Some("/tmp") => (host_folders.files.join("tmp"), 0o1777),
            Some("/var/tmp") => (host_folders.files.join("var-tmp"), 0o1777),
            _ => (host_folders.files.join(name_for("own", at)), 0o755),
        };
        let mut folders = Folders(Vec::new());
        let mut mount_of = |(at, part): (&PathBuf, &Part)| {
            let at = at.clone();
            match part.clone() {
                Part::ReadOnly(host) => Mount::ReadOnly { host, at },
                Part::Hidden => Mount::Hide { at },
                Part::Link(target) => Mount::Link { at, target },
                Part::File(content) => Mount::File { at, content },
                Part::Writable => {
                    let (host, mode) = folder_for(&at);
                    Mount::Writable { host: folders.add(host, mode), at }
                }
                // Writes are stored where they would be without the overlay, so they stay in view if the overlay goes.
                Part::Overlay => {
                    let nearest = at.ancestors().skip(1).find_map(|above| parts.get_key_value(above));
                    let own =
                        nearest.filter(|(_, part)| **part == Part::Writable).map_or(&at, |(own, _)| own);
                    let (upper, mode) = folder_for(own);
                    let overlay = Overlay {
                        within_upper: at.strip_prefix(own).unwrap_or(&at).into(),
                        ..Overlay::new(
                            vec![at.clone()],
                            folders.add(upper, mode),
                            folders.add_work(host_folders.scratch),
                        )
                    };
                    Mount::Cache { overlay, at }
                }
            }
        };
        let mounts = parts.iter().map(&mut mount_of).collect();
        let upper = folders.add(host_folders.files.join("system"), 0o755);
        let mut path = Vec::from_iter(view.path.iter().map(|folder| folder.to_string_lossy()));
        let before_apt = path.iter().position(|folder| folder == "/usr/bin" || folder == "/bin");
        path.insert(before_apt.unwrap_or_default(), system_request::PROGRAMS.into());
        Self {
            account: Account {
                name: NAME.into(),
                uid: USER_ID,
                gid: USER_ID,
                groups: vec![],
                home: home.to_string_lossy().into(),
            },
            overlay: None,
            system: Some(SystemLayer { upper, shared: None }),
            mounts,
            env: view.env.clone().into_iter().chain([("PATH".into(), path.join(":"))]).collect(),
            folders,
        }
    }

    fn of_image(ConfiguredImage { image, user, env, .. }: &ConfiguredImage, folder: &Path) -> Result<Self> {
        let [passwd, group] = ["passwd", "group"].map(|name| unpack::account_file(image, name));
        let account = Account::find(user, env.get("HOME").map(String::as_str), &passwd, &group)
            .map_err(|error| Error::invalid(format!("{error}. Correct the template's `user`")))?;
        // An overlay takes no layer twice, and only the upper copy of a repeated layer can show.
        let is_topmost = |(place, layer): &(usize, _)| !image.layers[place + 1..].contains(layer);
        let layers = image.layers.iter().cloned().enumerate().filter(is_topmost);
        let layers = layers.map(|(_, layer)| image.library.unpacked(&layer)).collect();
        let folders = ["work", "root", "root/dev", "root/proc", "root/sys", "root/workspace"];
        let cpus = PathBuf::from("/sys/devices/system/cpu");
        Ok(Self {
            account,
            overlay: Some(Overlay::new(layers, folder.join("root"), folder.join("work"))),
            system: None,
            mounts: Vec::from_iter(cpus.exists().then(|| Mount::ReadOnly { host: cpus.clone(), at: cpus })),
            env: env.clone().into_iter().collect(),
            folders: Folders(folders.map(|name| (folder.join(name), 0o755)).into()),
        })
    }
}

/// Returns the name in a sandbox's host folder that goes with a path inside. Persistent sandboxes store these names.
fn name_for(kind: &str, at: &Path) -> String {
    format!("{kind}-{:.16}", blake3::hash(at.as_os_str().as_encoded_bytes()).to_hex().as_str())
}

/// Removes the overlays' work folders from a sandbox's folder. An overlay that skips syncs cannot be mounted again with its old one.
pub fn remove_work_folders(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| {
        let name = entry?.file_name();
        let is_work = name == "work" || name.as_encoded_bytes().starts_with(b"work-");
        if is_work { crate::disk::remove(&folder.join(name)) } else { Ok(()) }
    })
}

impl Folders {
    fn add(&mut self, path: PathBuf, mode: u32) -> PathBuf {
        if !self.0.iter().any(|(known, _)| *known == path) {
            self.0.push((path.clone(), mode));
        }
        path
    }

    /// Adds the work folder of an overlay.
    fn add_work(&mut self, scratch: &Path) -> PathBuf {
        self.add(scratch.join(format!("work-{}", self.0.len())), 0o755)
    }

    /// Creates the folders. A folder that an earlier sandbox left stays as it is. A link in its place is an error,
    /// because it could lead out to the host.
    pub fn make(&self, (user, group): (u32, u32)) -> io::Result<()> {
        self.0.iter().try_for_each(|(path, mode)| {
            match fs::create_dir(path) {
                Err(_) if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) => return Ok(()),
                made => made?,
            }
            fs::set_permissions(path, Permissions::from_mode(*mode))?;
            chown(path, Some(user), Some(group))
        })
    }
}

/// Returns stand-ins for the files in /etc that would reveal facts about the host.
fn synthetic_etc_files(home: &Path, has_tun: bool) -> impl Iterator<Item = (PathBuf, Part)> {
    let home = home.display();
    let files = [
        (
            "passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{NAME}:x:{USER_ID}:{USER_ID}::{home}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"
            ),
        ),
        ("group", format!("root:x:0:\n{NAME}:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("hosts", prepare::hosts()),
        ("hostname", format!("{HOSTNAME}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        ("resolv.conf", prepare::resolver(has_tun)),
    ];
    let files = files.map(|(name, content)| (Path::new("/etc").join(name), Part::File(content)));
    files.into_iter().chain([("/etc/mtab".into(), Part::Link("/proc/self/mounts".into()))])
}

/// Adds Firefox's policies, unless the user shows the host's. They take the place of a link to packaged settings.
fn add_firefox_policies(parts: &mut BTreeMap<PathBuf, Part>) {
    let policies = Path::new(crate::wire::FIREFOX_POLICIES);
    if let Some(above) = policies.ancestors().find(|above| parts.contains_key(*above)) {
        if !matches!(parts[above], Part::Link(_)) {
            return;
        }
        parts.remove(above);
    }
    parts.insert(policies.into(), Part::File(browsers::firefox_policies()));
}
