//! Finds the user's keys and base URLs for an agent, and writes the rules and credentials by which the proxy serves it.

use serde_json::{Value, json};

use super::file::{BaseUrl, Key, Model, Route, Source};
use super::home::Home;
use super::settings::merge;
use crate::api::{Destination, Error, ModelRoute, Result, Secret};

/// A model as this user has set it up.
pub struct UsersModel<'a> {
    pub model: &'a Model,
    pub url: BaseUrl,
    /// Where the user has set the URL, if they have.
    pub set_by: Option<String>,
    pub keys: Vec<UsersKey<'a>>,
    /// The variables of the keys that the user lacks.
    pub unset: Vec<String>,
}

pub struct UsersKey<'a> {
    pub variable: String,
    header: Option<&'a str>,
    pub secret: Secret,
}

/// Returns the models that have a URL. All of a user's own agent file is the user's word, so `own_file` sets its URLs.
pub fn find<'a>(models: &'a [Model], home: &Home<'_>, own_file: Option<&str>) -> Result<Vec<UsersModel<'a>>> {
    let mut found = Vec::new();
    for model in models {
        let (url, set_by) = match (home.first(&model.url_from)?, &model.url) {
            (Some((url, place)), _) => (
                url.try_into().map_err(|cause| Error::invalid(format!("{cause}. Correct {place}")))?,
                Some(place),
            ),
            (None, Some(url)) => (url.clone(), own_file.map(Into::into)),
            (None, None) => continue,
        };
        let (mut keys, mut unset) = (Vec::new(), Vec::new());
        for key in &model.keys {
            let Some(variable) = variable_of(key, home)? else { continue };
            let usual = [Source::Variable(variable.clone())];
            match home.first(key.from.as_deref().unwrap_or(&usual))? {
                Some((secret, _)) => keys.push(UsersKey {
                    variable,
                    header: key.header.as_deref(),
                    secret: Secret::new(secret.trim()),
                }),
                // The user of a provider of their own has named the variable, or needs no key.
                None if model.url.is_some() || matches!(key.variable, Source::Setting { .. }) => {
                    unset.push(variable)
                }
                None => {}
            }
        }
        let users = UsersModel { model, url, set_by, keys, unset };
        if model.url.is_none() {
            return Ok(vec![users]);
        }
        found.push(users);
    }
    Ok(found)
}

fn variable_of(key: &Key, home: &Home<'_>) -> Result<Option<String>> {
    match &key.variable {
        Source::Variable(name) => Ok(Some(name.clone())),
        setting => Ok(home.first(std::slice::from_ref(setting))?.map(|(name, _)| name)),
    }
}

/// The requests to a host that have one of some methods, and a path of some pattern.
pub struct Requests {
    host: String,
    methods: Vec<String>,
    path: String,
}

impl Requests {
    pub fn new(at: &url::Url, methods: &[String], path: &str) -> Self {
        Self {
            host: Destination::of_url(at).map(|at| at.to_string()).unwrap_or_default(),
            methods: methods.into(),
            path: path.into(),
        }
    }

    pub fn of_route(Route { methods, target }: &Route<url::Url>) -> Self {
        Self::new(target, methods, target.path())
    }

    pub fn place(&self) -> (String, String) {
        (self.host.clone(), self.path.clone())
    }

    pub fn rule(&self) -> Value {
        json!({"host": self.host, "method": self.methods, "url_path": self.path, "action": "allow"})
    }

    /// Returns a credential for these requests alone. `source` has the keys that say where the secret is.
    pub fn credential(&self, mut source: Value) -> Value {
        merge(
            &mut source,
            json!({"host": self.host, "methods": self.methods, "paths": self.path, "phase": "agent"}),
        );
        source
    }
}

impl UsersModel<'_> {
    /// Returns whether the model can be used without a login.
    pub fn is_ready(&self) -> bool {
        !self.keys.is_empty() || self.unset.is_empty()
    }

    pub fn routes(&self) -> impl Iterator<Item = Requests> {
        let base = globset::escape(self.url.0.path().trim_end_matches('/'));
        self.model
            .routes
            .iter()
            .map(move |route| Requests::new(&self.url.0, &route.methods, &format!("{base}{}", route.target)))
    }

    /// Returns a credential for each key and route, so that no key goes with any other request.
    pub fn credentials(&self) -> impl Iterator<Item = Value> {
        self.keys.iter().flat_map(move |UsersKey { variable, header, .. }| {
            let source = json!({"from_env": variable, "header": header.unwrap_or("authorization")});
            self.routes().map(move |route| route.credential(source.clone()))
        })
    }

    pub fn first_route(&self) -> Option<ModelRoute> {
        let Route { methods, target } = self.model.routes.first()?;
        let url = format!("{}{target}", self.url.text());
        Some(ModelRoute {
            method: methods.last()?.clone(),
            url,
            set_by: self.set_by.clone(),
            has_key: !self.keys.is_empty(),
        })
    }
}
