//! The administrator's upper bound on what a config file or an approval can allow.

use std::path::PathBuf;

use super::images::ImagePattern;
use crate::api::{Allowance, Error, Grant, ImageRef, Result};

/// The most that the managed file lets anyone allow. A field that is `None` sets no bound.
#[derive(Debug, Default)]
pub struct Ceiling {
    /// The managed file's name in messages.
    pub(super) source: String,
    pub(super) hosts: Option<Vec<Allowance>>,
    /// The hosts that a set-up may be allowed besides `hosts`.
    pub(super) setup_hosts: Vec<Allowance>,
    pub roots: Option<Vec<PathBuf>>,
    pub(super) images: Option<Vec<ImagePattern>>,
    pub(super) grants: Option<Vec<Grant>>,
}

impl Ceiling {
    /// Returns whether the grant would take effect if it were written to the user's config.
    pub fn permits_grant(&self, grant: &Grant) -> bool {
        matches!(grant, Grant::Host(_) | Grant::Folder(_) | Grant::Image(_))
            || self.grants.as_ref().is_none_or(|grants| grants.contains(grant))
    }

    pub(super) fn permits_host(&self, entry: &Allowance) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.iter().any(|wide| wide.covers(entry)))
    }

    pub(super) fn check_image(&self, image: &ImageRef) -> Result<()> {
        if self.images.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(image))) {
            return Ok(());
        }
        Err(self.refusal(format_args!("the image {image}"), "images.allow"))
    }

    /// Builds the error for something that exceeds the managed file's `key`.
    pub(super) fn refusal(&self, what: impl std::fmt::Display, key: &str) -> Error {
        Error::denied(format!(
            "{what} is not allowed: it is beyond {key} in {}, which only an administrator can change. Do not work around it",
            self.source
        ))
    }
}
