//! Requests to a sandbox's Docker Engine API. A container's commands pass the gate as any `exec` does.

use super::act::{Act, Concerns};
use crate::api::audit::Arguments;
use crate::api::{self, Error, ImageRef, Result};
use crate::policy::{DOCKER, Policy};

pub struct DockerRequest {
    pub method: String,
    pub path: String,
    pub image: Option<ImageRef>,
    /// The image has passed the gate in this sandbox already.
    pub is_image_known: bool,
    /// What has been found wrong with the request.
    pub objection: Option<Error>,
}

impl Act for DockerRequest {
    const TOOL: &'static str = DOCKER;

    fn arguments(&self) -> Arguments {
        Arguments {
            method: Some(api::abridged(&self.method, 40).into()),
            url_path: Some(api::abridged(&self.path, 500).into()),
            image: self.image.as_ref().map(ToString::to_string),
            ..Arguments::default()
        }
    }

    fn check(&self, policy: &Policy, concerns: &mut Concerns) -> Result<()> {
        self.objection.clone().map_or(Ok(()), Err)?;
        let asks = self.image.as_ref().map(|image| policy.check_image(image)).transpose()?.flatten();
        concerns.effects.extend(asks.filter(|_| !self.is_image_known));
        Ok(())
    }
}
