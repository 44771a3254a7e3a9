//! Templates: what a sandbox has in it before anything is written.

pub mod host;

use crate::api::{Error, Result, TemplateInfo};

pub enum Template {
    Host(host::View),
}

impl Template {
    pub fn name(&self) -> &str {
        match self {
            Self::Host(_) => host::NAME,
        }
    }
}

pub fn list() -> Vec<TemplateInfo> {
    vec![TemplateInfo { name: host::NAME.into(), description: host::description().into() }]
}

pub fn resolve(name: Option<&str>, machine: &host::Machine<'_>) -> Result<Template> {
    match name {
        None | Some(host::NAME) => Ok(Template::Host(host::View::of(machine))),
        Some(other) => Err(Error::not_found(format!("there is no template `{other}`. Use `{}`", host::NAME))),
    }
}
