//! The agent of the embedded runtime, whose keeper has built the walls already.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use super::{Agent, Counters, Layout, door};

/// The argument that makes the guest binary such an agent.
pub const MODE: &str = "agent";

/// The arguments that tell an agent whether its stdout is a tun device, and its [`Layout`].
pub fn arguments(
    has_tun: bool,
    start: Option<(i64, i64)>,
    writable: impl Iterator<Item = PathBuf>,
) -> Vec<PathBuf> {
    let start = start.map_or("-".into(), |(seconds, nanos)| format!("{seconds}+{nanos}"));
    [MODE.into(), has_tun.to_string().into(), start.into()].into_iter().chain(writable).collect()
}

/// Its stdin is its [`door`].
pub fn main() -> io::Result<()> {
    let mut arguments = std::env::args().skip(2);
    let tun = arguments
        .next()
        .filter(|has_tun| has_tun == "true")
        .map(|_| io::stdout().as_fd().try_clone_to_owned());
    let start = arguments.next().and_then(|start| {
        let (seconds, nanos) = start.split_once('+')?;
        Some((seconds.parse().ok()?, nanos.parse().ok()?))
    });
    // A folder that has been a sandbox's before has that one's outputs.
    let _ = std::fs::remove_dir_all(crate::wire::SPOOL_FOLDER);
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let layout = Layout::new(arguments.map(PathBuf::from).collect(), start, &home)?;
    Agent::new(layout, super::inherited_with([]), Counters::default(), tun.transpose()?)
        .run(async |agent| door::attend(&agent, io::stdin().as_fd().try_clone_to_owned()?).await)
}
