//! What a sandbox's file system and environment look like from inside.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use super::unpack;
use crate::api::{Error, Result};
use crate::guest::account::{Account, HOME, NAME};
use crate::guest::furnish;
use crate::image::host::View;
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

impl Layout {
    /// `folder` is to hold all that the sandbox writes.
    pub fn of(spec: &Spec<'_>, folder: &Path, has_tun: bool) -> Result<Self> {
        let mut layout = match spec.template {
            Template::Host(view) => Self::of_host(view, folder, has_tun),
            Template::Image(fitted) => Self::of_image(fitted, folder)?,
        };
        layout.env.extend(layout.account.variables());
        let (own, at) = (folder.join(WORKSPACE), WORKDIR.into());
        // The workspace is spared any overlay, which is slower and cannot rename every folder.
        match spec.seat {
            Seat::Empty | Seat::Adopted(..) => {
                layout.mounts.insert(0, Mount::Writable { host: own.clone(), at })
            }
            Seat::ReadOnly(host) => layout.mounts.insert(0, Mount::ReadOnly { host: host.into(), at }),
            Seat::Shared { .. } => {}
            Seat::Sealed => return Err(Error::internal("a jail has no such workspace")),
        }
        layout.folders.0.extend(matches!(spec.seat, Seat::Empty).then_some((own, 0o755)));
        match (spec.footing, &mut layout.overlay) {
            (Footing::Over(mould), _) => layout.lay_over(mould),
            (Footing::Lasting(_), Some(root)) => root.is_durable = true,
            _ => {}
        }
        Ok(layout)
    }

    /// Puts its like in the mould beneath each folder that the sandbox writes.
    fn lay_over(&mut self, mould: &Path) {
        let like = |own: &Path| mould.join(own.file_name().unwrap_or_default());
        self.overlay.iter_mut().for_each(|root| root.layers.push(like(&root.upper)));
        for mount in &mut self.mounts {
            if let Mount::Writable { host: upper, at } = mount.clone() {
                let (layers, work) = (vec![like(&upper)], upper.with_extension("work"));
                self.folders.0.push((work.clone(), 0o755));
                *mount = Mount::Layered { overlay: Overlay { layers, upper, work, is_durable: false }, at };
            }
        }
    }

    fn of_host(view: &View, folder: &Path, has_tun: bool) -> Self {
        let writable = [("home", HOME, 0o755), ("tmp", "/tmp", 0o1777), ("var-tmp", "/var/tmp", 0o1777)];
        let mounted =
            writable.map(|(name, at, _)| Mount::Writable { host: folder.join(name), at: at.into() });
        let own_programs = [".local/bin", ".cargo/bin"].map(|folder| Path::new(HOME).join(folder));
        let path: Vec<_> =
            own_programs.iter().chain(&view.path).map(|folder| folder.to_string_lossy()).collect();
        Self {
            account: Account {
                name: NAME.into(),
                uid: USER_ID,
                gid: USER_ID,
                groups: vec![],
                home: HOME.into(),
            },
            overlay: None,
            // Writable folders come first, because a toolchain's host path may lie inside one of them.
            mounts: mounted.into_iter().chain(shown(view)).chain(made_up(has_tun)).collect(),
            env: view.env.clone().into_iter().chain([("PATH".into(), path.join(":"))]).collect(),
            folders: Folders(writable.map(|(name, _, mode)| (folder.join(name), mode)).into()),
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
            overlay: Some(Overlay {
                layers,
                upper: folder.join("root"),
                work: folder.join("work"),
                is_durable: false,
            }),
            mounts: Vec::from_iter(cpus.exists().then(|| Mount::ReadOnly { host: cpus.clone(), at: cpus })),
            env: env.clone().into_iter().collect(),
            folders: Folders(folders.map(|name| (folder.join(name), 0o755)).into()),
        })
    }
}

impl Folders {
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

fn shown(view: &View) -> impl Iterator<Item = Mount> {
    let shown = view.shown.iter().map(|path| match fs::read_link(path) {
        // As /bin -> usr/bin is on most systems. A link costs less than a mount.
        Ok(target) if path.parent() == Some("/".as_ref()) && target.starts_with("usr") => {
            Mount::Link { at: path.clone(), target }
        }
        _ => Mount::ReadOnly { host: path.clone(), at: path.clone() },
    });
    shown.chain(view.hidden.iter().map(|at| Mount::Hide { at: at.clone() }))
}

/// The files in /etc that would tell of the host, were they the host's.
fn made_up(has_tun: bool) -> impl Iterator<Item = Mount> {
    let files = [
        (
            "passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{NAME}:x:{USER_ID}:{USER_ID}::{HOME}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"
            ),
        ),
        ("group", format!("root:x:0:\n{NAME}:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("hosts", furnish::hosts()),
        ("hostname", format!("{HOSTNAME}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        ("resolv.conf", furnish::resolver(has_tun)),
    ];
    let files = files.map(|(name, content)| Mount::File { at: Path::new("/etc").join(name), content });
    files.into_iter().chain([Mount::Link { at: "/etc/mtab".into(), target: "/proc/self/mounts".into() }])
}
