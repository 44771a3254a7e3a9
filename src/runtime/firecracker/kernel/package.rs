//! Downloads and unpacks kernel packages in Debian's format. Nothing in a package is installed or run.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{image, modules};
use crate::api::{Caller, Error, Result, abridged};
use crate::image::layer::{self, Kind};
use crate::image::{ARCHITECTURE, ProgressMeter};
use crate::runtime::version::kernel_release;
use crate::util::program;

/// Allows for a kernel package of some hundred megabytes on a slow line.
const APT_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

pub struct Package {
    pub image: PathBuf,
    /// The one folder that holds all the modules. It is empty if they come in another package.
    pub modules: PathBuf,
}

impl Package {
    /// Unpacks the kernel and its modules into `work`. Returns `None` if the file is not a package.
    pub fn unpack(file: &Path, work: &Path, meter: &ProgressMeter) -> io::Result<Option<Self>> {
        let mut magic = Vec::new();
        File::open(file)?.take(8).read_to_end(&mut magic)?;
        if magic != b"!<arch>\n" {
            return Ok(None);
        }
        let package = Self { image: work.join("vmlinuz"), modules: work.join("modules") };
        fs::create_dir(&package.modules)?;
        let mut members = ar::Archive::new(meter.reader(File::open(file)?));
        while let Some(member) = members.next_entry().transpose()? {
            if member.header().identifier().starts_with(b"data.tar") {
                layer::walk(image::inflate(member)?, |entry| package.take(entry))?;
            }
        }
        if !package.image.exists() {
            return Err(io::Error::other(
                "that package holds no kernel; it may only depend on one that does",
            ));
        }
        Ok(Some(package))
    }

    fn take(&self, entry: layer::Entry<'_>) -> io::Result<()> {
        let name = entry.path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let place = match name {
            _ if entry.kind != Kind::File => return Ok(()),
            _ if name.starts_with("vmlinuz") => self.image.clone(),
            _ if name == modules::BUILT_IN || modules::name_of(entry.path).is_some() => {
                self.modules.join(name)
            }
            _ => return Ok(()),
        };
        io::copy(entry.content, &mut File::create(place)?).map(drop)
    }
}

/// Has the user's own apt fetch the running kernel's package, or else Debian's for virtual machines.
pub fn download(work: &Path, caller: &Caller, meter: &ProgressMeter) -> Result<PathBuf> {
    meter.begin("downloading a kernel with apt", 0);
    let apt = |tool: &str, arguments: [&str; 2]| {
        let mut command = Command::new(Path::new("/usr/bin").join(tool));
        command.args(arguments).current_dir(work).envs(&caller.variables).env("LC_ALL", "C");
        let output = program::output(command.stdin(Stdio::null()), APT_TIMEOUT)
            .map_err(|error| format!("{tool}: {error}"))?;
        let said = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(said(&output.stdout)) } else { Err(said(&output.stderr)) }
    };
    let fetched = apt("apt-get", ["download", &format!("linux-image-{}", kernel_release())]).or_else(|_| {
        let needs = apt("apt-cache", ["depends", &format!("linux-image-cloud-{ARCHITECTURE}")])?;
        let name = needs.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        apt("apt-get", ["download", name.ok_or("apt knows no kernel package")?])
    });
    let file = || fs::read_dir(work).ok()?.next()?.ok().map(|entry| entry.path());
    fetched.and_then(|_| file().ok_or_else(|| "apt wrote no file".into())).map_err(|cause| {
        Error::unavailable(format!(
            "this user cannot read the host's kernel, and none could be downloaded ({}). Name a kernel, or its .deb, with --kernel",
            abridged(&cause, 300)
        ))
    })
}
