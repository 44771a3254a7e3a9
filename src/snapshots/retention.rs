//! How long each kind of snapshot stays. No other file decides that.
//!
//! | kind | goes |
//! | --- | --- |
//! | a user's snapshot | after `storage.snapshot_days`, if that is set |
//! | a set-up's result | after a week, when its project has four newer results, or as a user's snapshot does |
//! | rescued changes | after `workspace.keep_days`, and never sooner |
//! | a whole sandbox that was kept for its unapplied work | when it is destroyed |
//! | an autosave | when a later one replaces it, or its sandbox ends |
//! | a volume | `storage.volume_days` after it was last saved, if that is set |
//! | a recording's start | with its recording, which goes after `audit.replay_days` or when 200 newer recordings exist |
//! | a checkpoint | when a later checkpoint replaces it, or its sandbox is destroyed |
//! | a base, or a sidecar's files | with the snapshot that it belongs to |

use std::time::SystemTime;

use crate::policy::Policy;
use crate::store::{SnapshotRecord, SnapshotStore, StoredKind};
use crate::util::{days, timestamp};

const SETUP_DAYS: u64 = 7;
const SETUPS_PER_PROJECT: usize = 4;
const MAX_RECORDINGS: usize = 200;

/// The ages, in days, from which snapshots and volumes go. With `None` they stay.
#[derive(Clone, Copy, Default)]
pub struct AgeLimits {
    snapshot_days: Option<u64>,
    volume_days: Option<u64>,
}

impl AgeLimits {
    /// Returns the config's limits, each lowered to `at_most` if that is given.
    pub fn new(policy: &Policy, at_most: Option<u64>) -> Self {
        let lowered = |own: Option<u64>| own.into_iter().chain(at_most).min();
        Self {
            snapshot_days: lowered(policy.storage.snapshot_days),
            volume_days: lowered(policy.storage.volume_days),
        }
    }
}

/// Returns the expiry of a set-up's result that is saved now. What an unpinned command fetches goes stale.
pub fn expiry_of_setup() -> String {
    timestamp(SystemTime::now() + days(SETUP_DAYS))
}

pub fn expiry_of_rescued_changes(policy: &Policy) -> String {
    timestamp(SystemTime::now() + days(policy.keep_days))
}

pub fn is_expired(record: &SnapshotRecord, limits: AgeLimits, now: SystemTime) -> bool {
    let max_days = match record.kind {
        _ if record.info.kept.is_some() => None,
        StoredKind::User | StoredKind::SetupCache => limits.snapshot_days,
        StoredKind::Volume(_) => limits.volume_days,
        _ => None,
    };
    let age = humantime::parse_rfc3339(&record.info.created_at)
        .ok()
        .and_then(|taken| now.duration_since(taken).ok());
    record.expires_at.as_ref().is_some_and(|expiry| *expiry < timestamp(now))
        || age.zip(max_days).is_some_and(|(age, max_days)| age >= days(max_days))
}

/// Removes the snapshots that are past their own date. It blocks. What cannot be removed stays until the next time.
pub fn remove_expired(store: &SnapshotStore) {
    let is_due = |record: &&SnapshotRecord| is_expired(record, AgeLimits::default(), SystemTime::now());
    let remove = |all: Vec<_>| all.iter().filter(is_due).try_for_each(|record| store.remove(record.id()));
    if let Err(error) = store.listed(None, None).and_then(remove) {
        tracing::warn!(%error, "expired snapshots stay for now");
    }
}

/// Returns whether a set-up's result goes, given how many newer results its project has.
pub fn is_setup_spent(record: &SnapshotRecord, newer: usize) -> bool {
    newer >= SETUPS_PER_PROJECT || is_expired(record, AgeLimits::default(), SystemTime::now())
}

/// Returns whether a recording goes, given how many newer recordings exist.
pub fn is_recording_spent(last_written: SystemTime, newer: usize, replay_days: u64) -> bool {
    newer >= MAX_RECORDINGS || last_written.elapsed().is_ok_and(|age| age > days(replay_days))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::parse;
    use crate::snapshots::capture::bare_record;

    #[test]
    fn an_age_limit_spares_rescued_changes_and_checkpoints() {
        let info = serde_json::json!({
            "sandbox_id": "sb_1", "project": "/p", "template": "host", "runtime": "embedded", "isolation": "shared-kernel",
            "created_at": "", "expires_in_seconds": 0, "state": "running", "persistent": false,
        });
        let info = parse(info).unwrap();
        let checkpoint = StoredKind::Checkpoint { sandbox: "sb_1".parse().unwrap(), record: String::new() };
        let in_a_week = Some(timestamp(SystemTime::now() + days(7)));
        let one_day = AgeLimits { snapshot_days: Some(1), volume_days: Some(1) };
        let cases = [
            (StoredKind::User, None, [false, false, true]),
            (StoredKind::Volume("npm".parse().unwrap()), None, [false, false, true]),
            (StoredKind::SetupCache, Some(expiry_of_setup()), [false, true, true]),
            (StoredKind::RescuedChanges, in_a_week, [false, true, false]),
            (checkpoint, None, [false, false, false]),
        ];
        for (kind, expires_at, expected) in cases {
            let record = SnapshotRecord { expires_at, ..bare_record(&info, kind).unwrap() };
            let goes = |(limits, age)| is_expired(&record, limits, SystemTime::now() + days(age));
            let found = [(AgeLimits::default(), 6), (AgeLimits::default(), 8), (one_day, 2)].map(goes);
            assert_eq!(found, expected, "{:?}", record.kind);
        }
    }
}
