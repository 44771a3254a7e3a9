//! What a sandbox's file system and environment look like from inside.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use super::unpack;
use crate::api::{Error, Result, SANDBOX_HOME};
use crate::guest::account::{Account, NAME};
use crate::guest::furnish;
use crate::image::host::{Part, View};
use crate::image::{Fitted, Template};
use crate::jail::{Mount, Overlay};
use crate::runtime::{Footing, Seat, Spec};
use crate::wire::{HOSTNAME, WORKDIR};

/// The user and group of the `host` template. Not root, so commands hold no capability even in their own
/// namespaces, and servers that refuse root will start.
const USER_ID: u32 = 1000;
/// In a sandbox's folder.
pub const WORKSPACE: &str = "workspace";

pub struct Layout {
    pub account: Account,
    pub overlay: Option<Overlay>,
    pub mounts: Vec<Mount>,
    pub env: Vec<(String, String)>,
    pub folders: Folders,
}

/// What to make on the host, in order, with each one's mode.
pub struct Folders(Vec<(PathBuf, u32)>);

/// Where a sandbox's folders are on the host.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    /// Holds all that the sandbox writes.
    pub files: &'a Path,
    /// Is removed with the sandbox, even if that is persistent.
    pub scratch: &'a Path,
}

impl Layout {
    pub fn of(spec: &Spec<'_>, places: Places<'_>, has_tun: bool) -> Result<Self> {
        let mut layout = match spec.template {
            Template::Host(view) => Self::of_host(view, places, has_tun),
            Template::Image(fitted) => Self::of_image(fitted, places.files)?,
        };
        layout.env.extend(layout.account.variables());
        let own = places.files.join(WORKSPACE);
        let at = WORKDIR.into();
        let workspace = match spec.seat {
            Seat::Empty | Seat::Adopted(..) => Some(Mount::Writable { host: own.clone(), at }),
            Seat::Layered(layers) => {
                let work = layout.folders.add_work(places.scratch);
                Some(Mount::Layered { overlay: Overlay::new(layers.into(), own.clone(), work), at })
            }
            Seat::ReadOnly(host) => Some(Mount::ReadOnly { host: host.into(), at }),
            Seat::Shared { .. } => None,
            Seat::Sealed => return Err(Error::internal("a jail has no such workspace")),
        };
        layout.mounts.splice(..0, workspace);
        layout.folders.0.extend(matches!(spec.seat, Seat::Empty | Seat::Layered(_)).then_some((own, 0o755)));
        match (spec.footing, &mut layout.overlay) {
            (Footing::Over(mould), _) => layout.lay_over(mould, places),
            (Footing::Lasting(_), Some(root)) => root.is_durable = true,
            _ => {}
        }
        Ok(layout)
    }

    /// Puts its like in the mould beneath each folder that the sandbox writes.
    fn lay_over(&mut self, mould: &Path, places: Places<'_>) {
        let like = |own: &Path| mould.join(own.file_name().unwrap_or_default());
        self.overlay.iter_mut().for_each(|root| root.layers.push(like(&root.upper)));
        for mount in &mut self.mounts {
            match mount {
                Mount::Writable { host, at } if like(host).exists() => {
                    let overlay =
                        Overlay::new(vec![like(host)], host.clone(), self.folders.add_work(places.scratch));
                    *mount = Mount::Layered { overlay, at: at.clone() };
                }
                Mount::Layered { overlay, .. } => overlay.layers.push(like(&overlay.upper)),
                // The folder around it is now an upper layer, and no two overlays may share one.
                Mount::Cache { overlay, at } => {
                    let written = like(&overlay.upper).join(std::mem::take(&mut overlay.within_upper));
                    overlay.layers.extend(written.exists().then_some(written));
                    overlay.upper = self.folders.add(places.files.join(name_for("cache", at)), 0o755);
                }
                _ => {}
            }
        }
    }

    fn of_host(view: &View, places: Places<'_>, has_tun: bool) -> Self {
        let home = view.home.as_deref().unwrap_or(SANDBOX_HOME.as_ref());
        let mut parts = view.parts.clone();
        parts.extend(made_up(home, has_tun));
        parts.extend([home, "/tmp".as_ref(), "/var/tmp".as_ref()].map(|at| (at.to_owned(), Part::Own)));
        if !parts.keys().any(|at| at.starts_with(SANDBOX_HOME)) && !Path::new(SANDBOX_HOME).starts_with(home)
        {
            parts.insert(SANDBOX_HOME.into(), Part::Link(home.into()));
        }
        let folder_for = |at: &Path| match at.to_str() {
            _ if at == home => (places.files.join("home"), 0o755),
            Some("/tmp") => (places.files.join("tmp"), 0o1777),
            Some("/var/tmp") => (places.files.join("var-tmp"), 0o1777),
            _ => (places.files.join(name_for("own", at)), 0o755),
        };
        let mut folders = Folders(Vec::new());
        let mut mount_of = |(at, part): (&PathBuf, &Part)| {
            let at = at.clone();
            match part.clone() {
                Part::ReadOnly(host) => Mount::ReadOnly { host, at },
                Part::Hidden => Mount::Hide { at },
                Part::Link(target) => Mount::Link { at, target },
                Part::File(content) => Mount::File { at, content },
                Part::Own => {
                    let (host, mode) = folder_for(&at);
                    Mount::Writable { host: folders.add(host, mode), at }
                }
                // What is written there lies where it would without the overlay, so it stays in view if that goes.
                Part::Overlay => {
                    let nearest = at.ancestors().skip(1).find_map(|above| parts.get_key_value(above));
                    let own = nearest.filter(|(_, part)| **part == Part::Own).map_or(&at, |(own, _)| own);
                    let (upper, mode) = folder_for(own);
                    let overlay = Overlay {
                        within_upper: at.strip_prefix(own).unwrap_or(&at).into(),
                        ..Overlay::new(
                            vec![at.clone()],
                            folders.add(upper, mode),
                            folders.add_work(places.scratch),
                        )
                    };
                    Mount::Cache { overlay, at }
                }
            }
        };
        let mounts = parts.iter().map(&mut mount_of).collect();
        let path = Vec::from_iter(view.path.iter().map(|folder| folder.to_string_lossy()));
        Self {
            account: Account {
                name: NAME.into(),
                uid: USER_ID,
                gid: USER_ID,
                groups: vec![],
                home: home.to_string_lossy().into(),
            },
            overlay: None,
            mounts,
            env: view.env.clone().into_iter().chain([("PATH".into(), path.join(":"))]).collect(),
            folders,
        }
    }

    fn of_image(Fitted { image, user, env }: &Fitted, folder: &Path) -> Result<Self> {
        let [passwd, group] = ["passwd", "group"].map(|name| unpack::account_file(image, name));
        let account = Account::find(user, env.get("HOME").map(String::as_str), &passwd, &group)
            .map_err(|error| Error::invalid(format!("{error}. Correct the template's `user`")))?;
        // An overlay takes no layer twice, and only the upper of the two can show.
        let is_topmost = |(place, layer): &(usize, _)| !image.layers[place + 1..].contains(layer);
        let layers = image.layers.iter().cloned().enumerate().filter(is_topmost);
        let layers = layers.map(|(_, layer)| image.library.unpacked(&layer)).collect();
        let folders = ["work", "root", "root/dev", "root/proc", "root/sys", "root/workspace"];
        let cpus = PathBuf::from("/sys/devices/system/cpu");
        Ok(Self {
            account,
            overlay: Some(Overlay::new(layers, folder.join("root"), folder.join("work"))),
            mounts: Vec::from_iter(cpus.exists().then(|| Mount::ReadOnly { host: cpus.clone(), at: cpus })),
            env: env.clone().into_iter().collect(),
            folders: Folders(folders.map(|name| (folder.join(name), 0o755)).into()),
        })
    }
}

/// The name in a sandbox's folder that goes with a path inside. Persistent sandboxes store it.
fn name_for(kind: &str, at: &Path) -> String {
    format!("{kind}-{:.16}", blake3::hash(at.as_os_str().as_encoded_bytes()).to_hex().as_str())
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

    /// One that an earlier sandbox has left stays as it is. A link in its place could lead out to the host.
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

/// The files in /etc that would tell of the host, were they the host's.
fn made_up(home: &Path, has_tun: bool) -> impl Iterator<Item = (PathBuf, Part)> {
    let home = home.display();
    let files = [
        (
            "passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{NAME}:x:{USER_ID}:{USER_ID}::{home}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"
            ),
        ),
        ("group", format!("root:x:0:\n{NAME}:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("hosts", furnish::hosts()),
        ("hostname", format!("{HOSTNAME}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        ("resolv.conf", furnish::resolver(has_tun)),
    ];
    let files = files.map(|(name, content)| (Path::new("/etc").join(name), Part::File(content)));
    files.into_iter().chain([("/etc/mtab".into(), Part::Link("/proc/self/mounts".into()))])
}
