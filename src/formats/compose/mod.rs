//! The services of a `compose.yaml`.

mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use self::variables::{Variables, assignments, words};
use super::{Files, Reading, decode, items, rewrite, scalar, shell_line};
use crate::api::{Env, GuestPath, Name, Port, Result, ServiceSpec, Services, WORKDIR};

const DANGEROUS: [&str; 14] = [
    "privileged",
    "cap_add",
    "devices",
    "device_cgroup_rules",
    "security_opt",
    "pid",
    "ipc",
    "uts",
    "cgroup",
    "cgroup_parent",
    "userns_mode",
    "network_mode",
    "use_api_socket",
    "provider",
];
/// There is one network, and a named volume is the service's own files.
const MOOT: [&str; 4] = ["version", "name", "volumes", "networks"];

type Table = Map<String, Value>;
type Parsed<T> = std::result::Result<T, String>;

pub struct Compose {
    pub services: Services,
    /// The service that the sandbox itself is, with its variables filled in.
    pub own: Option<Table>,
    pub warnings: Vec<String>,
}

/// `env` alone fills in variables: never the user's own, nor their `.env`. The sandbox takes the place of the service `own`.
pub fn read(file: &Path, files: Files<'_>, env: &Env, own: Option<&str>) -> Result<Compose> {
    let mut reading = Reading::of(file);
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let mut document: Value = serde_saphyr::from_str_with_options(&reading.text(files)?, options)
        .map_err(|error| reading.broken(error))?;
    let Some((Value::Object(mut all), Value::Object(mut top))) =
        document.get_mut("services").map(Value::take).map(|services| (services, document))
    else {
        return Err(reading.broken("it has no table of `services`"));
    };
    top.retain(|key, _| !MOOT.contains(&key.as_str()));
    reading.leave("", top, &[]);

    let declared = Vec::from_iter(all.keys().map(|name| name.to_lowercase()));
    all.retain(|name, table| {
        let is_left = own != Some(name) && ["profiles", "build"].iter().any(|key| table.get(key).is_some());
        reading.warnings.extend(is_left.then(|| {
            format!("`{name}` is not started, since it has `build` or `profiles`. Run it in the sandbox")
        }));
        !is_left
    });
    fill_in(&mut all, env, &mut reading)?;
    let own = own.and_then(|name| all.shift_remove(name)?.as_object().cloned());
    let (mut services, mut jobs, mut loose) = (Services::new(), Vec::new(), Vec::new());
    for (name, table) in all {
        let Value::Object(table) = table else {
            return Err(reading.broken(format!("`{name}` is not a table")));
        };
        let mut service =
            Service { prefix: format!("services.{name}."), table, reading: &mut reading, files, env };
        let parsed = service_name(&name).and_then(|name| Ok((name, service.parse(&mut jobs)?)));
        let (name, (spec, ports)) = parsed.map_err(|cause| reading.broken(format!("`{name}`: {cause}")))?;
        loose.extend(ports.into_iter().map(|port| (name.clone(), port)));
        services.insert(name, spec);
    }
    // Where Compose would choose the outer port, it is the same as the inner one, if that is free.
    for (name, port) in loose {
        if services.values().flat_map(|spec| &spec.publish).all(|&[outer, _]| outer != port) {
            services.entry(name).and_modify(|spec| spec.publish.push([port, port]));
        } else {
            services.entry(name).and_modify(|spec| spec.port = spec.port.or(Some(port)));
        }
    }
    let started = Vec::from_iter(services.keys().cloned());
    for (name, spec) in &mut services {
        spec.once = jobs.contains(name);
        spec.after.retain(|other| started.contains(other) || !declared.contains(&other.to_string()));
    }
    Ok(Compose { services, own, warnings: reading.finish()? })
}

fn fill_in(services: &mut Table, env: &Env, reading: &mut Reading<'_>) -> Result<()> {
    let values = [("PWD".into(), ".".into())].into_iter().chain(env.iter()).collect();
    let (mut variables, mut room) = (Variables { values, ..Variables::default() }, 4 * super::MAX_SIZE);
    let mut expand = |text: &str| {
        let text = variables.expand(text).map_err(|cause| reading.broken(cause))?;
        room = room
            .checked_sub(text.len() as u64)
            .ok_or_else(|| reading.broken("its variables make it too large"))?;
        Ok(text)
    };
    services.values_mut().try_for_each(|service| rewrite(service, &mut expand))?;
    if !variables.unset.is_empty() {
        let names = variables.unset.join(", ");
        reading.warnings.push(format!("these variables are empty, unless `env` gives them: {names}"));
    }
    Ok(())
}

/// Sorts the keys that are left of a service. Some values of a dangerous key ask for no more than a sandbox has.
pub(super) fn leave(reading: &mut Reading<'_>, prefix: &str, mut rest: Table) {
    let only_tightens =
        |option: &Value| option.as_str().is_some_and(|text| text.starts_with("no-new-privileges"));
    rest.retain(|key, value| match (key.as_str(), value.as_str()) {
        ("network_mode", Some("bridge")) => false,
        ("network_mode", Some(mode)) if mode.starts_with("service:") => {
            reading.ignored.push(format!("{prefix}{key}"));
            false
        }
        ("security_opt", _) => !items(Some(value.clone())).iter().all(only_tightens),
        _ => true,
    });
    reading.leave(prefix, rest, &DANGEROUS);
}

/// The source and the target of each mount that is not a named volume.
pub(super) fn binds(volumes: Option<Value>) -> Vec<(String, String)> {
    let bind = |entry: &Value| {
        let field = |name| entry.get(name).and_then(Value::as_str).unwrap_or_default();
        let mut parts = entry.as_str().into_iter().flat_map(|short| short.split(':'));
        let (source, target) =
            (parts.next().unwrap_or(field("source")), parts.next().unwrap_or(field("target")));
        let is_bind = !target.is_empty() && (source.starts_with(['.', '/', '~']) || field("type") == "bind");
        is_bind.then(|| (source.into(), target.into()))
    };
    items(volumes).iter().filter_map(bind).collect()
}

/// Host names know no case.
fn service_name(name: &str) -> Parsed<Name> {
    name.to_lowercase().try_into()
}

/// From a table, or a list of `NAME=value`. A name with no value takes that of `env`.
pub fn environment(given: Option<Value>, env: &Env) -> BTreeMap<String, String> {
    let pairs: Vec<(String, Option<String>)> = match given {
        Some(Value::Object(table)) => table.into_iter().map(|(name, value)| (name, scalar(&value))).collect(),
        list => (items(list).iter().filter_map(scalar))
            .map(|pair| {
                pair.split_once('=')
                    .map_or((pair.clone(), None), |(name, value)| (name.into(), Some(value.into())))
            })
            .collect(),
    };
    let passed_on = BTreeMap::from_iter(env.iter());
    let complete = |(name, value): (String, Option<String>)| {
        value.or(passed_on.get(&name).cloned()).map(|value| (name, value))
    };
    pairs.into_iter().filter_map(complete).collect()
}

/// Each key is taken out of the table as it is read.
struct Service<'a, 'b> {
    prefix: String,
    table: Table,
    reading: &'a mut Reading<'b>,
    files: Files<'a>,
    env: &'a Env,
}

impl Service<'_, '_> {
    /// With the ports that it publishes nowhere in particular. `jobs` gets the services whose end it waits for.
    fn parse(&mut self, jobs: &mut Vec<Name>) -> Parsed<(ServiceSpec, Vec<Port>)> {
        let (publish, loose) = self.ports();
        let (entry_point, arguments) = (self.words("entrypoint")?, self.words("command")?);
        let mut spec = ServiceSpec {
            image: Some(self.text("image").ok_or("it has no `image`")?.parse()?),
            user: self.text("user"),
            cwd: self.text("working_dir").map(GuestPath::try_from).transpose()?,
            env: self.variables()?,
            after: self.order(jobs)?,
            publish,
            files: self.mounts()?,
            port: self
                .take("expose")
                .into_iter()
                .flat_map(|port| items(Some(port)))
                .find_map(|port| tcp_port(&scalar(&port)?)?.ok()),
            ..ServiceSpec::default()
        };
        match entry_point {
            Some(words) => {
                spec.command =
                    Some(shell_line(words.into_iter().chain(arguments.into_iter().flatten())).try_into()?)
            }
            None => spec.arguments = arguments,
        }
        self.health(&mut spec)?;
        leave(self.reading, &self.prefix, std::mem::take(&mut self.table));
        Ok((spec, loose))
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        self.table.shift_remove(key).filter(|value| !value.is_null())
    }

    fn text(&mut self, key: &str) -> Option<String> {
        scalar(&self.take(key)?)
    }

    fn words(&mut self, key: &str) -> Parsed<Option<Vec<String>>> {
        match self.take(key) {
            Some(Value::String(line)) => words(&line).map(Some),
            list => Ok(list.map(|list| items(Some(list)).iter().filter_map(scalar).collect())),
        }
    }

    fn variables(&mut self) -> Parsed<Env> {
        let mut all = BTreeMap::new();
        for path in
            items(self.take("env_file")).iter().filter_map(|file| scalar(file.get("path").unwrap_or(file)))
        {
            let found = self.reading.locate(&path).map(|path| (self.files)(&path)).transpose();
            match found.map_err(|error| error.message)?.flatten().and_then(|bytes| decode(&bytes)) {
                Some(text) => all.extend(assignments(&text)),
                None => self
                    .reading
                    .warnings
                    .push(format!("{path} is missing, or kept from sandboxes, so its variables are not set")),
            }
        }
        all.extend(environment(self.take("environment"), self.env));
        all.try_into()
    }

    fn order(&mut self, jobs: &mut Vec<Name>) -> Parsed<Vec<Name>> {
        let each: Vec<(String, Value)> = match self.take("depends_on") {
            Some(Value::Object(table)) => table.into_iter().collect(),
            list => items(list).iter().filter_map(scalar).map(|name| (name, Value::Null)).collect(),
        };
        let mut after = Vec::new();
        for (name, terms) in each {
            after.push(service_name(&name)?);
            jobs.extend(
                after.last().filter(|_| terms["condition"] == "service_completed_successfully").cloned(),
            );
        }
        Ok(after)
    }

    fn ports(&mut self) -> (Vec<[Port; 2]>, Vec<Port>) {
        let (mut pairs, mut loose) = (Vec::new(), Vec::new());
        for entry in items(self.take("ports")) {
            let field = |name| entry.get(name).and_then(scalar).unwrap_or_default();
            let long = || format!("{}:{}/{}", field("published"), field("target"), field("protocol"));
            let text = scalar(&entry).unwrap_or_else(long);
            let mut parts = text.rsplit(':').map(tcp_port);
            match (parts.next().flatten(), parts.next().flatten()) {
                (Some(Ok(own)), Some(Ok(outer))) if pairs.contains(&[outer, own]) => {}
                (Some(Ok(own)), Some(Ok(outer))) => pairs.push([outer, own]),
                (Some(Ok(own)), None) => loose.push(own),
                _ => self.reading.ignored.push(format!("{}ports {text}", self.prefix)),
            }
        }
        (pairs, loose)
    }

    fn mounts(&mut self) -> Parsed<Vec<[GuestPath; 2]>> {
        let mut files = Vec::new();
        for (source, target) in binds(self.take("volumes")) {
            match self.reading.locate(&source) {
                Some(path) => {
                    files.push([format!("{WORKDIR}/{}", path.display()).try_into()?, target.parse()?])
                }
                None => self.reading.refused.push(format!("{}volumes {source}", self.prefix)),
            }
        }
        Ok(files)
    }

    /// It is tried often, for as long as Compose would have gone on.
    fn health(&mut self, spec: &mut ServiceSpec) -> Parsed<()> {
        let Some(mut check) =
            self.take("healthcheck").filter(|check| check.is_object() && check["disable"] != true)
        else {
            return Ok(());
        };
        let test = Vec::from_iter(items(Some(check["test"].take())).iter().filter_map(scalar));
        let line = match test.split_first().map(|(first, rest)| (first.as_str(), rest)) {
            None | Some(("NONE", _)) => return Ok(()),
            Some(("CMD", words)) => shell_line(words.to_vec()),
            Some(("CMD-SHELL", rest)) => rest.join(" "),
            Some(_) => test.join(" "),
        };
        let seconds = |key: &str| {
            check[key]
                .as_str()
                .and_then(|text| humantime::parse_duration(text).ok())
                .map(|time| time.as_secs())
        };
        let tries = seconds("interval").unwrap_or(30).saturating_mul(check["retries"].as_u64().unwrap_or(3));
        let wait = seconds("start_period").unwrap_or(0).saturating_add(tries).clamp(40, 600);
        (spec.health, spec.wait_seconds) = (Some(line.try_into()?), Some(wait.cast_signed().try_into()?));
        Ok(())
    }
}

/// `None` if the text is empty.
fn tcp_port(text: &str) -> Option<Parsed<Port>> {
    Some(text.trim_end_matches("/tcp").trim_end_matches('/')).filter(|text| !text.is_empty()).map(str::parse)
}

#[cfg(test)]
mod tests;
