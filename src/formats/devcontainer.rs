//! A project's `devcontainer.json`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{Files, Reading, compose, items, rewrite, scalar, shell_line};
use crate::api::{
    CommandLine, Env, Error, ImageRef, MAX_FORWARDED, Result, ServiceSpec, Stack, WORKDIR, Whole,
};

/// What a caller gives as `template`.
pub const NAME: &str = "devcontainer";
pub const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];

const DANGEROUS: [&str; 7] =
    ["initializeCommand", "privileged", "mounts", "workspaceMount", "capAdd", "securityOpt", "runArgs"];
/// These are for an editor, or ask for what holds anyway.
const MOOT: [&str; 13] = [
    "$schema",
    "name",
    "customizations",
    "extensions",
    "settings",
    "portsAttributes",
    "otherPortsAttributes",
    "shutdownAction",
    "overrideCommand",
    "updateRemoteUserUID",
    "init",
    "waitFor",
    "userEnvProbe",
];
const AT_CREATION: [&str; 2] = ["onCreateCommand", "updateContentCommand"];
const JOB_SECONDS: Whole<1, 3600> = Whole::of::<3600>();
const AT_EACH_START: [(&str, &str); 2] =
    [("postStartCommand", "post-start"), ("postAttachCommand", "post-attach")];

type Table = Map<String, Value>;

pub struct DevContainer {
    pub origin: Origin,
    pub user: Option<String>,
    pub setup: Vec<CommandLine>,
    pub stack: Stack,
    pub warnings: Vec<String>,
    /// In order. Each may refer to the image's, and to those before it.
    variables: Vec<(String, String)>,
}

#[derive(Debug, PartialEq)]
pub enum Origin {
    Image(ImageRef),
    /// Paths are from the top of the project, and `options` are for `docker build`.
    Dockerfile {
        file: PathBuf,
        context: PathBuf,
        options: Vec<String>,
    },
}

/// `folder` is the project's name, and `env` the caller's variables.
pub fn read(file: &Path, files: Files<'_>, folder: &str, env: &Env) -> Result<DevContainer> {
    let mut reading = Reading::of(file);
    let mut document =
        jsonc_parser::parse_to_serde_value::<Value>(&reading.text(files)?, &Default::default())
            .map_err(|error| reading.broken(error))?;
    let mut withheld = Vec::new();
    rewrite(&mut document, &mut |text| {
        Ok(substitute(text, |kind, rest| match kind {
            "containerWorkspaceFolder" | "localWorkspaceFolder" => Some(WORKDIR.into()),
            "containerWorkspaceFolderBasename" | "localWorkspaceFolderBasename" | "devcontainerId" => {
                Some(folder.into())
            }
            "localEnv" | "env" => Some(look_up(rest, &env.iter().collect()).unwrap_or_else(|| {
                withheld.push(rest.to_owned());
                String::new()
            })),
            _ => None,
        }))
    })?;
    let Value::Object(mut table) = document else { return Err(reading.broken("it holds no object")) };
    table.retain(|key, value| {
        !(MOOT.contains(&key.as_str()) || value.is_null() || key == "workspaceFolder" && *value == WORKDIR)
    });
    if !withheld.is_empty() {
        reading.warnings.push(format!(
            "the user's own variables stay outside, so these are empty: {}",
            withheld.join(", ")
        ));
    }

    let (mut stack, mut warnings) = (Stack::default(), Vec::new());
    let mut found = match &items(table.shift_remove("dockerComposeFile"))[..] {
        [] => DevContainer::on(origin(&mut table, &reading)?),
        [compose] => {
            let outside = || reading.broken("`dockerComposeFile` is not a path in the project");
            let file = compose.as_str().and_then(|path| reading.locate(path)).ok_or_else(outside)?;
            let compose = compose::read(&file, files, env, text(&mut table, "service").as_deref())?;
            (stack.services, warnings) = (compose.services, compose.warnings);
            let own = compose
                .own
                .ok_or_else(|| reading.broken("`service` names no service of the compose file"))?;
            DevContainer::of_service(own, Reading::of(&file), env, &mut warnings)?
        }
        _ => return Err(reading.broken("`dockerComposeFile` may name only one file")),
    };
    let users = ["remoteUser", "containerUser"].map(|key| text(&mut table, key));
    found.user = users.into_iter().flatten().next().or(found.user);
    for key in ["containerEnv", "remoteEnv"] {
        let pairs = table.shift_remove(key).and_then(|pairs| pairs.as_object().cloned()).unwrap_or_default();
        found.variables.extend(pairs.into_iter().filter_map(|(name, value)| Some((name, scalar(&value)?))));
    }
    for key in AT_CREATION {
        found.setup.extend(commands(&mut table, key, &reading)?);
    }
    let last = commands(&mut table, "postCreateCommand", &reading)?;
    if stack.services.is_empty() {
        found.setup.extend(last);
    } else if !last.is_empty() {
        let job = first_start_job(&last, &stack).map_err(|cause| reading.broken(cause))?;
        stack.services.insert("post-create".parse().map_err(Error::internal)?, job);
    }
    let after = Vec::from_iter(stack.services.keys().cloned());
    for (key, name) in AT_EACH_START {
        for (command, number) in commands(&mut table, key, &reading)?.into_iter().zip(1..) {
            let name = format!("{name}-{number}").try_into().map_err(Error::internal)?;
            stack.services.insert(
                name,
                ServiceSpec { command: Some(command), after: after.clone(), ..ServiceSpec::default() },
            );
        }
    }
    for port in ["forwardPorts", "appPort"].into_iter().flat_map(|key| items(table.shift_remove(key))) {
        let port = scalar(&port).unwrap_or_default();
        match port.trim_start_matches("localhost:").parse() {
            Ok(port) if stack.forwarded.contains(&port) => {}
            Ok(port) if stack.forwarded.len() < MAX_FORWARDED => stack.forwarded.push(port),
            _ => reading.ignored.push(format!("forwardPorts {port}")),
        }
    }
    reading.leave("", table, &DANGEROUS);
    Ok(DevContainer { stack, warnings: [reading.finish()?, warnings].concat(), ..found })
}

impl DevContainer {
    fn on(origin: Origin) -> Self {
        Self {
            origin,
            user: None,
            setup: Vec::new(),
            stack: Stack::default(),
            warnings: Vec::new(),
            variables: Vec::new(),
        }
    }

    /// Its command only keeps it alive, and its relative mounts bring the workspace.
    fn of_service(
        mut own: Table,
        mut reading: Reading<'_>,
        env: &Env,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        if let Some(build) = own.get_mut("build") {
            let context = build.as_str().or(build["context"].as_str()).unwrap_or(".").to_owned();
            let dockerfile = format!("{context}/{}", build["dockerfile"].as_str().unwrap_or("Dockerfile"));
            let args = compose::environment(build.get("args").cloned(), env);
            *build = serde_json::json!({"context": context, "dockerfile": dockerfile, "args": args, "target": build["target"]});
        }
        let found = Self {
            user: text(&mut own, "user"),
            variables: compose::environment(own.shift_remove("environment"), env).into_iter().collect(),
            ..Self::on(origin(&mut own, &reading)?)
        };
        own.retain(|key, _| !["command", "depends_on"].contains(&key.as_str()));
        let mounts = compose::binds(own.shift_remove("volumes")).into_iter().map(|(source, _)| source);
        let foreign = mounts.filter(|source| source.starts_with(['/', '~']));
        reading.refused.extend(foreign.map(|source| format!("the sandbox's own volumes {source}")));
        compose::leave(&mut reading, "the sandbox's own ", own);
        reading.finish().map(|more| warnings.extend(more)).map(|()| found)
    }

    /// `inherited` are those of its image.
    pub fn env(&self, inherited: &BTreeMap<String, String>) -> Result<Env> {
        let (mut all, mut own) = (inherited.clone(), Env::default());
        for (name, value) in &self.variables {
            let value = substitute(value, |kind, rest| {
                (kind == "containerEnv").then(|| look_up(rest, &all).unwrap_or_default())
            });
            let one = BTreeMap::from([(name.clone(), value.clone())]).try_into();
            own = one
                .and_then(|one| own.with(&one))
                .map_err(|cause| Error::invalid(format!("{NAME}.json: {cause}")))?;
            all.insert(name.clone(), value);
        }
        Ok(own)
    }
}

/// For commands that may need the services, which a set-up does not have. A fork or a later start finds its mark.
fn first_start_job(commands: &[CommandLine], stack: &Stack) -> std::result::Result<ServiceSpec, String> {
    let each = String::from_iter(commands.iter().map(|command| format!("(\n{command}\n) && ")));
    Ok(ServiceSpec {
        command: Some(
            format!("test -e ~/.post-create-done || {{ {each}: >~/.post-create-done; }}").try_into()?,
        ),
        once: true,
        after: stack.services.keys().cloned().collect(),
        wait_seconds: Some(JOB_SECONDS),
        ..ServiceSpec::default()
    })
}

fn text(table: &mut Table, key: &str) -> Option<String> {
    scalar(&table.shift_remove(key)?).filter(|text| !text.is_empty())
}

fn origin(table: &mut Table, reading: &Reading<'_>) -> Result<Origin> {
    let mut build =
        table.shift_remove("build").and_then(|build| build.as_object().cloned()).unwrap_or_default();
    let (image, file) = (text(table, "image"), text(&mut build, "dockerfile").or(text(table, "dockerFile")));
    let Some(file) = file else {
        let image = image
            .ok_or_else(|| reading.broken("it has no `image`, `build.dockerfile` or `dockerComposeFile`"))?;
        return image.parse().map(Origin::Image).map_err(|cause| reading.broken(cause));
    };
    let context = text(&mut build, "context").or(text(table, "context")).unwrap_or(".".into());
    let [file, context] = [file, context].map(|path| {
        reading.locate(&path).ok_or_else(|| reading.broken(format!("{path} is outside the project")))
    });
    let arguments = compose::environment(build.shift_remove("args"), &Env::default());
    let arguments = arguments.into_iter().map(|(name, value)| format!("--build-arg={name}={value}"));
    let options =
        arguments.chain(text(&mut build, "target").map(|target| format!("--target={target}"))).collect();
    table.extend(build.into_iter().map(|(key, value)| (format!("build.{key}"), value)));
    Ok(Origin::Dockerfile { file: file?, context: context?, options })
}

/// A shell line, a program with its arguments, or a table of either.
fn commands(table: &mut Table, key: &str, reading: &Reading<'_>) -> Result<Vec<CommandLine>> {
    let each = match table.shift_remove(key) {
        Some(Value::Object(named)) => named.into_values().collect(),
        one => Vec::from_iter(one),
    };
    let line = |command| match command {
        Value::String(line) => line,
        words => shell_line(items(Some(words)).iter().filter_map(scalar)),
    };
    let lines = each.into_iter().map(line).filter(|line| !line.trim().is_empty());
    lines.map(|line| line.try_into().map_err(|cause| reading.broken(format!("`{key}`: {cause}")))).collect()
}

/// Fills in each `${kind:rest}` that `value` knows.
fn substitute(mut text: &str, mut value: impl FnMut(&str, &str) -> Option<String>) -> String {
    let mut filled = String::new();
    while let Some((before, (inside, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        let (kind, rest) = inside.split_once(':').unwrap_or((inside, ""));
        let known = (filled.len() as u64 <= super::MAX_SIZE).then(|| value(kind, rest)).flatten();
        filled.extend([before, &known.unwrap_or_else(|| format!("${{{inside}}}"))]);
        text = after;
    }
    filled + text
}

/// `NAME`, or `NAME:default`.
fn look_up(wanted: &str, variables: &BTreeMap<String, String>) -> Option<String> {
    let (name, default) =
        wanted.split_once(':').map_or((wanted, None), |(name, default)| (name, Some(default)));
    variables.get(name).cloned().or(default.map(Into::into))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn parse(text: &str) -> Result<DevContainer> {
        let compose = "services: {app: {build: {context: .., args: [A=1]}, volumes: [..:/w], environment: [DB=db]}, db: {image: postgres}}";
        let files = |path: &Path| {
            let found = match path.file_name().and_then(|name| name.to_str()) {
                Some("compose.yaml") => compose,
                Some("wild.yaml") => "services: {app: {image: a, pid: host, volumes: [/run/docker.sock:/s]}}",
                _ => text,
            };
            Ok(Some(found.into()))
        };
        read(PLACES[0].as_ref(), &files, "shop", &Env::default())
    }

    #[test]
    fn a_usual_file_is_read_whole() {
        let found = parse(concat!(
            "\u{feff}// For format details, see the docs\r\n",
            r#"{ "name": "Shop", "image": "example.com/dev:1", /* the default */ "remoteUser": "dev", "containerUser": "root",
              "features": {"example.com/features/go:1": {}}, "mounts": [], "privileged": false,
              "containerEnv": {"A": "${containerWorkspaceFolder}/${localWorkspaceFolderBasename}", "T": "${localEnv:TOKEN}"},
              "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerEnv:A}", "E": "${localEnv:EDITOR:vi}", "GONE": null},
              "onCreateCommand": ["echo", "a b"], "postCreateCommand": {"one": "echo ${HOME}", "two": ["true"]},
              "postStartCommand": "npm start", "forwardPorts": [3000, "db:5432", 3000,],
            }"#
        ))
        .unwrap();
        assert_eq!(
            (&found.origin, found.user.as_deref()),
            (&Origin::Image("example.com/dev:1".parse().unwrap()), Some("dev"))
        );
        let env = found.env(&[("PATH".into(), "/bin".into())].into()).unwrap();
        assert_eq!(
            json!(env),
            json!({"A": "/workspace/shop", "E": "vi", "PATH": "/bin:/workspace/shop", "T": ""})
        );
        assert_eq!(json!(found.setup), json!(["echo 'a b'", "echo ${HOME}", "true"]));
        let stack = json!(found.stack);
        assert_eq!(
            json!([stack["services"]["post-start-1"]["command"], stack["forwarded"]]),
            json!(["npm start", [3000]])
        );
        assert!(
            ["no effect: forwardPorts db:5432, features", "empty: TOKEN"]
                .iter()
                .all(|text| found.warnings.concat().contains(text))
        );
    }

    #[test]
    fn the_sandbox_takes_the_place_of_its_compose_service() {
        let found = parse(r#"{"dockerComposeFile": "compose.yaml", "service": "app"}"#).unwrap();
        let (file, context, options) = ("Dockerfile".into(), PathBuf::new(), vec!["--build-arg=A=1".into()]);
        assert_eq!(found.origin, Origin::Dockerfile { file, context, options });
        assert_eq!(
            (found.stack.services.len(), json!(found.env(&BTreeMap::new()).unwrap())),
            (1, json!({"DB": "db"}))
        );
    }

    #[test]
    fn beside_services_its_last_command_waits_for_them_and_runs_once() {
        let text = r#"{"dockerComposeFile": "compose.yaml", "service": "app", "postCreateCommand": "echo ran # all"}"#;
        let DevContainer { setup, stack, .. } = parse(text).unwrap();
        let (job, home) = (&stack.services[&"post-create".parse().unwrap()], tempfile::tempdir().unwrap());
        let run = |()| {
            let line = job.command.as_deref().unwrap();
            std::process::Command::new("sh")
                .args(["-c", line])
                .env("HOME", home.path())
                .output()
                .unwrap()
                .stdout
        };
        assert_eq!([(); 2].map(run), [&b"ran\n"[..], b""]);
        assert_eq!(json!([setup, job.after, job.once]), json!([[], ["db"], true]));
    }

    #[test]
    fn what_reaches_the_host_is_refused_by_name() {
        let error = parse(r#"{"dockerComposeFile": "wild.yaml", "service": "app"}"#).err().unwrap();
        assert!(error.message.contains("own volumes /run/docker.sock, the sandbox's own pid"), "{error}");
        let error =
            parse(r#"{"image": "a", "initializeCommand": "id", "privileged": true, "mounts": ["x"]}"#)
                .err()
                .unwrap();
        assert!(
            error.to_string().starts_with("denied: ")
                && error.message.contains("initializeCommand, privileged, mounts")
        );
        let error = parse(r#"{"build": {"dockerfile": "Dockerfile", "context": "../.."}}"#).err().unwrap();
        assert!(error.message.contains("../.. is outside the project"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_under_any_key_is_read_or_named(
            key in "build|dockerFile|dockerComposeFile|service|remoteUser|containerEnv|postCreateCommand|postStartCommand|forwardPorts",
            value in r#"1|true|null|""|"\$\{é"|\[\]|\{\}|\[\[1\], null\]|\{"dockerfile": "a", "args": 1\}"#,
        ) {
            let error = parse(&format!(r#"{{"image": "a", "{key}": {value}}}"#)).err();
            prop_assert!(error.is_none_or(|error| error.message.starts_with(".devcontainer/")));
        }
    }
}
