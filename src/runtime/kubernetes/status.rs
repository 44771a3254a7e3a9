//! Reading a pod's status, and putting the cluster's reasons into words.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus};

use crate::api::{abridged, printable};

/// Between the end of a pod's time and its deadline, for its sandbox's work to be saved in.
pub const LAST_MINUTES: Duration = Duration::from_secs(120);
const DELETED: &str = "someone deleted its pod";
/// A kubelet would try again for ever.
const HOPELESS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    /// The watch has not told of it yet.
    Unseen,
    /// With the scheduler's reason, once it has one.
    Unscheduled(Option<String>),
    Starting,
    Running,
    /// The rest have the cause. In this one it is being deleted, and still runs.
    Leaving(String),
    Over(String),
    Gone(String),
}

/// All that is kept of a pod.
#[derive(Debug, Clone, PartialEq)]
pub struct Sight {
    pub phase: Phase,
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub time_ends: Option<SystemTime>,
}

impl Phase {
    pub fn cause(&self) -> Option<&str> {
        if let Self::Leaving(cause) | Self::Over(cause) | Self::Gone(cause) = self {
            Some(cause)
        } else {
            None
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Over(_) | Self::Gone(_))
    }
}

impl Sight {
    pub const UNSEEN: Self =
        Self { phase: Phase::Unseen, uid: None, labels: BTreeMap::new(), time_ends: None };

    pub fn of(pod: &Pod) -> Self {
        let deadline = pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds?.try_into().ok());
        let lifetime = deadline.map(|seconds| Duration::from_secs(seconds).saturating_sub(LAST_MINUTES));
        let birth = pod.metadata.creation_timestamp.as_ref().map(|time| SystemTime::from(time.0));
        Self {
            phase: phase_of(pod, pod.status.as_ref().unwrap_or(&PodStatus::default())),
            uid: pod.metadata.uid.clone(),
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            time_ends: birth.zip(lifetime).and_then(|(birth, lifetime)| birth.checked_add(lifetime)),
        }
    }

    pub fn note_gone(&mut self) {
        self.phase = Phase::Gone(self.phase.cause().unwrap_or(DELETED).into());
    }
}

fn phase_of(pod: &Pod, status: &PodStatus) -> Phase {
    let condition = |kind: &str, holds: &str| {
        let is_it = |one: &&PodCondition| one.type_ == kind && one.status == holds;
        status.conditions.iter().flatten().find(is_it).and_then(|one| told(&one.reason, &one.message))
    };
    let is_leaving = pod.metadata.deletion_timestamp.is_some();
    let from_outside = (told(&status.reason, &status.message).or(condition("DisruptionTarget", "True")))
        .map(|reason| format!("the cluster ended its pod ({reason})"))
        .or(is_leaving.then(|| DELETED.into()));
    let own = status.container_statuses.as_deref().unwrap_or_default();
    let helpers = status.init_container_statuses.iter().flatten().filter(|one| exit_code(one) != Some(0));
    // When one container ends, the other follows without complaint.
    let stopped = helpers.chain(own).filter_map(|one| Some((exit_code(one) == Some(0), trouble(one)?))).min();

    if stopped.is_some() || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        Phase::Over(from_outside.or(stopped.map(|(_, cause)| cause)).unwrap_or("its pod stopped".into()))
    } else if is_leaving {
        Phase::Leaving(from_outside.unwrap_or_default())
    } else if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) {
        Phase::Unscheduled(condition("PodScheduled", "False"))
    } else if !own.is_empty()
        && own.iter().all(|one| one.state.as_ref().is_some_and(|state| state.running.is_some()))
    {
        Phase::Running
    } else {
        Phase::Starting
    }
}

fn exit_code(container: &ContainerStatus) -> Option<i32> {
    Some(container.state.as_ref()?.terminated.as_ref()?.exit_code)
}

fn trouble(container: &ContainerStatus) -> Option<String> {
    let state = container.state.as_ref()?;
    if let Some(end) = &state.terminated {
        let reason = told(&end.reason, &end.message).unwrap_or_else(|| format!("status {}", end.exit_code));
        return Some(format!("its pod stopped ({reason})"));
    }
    let wait = state
        .waiting
        .as_ref()
        .filter(|wait| HOPELESS.contains(&wait.reason.as_deref().unwrap_or_default()))?;
    Some(format!("its pod cannot start ({})", told(&wait.reason, &wait.message)?))
}

pub fn told(reason: &Option<String>, message: &Option<String>) -> Option<String> {
    let parts = Vec::from_iter(
        [reason, message].into_iter().flatten().map(|part| part.trim()).filter(|part| !part.is_empty()),
    );
    (!parts.is_empty()).then(|| quoted(&parts.join(": ")))
}

/// A container's last words are its own, so all are made harmless.
pub fn quoted(words: &str) -> String {
    printable(&abridged(words.trim_end_matches(['.', ' ']), 600))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn phase(is_deleted: bool, mut status: Value, states: [Value; 2]) -> Phase {
        status["containerStatuses"] = states.map(|state| json!({"name": "c", "state": state})).into();
        let metadata = json!({"deletionTimestamp": is_deleted.then_some("2030-01-01T00:00:00Z")});
        let pod =
            json!({"metadata": metadata, "spec": {"nodeName": "n", "containers": []}, "status": status});
        Sight::of(&serde_json::from_value(pod).unwrap()).phase
    }

    #[test]
    fn the_first_cause_is_told_and_not_what_followed_from_it() {
        let (runs, done) =
            (json!({"running": {}}), json!({"terminated": {"exitCode": 0, "reason": "Completed"}}));
        let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        let waits = |reason| json!({"waiting": {"reason": reason, "message": "why\u{1b}[2J"}});
        let evicted =
            json!({"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."});
        let over = |cause: &str| Phase::Over(cause.into());

        assert_eq!(phase(false, json!({}), [runs.clone(), runs.clone()]), Phase::Running);
        assert_eq!(phase(false, json!({}), [runs.clone(), waits("ContainerCreating")]), Phase::Starting);
        assert_eq!(phase(true, json!({}), [runs.clone(), runs.clone()]), Phase::Leaving(DELETED.into()));
        assert_eq!(
            phase(false, json!({}), [done.clone(), killed.clone()]),
            over("its pod stopped (OOMKilled)")
        );
        assert_eq!(
            phase(false, evicted, [done, killed]),
            over("the cluster ended its pod (Evicted: The node was low on memory)")
        );
        let unpulled = phase(false, json!({}), [runs, waits("ErrImagePull")]);
        assert!(
            unpulled
                .cause()
                .is_some_and(|cause| cause.contains("ErrImagePull: why") && !cause.contains('\u{1b}'))
        );
    }
}
