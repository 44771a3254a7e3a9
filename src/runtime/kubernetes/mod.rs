//! Runs sandboxes as pods. The cluster schedules them, and the wire is an exec through its API server.
//!
//! A pod has no privilege and no token, and is not handed out until its network is known to be closed. The server needs
//! rights in one namespace only, and asks the API server for nothing that its one watch can tell it.

mod api;
mod claims;
mod cluster;
mod clusters;
mod exec;
mod images;
mod inventory;
mod isolation;
mod manifest;
mod pod;
mod route;
mod status;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;

use self::cluster::Cluster;
pub use self::clusters::Clusters;
use self::images::PodImages;
use self::manifest::Manifest;
use self::pod::Pod;
use self::route::Route;
pub use self::route::VARIABLES;
use super::guest::boot_config;
use super::{MachineSpec, Runtime, Started, VolumeClaims, WorkspaceMount, WritableLayer};
use crate::api::{Check, CheckStatus, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::gate::RequestContext;
use crate::image::{Image, ProgressMeter, Template};
use crate::policy::KubernetesPolicy;
use crate::wire::Boot;
use crate::wire::pod::{NetworkIsolation, Setup};

pub struct Kubernetes {
    settings: KubernetesPolicy,
    cluster: Arc<Cluster>,
    images: PodImages,
}

impl Kubernetes {
    pub async fn find(context: &RequestContext, clusters: &Arc<Clusters>) -> Result<Self> {
        context.policy.check_runtime(RuntimeChoice::Kubernetes)?;
        let settings = context.policy.kubernetes.clone();
        let repository = settings.registry.clone().ok_or_else(|| {
            Error::unavailable(format!(
                "the kubernetes runtime is not set up. The user must set kubernetes.registry in {}",
                context.policy.source.display()
            ))
        })?;
        let cluster = clusters.connect(Route::of(context)?).await?;
        Ok(Self {
            settings,
            cluster,
            images: PodImages::new(context.clone(), repository.0, clusters.pushed.clone()),
        })
    }
}

#[async_trait]
impl Runtime for Kubernetes {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Kubernetes
    }

    fn fingerprint(&self) -> String {
        format!("{} {:?}", self.cluster.id, self.settings)
    }

    fn image_store(&self) -> String {
        self.images.name()
    }

    fn shares_folders(&self) -> bool {
        false
    }

    fn claims(&self) -> Option<Arc<dyn VolumeClaims>> {
        Some(self.cluster.clone())
    }

    fn has_one_user(&self) -> bool {
        true
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        Ok(self.images.find(&image.id).await?.is_some())
    }

    async fn install(&self, image: &Arc<Image>, meter: &ProgressMeter) -> Result<()> {
        self.images.push(image.clone(), meter).await
    }

    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started> {
        let (Template::Image(configured), WorkspaceMount::Empty | WorkspaceMount::Sealed) =
            (spec.template, spec.workspace_mount)
        else {
            return Err(Error::internal("a pod needs an image, and has no folder of the host's"));
        };
        let Self { settings, cluster, images } = self;
        let limits = spec.limits;
        let gone = || Error::unavailable(format!("the image has gone from {}. Try again", images.name()));
        let image = images.find(&configured.image.id).await?.ok_or_else(gone)?;
        let claim =
            if let WritableLayer::VolumeClaim(sandbox) = spec.writable_layer { Some(sandbox) } else { None };
        let manifest =
            Manifest { settings, labels: cluster.labels(spec.id), id: spec.id, image, limits, claim };
        cluster.record_route()?;
        if let Some(claim) = manifest.claim() {
            claims::create_if_absent(cluster, &claim).await?;
        }

        let asked_at = Instant::now();
        // The registry may have deleted the image.
        let pod =
            Pod::start(cluster, &manifest).await.inspect_err(|_| images.invalidate(&configured.image.id))?;
        let setup = Setup {
            boot: Boot {
                gvisor: settings.isolation == Isolation::UserKernel,
                ..boot_config(Some(configured), limits)
            },
            env: configured.env.clone().into_iter().collect(),
            is_workspace_sealed: matches!(spec.workspace_mount, WorkspaceMount::Sealed),
        };
        let verified = async {
            let findings = pod.handshake(&setup).await?;
            isolation::check_kernel(settings, &findings, asked_at.elapsed())?;
            isolation::check_network(cluster, &findings.isolation, &pod.labels())
                .await
                .map(|()| findings.isolation)
        };
        let wall = match verified.await {
            Ok(wall) => wall,
            Err(error) => return Err(pod.fail(error).await),
        };
        let limits = EnforcedLimits {
            cpus: Some(limits.cpus),
            memory_mb: Some(limits.memory_mb),
            disk_mb: Some(limits.disk_mb),
            pids: (wall == NetworkIsolation::Namespace).then_some(limits.pids),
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

/// Returns the finding for `doctor`, or `None` if the user has not set the runtime up.
pub async fn probe(context: &RequestContext, clusters: &Arc<Clusters>) -> Option<Check> {
    context.policy.kubernetes.registry.as_ref()?;
    Some(match Kubernetes::find(context, clusters).await {
        Ok(Kubernetes { cluster, .. }) => {
            let kind = if cluster.has_sandboxes { "Sandbox resources" } else { "plain pods" };
            Check::new("kubernetes", CheckStatus::Ok, format!("{}, with {kind}", cluster.api))
        }
        Err(error) => Check::new("kubernetes", CheckStatus::Warning, error.message),
    })
}
