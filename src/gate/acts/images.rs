//! Work on images and templates.

use std::path::PathBuf;

use super::act::{Act, Concerns};
use crate::api::audit::Arguments;
use crate::api::{Effect, ImageRef, Name, Result, RuntimeChoice};
use crate::policy::Policy;

/// Asking a registry for an image, which tells it the image's name.
pub struct Pull {
    pub image: ImageRef,
    /// A template names it, or it has just passed the gate in a `create`.
    pub is_chosen: bool,
    pub mirror: Option<String>,
}

impl Act for Pull {
    const TOOL: &'static str = "template pull";

    fn arguments(&self) -> Arguments {
        Arguments { image: Some(self.image.to_string()), source: self.mirror.clone(), ..Arguments::default() }
    }

    fn check(&self, policy: &Policy, concerns: &mut Concerns) -> Result<()> {
        if !self.is_chosen {
            concerns.effects.extend(policy.check_image(&self.image)?);
        }
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        None
    }
}

pub struct Build {
    pub name: Name,
    pub context: PathBuf,
    pub dockerfile: PathBuf,
    /// The options for `docker build`, each as `--flag=value`.
    pub options: Vec<String>,
}

impl Act for Build {
    const TOOL: &'static str = "template build";

    fn arguments(&self) -> Arguments {
        Arguments {
            name: Some(self.name.to_string()),
            source: Some(self.dockerfile.display().to_string()),
            ..Arguments::default()
        }
    }
}

pub struct Import {
    pub name: Name,
    pub archive: PathBuf,
}

impl Act for Import {
    const TOOL: &'static str = "template import";

    fn arguments(&self) -> Arguments {
        Arguments {
            name: Some(self.name.to_string()),
            source: Some(self.archive.display().to_string()),
            ..Arguments::default()
        }
    }
}

pub struct Remove {
    pub pin: String,
}

impl Act for Remove {
    const TOOL: &'static str = "template rm";

    fn arguments(&self) -> Arguments {
        Arguments { image: Some(self.pin.clone()), ..Arguments::default() }
    }
}

/// Giving a runtime what it needs besides images.
pub struct InstallKernel {
    pub runtime: RuntimeChoice,
    pub kernel: Option<PathBuf>,
}

impl Act for InstallKernel {
    const TOOL: &'static str = Build::TOOL;

    fn arguments(&self) -> Arguments {
        let source = self.kernel.as_ref().map(|kernel| kernel.display().to_string());
        Arguments { runtime: Some(self.runtime), source, ..Arguments::default() }
    }

    fn check(&self, policy: &Policy, _: &mut Concerns) -> Result<()> {
        policy.check_runtime(self.runtime)
    }
}
