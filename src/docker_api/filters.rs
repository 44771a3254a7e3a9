//! The `filters` of a list or of the events.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use super::http_io::{Call, malformed};
use crate::api::{Error, Result, abridged};

pub type Labels = HashMap<String, String>;

#[derive(Default, Deserialize)]
pub struct Filters(BTreeMap<String, Values>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    List(Vec<String>),
    Set(BTreeMap<String, bool>),
}

impl Filters {
    /// Fails for a filter that is neither `label` nor among the `known`, since to ignore it would select too much.
    pub fn of(call: &Call, known: &[&str]) -> Result<Self> {
        let text = Some(call.text("filters")).filter(|text| !text.is_empty()).unwrap_or("{}");
        let filters = serde_json::from_str::<Option<Self>>(text).map_err(malformed)?.unwrap_or_default();
        match filters.0.keys().find(|name| *name != "label" && !known.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(format!(
                "the filter {:?} is not served. Use {}",
                abridged(name, 40),
                [&["label"], known].concat().join(", ")
            ))),
            None => Ok(filters),
        }
    }

    fn values(&self, name: &str) -> Vec<&String> {
        match self.0.get(name) {
            Some(Values::List(values)) => values.iter().collect(),
            Some(Values::Set(values)) => values.keys().collect(),
            None => Vec::new(),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        !self.values(name).is_empty()
    }

    /// Returns whether this filter is absent, or has a value that fits.
    pub fn admits(&self, name: &str, fits: impl Fn(&str) -> bool) -> bool {
        !self.has(name) || self.values(name).into_iter().any(|value| fits(value))
    }

    /// A name is matched by a regular expression. A container's may have a slash before it.
    pub fn admits_name(&self, name: &str) -> bool {
        self.admits("name", |pattern| {
            let pattern = regex::RegexBuilder::new(pattern).size_limit(1 << 18).build();
            pattern.is_ok_and(|pattern| pattern.is_match(name) || pattern.is_match(&format!("/{name}")))
        })
    }

    pub fn admits_labels(&self, labels: &Labels) -> bool {
        self.values("label").into_iter().all(|wanted| match wanted.split_once('=') {
            Some((name, value)) => labels.get(name).is_some_and(|found| found == value),
            None => labels.contains_key(wanted),
        })
    }
}
