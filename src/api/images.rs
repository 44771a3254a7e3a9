//! Images and templates, and the work on them that only the user's command line may ask for.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Digest, Name, Reference, RuntimeChoice, abridged};

/// A full OCI image reference, which has a registry, and a tag or a digest.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ImageRef(oci_client::Reference);

impl FromStr for ImageRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The grammar's `\w` would let letters of any script into a tag.
        let parsed = text.parse::<oci_client::Reference>().ok().filter(|_| text.is_ascii());
        let reference = parsed.ok_or_else(|| {
            format!(
                "{:?} is not an image's name, such as registry.example.com/team/app:1.2",
                abridged(text, 200)
            )
        })?;
        reference.digest().map(str::parse::<Digest>).transpose()?;
        Ok(Self(reference))
    }
}

impl TryFrom<String> for ImageRef {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl std::ops::Deref for ImageRef {
    type Target = oci_client::Reference;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Serialize for ImageRef {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl ImageRef {
    /// Returns whether the image is on the registry that is assumed for a name without a host.
    pub fn is_on_default_registry(&self) -> bool {
        "any".parse::<Self>().is_ok_and(|short| short.registry() == self.registry())
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TemplateInfo {
    pub name: String,
    pub description: String,
    /// The image that it is pulled from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// What it is pinned to. Absent until its image is on this machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// Bytes in its layers, as they are stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
}

/// Each is answered by the templates that it concerns. Paths are absolute.
#[derive(Debug, Serialize, Deserialize)]
pub enum TemplateTask {
    List,
    /// Asks the registry again, and pins what it has now.
    Pull(Reference),
    Build {
        name: Name,
        context: Option<PathBuf>,
        dockerfile: Option<PathBuf>,
    },
    /// Does all that a runtime needs done once, and runs a command on it. With no name, for the default template.
    Prepare {
        template: Option<Reference>,
        runtime: RuntimeChoice,
        kernel: Option<PathBuf>,
    },
    Import {
        name: Name,
        archive: PathBuf,
    },
    Remove(Reference),
}
