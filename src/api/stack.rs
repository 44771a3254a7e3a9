//! The services that run in or beside a sandbox from its start. Snapshots store these types.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommandLine, Env, Error, GuestPath, ImageRef, Name, Port, ProcessId, Result, SandboxId, Whole};

const MAX_SERVICES: usize = 16;
/// The most services that may have an image, and so a sandbox of their own.
const MAX_IMAGES: usize = 8;
pub const MAX_FORWARDED: usize = 16;

pub type Services = BTreeMap<Name, ServiceSpec>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceSpec {
    /// A shell line. With `image`, it takes the place of the image's own command.
    pub command: Option<CommandLine>,
    /// It is healthy once this port listens.
    pub port: Option<Port>,
    /// A shell line that succeeds once it is healthy.
    pub health: Option<CommandLine>,
    /// It is a job, such as a migration, and is healthy once it has exited with 0.
    pub once: bool,
    /// The services that must be healthy first.
    pub after: Vec<Name>,
    /// How long it may take to become healthy. Default 40.
    pub wait_seconds: Option<Whole<1, 3600>>,
    pub env: Env,
    pub cwd: Option<GuestPath>,
    /// It runs in a sandbox of its own on this image, and is reached by its name. The rest need this too.
    #[schemars(with = "Option<String>")]
    pub image: Option<ImageRef>,
    /// For the image's entry point, in place of its CMD.
    pub arguments: Option<Vec<String>>,
    /// In place of the image's USER.
    pub user: Option<String>,
    /// Pairs of a port on the sandbox's localhost, and the service's port that it leads to.
    pub publish: Vec<[Port; 2]>,
    /// Paths in the sandbox, each with the place in the service that it is copied to at the first start.
    pub files: Vec<[GuestPath; 2]>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    pub services: Services,
    /// The ports that are exposed from the start.
    pub forwarded: Vec<Port>,
}

impl Stack {
    pub fn add(&mut self, other: Self) {
        self.services.extend(other.services);
        self.forwarded.retain(|port| !other.forwarded.contains(port));
        self.forwarded.extend(other.forwarded);
    }

    pub fn images(&self) -> impl Iterator<Item = (&Name, &ServiceSpec, &ImageRef)> {
        self.services.iter().filter_map(|(name, spec)| Some((name, spec, spec.image.as_ref()?)))
    }

    /// Checks that all the services can be started, in some order.
    pub fn check(&self) -> Result<()> {
        if self.services.len() > MAX_SERVICES || self.images().count() > MAX_IMAGES {
            return Err(Error::limit(format!(
                "a sandbox may have {MAX_SERVICES} services, and {MAX_IMAGES} of them an image. Take some out"
            )));
        }
        let mut taken = Vec::new();
        for (name, spec) in &self.services {
            let fault = |cause: String| Error::invalid(format!("the service `{name}` {cause}. Correct that"));
            spec.check(&self.services).map_err(fault)?;
            let own = spec.port.filter(|_| spec.image.is_none());
            for port in spec.publish.iter().map(|&[outer, _]| outer).chain(own) {
                if taken.contains(&port) {
                    return Err(fault(format!("wants port {port}, which is taken already")));
                }
                taken.push(port);
            }
        }
        self.check_order()
    }

    /// Checks that no services wait for each other in a cycle.
    fn check_order(&self) -> Result<()> {
        let mut waiting = Vec::from_iter(&self.services);
        while let Some(free) =
            waiting.iter().position(|(_, spec)| waiting.iter().all(|(other, _)| !spec.after.contains(other)))
        {
            waiting.remove(free);
        }
        if waiting.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(waiting.iter().map(|(name, _)| format!("`{name}`"))).join(", ");
        Err(Error::invalid(format!("these services wait for each other: {names}. Correct their order")))
    }
}

impl ServiceSpec {
    fn check(&self, all: &Services) -> std::result::Result<(), String> {
        let needs_image = self.arguments.is_some()
            || self.user.is_some()
            || !self.publish.is_empty()
            || !self.files.is_empty();
        match self.after.iter().find(|name| !all.contains_key(name)) {
            Some(unknown) => Err(format!("comes after `{unknown}`, and there is no such service")),
            None if self.image.is_some() => Ok(()),
            None if self.command.is_none() => Err("has neither `command` nor `image`".into()),
            None if needs_image => {
                Err("has no `image`, which `arguments`, `user`, `publish` and `files` need".into())
            }
            None => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServiceInfo {
    pub name: Name,
    /// Where it listens, as seen from the sandbox.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// Its own sandbox, if it has an image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<SandboxId>,
    /// `process` reads its log.
    pub process_id: ProcessId,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(text: &str) -> Result<()> {
        Stack { services: toml::from_str(text).unwrap(), ..Stack::default() }.check()
    }

    #[test]
    fn a_service_that_cannot_start_is_named() {
        let cases = [
            ("a = { port = 80 }", "`a` has neither"),
            ("a = { command = 'x', user = 'u' }", "`a` has no `image`"),
            ("a = { command = 'x', after = ['b'] }", "`a` comes after `b`"),
            ("a = { command = 'x', after = ['a'] }", "each other: `a`"),
            (
                "a = { image = 'x', publish = [[1, 2]] }\nb = { image = 'x', publish = [[1, 3]] }",
                "`b` wants port 1",
            ),
            ("a = { command = 'x', port = 80 }\nb = { command = 'y', port = 80 }", "`b` wants port 80"),
        ];
        for (text, expected) in cases {
            assert!(check(text).unwrap_err().message.contains(expected), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_order_is_refused_exactly_if_it_has_a_loop(next in prop::collection::vec(prop::option::of(0..5usize), 5)) {
            let line = |(number, next): (usize, &Option<usize>)| {
                format!("s{number} = {{ command = 'x', after = {:?} }}\n", Vec::from_iter(next.map(|next| format!("s{next}"))))
            };
            let has_loop = (0..5).any(|start| std::iter::successors(Some(start), |&at| next[at]).nth(6).is_some());
            prop_assert_eq!(check(&String::from_iter(next.iter().enumerate().map(line))).is_err(), has_loop);
        }
    }
}
