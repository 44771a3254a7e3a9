//! The `[team]` section. A user of a shared server gets only those of the operator's secrets for which the config names
//! that user.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::secret_text::{is_secret_value, service_holds_secret};
use crate::api::{Env, Host, Project, Scope, Services, Setting, Standing};

const EVERY_AGENT: &str = "role:agent";

/// A token's user such as `ada`, `oidc:VALUE`, or `role:agent` for every user.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct User(String);

impl User {
    /// Returns the project's remote user, or `None` if the project is the operator's.
    pub(super) fn of_project(project: &Project) -> Option<Self> {
        let is_operator = !project.is_remote() || project.folder == Project::of_server().folder;
        (!is_operator).then(|| Self(project.folder.to_string_lossy().into()))
    }
}

impl TryFrom<String> for User {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once(':').unwrap_or(("user", &text)) {
            _ if text == EVERY_AGENT => Ok(Self(text)),
            (realm @ ("user" | "oidc"), name) if !name.is_empty() && !name.contains('*') => {
                Ok(Self(Project::of_user(realm, name).folder.to_string_lossy().into()))
            }
            _ => Err(format!(
                "{text:?} names no user. Give a token's user such as `ada`, `oidc:VALUE`, or `{EVERY_AGENT}` for every user"
            )),
        }
    }
}

/// A registry's host, with its port if that is not the usual one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct RegistryHost(String, Option<u16>);

impl TryFrom<String> for RegistryHost {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (host, port) = Host::with_port(&text)?;
        Ok(Self(host.to_string(), port.filter(|port| !crate::api::WEB_PORTS.contains(port))))
    }
}

#[derive(Debug, Default)]
pub struct TeamPolicy {
    pub(super) logins: BTreeMap<RegistryHost, Vec<User>>,
    pub(super) env: BTreeMap<String, Vec<User>>,
    pub(super) services: BTreeMap<String, Vec<User>>,
    /// The services that this user does not get, since they hold a secret.
    pub withheld_services: Vec<String>,
    /// The variables of the config that this user does not get.
    pub(super) withheld_env: Env,
    /// The user whom the policy is for. It is `None` for the operator, who gets everything.
    pub(super) user: Option<User>,
}

impl TeamPolicy {
    pub(super) fn is_user_among(&self, named: &[User]) -> bool {
        self.user
            .as_ref()
            .is_none_or(|user| named.iter().any(|entry| entry == user || entry.0 == EVERY_AGENT))
    }

    fn is_named_for_variable(&self, name: &str) -> bool {
        self.is_user_among(self.env.get(name).map_or(&[], Vec::as_slice))
    }

    /// Returns the variables of one of the operator's templates, without the secrets that this user may not have.
    pub fn shared_env(&self, env: &Env) -> Env {
        env.filter_map(|name, value| {
            (self.is_named_for_variable(name) || !is_secret_value(name, value)).then(|| value.into())
        })
    }

    /// Moves the config's variables that this user may not have from `env` to `withheld_env`.
    pub(super) fn withhold_env(&mut self, env: &mut Env, settings: &[Setting]) {
        // Every account on the machine gets the administrator's variables.
        let is_managed = |name: &str| {
            settings.iter().any(|setting| {
                (setting.key.as_str(), setting.scope, setting.standing)
                    == ("env", Scope::Managed, Standing::Effective)
                    && setting.value.as_str() == Some(name)
            })
        };
        let is_kept = |name: &str| self.is_named_for_variable(name) || is_managed(name);
        let kept = env.filter_map(|name, value| is_kept(name).then(|| value.into()));
        let withheld = env.filter_map(|name, value| (!is_kept(name)).then(|| value.into()));
        *env = kept;
        self.withheld_env = withheld;
    }

    /// Takes out each of the operator's services that holds a secret which this user may not have, and returns their
    /// names. A user can read all that a service in their sandbox is given.
    pub fn withhold_services(&self, services: &mut Services) -> Vec<String> {
        let withheld = services.extract_if(.., |name, spec| {
            !self.is_user_among(self.services.get(&**name).map_or(&[], Vec::as_slice))
                && service_holds_secret(spec, &self.withheld_env)
        });
        let withheld = Vec::from_iter(withheld.map(|(name, _)| name));
        for spec in services.values_mut() {
            spec.after.retain(|name| !withheld.contains(name));
        }
        withheld.iter().map(ToString::to_string).collect()
    }

    /// Returns whether the operator's login for a registry of packages or images may be used. `registry` may have a
    /// port.
    pub fn may_use_login(&self, registry: &str) -> bool {
        let named = RegistryHost::try_from(registry.to_owned()).ok().and_then(|host| self.logins.get(&host));
        self.is_user_among(named.map_or(&[], Vec::as_slice))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;

    const CONFIG: &str = "
        env = { OPEN = '1', CLOSED = '2' }
        team.env = { OPEN = ['role:agent'] }
        team.logins = { 'Registry.test' = ['oidc:a b'], 'registry.test:5000' = ['ada'] }
        credentials = [
            { host = 'a.test', from_env = 'NOBODYS' },
            { host = 'a.test', from_env = 'ADAS', users = ['ada'] },
            { host = 'a.test', from_env = 'ANYONES', users = ['role:agent'] },
        ]";

    fn given(project: &Project) -> String {
        let policy = Policy::parse("c".as_ref(), CONFIG.as_bytes()).unwrap().for_project(project);
        let logins = ["registry.test:443", "registry.test:5000"].into_iter();
        let logins = logins.filter(|registry| policy.team.may_use_login(registry)).map(String::from);
        let names = policy.credentials.iter().map(|credential| credential.name());
        Vec::from_iter(names.chain(policy.env.iter().map(|(name, _)| name)).chain(logins)).join(" ")
    }

    #[test]
    fn a_user_gets_only_what_names_them() {
        let all = "NOBODYS ADAS ANYONES CLOSED OPEN registry.test:443 registry.test:5000";
        assert_eq!(given(&Project { folder: "/app".into(), other_roots: Vec::new() }), all);
        assert_eq!(given(&Project::of_server()), all);
        assert_eq!(given(&Project::of_user("user", "ada")), "ADAS ANYONES OPEN registry.test:5000");
        assert_eq!(given(&Project::of_user("oidc", "a b")), "ANYONES OPEN registry.test:443");
        for (realm, name) in [("oidc", "ada"), ("user", "Ada"), ("user", "token"), ("oidc", "user:ada")] {
            assert_eq!(given(&Project::of_user(realm, name)), "ANYONES OPEN");
        }
    }

    #[test]
    fn a_service_with_a_secret_is_for_the_users_named_for_it() {
        let config = "
            team.services.db = ['ada']
            services.db = { command = 'db', env = { DB_PASSWORD = 'hunter' } }
            services.cache = { command = 'redis-server --requirepass hunter' }
            services.web = { command = 'web', env = { AWS_REGION = 'us-east-1' }, after = ['db'] }";
        let services = |user| {
            let policy = Policy::parse("c".as_ref(), config.as_bytes()).unwrap();
            let services = policy.for_project(&Project::of_user("user", user)).services;
            Vec::from_iter(services.iter().map(|(name, spec)| format!("{name} after {}", spec.after.len())))
        };
        assert_eq!(services("ada"), ["db after 0", "web after 1"]);
        assert_eq!(services("bob"), ["web after 0"]);
    }

    #[test]
    fn what_names_no_user_is_an_error() {
        for name in ["", "*", "role:approver", "group:leads", "oidc:"] {
            assert!(User::try_from(name.to_owned()).unwrap_err().contains("names no user"));
        }
    }
}
