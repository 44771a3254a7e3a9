//! Limits CPU use where there is no cgroup, by pinning the sandbox to a few cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::thread::CpuSet;

use crate::api::Cpus;

pub struct Pinning {
    /// The cores to run on, or `None` if the limit leaves the sandbox every core that the daemon has.
    pub cores: Option<Vec<usize>>,
    /// Whether the sandbox gets no more than its limit. A fraction of a core is rounded up.
    pub is_exact: bool,
}

/// Picks the cores for a new sandbox. Sandboxes take the cores in turn, so that they do not all share the first ones.
pub fn pinning(limit: Cpus) -> Pinning {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let own = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let own = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core)));
    let share = limit.share_of(Duration::from_secs(1));
    let whole = usize::try_from(share.as_secs()).unwrap_or(usize::MAX);
    let count = whole + usize::from(share.subsec_nanos() > 0);
    let take =
        || own.iter().copied().cycle().skip(NEXT.fetch_add(count, Ordering::Relaxed) % own.len()).take(count);
    Pinning {
        cores: (count < own.len()).then(|| take().collect()),
        is_exact: !own.is_empty() && (count == whole || whole >= own.len()),
    }
}
