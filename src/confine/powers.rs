//! Capabilities: the few that a sandbox's root keeps, and the agent's brief use of them.

use std::cell::Cell;
use std::io;

use rustix::thread::{CapabilitySet, CapabilitySets};

/// What package managers need of root, and no more. It reaches the sandbox's own files and processes only.
pub const OF_ROOT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// Sees that no program started from here on holds more than `kept`, and that only root holds those.
pub fn bound(kept: CapabilitySet) -> io::Result<()> {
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

/// Leaves this process [`OF_ROOT`]: in force if it is root, and else in reserve for a [`Power`].
pub fn settle() -> io::Result<()> {
    let effective = if rustix::process::geteuid().is_root() { OF_ROOT } else { CapabilitySet::empty() };
    let sets = CapabilitySets { effective, permitted: OF_ROOT, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

/// As [`bound`] and [`settle`], in a network namespace that keeps its low ports for those with a capability. Every
/// program gets that one.
pub fn settle_with_low_ports() -> io::Result<()> {
    let inheritable = CapabilitySet::NET_BIND_SERVICE;
    let permitted = OF_ROOT.union(inheritable);
    bound(permitted)?;
    let effective = if rustix::process::geteuid().is_root() { permitted } else { inheritable };
    rustix::thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    match rustix::thread::configure_capability_in_ambient_set(inheritable, true) {
        // gVisor has no such set, and keeps no port from anyone.
        Err(rustix::io::Errno::INVAL) => Ok(()),
        raised => Ok(raised?),
    }
}

thread_local!(static HOLDERS: Cell<usize> = const { Cell::new(0) });

/// While one is held, the agent uses whatever it has in reserve. So it can save, restore and measure
/// files that an image's ordinary user does not own, or has locked.
pub struct Power(());

impl Power {
    pub fn raise() -> Self {
        if HOLDERS.replace(HOLDERS.get() + 1) == 0 {
            use_reserve(true);
        }
        Self(())
    }

    /// Only while `work` itself runs, so that no other request has it meanwhile.
    pub async fn for_work<T>(work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            let _power = Self::raise();
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for Power {
    fn drop(&mut self) {
        if HOLDERS.replace(HOLDERS.get() - 1) == 1 {
            use_reserve(false);
        }
    }
}

fn use_reserve(wanted: bool) {
    if let (Ok(sets), false) = (rustix::thread::capabilities(None), rustix::process::geteuid().is_root()) {
        let effective = if wanted { sets.permitted } else { sets.inheritable };
        // Neither change can be refused: both stay within what is permitted.
        let _ = rustix::thread::set_capabilities(None, CapabilitySets { effective, ..sets });
    }
}
