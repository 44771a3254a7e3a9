//! The sections of the policy that set bounds: on resources, isolation, storage, the pool and approvals.

use std::fmt::Display;
use std::time::Duration;

use super::sources::Sources;
use crate::api::{Create, Error, Isolation, Limits, Name, Result, RuntimeChoice};

#[derive(Debug, Clone, Copy)]
pub struct ApprovalPolicy {
    pub wait_seconds: u64,
    pub expire_seconds: u64,
    pub notifies: bool,
}

#[derive(Debug, Clone)]
pub struct StoragePolicy {
    pub max_bytes: u64,
    /// How long a snapshot is kept. With `None` it is kept for ever.
    pub snapshot_days: Option<u64>,
    /// How long a volume is kept after its last use. With `None` it is kept for ever.
    pub volume_days: Option<u64>,
    pub shared_volumes: Vec<Name>,
}

#[derive(Debug, Clone, Copy)]
pub struct PoolPolicy {
    pub size: usize,
    pub idle: Duration,
}

/// The most that each user of a shared server may have at once.
#[derive(Debug, Clone, Copy)]
pub struct Quota {
    pub sandboxes: u64,
    pub snapshots: u64,
    pub storage_mb: u64,
}

impl Quota {
    /// Checks that there is room for one more of what `quota.{key}` counts.
    pub fn check(key: &str, used: u64, max: u64) -> Result<()> {
        if used < max {
            return Ok(());
        }
        Err(Error::limit(format!(
            "you have reached your quota.{key} of {max}. Destroy something, or ask the server's administrator to raise it"
        )))
    }
}

/// Returns the limits that a request asks for, with the value in `max` for each that it leaves out.
pub fn requested(request: &Create, max: &Limits) -> Limits {
    Limits {
        cpus: request.cpus.unwrap_or(max.cpus),
        memory_mb: request.memory_mb.unwrap_or(max.memory_mb),
        disk_mb: request.disk_mb.unwrap_or(max.disk_mb),
        pids: request.pids.unwrap_or(max.pids),
        ttl_seconds: request.ttl_seconds.unwrap_or(max.ttl_seconds),
    }
}

/// Checks that no limit in `asked` exceeds its value in `max`.
pub fn check(asked: &Limits, max: &Limits, sources: Sources<'_>) -> Result<()> {
    check_one("cpus", asked.cpus, max.cpus, sources)?;
    check_one("memory_mb", asked.memory_mb, max.memory_mb, sources)?;
    check_one("disk_mb", asked.disk_mb, max.disk_mb, sources)?;
    check_one("pids", asked.pids, max.pids, sources)?;
    check_one("ttl_seconds", asked.ttl_seconds, max.ttl_seconds, sources)
}

fn check_one<T: PartialOrd + Display>(name: &str, asked: T, max: T, sources: Sources<'_>) -> Result<()> {
    if asked <= max {
        return Ok(());
    }
    Err(Error::limit(format!(
        "{name} is {asked}, and the most allowed is {max}. Ask for less, or have the user raise limits.{name} in {}",
        sources.of(&format!("limits.{name}"))
    )))
}

/// Checks that `isolation`, which the runtime gives, is at least `minimum`. `auto` passes, since it names no runtime.
pub fn check_isolation(runtime: RuntimeChoice, isolation: Isolation, minimum: Isolation) -> Result<()> {
    if runtime == RuntimeChoice::Auto || isolation >= minimum {
        return Ok(());
    }
    Err(Error::denied(format!(
        "the {runtime} runtime gives {isolation} isolation, and the user requires {minimum} (see `fumehood policy show`). \
         Choose a stronger runtime"
    )))
}
