//! Checks that a new pod has the isolation that is to be reported. The guest's findings are trusted here, since nothing
//! else has run in the pod yet.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use kube::core::{Selector, SelectorExt};

use super::cluster::Cluster;
use super::status::quoted;
use crate::api::{Error, Isolation, Result};
use crate::policy::KubernetesPolicy;
use crate::wire::pod::{IsolationReport, NetworkIsolation};

const KERNEL_AGE_TOLERANCE: Duration = Duration::from_secs(60);

/// Checks a claim of VM isolation: a virtual machine's kernel cannot be older than its pod. The guest detects gVisor by
/// itself.
pub fn check_kernel(
    settings: &KubernetesPolicy,
    findings: &IsolationReport,
    pods_age: Duration,
) -> Result<()> {
    if settings.isolation != Isolation::Vm
        || findings.kernel_age_seconds <= (pods_age + KERNEL_AGE_TOLERANCE).as_secs()
    {
        return Ok(());
    }
    Err(Error::unavailable(format!(
        "the pod is no virtual machine: its kernel has been up for {} s. The user must check kubernetes.runtime_class",
        findings.kernel_age_seconds
    )))
}

/// Checks that the pod's network is closed.
pub async fn check_network(
    cluster: &Cluster,
    wall: &NetworkIsolation,
    labels: &BTreeMap<String, String>,
) -> Result<()> {
    let gap = match wall {
        NetworkIsolation::Namespace | NetworkIsolation::NoInterface => return Ok(()),
        NetworkIsolation::Missing(what) => format!("it reached {}", quoted(what)),
        // Silence shows that a network plugin is at work. Only the policies tell what it lets through elsewhere.
        NetworkIsolation::Unreachable => {
            let api = &cluster.api;
            let all = Default::default();
            let policies = api.call("list network policies", api.of::<NetworkPolicy>().list(&all)).await?;
            let Some(gap) = gap_in(&policies.items, labels) else { return Ok(()) };
            gap
        }
    };
    Err(Error::unavailable(format!(
        "the pod's network is not closed: {gap}. The user must set a kubernetes.runtime_class such as gVisor's, or else \
         have the deny-all NetworkPolicy of the manifests, and a network plugin that enforces it"
    )))
}

/// Returns how the policies leave the pod's network open, if they do. Policies only ever add to each other, so a policy
/// that allows anything undoes the others.
fn gap_in(policies: &[NetworkPolicy], labels: &BTreeMap<String, String>) -> Option<String> {
    let mut denied = Vec::new();
    for policy in policies {
        let NetworkPolicySpec { pod_selector, policy_types, ingress, egress } =
            policy.spec.clone().unwrap_or_default();
        let selects =
            Selector::try_from(pod_selector.unwrap_or_default()).map(|selector| selector.matches(labels));
        let allows =
            ingress.is_some_and(|rules| !rules.is_empty()) || egress.is_some_and(|rules| !rules.is_empty());
        match selects {
            Ok(false) => {}
            _ if allows => {
                let name = policy.metadata.name.as_deref().unwrap_or_default();
                return Some(format!("the NetworkPolicy {} lets traffic through", quoted(name)));
            }
            Ok(true) => denied.extend(policy_types.unwrap_or_default()),
            Err(_) => {}
        }
    }
    let open = ["Egress", "Ingress"].into_iter().find(|way| !denied.iter().any(|kind| kind == way))?;
    Some(format!("no NetworkPolicy denies its {}", open.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_is_closed_if_both_ways_are_denied_and_nothing_is_allowed(
            drawn in prop::collection::vec((0..6usize, any::<[bool; 2]>(), 0..8u8), 0..4),
        ) {
            let expression = |operator| json!({"matchExpressions": [{"key": "app", "operator": operator}]});
            let selectors = [
                (json!({}), true),
                (json!({"matchLabels": {"app": "ours"}}), true),
                (expression("Exists"), true),
                (json!(null), true),
                (json!({"matchLabels": {"app": "theirs"}}), false),
                (expression("DoesNotExist"), false),
            ];
            let policies = Vec::from_iter(drawn.iter().map(|&(selector, ways, rule)| {
                let kinds = Vec::from_iter(["Ingress", "Egress"].into_iter().zip(ways).filter(|way| way.1).map(|way| way.0));
                let [ingress, egress] = [0, 1].map(|own| vec![json!({}); usize::from(rule == own)]);
                let spec = json!({"podSelector": selectors[selector].0, "policyTypes": kinds, "ingress": ingress, "egress": egress});
                serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
            }));
            let ours = || drawn.iter().filter(|policy| selectors[policy.0].1);
            let is_closed = (0..2).all(|way| ours().any(|policy| policy.1[way])) && ours().all(|policy| policy.2 > 1);
            prop_assert_eq!(gap_in(&policies, &[("app".into(), "ours".into())].into()).is_none(), is_closed);
        }
    }
}
