//! Whether a new pod has the walls that are to be reported. Its agent's word counts here, since nothing else has run.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use kube::core::{Selector, SelectorExt};

use super::cluster::Cluster;
use super::status::quoted;
use crate::api::{Error, Isolation, Result};
use crate::policy::KubernetesPolicy;
use crate::wire::pod::{Findings, Wall};

const SLACK: Duration = Duration::from_secs(60);

/// The agent knows gVisor when it sees it. A virtual machine's kernel at least has to be as new as its pod.
pub fn of_kernel(settings: &KubernetesPolicy, findings: &Findings, pods_age: Duration) -> Result<()> {
    if settings.isolation != Isolation::Vm || findings.kernel_age_seconds <= (pods_age + SLACK).as_secs() {
        return Ok(());
    }
    Err(Error::unavailable(format!(
        "the pod is no virtual machine: its kernel has been up for {} s. The user must check kubernetes.runtime_class",
        findings.kernel_age_seconds
    )))
}

pub async fn of_wall(cluster: &Cluster, wall: &Wall, labels: &BTreeMap<String, String>) -> Result<()> {
    let gap = match wall {
        Wall::Namespace | Wall::NoInterface => return Ok(()),
        Wall::Missing(what) => format!("it reached {}", quoted(what)),
        // That shows a network plugin at work. What it lets through elsewhere, only the policies tell.
        Wall::Silence => {
            let (api, all) = (&cluster.api, Default::default());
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

/// Policies only ever add to each other, so one that allows anything undoes any other.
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
