//! Sandboxes as pods. The cluster schedules them, and the wire is an exec through its API server.
//!
//! A pod has no privilege and no token, and is not handed out until its network is known to be closed. The server
//! needs rights in one namespace only, and asks the API server for nothing that its one watch can tell it.

mod api;
mod claims;
mod cluster;
mod exec;
mod fleet;
mod home;
mod images;
mod manifest;
mod pod;
mod proof;
mod route;
mod status;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use self::cluster::Cluster;
pub use self::fleet::Fleet;
use self::images::Shelf;
use self::manifest::Manifest;
use self::pod::Pod;
use self::route::Route;
pub use self::route::VARIABLES;
use super::{Claims, Footing, Runtime, Seat, Spec, Started};
use crate::api::{Check, CheckStatus, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::gate::Asker;
use crate::image::{Image, Meter, Template};
use crate::policy::KubernetesPolicy;
use crate::wire::pod::{Setup, Wall};

pub struct Kubernetes {
    settings: KubernetesPolicy,
    cluster: Arc<Cluster>,
    shelf: Shelf,
}

impl Kubernetes {
    pub async fn find(asker: &Asker, fleet: &Arc<Fleet>) -> Result<Self> {
        asker.policy.check_runtime(RuntimeChoice::Kubernetes)?;
        let settings = asker.policy.kubernetes.clone();
        let repository = settings.registry.clone().ok_or_else(|| {
            Error::unavailable(format!(
                "the kubernetes runtime is not set up. The user must set kubernetes.registry in {}",
                asker.policy.source.display()
            ))
        })?;
        let cluster = fleet.reach(Route::of(asker)?).await?;
        Ok(Self { settings, cluster, shelf: Shelf::new(asker.clone(), repository.0, fleet.pushed.clone()) })
    }
}

#[async_trait]
impl Runtime for Kubernetes {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Kubernetes
    }

    fn likeness(&self) -> String {
        format!("{} {:?}", self.cluster.id, self.settings)
    }

    fn shelf(&self) -> String {
        self.shelf.name()
    }

    fn shares_folders(&self) -> bool {
        false
    }

    fn claims(&self) -> Option<Arc<dyn Claims>> {
        Some(self.cluster.clone())
    }

    fn has_one_user(&self) -> bool {
        true
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(self.shelf.find(&image.id).await?.is_some())
    }

    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()> {
        self.shelf.push(image.clone(), meter).await
    }

    async fn start(&self, spec: &Spec<'_>) -> Result<Started> {
        let (Template::Image(fitted), Seat::Empty | Seat::Sealed) = (spec.template, spec.seat) else {
            return Err(Error::internal("a pod needs an image, and has no folder of the host's"));
        };
        let (Self { settings, cluster, shelf }, limits) = (self, spec.limits);
        let gone = || Error::unavailable(format!("the image has gone from {}. Try again", shelf.name()));
        let image = shelf.find(&fitted.image.id).await?.ok_or_else(gone)?;
        let claim = if let Footing::Claimed(sandbox) = spec.footing { Some(sandbox) } else { None };
        let manifest =
            Manifest { settings, labels: cluster.labels(spec.id), id: spec.id, image, limits, claim };
        cluster.enlist()?;
        if let Some(claim) = manifest.claim() {
            cluster.make_claim(&claim).await?;
        }

        let asked_at = Instant::now();
        // The registry may have let the image go.
        let pod = Pod::start(cluster, &manifest).await.inspect_err(|_| shelf.doubt(&fitted.image.id))?;
        let setup = Setup {
            boot: super::boot_of(Some(fitted), limits, settings.isolation == Isolation::UserKernel),
            env: fitted.env.clone().into_iter().collect(),
            is_workspace_sealed: matches!(spec.seat, Seat::Sealed),
        };
        let proven = async {
            let findings = pod.greet(&setup).await?;
            proof::of_kernel(settings, &findings, asked_at.elapsed())?;
            proof::of_wall(cluster, &findings.wall, &pod.labels()).await.map(|()| findings.wall)
        };
        let wall = match proven.await {
            Ok(wall) => wall,
            Err(error) => return Err(pod.fail(error).await),
        };
        let limits = EnforcedLimits {
            cpus: Some(limits.cpus),
            memory_mb: Some(limits.memory_mb),
            disk_mb: Some(limits.disk_mb),
            pids: (wall == Wall::Namespace).then_some(limits.pids),
            ttl_seconds: limits.ttl_seconds,
        };
        let warnings = limits.warnings(
            "a plain pod has only its kubelet's podPidsLimit. A kubernetes.runtime_class such as gVisor's enforces it",
        );
        Ok(Started {
            machine: Box::new(pod),
            isolation: settings.isolation,
            limits,
            reserves_ports: true,
            warnings,
        })
    }
}

/// Nothing, unless the user has set the runtime up.
pub async fn probe(asker: &Asker, fleet: &Arc<Fleet>) -> Option<Check> {
    asker.policy.kubernetes.registry.as_ref()?;
    Some(match Kubernetes::find(asker, fleet).await {
        Ok(Kubernetes { cluster, .. }) => {
            let kind = if cluster.has_sandboxes { "Sandbox resources" } else { "plain pods" };
            Check::new("kubernetes", CheckStatus::Ok, format!("{}, with {kind}", cluster.api))
        }
        Err(error) => Check::new("kubernetes", CheckStatus::Warning, error.message),
    })
}
