//! Capabilities: the few that a sandbox's root keeps, and the guest's brief use of them.

use std::cell::Cell;
use std::io;

use rustix::thread::{CapabilitySet, CapabilitySets};

/// The capabilities that package managers need of root, and no more. They reach only the sandbox's own files and
/// processes.
pub const ROOT_SET: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// Ensures that no program started from here on holds more than `kept`, and that only root holds those.
pub fn limit_bounding_set(kept: CapabilitySet) -> io::Result<()> {
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|capability| !kept.contains(*capability)) {
        match rustix::thread::capability_is_in_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break,
            Ok(false) => {}
            _ => rustix::thread::remove_capability_from_bounding_set(capability)?,
        }
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Leaves this process only [`ROOT_SET`]. The set is effective if the process is root, and otherwise only permitted,
/// for [`RaisedCapabilities`] to use.
pub fn limit_to_root_set() -> io::Result<()> {
    let effective = if rustix::process::geteuid().is_root() { ROOT_SET } else { CapabilitySet::empty() };
    let sets = CapabilitySets { effective, permitted: ROOT_SET, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

/// Does the work of [`limit_bounding_set`] and [`limit_to_root_set`], in a network namespace whose low ports need
/// `CAP_NET_BIND_SERVICE`. Every program gets that capability.
pub fn limit_with_low_ports() -> io::Result<()> {
    let inheritable = CapabilitySet::NET_BIND_SERVICE;
    let permitted = ROOT_SET.union(inheritable);
    limit_bounding_set(permitted)?;
    let effective = if rustix::process::geteuid().is_root() { permitted } else { inheritable };
    rustix::thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    match rustix::thread::configure_capability_in_ambient_set(inheritable, true) {
        // gVisor has no such set, and keeps no port from anyone.
        Err(rustix::io::Errno::INVAL) => Ok(()),
        raised => Ok(raised?),
    }
}

thread_local!(static HOLDERS: Cell<usize> = const { Cell::new(0) });

/// A guard that makes the guest's permitted capabilities effective. With it the guest can save, restore and measure
/// files that an image's ordinary user does not own, or has locked.
pub struct RaisedCapabilities(());

impl RaisedCapabilities {
    pub fn raise() -> Self {
        if HOLDERS.replace(HOLDERS.get() + 1) == 0 {
            set_effective(|sets| sets.permitted);
        }
        Self(())
    }

    /// Runs `work`, and raises the capabilities only while it is being polled, so that no other request has them
    /// meanwhile.
    pub async fn during<T>(work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            let _capabilities = Self::raise();
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for RaisedCapabilities {
    fn drop(&mut self) {
        if HOLDERS.replace(HOLDERS.get() - 1) == 1 {
            set_effective(|sets| sets.inheritable);
        }
    }
}

fn set_effective(choose: fn(&CapabilitySets) -> CapabilitySet) {
    if let (Ok(sets), false) = (rustix::thread::capabilities(None), rustix::process::geteuid().is_root()) {
        let effective = choose(&sets);
        // Neither change can be refused: both stay within what is permitted.
        let _ = rustix::thread::set_capabilities(None, CapabilitySets { effective, ..sets });
    }
}
