//! Turns a refusal by the kernel into the next step for the user.

use std::fs;

use rustix::process::Resource;

use crate::runtime::version::{is_older, kernel_release};
use crate::wire::SetupError;

/// Linux counts processes for each user namespace from this version on.
const OLDEST_KERNEL: [u32; 2] = [5, 14];

/// Returns the remedy if the host's kernel is too old.
pub fn old_kernel() -> Option<String> {
    let release = kernel_release();
    let [major, minor] = OLDEST_KERNEL;
    is_older(&release, &OLDEST_KERNEL).then(|| format!("the embedded runtime needs Linux {major}.{minor} or later, and this is {release}. Upgrade the kernel"))
}

/// Returns a warning about the resource limits and niceness that the daemon inherited from the client that started it.
/// The daemon cannot shed them, so every sandbox has them too.
pub fn inherited_restrictions() -> Option<String> {
    let limits = [
        (Resource::Cpu, "ulimit -t"),
        (Resource::As, "ulimit -v"),
        (Resource::Data, "ulimit -d"),
        (Resource::Fsize, "ulimit -f"),
    ];
    let limited =
        limits.into_iter().filter(|(resource, _)| rustix::process::getrlimit(*resource).maximum.is_some());
    let niced = rustix::process::getpriority_process(None).is_ok_and(|nice| nice > 0).then_some("nice");
    let found: Vec<_> = limited.map(|(_, name)| name).chain(niced).collect();
    (!found.is_empty()).then(|| {
        format!("commands are also bound by {}, under which the daemon was started. `fumehood shutdown` ends that", found.join(", "))
    })
}

/// Returns the message, with its remedy, for a set-up step that failed.
pub fn for_setup(error: &SetupError) -> String {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok();
    let program = std::env::current_exe().unwrap_or_default();
    if error.step == "mount the image" {
        return format!(
            "the embedded runtime {error}. The state folder must be on a local file system that an overlay can write to, such as ext4, xfs or btrfs: set FUMEHOOD_HOME"
        );
    } else if error.step.starts_with("write")
        || error.step.starts_with("make /") && error.errno != Some(libc::EPERM)
    {
        return format!(
            "the embedded runtime {error}. Check the template's image, and the space in the state folder"
        );
    }
    format!("the embedded runtime {error}. {}", advise(error.errno, &setting, &program.to_string_lossy()))
}

fn advise(errno: Option<i32>, setting: &dyn Fn(&str) -> Option<String>, program: &str) -> String {
    let is = |name, value| setting(name).is_some_and(|found| found.trim() == value);
    match errno {
        Some(libc::EPERM | libc::EACCES) if is("kernel.apparmor_restrict_unprivileged_userns", "1") => apparmor(program),
        Some(libc::EPERM) if is("kernel.unprivileged_userns_clone", "0") => {
            "User namespaces are switched off. Run: sudo sysctl kernel.unprivileged_userns_clone=1".into()
        }
        Some(libc::ENOSPC) if is("user.max_user_namespaces", "0") => {
            "User namespaces are switched off. Run: sudo sysctl user.max_user_namespaces=16384".into()
        }
        Some(libc::ENOSPC | libc::EAGAIN | libc::ENOMEM | libc::EMFILE) => {
            "The machine has run out of room. Destroy some sandboxes, or free disk space".into()
        }
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            "Something forbids user namespaces here, most often a container around Fumehood. Run it outside the container".into()
        }
        _ => "Run `fumehood doctor` on the host".into(),
    }
}

/// Ubuntu 24.04 lets a program make a user namespace, and then denies it every capability there.
fn apparmor(program: &str) -> String {
    let program = program.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "?");
    let profile = include_str!("../../../packaging/apparmor").replace("/usr/bin/fumehood", &program);
    format!(
        "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Allow them for Fumehood alone:\n\n\
         sudo tee /etc/apparmor.d/fumehood <<'END'\n\
         {profile}\
         END\n\
         sudo apparmor_parser -r /etc/apparmor.d/fumehood && fumehood shutdown"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        let is_old = |release| is_older(release, &OLDEST_KERNEL);
        assert!(is_old("5.4.0-150-generic") && is_old("4.19.0"));
        assert!(
            !is_old("5.14.0-362.el9") && !is_old("5.15.167.4-microsoft-standard-WSL2") && !is_old("6.1.0")
        );
    }

    #[test]
    fn ubuntus_restriction_gets_a_profile_for_this_very_program() {
        let ubuntu = |name: &str| name.contains("apparmor").then(|| "1\n".to_owned());
        let advice = advise(Some(libc::EPERM), &ubuntu, "/home/a b/fumehood");
        assert!(
            advice.contains("profile fumehood \"/home/a b/fumehood\" flags=(unconfined) {\n  userns,"),
            "{advice}"
        );
        assert!(!advise(Some(libc::EPERM), &|_| None, "fumehood").contains("AppArmor"));
    }
}
