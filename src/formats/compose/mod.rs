//! Parses the services of a `compose.yaml`.

mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use self::variables::{Variables, assignments, words};
use super::source_file::{FileReader, MAX_SIZE, SourceFile};
use super::values::{as_list, rewrite_strings, scalar_text, shell_line};
use crate::api::{Env, GuestPath, Name, Port, Result, ServiceSpec, Services, WORKDIR};
use crate::util::text::decode;

const DANGEROUS_KEYS: [&str; 14] = [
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
/// These top-level keys need no warning: there is one network, and a named volume is the service's own files.
const IRRELEVANT_KEYS: [&str; 4] = ["version", "name", "volumes", "networks"];

type Table = Map<String, Value>;
type Parsed<T> = std::result::Result<T, String>;

pub struct Compose {
    pub services: Services,
    /// The service that the sandbox replaces, with its variables filled in.
    pub sandbox_service: Option<Table>,
    pub warnings: Vec<String>,
}

/// Parses a compose file. Only `env` fills in variables: the user's own environment and `.env` never do. The sandbox
/// takes the place of the service that `sandbox_service` names.
pub fn read(file: &Path, files: FileReader<'_>, env: &Env, sandbox_service: Option<&str>) -> Result<Compose> {
    let mut source_file = SourceFile::new(file);
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let mut document: Value = serde_saphyr::from_str_with_options(&source_file.text(files)?, options)
        .map_err(|error| source_file.invalid(error))?;
    let Some((Value::Object(mut all), Value::Object(mut top))) =
        document.get_mut("services").map(Value::take).map(|services| (services, document))
    else {
        return Err(source_file.invalid("it has no table of `services`"));
    };
    top.retain(|key, _| !IRRELEVANT_KEYS.contains(&key.as_str()));
    source_file.report_unused_keys("", top, &[]);

    let declared = Vec::from_iter(all.keys().map(|name| name.to_lowercase()));
    all.retain(|name, table| {
        let is_skipped =
            sandbox_service != Some(name) && ["profiles", "build"].iter().any(|key| table.get(key).is_some());
        if is_skipped {
            source_file.warnings.push(format!(
                "`{name}` is not started, since it has `build` or `profiles`. Run it in the sandbox"
            ));
        }
        !is_skipped
    });
    interpolate(&mut all, env, &mut source_file)?;
    let sandbox_service = sandbox_service.and_then(|name| all.shift_remove(name)?.as_object().cloned());
    let mut services = Services::new();
    let mut jobs = Vec::new();
    let mut unmapped_ports = Vec::new();
    for (name, table) in all {
        let Value::Object(table) = table else {
            return Err(source_file.invalid(format!("`{name}` is not a table")));
        };
        let mut service = ServiceParser {
            prefix: format!("services.{name}."),
            table,
            source_file: &mut source_file,
            files,
            env,
        };
        let parsed = service_name(&name).and_then(|name| Ok((name, service.parse(&mut jobs)?)));
        let (name, (spec, ports)) =
            parsed.map_err(|cause| source_file.invalid(format!("`{name}`: {cause}")))?;
        unmapped_ports.extend(ports.into_iter().map(|port| (name.clone(), port)));
        services.insert(name, spec);
    }
    // Where Compose would choose the outer port, it is the same as the inner one, if that is free.
    for (name, port) in unmapped_ports {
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
    Ok(Compose { services, sandbox_service, warnings: source_file.finish()? })
}

/// Fills in the variables in every string of the services.
fn interpolate(services: &mut Table, env: &Env, source_file: &mut SourceFile<'_>) -> Result<()> {
    let values = [("PWD".into(), ".".into())].into_iter().chain(env.iter()).collect();
    let mut variables = Variables { values, ..Variables::default() };
    let mut bytes_left = 4 * MAX_SIZE;
    let mut expand = |text: &str| {
        let text = variables.expand(text).map_err(|cause| source_file.invalid(cause))?;
        bytes_left = bytes_left
            .checked_sub(text.len() as u64)
            .ok_or_else(|| source_file.invalid("its variables make it too large"))?;
        Ok(text)
    };
    services.values_mut().try_for_each(|service| rewrite_strings(service, &mut expand))?;
    if !variables.unset.is_empty() {
        let names = variables.unset.join(", ");
        source_file.warnings.push(format!("these variables are empty, unless `env` gives them: {names}"));
    }
    Ok(())
}

/// Records each key that is left of a service as refused or ignored. Some values of a dangerous key ask for no more
/// than a sandbox has, and are not refused.
pub(super) fn report_unused_keys(source_file: &mut SourceFile<'_>, prefix: &str, mut rest: Table) {
    let only_tightens =
        |option: &Value| option.as_str().is_some_and(|text| text.starts_with("no-new-privileges"));
    rest.retain(|key, value| match (key.as_str(), value.as_str()) {
        ("network_mode", Some("bridge")) => false,
        ("network_mode", Some(mode)) if mode.starts_with("service:") => {
            source_file.ignored.push(format!("{prefix}{key}"));
            false
        }
        ("security_opt", _) => !as_list(Some(value.clone())).iter().all(only_tightens),
        _ => true,
    });
    source_file.report_unused_keys(prefix, rest, &DANGEROUS_KEYS);
}

/// Returns the source and the target of each mount that is not a named volume.
pub(super) fn bind_mounts(volumes: Option<Value>) -> Vec<(String, String)> {
    let bind = |entry: &Value| {
        let field = |name| entry.get(name).and_then(Value::as_str).unwrap_or_default();
        let mut parts = entry.as_str().into_iter().flat_map(|short| short.split(':'));
        let source = parts.next().unwrap_or(field("source"));
        let target = parts.next().unwrap_or(field("target"));
        let is_bind = !target.is_empty() && (source.starts_with(['.', '/', '~']) || field("type") == "bind");
        is_bind.then(|| (source.into(), target.into()))
    };
    as_list(volumes).iter().filter_map(bind).collect()
}

/// Parses a service's name in lower case, since host names ignore case.
fn service_name(name: &str) -> Parsed<Name> {
    name.to_lowercase().try_into()
}

/// Reads variables from a table, or from a list of `NAME=value`. A name with no value takes its value from `env`.
pub fn environment(given: Option<Value>, env: &Env) -> BTreeMap<String, String> {
    let pairs: Vec<(String, Option<String>)> = match given {
        Some(Value::Object(table)) => {
            table.into_iter().map(|(name, value)| (name, scalar_text(&value))).collect()
        }
        list => (as_list(list).iter().filter_map(scalar_text))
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

/// Parses one service. Each key is taken out of the table as it is read, so the unsupported keys remain.
struct ServiceParser<'a, 'b> {
    prefix: String,
    table: Table,
    source_file: &'a mut SourceFile<'b>,
    files: FileReader<'a>,
    env: &'a Env,
}

impl ServiceParser<'_, '_> {
    /// Returns the service, and the ports that it publishes without an outer port. Adds to `jobs` the services whose
    /// end it waits for.
    fn parse(&mut self, jobs: &mut Vec<Name>) -> Parsed<(ServiceSpec, Vec<Port>)> {
        let (publish, unmapped_ports) = self.ports();
        let entry_point = self.words("entrypoint")?;
        let arguments = self.words("command")?;
        let mut spec = ServiceSpec {
            image: Some(self.text("image").ok_or("it has no `image`")?.parse()?),
            user: self.text("user"),
            cwd: self.text("working_dir").map(GuestPath::try_from).transpose()?,
            env: self.variables()?,
            after: self.dependencies(jobs)?,
            publish,
            files: self.mounts()?,
            port: self
                .take("expose")
                .into_iter()
                .flat_map(|port| as_list(Some(port)))
                .find_map(|port| tcp_port(&scalar_text(&port)?)?.ok()),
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
        report_unused_keys(self.source_file, &self.prefix, std::mem::take(&mut self.table));
        Ok((spec, unmapped_ports))
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        self.table.shift_remove(key).filter(|value| !value.is_null())
    }

    fn text(&mut self, key: &str) -> Option<String> {
        scalar_text(&self.take(key)?)
    }

    fn words(&mut self, key: &str) -> Parsed<Option<Vec<String>>> {
        match self.take(key) {
            Some(Value::String(line)) => words(&line).map(Some),
            list => Ok(list.map(|list| as_list(Some(list)).iter().filter_map(scalar_text).collect())),
        }
    }

    fn variables(&mut self) -> Parsed<Env> {
        let mut all = BTreeMap::new();
        for path in as_list(self.take("env_file"))
            .iter()
            .filter_map(|file| scalar_text(file.get("path").unwrap_or(file)))
        {
            let found = self.source_file.resolve_path(&path).map(|path| (self.files)(&path)).transpose();
            let bytes = found.map_err(|error| error.message)?.flatten();
            match bytes.as_deref().and_then(decode) {
                Some(text) => all.extend(assignments(&text)),
                None => self
                    .source_file
                    .warnings
                    .push(format!("{path} is missing, or kept from sandboxes, so its variables are not set")),
            }
        }
        all.extend(environment(self.take("environment"), self.env));
        all.try_into()
    }

    fn dependencies(&mut self, jobs: &mut Vec<Name>) -> Parsed<Vec<Name>> {
        let each: Vec<(String, Value)> = match self.take("depends_on") {
            Some(Value::Object(table)) => table.into_iter().collect(),
            list => as_list(list).iter().filter_map(scalar_text).map(|name| (name, Value::Null)).collect(),
        };
        let mut after = Vec::new();
        for (name, options) in each {
            let name = service_name(&name)?;
            if options["condition"] == "service_completed_successfully" {
                jobs.push(name.clone());
            }
            after.push(name);
        }
        Ok(after)
    }

    fn ports(&mut self) -> (Vec<[Port; 2]>, Vec<Port>) {
        let mut pairs = Vec::new();
        let mut unmapped_ports = Vec::new();
        for entry in as_list(self.take("ports")) {
            let field = |name| entry.get(name).and_then(scalar_text).unwrap_or_default();
            let long = || format!("{}:{}/{}", field("published"), field("target"), field("protocol"));
            let text = scalar_text(&entry).unwrap_or_else(long);
            let mut parts = text.rsplit(':').map(tcp_port);
            match (parts.next().flatten(), parts.next().flatten()) {
                (Some(Ok(inner)), Some(Ok(outer))) if pairs.contains(&[outer, inner]) => {}
                (Some(Ok(inner)), Some(Ok(outer))) => pairs.push([outer, inner]),
                (Some(Ok(inner)), None) => unmapped_ports.push(inner),
                _ => self.source_file.ignored.push(format!("{}ports {text}", self.prefix)),
            }
        }
        (pairs, unmapped_ports)
    }

    fn mounts(&mut self) -> Parsed<Vec<[GuestPath; 2]>> {
        let mut files = Vec::new();
        for (source, target) in bind_mounts(self.take("volumes")) {
            match self.source_file.resolve_path(&source) {
                Some(path) => {
                    files.push([format!("{WORKDIR}/{}", path.display()).try_into()?, target.parse()?])
                }
                None => self.source_file.refused.push(format!("{}volumes {source}", self.prefix)),
            }
        }
        Ok(files)
    }

    /// Sets the service's health check. The check is tried often, for as long as Compose would have gone on.
    fn health(&mut self, spec: &mut ServiceSpec) -> Parsed<()> {
        let Some(mut check) =
            self.take("healthcheck").filter(|check| check.is_object() && check["disable"] != true)
        else {
            return Ok(());
        };
        let test = Vec::from_iter(as_list(Some(check["test"].take())).iter().filter_map(scalar_text));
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
        spec.health = Some(line.try_into()?);
        spec.wait_seconds = Some(wait.cast_signed().try_into()?);
        Ok(())
    }
}

/// Parses a TCP port. Returns `None` if the text is empty.
fn tcp_port(text: &str) -> Option<Parsed<Port>> {
    Some(text.trim_end_matches("/tcp").trim_end_matches('/')).filter(|text| !text.is_empty()).map(str::parse)
}

#[cfg(test)]
mod tests;
