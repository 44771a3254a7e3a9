//! How a `host` sandbox asks for its system layer, and reads the answer.
//!
//! Nothing inside may mount, so the request is a byte in a pipe that the shim watches. The byte says nothing: what is
//! mounted follows from the plan alone, and only once. The answer is a file that commands cannot write.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, FileType, Mode};
use serde::{Deserialize, Serialize};

use crate::wire;

/// The folder, in the sandbox's read-only root, that has the files below. `apt-get.sh` names these too.
pub(super) const FOLDER: &str = "/.system-layer";
pub(super) const REQUEST: &str = "request";
/// This file appears once the layer is there, and holds a [`Mounted`].
pub(super) const MOUNTED: &str = "mounted";
/// This file appears if there can be no layer, and tells the user why.
pub(super) const FAILED: &str = "failed";
/// The folder of the `apt-get` and `apt` that ask for the layer.
pub const PROGRAMS: &str = "/.system-layer/bin";
/// The folders in `/` that the layer covers. A snapshot has them in this order.
pub(super) const TOPS: [&str; 6] = ["usr", "etc", "var", "opt", "run", "srv"];
const TIMEOUT: Duration = Duration::from_secs(60);

/// What the guest must know of the layer.
#[derive(Serialize, Deserialize)]
pub struct Mounted {
    /// The overlays.
    pub tops: Vec<PathBuf>,
    /// The earlier mounts that are still in view within those.
    pub kept_mounts: Vec<PathBuf>,
    /// What was born between these times stands for the host's files, and is no work of the sandbox's.
    pub seeded: [(i64, i64); 2],
}

impl Mounted {
    /// Returns the layer of the sandbox that this process is in, if it has been mounted.
    pub fn read() -> Option<Self> {
        wire::decode(&File::open(Path::new(FOLDER).join(MOUNTED)).ok()?, wire::REQUEST_LIMIT).ok()
    }
}

/// Asks for the layer from inside a sandbox, and waits for the answer. In a sandbox that is not `host`, it does nothing.
pub fn request() {
    let folder = Path::new(FOLDER);
    let is_answered = || [MOUNTED, FAILED].iter().any(|name| folder.join(name).exists());
    let ask = || File::options().read(true).write(true).open(folder.join(REQUEST))?.write_all(b"\n");
    if !is_answered() && ask().is_ok() {
        let asked = Instant::now();
        while !is_answered() && asked.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Adds the means of asking to a new root, which is the working folder.
pub(super) fn offer() -> io::Result<()> {
    let programs = Path::new(&PROGRAMS[1..]);
    fs::create_dir_all(programs)?;
    let mut script =
        File::options().write(true).create_new(true).mode(0o755).open(programs.join("apt-get"))?;
    script.write_all(include_bytes!("apt-get.sh"))?;
    symlink("apt-get", programs.join("apt"))?;
    let request = Path::new(&FOLDER[1..]).join(REQUEST);
    Ok(rustix::fs::mknodat(CWD, request, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?)
}
