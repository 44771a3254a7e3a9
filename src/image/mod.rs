//! Templates: what a sandbox has in it before anything is written.
//!
//! Every image, wherever it comes from, is checked once and kept in one [`Library`], from which each
//! runtime takes it. An image is untrusted input: nothing here runs any of it, or writes a path that it names.

pub mod archive;
mod catalogue;
pub mod depot;
pub mod derive;
pub mod host;
mod intake;
pub mod layer;
mod library;
mod login;
mod meter;
pub mod registry;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::catalogue::{Catalogue, Recipe, Source};
pub use self::intake::ARCHITECTURE;
pub use self::library::{Image, Library, Scratch, Startup};
pub use self::login::docker_folder;
pub use self::meter::Meter;
use crate::api::Digest;

/// The default template of a sandbox that cannot have `host`.
pub const BASE: &str = "base";

/// What every sandbox starts with, so that nothing waits for a terminal.
const QUIET_ENV: [(&str, &str); 8] = [
    ("LANG", "C.UTF-8"),
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    // A sandbox is as disposable as a virtual environment.
    ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
];
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

fn quiet_env() -> BTreeMap<String, String> {
    QUIET_ENV.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// The variables of a client's environment that templates depend on.
pub fn variables() -> impl Iterator<Item = &'static str> {
    host::variables().chain(login::VARIABLES).chain(registry::VARIABLES).chain([library::VARIABLE])
}

#[derive(Clone)]
pub enum Template {
    Host(host::View),
    Image(Fitted),
}

/// Two machines that start on templates with the same one begin alike.
#[derive(PartialEq)]
pub enum Likeness {
    /// With each path's inode and change time, since a mount goes on showing what has been replaced.
    Host(host::View, Vec<Option<(u64, i64, i64)>>),
    Image {
        id: Digest,
        user: String,
        env: BTreeMap<String, String>,
    },
}

impl Template {
    pub fn likeness(&self) -> Likeness {
        let mark = |path: &PathBuf| {
            path.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
        };
        match self {
            Self::Host(view) => {
                let mounted = view.parts.iter().filter(|(_, part)| **part != host::Part::Own);
                Likeness::Host(view.clone(), mounted.map(|(path, _)| mark(path)).collect())
            }
            Self::Image(Fitted { image, user, env }) => {
                Likeness::Image { id: image.id.clone(), user: user.clone(), env: env.clone() }
            }
        }
    }
}

/// An image, with a template's settings over its own.
#[derive(Clone)]
pub struct Fitted {
    pub image: Arc<Image>,
    pub user: String,
    pub env: BTreeMap<String, String>,
}

impl Fitted {
    pub fn new(image: Arc<Image>, recipe: &Recipe) -> Self {
        let mut env = quiet_env();
        env.insert("PATH".into(), USUAL_PATH.into());
        env.extend(image.env.iter().cloned().chain(recipe.env.iter()));
        Self { user: recipe.user.clone().unwrap_or_else(|| image.user.clone()), env, image }
    }
}
