//! Finds the file that set a value, so that a refusal can say where to change the value.

use std::path::Path;

use crate::api::{Scope, Setting, Standing};

#[derive(Clone, Copy)]
pub struct Sources<'a> {
    /// The user's config file, which is the place to change a default.
    pub config: &'a Path,
    pub settings: &'a [Setting],
}

impl Sources<'_> {
    /// Returns the file in which to change the value of `key`.
    pub fn of(self, key: &str) -> String {
        self.of_entry(key, 0)
    }

    /// Returns the file in which to change one entry of the merged list `key`.
    pub fn of_entry(self, key: &str, index: usize) -> String {
        let mut effective = self
            .settings
            .iter()
            .filter(|setting| setting.key == key && setting.standing == Standing::Effective);
        let given = effective.nth(index).filter(|setting| setting.scope != Scope::Default);
        given.map_or_else(|| self.config.display().to_string(), |setting| setting.source.clone())
    }
}
