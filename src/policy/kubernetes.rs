//! The `[kubernetes]` section: which cluster sandboxes go to, and how their pods are set up.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{ImageRef, Isolation, RuntimeChoice};

#[derive(Debug, Clone, PartialEq)]
pub struct KubernetesPolicy {
    /// The repository that images are pushed to. Without one the runtime is off, so no caller can put a pod on a
    /// cluster that the user merely has a login for.
    pub registry: Option<Repository>,
    pub pull_secret: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub runtime_class: Option<String>,
    /// The isolation that the runtime class is assumed to give. Each pod's guest verifies the assumption.
    pub isolation: Isolation,
    pub storage_class: Option<String>,
    pub reserve_percent: u64,
    pub time_to_schedule: Duration,
    pub time_to_start: Duration,
    pub lifetime: Duration,
}

impl KubernetesPolicy {
    /// Returns the weakest isolation that a runtime can give, with this cluster.
    pub fn isolation_of(&self, runtime: RuntimeChoice) -> Isolation {
        if runtime == RuntimeChoice::Kubernetes { self.isolation } else { runtime.isolation() }
    }
}

/// Infers a RuntimeClass's isolation from its name, since reading the class takes a permission beyond the namespace.
pub fn isolation_of_class(class: Option<&str>) -> Isolation {
    let has = |word| class.is_some_and(|class| class.contains(word));
    if has("gvisor") || has("runsc") {
        Isolation::UserKernel
    } else if has("kata") {
        Isolation::Vm
    } else {
        Isolation::SharedKernel
    }
}

// The name of an object in a cluster. Such a name is safe in a URL's path.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct ObjectName(pub String);

impl TryFrom<String> for ObjectName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
        let is_label = |label: &str| {
            label.starts_with(is_plain)
                && label.ends_with(is_plain)
                && label.replace('-', "").chars().all(is_plain)
        };
        if name.len() <= 253 && name.split('.').all(is_label) {
            Ok(Self(name))
        } else {
            Err(format!("{name:?} is no name in a cluster: those have a to z, digits, `-` and `.`"))
        }
    }
}

// A host and a path, with no tag.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Repository(pub ImageRef);

impl TryFrom<String> for Repository {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<ImageRef>() {
            Ok(image) if format!("{}/{}", image.registry(), image.repository()) == text => Ok(Self(image)),
            _ => Err(format!(
                "{text:?} is not a host and a path with no tag, such as registry.example.com/fumehood"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;
    use crate::policy::Policy;

    #[test]
    fn the_class_decides_which_minimum_isolation_the_runtime_meets_and_sets() {
        let policy = |text: &str| Policy::parse(Path::new("config.toml"), text.as_bytes()).unwrap();
        let meets = |keys| {
            let text = format!("min_isolation = 'user-kernel'\n[kubernetes]\n{keys}");
            policy(&text).check_runtime(RuntimeChoice::Kubernetes).is_ok()
        };
        assert!(
            ["runtime_class = 'gvisor'", "runtime_class = 'kata-qemu'", "isolation = 'vm'"]
                .into_iter()
                .all(meets)
        );
        assert!(!["", "runtime_class = 'crun'"].into_iter().any(meets));
        assert_eq!(
            policy("runtime = 'kubernetes'\nkubernetes.runtime_class = 'kata'").min_isolation,
            Isolation::Vm
        );
    }

    #[test]
    fn a_repository_names_its_host_and_no_version() {
        let is_taken = |text: &str| Repository::try_from(text.to_owned()).is_ok();
        assert!(["registry.example.com/a/b", "localhost:5000/a"].into_iter().all(is_taken));
        assert!(
            !["fumehood", "team/fumehood", "registry.example.com", "example.com/a:1"]
                .into_iter()
                .any(is_taken)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_stays_one_step_of_a_path(text in "[a1./?%A -]{0,6}") {
            if let Ok(ObjectName(name)) = text.try_into() {
                let url = url::Url::parse(&format!("https://example.com/{name}/pods")).unwrap();
                prop_assert_eq!(Vec::from_iter(url.path_segments().unwrap()), [&name, "pods"]);
            }
        }
    }
}
