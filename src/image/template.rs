//! A template that is ready to start machines on: a view of the host, or an image with its settings.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::catalogue::Recipe;
use super::default_env::{DEFAULT_PATH, noninteractive_env};
use super::host;
use super::library::Image;
use crate::api::Digest;

/// What a sandbox's file system holds before anything is written.
#[derive(Clone)]
pub enum Template {
    Host(host::View),
    Image(ConfiguredImage),
}

/// Identifies a template's content. Two machines begin alike if their templates have equal fingerprints.
#[derive(PartialEq)]
pub enum TemplateFingerprint {
    /// The view, with each path's inode and change time, since a mount goes on showing a file that has been replaced.
    Host(host::View, Vec<Option<(u64, i64, i64)>>),
    Image {
        id: Digest,
        user: String,
        env: BTreeMap<String, String>,
        is_privileged: bool,
    },
}

impl Template {
    pub fn fingerprint(&self) -> TemplateFingerprint {
        let mark = |path: &PathBuf| {
            path.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
        };
        match self {
            Self::Host(view) => {
                let mounted = view.parts.iter().filter(|(_, part)| **part != host::Part::Writable);
                TemplateFingerprint::Host(view.clone(), mounted.map(|(path, _)| mark(path)).collect())
            }
            Self::Image(ConfiguredImage { image, user, env, is_privileged }) => TemplateFingerprint::Image {
                id: image.id.clone(),
                user: user.clone(),
                env: env.clone(),
                is_privileged: *is_privileged,
            },
        }
    }
}

/// An image, with a template's settings over its own.
#[derive(Clone)]
pub struct ConfiguredImage {
    pub image: Arc<Image>,
    pub user: String,
    pub env: BTreeMap<String, String>,
    /// Only the Firecracker runtime grants this.
    pub is_privileged: bool,
}

impl ConfiguredImage {
    pub fn new(image: Arc<Image>, recipe: &Recipe) -> Self {
        let mut env = noninteractive_env();
        env.insert("PATH".into(), DEFAULT_PATH.into());
        env.extend(image.env.iter().cloned().chain(recipe.env.iter()));
        let is_privileged = recipe.is_privileged;
        let user = if is_privileged { "0" } else { recipe.user.as_ref().unwrap_or(&image.user) }.into();
        Self { user, env, image, is_privileged }
    }
}
