//! Reads a pod's status, and puts the cluster's reasons into words.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus};

use crate::api::{abridged, printable};

/// The time between a pod's expiry and its deadline, in which its sandbox's work is saved.
pub const SAVE_PERIOD: Duration = Duration::from_secs(120);
const DELETED: &str = "someone deleted its pod";
/// The reasons for waiting that count as failures, because a kubelet would try again for ever.
const FATAL_WAIT_REASONS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    /// The watch has not reported the pod yet.
    Unseen,
    /// No node has taken the pod. The value is the scheduler's reason, once it gives one.
    Unscheduled(Option<String>),
    Starting,
    Running,
    /// The pod is being deleted, and still runs. This phase and the later ones hold the cause.
    Terminating(String),
    Terminated(String),
    Deleted(String),
}

/// All that the daemon keeps of a pod's object.
#[derive(Debug, Clone, PartialEq)]
pub struct PodState {
    pub phase: Phase,
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub expires_at: Option<SystemTime>,
}

impl Phase {
    pub fn cause(&self) -> Option<&str> {
        if let Self::Terminating(cause) | Self::Terminated(cause) | Self::Deleted(cause) = self {
            Some(cause)
        } else {
            None
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Terminated(_) | Self::Deleted(_))
    }
}

impl PodState {
    pub const UNSEEN: Self =
        Self { phase: Phase::Unseen, uid: None, labels: BTreeMap::new(), expires_at: None };

    pub fn of(pod: &Pod) -> Self {
        let deadline = pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds?.try_into().ok());
        let lifetime = deadline.map(|seconds| Duration::from_secs(seconds).saturating_sub(SAVE_PERIOD));
        let birth = pod.metadata.creation_timestamp.as_ref().map(|time| SystemTime::from(time.0));
        Self {
            phase: phase_of(pod, pod.status.as_ref().unwrap_or(&PodStatus::default())),
            uid: pod.metadata.uid.clone(),
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            expires_at: birth.zip(lifetime).and_then(|(birth, lifetime)| birth.checked_add(lifetime)),
        }
    }

    pub fn mark_deleted(&mut self) {
        self.phase = Phase::Deleted(self.phase.cause().unwrap_or(DELETED).into());
    }
}

fn phase_of(pod: &Pod, status: &PodStatus) -> Phase {
    let condition = |kind: &str, holds: &str| {
        let is_it = |one: &&PodCondition| one.type_ == kind && one.status == holds;
        status
            .conditions
            .iter()
            .flatten()
            .find(is_it)
            .and_then(|one| describe_reason(&one.reason, &one.message))
    };
    let is_terminating = pod.metadata.deletion_timestamp.is_some();
    let from_outside = (describe_reason(&status.reason, &status.message)
        .or(condition("DisruptionTarget", "True")))
    .map(|reason| format!("the cluster ended its pod ({reason})"))
    .or(is_terminating.then(|| DELETED.into()));
    let own = status.container_statuses.as_deref().unwrap_or_default();
    let helpers = status.init_container_statuses.iter().flatten().filter(|one| exit_code(one) != Some(0));
    // When one container ends, the other follows with status 0. So a failure is preferred as the cause.
    let stopped =
        helpers.chain(own).filter_map(|one| Some((exit_code(one) == Some(0), failure_of(one)?))).min();

    if stopped.is_some() || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        Phase::Terminated(
            from_outside.or(stopped.map(|(_, cause)| cause)).unwrap_or("its pod stopped".into()),
        )
    } else if is_terminating {
        Phase::Terminating(from_outside.unwrap_or_default())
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

fn failure_of(container: &ContainerStatus) -> Option<String> {
    let state = container.state.as_ref()?;
    if let Some(end) = &state.terminated {
        let reason =
            describe_reason(&end.reason, &end.message).unwrap_or_else(|| format!("status {}", end.exit_code));
        return Some(format!("its pod stopped ({reason})"));
    }
    let wait = state
        .waiting
        .as_ref()
        .filter(|wait| FATAL_WAIT_REASONS.contains(&wait.reason.as_deref().unwrap_or_default()))?;
    Some(format!("its pod cannot start ({})", describe_reason(&wait.reason, &wait.message)?))
}

/// Joins a reason and a message into text that is safe to show.
pub fn describe_reason(reason: &Option<String>, message: &Option<String>) -> Option<String> {
    let parts = Vec::from_iter(
        [reason, message].into_iter().flatten().map(|part| part.trim()).filter(|part| !part.is_empty()),
    );
    (!parts.is_empty()).then(|| quoted(&parts.join(": ")))
}

/// Makes text from the cluster safe to show. It may hold what a container wrote.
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
        PodState::of(&serde_json::from_value(pod).unwrap()).phase
    }

    #[test]
    fn the_first_cause_is_told_and_not_what_followed_from_it() {
        let runs = json!({"running": {}});
        let done = json!({"terminated": {"exitCode": 0, "reason": "Completed"}});
        let killed = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        let waits = |reason| json!({"waiting": {"reason": reason, "message": "why\u{1b}[2J"}});
        let evicted =
            json!({"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."});
        let over = |cause: &str| Phase::Terminated(cause.into());

        assert_eq!(phase(false, json!({}), [runs.clone(), runs.clone()]), Phase::Running);
        assert_eq!(phase(false, json!({}), [runs.clone(), waits("ContainerCreating")]), Phase::Starting);
        assert_eq!(phase(true, json!({}), [runs.clone(), runs.clone()]), Phase::Terminating(DELETED.into()));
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
