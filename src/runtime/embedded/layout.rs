//! What a sandbox's file system and environment look like from inside.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use crate::image::host::View;
use crate::jail::{Mount, USER_ID};
use crate::wire::{Area, WORKDIR};

pub const HOSTNAME: &str = "sandbox";
const USER: &str = "agent";
const HOME: &str = "/home/agent";

/// Each writable folder: its name on the host, its place inside, and its mode.
const WRITABLE: [(&str, &str, u32); 4] = [
    ("workspace", WORKDIR, 0o755),
    ("home", HOME, 0o755),
    ("tmp", "/tmp", 0o1777),
    ("var-tmp", "/var/tmp", 0o1777),
];

pub fn writable() -> Vec<(Area, String)> {
    vec![
        (Area::Workspace, String::new()),
        (Area::Home, String::new()),
        (Area::System, "tmp".into()),
        (Area::System, "var/tmp".into()),
    ]
}

pub fn make_folders(folder: &Path, (user, group): (u32, u32)) -> io::Result<()> {
    fs::create_dir(folder)?;
    WRITABLE.iter().try_for_each(|(name, _, mode)| {
        let path = folder.join(name);
        fs::create_dir(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(*mode))?;
        chown(&path, Some(user), Some(group))
    })
}

pub fn mounts(view: &View, folder: &Path) -> Vec<Mount> {
    let writable =
        WRITABLE.iter().map(|(name, at, _)| Mount::Writable { host: folder.join(name), at: at.into() });
    let shown = view.shown.iter().map(|path| match fs::read_link(path) {
        // As /bin -> usr/bin is on most systems. A link costs less than a mount.
        Ok(target) if path.parent() == Some("/".as_ref()) && target.starts_with("usr") => {
            Mount::Link { at: path.clone(), target }
        }
        _ => Mount::ReadOnly { host: path.clone(), at: path.clone() },
    });
    let hidden = view.hidden.iter().map(|at| Mount::Hide { at: at.clone() });
    let files = [
        (
            "passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{USER}:x:{USER_ID}:{USER_ID}::{HOME}:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"
            ),
        ),
        ("group", format!("root:x:0:\n{USER}:x:{USER_ID}:\nnogroup:x:65534:\n")),
        ("hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")),
        ("hostname", format!("{HOSTNAME}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
    ];
    let files = files.map(|(name, content)| Mount::File { at: Path::new("/etc").join(name), content });
    let links = [Mount::Link { at: "/etc/mtab".into(), target: "/proc/self/mounts".into() }];
    // Writable folders come first, because a toolchain's host path may lie inside one of them.
    writable.chain(shown).chain(hidden).chain(files).chain(links).collect()
}

pub fn env(view: &View) -> Vec<(String, String)> {
    let own_programs = [".local/bin", ".cargo/bin"].map(|folder| Path::new(HOME).join(folder));
    let path: Vec<_> =
        own_programs.iter().chain(&view.path).map(PathBuf::as_path).map(Path::to_string_lossy).collect();
    let identity = [("HOME", HOME), ("USER", USER), ("LOGNAME", USER), ("PATH", &path.join(":"))];
    view.env.clone().into_iter().chain(identity.map(|(name, value)| (name.into(), value.into()))).collect()
}
