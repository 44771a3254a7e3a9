//! What `doctor` says of Firecracker, KVM and the kernel for machines.

use super::disk;
use super::installation::{self, Installation};
use super::kernel::Kernel;
use crate::api::{Caller, Check, CheckStatus};
use crate::image::Library;

const BUILD: &str = "Run `fumehood template build --runtime firecracker`";

/// The runtime is optional, so nothing here fails. If the config needs it, the trial sandbox does.
pub async fn probe(caller: &Caller, library: &Library) -> Vec<Check> {
    let check = |name, finding: Result<String, String>| match finding {
        Ok(detail) => Check::new(name, CheckStatus::Ok, detail),
        Err(remedy) => Check::new(name, CheckStatus::Warning, remedy),
    };
    let kvm = installation::kvm(caller).map(|device| format!("this user may open {device}"));
    let kvm = check("kvm", kvm.map_err(|error| error.message));
    let installation = match Installation::find(caller).await {
        Ok(installation) => installation,
        Err(error) => return vec![kvm, check("firecracker", Err(error.message))],
    };
    let found =
        disk::formatter().map(|_| format!("{} at {}", installation.version, installation.binary.display()));
    let jailer = installation.jailer.as_ref().map(|jailer| jailer.display().to_string());
    let kernel = match Kernel::of(library) {
        Some(kernel) if kernel.is_proven() => Ok(format!("Linux {}", kernel.release)),
        Some(kernel) => {
            Err(format!("Linux {} has never booted. {BUILD}, with --kernel for another", kernel.release))
        }
        None => Err(format!("there is none yet. {BUILD}")),
    };
    vec![
        kvm,
        check("firecracker", found.map_err(|error| error.message)),
        check("jailer", jailer.map_err(|cause| format!("not in use, since {cause}"))),
        check("vm kernel", kernel),
    ]
}
