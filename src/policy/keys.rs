//! The keys of a config file. The doc comments here are what an editor shows, through the file's schema.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::images::{ImagePattern, Mirror};
use super::kubernetes::{ObjectName, Repository};
use super::network::{CredentialSpec, Pinned};
use super::path_values::{HostFile, Pattern};
use super::rules::RuleSpec;
use super::team::{RegistryHost, User};
use super::webhooks::Webhook;
use super::workspace::ApplyPolicy;
use crate::api::{
    Allowance, CommandLine, Cpus, DiskMb, Env, Grant, GuestPath, HostPattern, Isolation, MemoryMb, Name,
    Pids, RuntimeChoice, Seconds, Secret, Services, TOOLS, Volumes, Whole,
};

/// Defines the tables of a config file. Every key is optional, and an unknown key is an error.
macro_rules! tables {
    ($($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $key:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$about])* pub $key: $type,)*
        }
    )*};
}

tables! {
    /// Fumehood's config: the user's file, a project's .fumehood.toml, or the managed file.
    Keys {
        /// The format's version.
        version: Option<Whole<1, 1>>,
        /// `explore` only reads. `untrusted` has stronger isolation and no credentials.
        profile: Option<Profile>,
        /// What isolates a sandbox. Naming one also rules out weaker ones.
        runtime: Option<RuntimeChoice>,
        /// The weakest isolation that a sandbox may have.
        min_isolation: Option<Isolation>,
        /// The default template or image.
        template: Option<String>,
        /// Commands that prepare each new sandbox. Their result is cached.
        setup: Option<Vec<CommandLine>>,
        /// The only files that `setup` sees, as gitignore patterns.
        setup_inputs: Option<Vec<Pattern>>,
        /// Variables for every command, beneath those of `create` and `exec`. A sandbox can read them: no secrets.
        env: Option<Env>,
        /// What runs in or beside each sandbox from its start.
        services: Option<Services>,
        /// A compose file in the project, whose services start too.
        compose: Option<GuestPath>,
        /// Caches that a project's sandboxes pass on, each with its folder, such as npm = "~/.npm".
        volumes: Option<Volumes>,
        storage: Storage,
        quota: Quota,
        team: Team,
        pool: Pool,
        kubernetes: Kubernetes,
        images: Images,
        limits: Limits,
        workspace: Workspace,
        host: Host,
        network: Network,
        approvals: Approvals,
        audit: Audit,
        /// Secrets that the proxy adds to requests. A sandbox never holds them.
        #[schemars(with = "Option<Vec<CredentialSpec>>")]
        credentials: Option<Vec<Spanned<CredentialSpec>>>,
        /// The strictest rule that matches decides.
        #[schemars(with = "Option<Vec<RuleSpec>>")]
        rules: Option<Vec<Spanned<RuleSpec>>>,
        /// What no longer asks. Answering `always` adds one.
        #[serde(deserialize_with = "deserialize_grants")]
        grants: Option<Vec<Grant>>,
        /// Where signed records of life-cycle and approval events are posted.
        webhooks: Option<Vec<Webhook>>,
    }
    Images {
        /// Images that a caller may name, such as registry.example.com/team/*. Any other asks.
        allow: Option<Vec<ImagePattern>>,
        /// Serves the images whose names have no host.
        mirror: Option<Mirror>,
    }
    /// Each sandbox's default, and the most that a caller may ask for.
    Limits {
        cpus: Option<Cpus>,
        memory_mb: Option<MemoryMb>,
        disk_mb: Option<DiskMb>,
        /// Processes and threads.
        pids: Option<Pids>,
        /// Idle time.
        ttl_seconds: Option<Seconds>,
    }
    Workspace {
        /// Folders that may be copied, besides the client's project. Any other asks.
        roots: Option<Vec<HostFile>>,
        /// Left out, besides ignored files and secrets. Gitignore patterns.
        exclude: Option<Vec<Pattern>>,
        /// Copied although ignored. Gitignore patterns.
        include: Option<Vec<Pattern>>,
        /// Which changes need approval before they reach your folder. `never` refuses them all.
        apply: Option<ApplyPolicy>,
        /// How long an ended sandbox's unapplied work is kept, and an apply can be undone.
        keep_days: Option<Whole<1, 3650>>,
    }
    Storage {
        /// The most that snapshots, volumes and persistent sandboxes may take up together.
        max_mb: Option<DiskMb>,
        /// How long a snapshot is kept. With 0, until it is destroyed.
        snapshot_days: Option<Whole<0, 3650>>,
        /// How long a volume is kept after its last use. With 0, for ever.
        volume_days: Option<Whole<0, 3650>>,
        /// The volumes that all projects share. Any of them can then change what the others install.
        shared_volumes: Option<Vec<Name>>,
    }
    /// What each user of a shared server may have at once.
    Quota {
        /// With those that run services or a set-up, and persistent ones that have stopped.
        sandboxes: Option<Whole<1, 4096>>,
        snapshots: Option<Whole<0, 100_000>>,
        /// The files of snapshots, volumes and persistent sandboxes, before sharing and compression.
        storage_mb: Option<DiskMb>,
    }
    /// Which users of a shared server get what of yours. By default they get none of it.
    Team {
        /// Your logins for registries of packages and images, by host, such as "registry.example.com" = ["ada"].
        #[schemars(with = "Option<BTreeMap<String, Vec<User>>>")]
        logins: Option<BTreeMap<RegistryHost, Vec<User>>>,
        /// Your variables in `env`, by name, such as TZ = ["role:agent"].
        env: Option<BTreeMap<String, Vec<User>>>,
        /// Your services that hold a secret, by name, such as db = ["ada"]. Those users can read the secret.
        services: Option<BTreeMap<String, Vec<User>>>,
    }
    /// Machines that are started ahead, for the next `create` that is like the last.
    Pool {
        /// For each kind of sandbox. With 0, none is kept.
        size: Option<Whole<0, 16>>,
        /// How long one waits before it is given up.
        idle_seconds: Option<Seconds>,
    }
    /// The cluster of the kubernetes runtime.
    Kubernetes {
        /// A repository that this machine can push to and the nodes can pull from, such as registry.example.com/fumehood.
        registry: Option<Repository>,
        /// The Secret with which nodes pull from it.
        pull_secret: Option<ObjectName>,
        /// In place of KUBECONFIG, ~/.kube/config and a pod's service account.
        kubeconfig: Option<HostFile>,
        /// In place of the kubeconfig's current one.
        context: Option<String>,
        /// In place of the context's.
        namespace: Option<ObjectName>,
        /// The pods' RuntimeClass.
        runtime_class: Option<ObjectName>,
        /// What that class gives, if its name has neither gvisor, runsc nor kata in it.
        isolation: Option<Isolation>,
        /// For persistent sandboxes' claims, in place of the cluster's default.
        storage_class: Option<ObjectName>,
        /// The share of its limits that a pod reserves on its node.
        reserve_percent: Option<Whole<1, 100>>,
        /// How long a pod may wait for a node. Raise it where an autoscaler adds them.
        schedule_seconds: Option<Seconds>,
        /// How long it may then take to pull its image and start.
        start_seconds: Option<Seconds>,
        /// How long a pod lasts at most.
        max_seconds: Option<Seconds>,
    }
    Host {
        /// More folders for the host template, read-only.
        show: Option<Vec<HostFile>>,
    }
    /// Nothing is allowed by default.
    Network {
        /// Hosts such as example.com, *.example.org:8443 or db.example.com:5432, and presets such as @npm.
        allow: Option<Vec<Allowance>>,
        /// Allowed only while `setup` runs.
        setup_allow: Option<Vec<Allowance>>,
        /// Beats every allow and every approval.
        deny: Option<Vec<HostPattern>>,
        /// Hosts whose TLS is tunnelled, for pinned or client certificates.
        uninspected: Option<Vec<HostPattern>>,
        /// Pins names to addresses, which may then be private.
        #[schemars(with = "Option<BTreeMap<String, String>>")]
        resolve: Option<BTreeMap<Pinned, IpAddr>>,
        /// Files of certificate authorities, besides the system's.
        extra_ca: Option<Vec<HostFile>>,
        /// An upstream proxy's URL, in place of HTTPS_PROXY and HTTP_PROXY.
        proxy: Option<Secret>,
        /// Only downloads and git's fetches pass.
        read_only: Option<bool>,
        /// If false, the proxy adds no credential and no registry's login.
        use_credentials: Option<bool>,
        /// Open at once, in one sandbox.
        max_connections: Option<Whole<1, 200>>,
        /// In a sandbox's whole life.
        max_sent_mb: Option<Whole<1, { 1 << 30 }>>,
    }
    Approvals {
        /// How long a call or a program waits for an answer, before it is told to try again.
        wait_seconds: Option<Whole<0, 3600>>,
        /// A request that nobody answers in this time is denied, and an unused approval lapses.
        expire_seconds: Option<Seconds>,
        /// Whether a request raises a desktop notification.
        notify: Option<bool>,
    }
    Audit {
        /// How long what `replay` needs is kept. With 0 it is not recorded.
        replay_days: Option<Whole<0, 3650>>,
    }
}

/// Deserializes the grants, and rejects any grant that could never match.
fn deserialize_grants<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<Grant>>, D::Error> {
    let check = |grant| match grant {
        Grant::Request { method, url } => Ok(Grant::Request { method: method.to_ascii_uppercase(), url }),
        Grant::Push { name, .. } if !name.starts_with("refs/") => {
            Err(format!("{name:?} is not a whole ref, such as refs/heads/main"))
        }
        Grant::Call { tool, .. } if TOOLS.iter().all(|operation| operation.name != tool) => {
            Err(format!("a grant names the unknown tool `{tool}`"))
        }
        grant => Ok(grant),
    };
    let checked: Result<_, _> = Vec::deserialize(deserializer)?.into_iter().map(check).collect();
    checked.map(Some).map_err(serde::de::Error::custom)
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Profile {
    Work,
    Explore,
    Untrusted,
}
