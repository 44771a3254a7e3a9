//! The kernel that machines boot: taken from this machine, a package or a file, and kept in the library.

mod image;
mod initramfs;
mod modules;
mod package;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};

use self::package::Package;
use crate::api::{Caller, Digest, Error, Result};
use crate::image::{Library, Meter, Scratch};

const IMAGE: &str = "vmlinux";
const MODULES: &str = "modules";
const ABOUT: &str = "about.json";
/// Present once a machine has booted it.
const PROVEN: &str = "proven";
/// Marks a name beside the kernel's folder, which stays whichever kernel is in that.
const EVER_BOOTED: &str = "booted";

#[derive(Clone, Serialize, Deserialize)]
pub struct Kernel {
    pub release: String,
    /// Of the image and its modules.
    pub digest: Digest,
    #[serde(skip)]
    folder: PathBuf,
}

/// Where a kernel comes from.
pub enum Origin {
    /// The one that this machine runs.
    Host,
    /// That, or else one from the distribution's packages.
    Distribution,
    /// A package, or an image.
    File(PathBuf),
}

/// A kernel that has just taken another's place, or none's. Dropped, it gives that place back.
pub struct Probation {
    place: PathBuf,
    former: Scratch,
    is_over: bool,
}

impl Kernel {
    pub fn of(library: &Library) -> Option<Self> {
        let folder = library.kernel();
        let about: Self = serde_json::from_slice(&fs::read(folder.join(ABOUT)).ok()?).ok()?;
        Some(Self { folder, ..about })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(IMAGE)
    }

    /// Blocks.
    pub fn write_initramfs(&self, to: &File) -> io::Result<()> {
        initramfs::write(&self.folder.join(MODULES), to)
    }

    pub fn is_proven(&self) -> bool {
        self.folder.join(PROVEN).exists()
    }

    pub fn mark_proven(&self) {
        let marks = [self.folder.join(PROVEN), self.folder.with_extension(EVER_BOOTED)];
        marks.iter().for_each(|mark| drop(File::create(mark)));
    }

    pub fn has_any_booted(library: &Library) -> bool {
        library.kernel().with_extension(EVER_BOOTED).exists()
    }

    /// Blocks.
    pub fn adopt(library: &Library, origin: &Origin, caller: &Caller, meter: &Meter) -> Result<Probation> {
        let (scratch, place) = (library.scratch()?, library.kernel());
        let (work, draft) = (scratch.path.join("work"), scratch.path.join("kernel"));
        [&work, &draft].into_iter().try_for_each(fs::create_dir).map_err(|error| library.failed(error))?;
        let file = match (origin, of_host()) {
            (Origin::File(file), _) => file.clone(),
            (_, Some(file)) => file,
            (Origin::Distribution, None) => package::download(&work, caller, meter)?,
            (Origin::Host, None) => {
                return Err(Error::unavailable(
                    "machines have no kernel yet, and this user cannot read the host's. The user must run \
                     `fumehood template build --runtime firecracker`",
                ));
            }
        };
        prepare(&file, &work, &draft, meter).map_err(|error| {
            Error::invalid(format!(
                "cannot take a kernel from {}: {error}. The user can name another, such as Debian's \
                 linux-image-*-cloud package, with `fumehood template build --runtime firecracker --kernel FILE`",
                file.display()
            ))
        })?;
        swap(&draft, &place).map_err(|error| library.failed(error))?;
        Ok(Probation { place, former: scratch, is_over: false })
    }
}

impl Probation {
    pub fn keep(mut self) {
        self.is_over = true;
    }
}

impl Drop for Probation {
    fn drop(&mut self) {
        if !self.is_over {
            let _ = swap(&self.place, &self.former.path.join("kernel"));
        }
    }
}

/// `other` need not exist.
fn swap(one: &Path, other: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE) {
        Err(rustix::io::Errno::NOENT) => fs::rename(one, other),
        swapped => Ok(swapped?),
    }
}

fn of_host() -> Option<PathBuf> {
    let release = crate::runtime::kernel_release();
    let places = [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
    places.into_iter().map(PathBuf::from).find(|place| File::open(place).is_ok())
}

fn prepare(file: &Path, work: &Path, draft: &Path, meter: &Meter) -> io::Result<()> {
    let size = Some(fs::metadata(file)?)
        .filter(fs::Metadata::is_file)
        .ok_or(io::Error::other("it is not a file"))?
        .len();
    meter.begin("preparing the kernel", size);
    let package = Package::unpack(file, work, meter)?;
    let (image, release) = image::read(package.as_ref().map_or(file, |package| &package.image))?;
    // A package's own, those of a root file system that the file is in the /boot of, and this machine's.
    let beside = file.parent().unwrap_or(file);
    let folders = ["../lib", "../usr/lib", "/lib"].map(|lib| beside.join(lib).join("modules").join(&release));
    let mut folders = package.map(|package| package.modules).into_iter().chain(folders);
    fs::create_dir(draft.join(MODULES))?;
    // Without any, the kernel has to have everything built in.
    if let Some(folder) = folders.find(|folder| folder.join(modules::BUILT_IN).exists()) {
        modules::gather(&folder, &draft.join(MODULES))?;
    }
    let modules = fs::read_dir(draft.join(MODULES))?
        .map(|module| Ok(Digest::of(&fs::read(module?.path())?).to_string()));
    let mut parts = modules.chain([Ok(Digest::of(&image).to_string())]).collect::<io::Result<Vec<_>>>()?;
    parts.sort();
    let about = Kernel { release, digest: Digest::of(parts.concat().as_bytes()), folder: PathBuf::new() };
    fs::write(draft.join(IMAGE), image)?;
    fs::set_permissions(draft.join(IMAGE), fs::Permissions::from_mode(0o444))?;
    fs::write(draft.join(ABOUT), serde_json::to_vec(&about)?)?;
    Ok(rustix::fs::syncfs(File::open(draft)?)?)
}
