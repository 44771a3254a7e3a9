//! Checks Firecracker, KVM and the machines' kernel for `fumehood doctor`.

use super::disk;
use super::installation::{self, Installation};
use super::kernel::Kernel;
use crate::api::{Caller, Check, CheckStatus};
use crate::image::Library;

const BUILD: &str = "Run `fumehood template build --runtime firecracker`";

/// Returns the findings. The runtime is optional, so no finding is a failure. If the config needs the runtime, the
/// health check's sandbox fails.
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
        disk::mkfs().map(|_| format!("{} at {}", installation.version, installation.binary.display()));
    let jailer = installation.jailer.as_ref().map(|jailer| jailer.display().to_string());
    let kernel = match Kernel::of(library) {
        Some(kernel) if kernel.has_booted() => Ok(format!("Linux {}", kernel.release)),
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
