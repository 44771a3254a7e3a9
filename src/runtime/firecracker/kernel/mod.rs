//! Manages the kernel that machines boot. It is taken from this host, a package or a file, and kept in the library.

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
use crate::image::{Library, ProgressMeter, Scratch};

const IMAGE: &str = "vmlinux";
const MODULES: &str = "modules";
/// The modules that only a privileged machine loads.
const ENGINE_MODULES: &str = "engine-modules";
const METADATA: &str = "about.json";
/// This file exists once a machine has booted the kernel.
const BOOTED_MARKER: &str = "proven";
/// The extension of a marker beside the kernel's folder, which stays when the kernel is replaced.
const EVER_BOOTED_EXTENSION: &str = "booted";

#[derive(Clone, Serialize, Deserialize)]
pub struct Kernel {
    pub release: String,
    /// The digest of the image and its modules.
    pub digest: Digest,
    #[serde(skip)]
    folder: PathBuf,
}

/// Where a kernel comes from.
pub enum Origin {
    /// The kernel that this host runs.
    Host,
    /// The host's kernel, or else a kernel from the distribution's packages.
    Distribution,
    /// A package or a kernel image in this file.
    File(PathBuf),
}

/// A kernel that has just been installed. Dropping this value puts back the former kernel, if there was one, and
/// removes the new kernel.
pub struct PendingKernel {
    place: PathBuf,
    former: Scratch,
    is_kept: bool,
}

impl Kernel {
    /// Returns the library's kernel, if it has one.
    pub fn of(library: &Library) -> Option<Self> {
        let folder = library.kernel();
        let metadata: Self = serde_json::from_slice(&fs::read(folder.join(METADATA)).ok()?).ok()?;
        Some(Self { folder, ..metadata })
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join(IMAGE)
    }

    /// Writes the initramfs, with the guest and this kernel's modules. This call blocks.
    pub fn write_initramfs(&self, to: &File, is_privileged: bool) -> io::Result<()> {
        let folders = [MODULES].into_iter().chain(is_privileged.then_some(ENGINE_MODULES));
        initramfs::write(&Vec::from_iter(folders.map(|name| self.folder.join(name))), to)
    }

    /// Fails if an earlier Fumehood installed this kernel, and so left out the modules for a container engine.
    pub fn check_engine_modules(&self) -> Result<()> {
        self.folder.join(ENGINE_MODULES).exists().then_some(()).ok_or_else(|| {
            Error::unavailable(format!(
                "the machines' kernel, {}, was installed without the modules that a privileged template needs. The \
                 user must install it again, from /boot or from its package, with \
                 `fumehood template build --runtime firecracker --kernel FILE`",
                self.release
            ))
        })
    }

    pub fn has_booted(&self) -> bool {
        self.folder.join(BOOTED_MARKER).exists()
    }

    pub fn mark_booted(&self) {
        let marks = [self.folder.join(BOOTED_MARKER), self.folder.with_extension(EVER_BOOTED_EXTENSION)];
        for mark in &marks {
            if let Err(error) = File::create(mark) {
                tracing::warn!(file = %mark.display(), %error, "cannot record that the kernel has booted");
            }
        }
    }

    pub fn has_any_booted(library: &Library) -> bool {
        library.kernel().with_extension(EVER_BOOTED_EXTENSION).exists()
    }

    /// Installs a kernel from `origin` in place of the library's. This call blocks.
    pub fn replace(
        library: &Library,
        origin: &Origin,
        caller: &Caller,
        meter: &ProgressMeter,
    ) -> Result<PendingKernel> {
        let scratch = library.scratch()?;
        let place = library.kernel();
        let work = scratch.path.join("work");
        let draft = scratch.path.join("kernel");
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
        Ok(PendingKernel { place, former: scratch, is_kept: false })
    }
}

impl PendingKernel {
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for PendingKernel {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = swap(&self.place, &self.former.path.join("kernel"))
        {
            tracing::warn!(%error, "cannot put the former kernel back");
        }
    }
}

/// Exchanges two folders. `other` need not exist.
fn swap(one: &Path, other: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE) {
        Err(rustix::io::Errno::NOENT) => fs::rename(one, other),
        swapped => Ok(swapped?),
    }
}

fn of_host() -> Option<PathBuf> {
    let release = crate::runtime::version::kernel_release();
    let places = [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
    places.into_iter().map(PathBuf::from).find(|place| File::open(place).is_ok())
}

fn prepare(file: &Path, work: &Path, draft: &Path, meter: &ProgressMeter) -> io::Result<()> {
    let size = Some(fs::metadata(file)?)
        .filter(fs::Metadata::is_file)
        .ok_or(io::Error::other("it is not a file"))?
        .len();
    meter.begin("preparing the kernel", size);
    let package = Package::unpack(file, work, meter)?;
    let (image, release) = image::read(package.as_ref().map_or(file, |package| &package.image))?;
    // The modules are the package's own, those of the root file system whose /boot holds the file, or this host's.
    let beside = file.parent().unwrap_or(file);
    let folders = ["../lib", "../usr/lib", "/lib"].map(|lib| beside.join(lib).join("modules").join(&release));
    let mut folders = package.map(|package| package.modules).into_iter().chain(folders);
    let [usual, engine] = [MODULES, ENGINE_MODULES].map(|name| draft.join(name));
    [&usual, &engine].into_iter().try_for_each(fs::create_dir)?;
    // Without any modules, the kernel has to have everything built in.
    if let Some(folder) = folders.find(|folder| folder.join(modules::BUILT_IN).exists()) {
        modules::collect(&folder, &usual, &engine)?;
    }
    let modules = fs::read_dir(usual)?
        .chain(fs::read_dir(engine)?)
        .map(|module| Ok(Digest::of(&fs::read(module?.path())?).to_string()));
    let mut digests = modules.chain([Ok(Digest::of(&image).to_string())]).collect::<io::Result<Vec<_>>>()?;
    digests.sort();
    let metadata =
        Kernel { release, digest: Digest::of(digests.concat().as_bytes()), folder: PathBuf::new() };
    fs::write(draft.join(IMAGE), image)?;
    fs::set_permissions(draft.join(IMAGE), fs::Permissions::from_mode(0o444))?;
    fs::write(draft.join(METADATA), serde_json::to_vec(&metadata)?)?;
    Ok(rustix::fs::syncfs(File::open(draft)?)?)
}
