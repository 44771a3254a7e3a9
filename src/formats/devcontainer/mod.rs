//! Parses a project's `devcontainer.json`.

mod mounts;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use self::mounts::Mounts;
use super::compose;
use super::source_file::{FileReader, MAX_SIZE, SourceFile};
use super::values::{as_list, rewrite_strings, scalar_text, shell_line};
use crate::api::{
    CommandLine, Env, Error, GuestPath, ImageRef, MAX_FORWARDED, Result, ServiceSpec, Stack, Volumes,
    WORKDIR, Whole,
};

/// The value of `template` with which a caller asks for the project's dev container.
pub const NAME: &str = "devcontainer";
/// The paths at which a project may have the file, in order of preference.
pub const DEFAULT_PATHS: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];

const DANGEROUS_KEYS: [&str; 6] =
    ["initializeCommand", "privileged", "workspaceMount", "capAdd", "securityOpt", "runArgs"];
/// These keys are for an editor, or ask for what holds anyway.
const IRRELEVANT_KEYS: [&str; 13] = [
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
const CREATION_HOOKS: [&str; 2] = ["onCreateCommand", "updateContentCommand"];
const JOB_SECONDS: Whole<1, 3600> = Whole::of::<3600>();
/// This file is outside the home folder, which may be a volume that the next sandbox gets.
const POST_CREATE_MARKER: &str = "/var/tmp/.post-create-done";
const START_HOOKS: [(&str, &str); 2] =
    [("postStartCommand", "post-start"), ("postAttachCommand", "post-attach")];

type Table = Map<String, Value>;

pub struct DevContainer {
    pub origin: ImageSource,
    pub user: Option<String>,
    pub setup: Vec<CommandLine>,
    pub stack: Stack,
    pub volumes: Volumes,
    pub warnings: Vec<String>,
    /// The variables, in order. Each may refer to the image's variables, and to those before it.
    variables: Vec<(String, String)>,
}

/// Where a dev container's image comes from.
#[derive(Debug, PartialEq)]
pub enum ImageSource {
    Image(ImageRef),
    /// Paths are from the top of the project, and `options` are for `docker build`.
    Dockerfile {
        file: PathBuf,
        context: PathBuf,
        options: Vec<String>,
    },
}

/// Parses a `devcontainer.json`. `folder` is the project's name, and `env` holds the caller's variables.
pub fn read(file: &Path, files: FileReader<'_>, folder: &str, env: &Env) -> Result<DevContainer> {
    let mut source_file = SourceFile::new(file);
    let mut document =
        jsonc_parser::parse_to_serde_value::<Value>(&source_file.text(files)?, &Default::default())
            .map_err(|error| source_file.invalid(error))?;
    let mut withheld = Vec::new();
    rewrite_strings(&mut document, &mut |text| {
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
    let Value::Object(mut table) = document else { return Err(source_file.invalid("it holds no object")) };
    table.retain(|key, value| {
        !(IRRELEVANT_KEYS.contains(&key.as_str())
            || value.is_null()
            || key == "workspaceFolder" && *value == WORKDIR)
    });
    if !withheld.is_empty() {
        source_file.warnings.push(format!(
            "the user's own variables stay outside, so these are empty: {}",
            withheld.join(", ")
        ));
    }

    let mut stack = Stack::default();
    let mut warnings = Vec::new();
    let mut found = match &as_list(table.shift_remove("dockerComposeFile"))[..] {
        [] => DevContainer::new(origin(&mut table, &source_file)?),
        [compose] => {
            let outside = || source_file.invalid("`dockerComposeFile` is not a path in the project");
            let file = compose
                .as_str()
                .filter(|path| !path.is_empty())
                .and_then(|path| source_file.resolve_path(path))
                .ok_or_else(outside)?;
            let compose = compose::read(&file, files, env, take_text(&mut table, "service").as_deref())?;
            stack.services = compose.services;
            warnings = compose.warnings;
            let service = compose
                .sandbox_service
                .ok_or_else(|| source_file.invalid("`service` names no service of the compose file"))?;
            DevContainer::from_compose_service(service, SourceFile::new(&file), env, &mut warnings)?
        }
        _ => return Err(source_file.invalid("`dockerComposeFile` may name only one file")),
    };
    let users = ["remoteUser", "containerUser"].map(|key| take_text(&mut table, key));
    found.user = users.into_iter().flatten().next().or(found.user);
    for key in ["containerEnv", "remoteEnv"] {
        let pairs = table.shift_remove(key).and_then(|pairs| pairs.as_object().cloned()).unwrap_or_default();
        found
            .variables
            .extend(pairs.into_iter().filter_map(|(name, value)| Some((name, scalar_text(&value)?))));
    }
    for key in CREATION_HOOKS {
        found.setup.extend(commands(&mut table, key, &source_file)?);
    }
    let last = commands(&mut table, "postCreateCommand", &source_file)?;
    let last = if stack.services.is_empty() {
        found.setup.extend(last);
        Vec::new()
    } else {
        last
    };
    let workspace = table.get("workspaceFolder").and_then(scalar_text).filter(|path| path.len() > 1);
    let workspace = workspace.unwrap_or_else(|| format!("/workspaces/{folder}"));
    let mounts = Mounts::read(as_list(table.shift_remove("mounts")), &workspace, &mut source_file)
        .map_err(|cause| source_file.invalid(cause))?;
    found.volumes = mounts.volumes;
    make_folders(&mounts.folders, &mut found.setup, &mut stack)
        .map_err(|cause| source_file.invalid(cause))?;
    if !last.is_empty() {
        let job = first_start_job(&last, &stack).map_err(|cause| source_file.invalid(cause))?;
        stack.services.insert("post-create".parse().map_err(Error::internal)?, job);
    }
    let after = Vec::from_iter(stack.services.keys().cloned());
    for (key, name) in START_HOOKS {
        for (command, number) in commands(&mut table, key, &source_file)?.into_iter().zip(1..) {
            let name = format!("{name}-{number}").try_into().map_err(Error::internal)?;
            stack.services.insert(
                name,
                ServiceSpec { command: Some(command), after: after.clone(), ..ServiceSpec::default() },
            );
        }
    }
    for port in ["forwardPorts", "appPort"].into_iter().flat_map(|key| as_list(table.shift_remove(key))) {
        let port = scalar_text(&port).unwrap_or_default();
        match port.trim_start_matches("localhost:").parse() {
            Ok(port) if stack.forwarded.contains(&port) => {}
            Ok(port) if stack.forwarded.len() < MAX_FORWARDED => stack.forwarded.push(port),
            _ => source_file.ignored.push(format!("forwardPorts {port}")),
        }
    }
    source_file.report_unused_keys("", table, &DANGEROUS_KEYS);
    Ok(DevContainer { stack, warnings: [source_file.finish()?, warnings].concat(), ..found })
}

impl DevContainer {
    fn new(origin: ImageSource) -> Self {
        Self {
            origin,
            user: None,
            setup: Vec::new(),
            stack: Stack::default(),
            volumes: Volumes::default(),
            warnings: Vec::new(),
            variables: Vec::new(),
        }
    }

    /// Builds a dev container from the compose service that the sandbox replaces. The service's command only keeps it
    /// alive, and its relative mounts bring the workspace, so both are dropped.
    fn from_compose_service(
        mut service: Table,
        mut source_file: SourceFile<'_>,
        env: &Env,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        if let Some(build) = service.get_mut("build") {
            let context = build.as_str().or(build["context"].as_str()).unwrap_or(".").to_owned();
            let dockerfile = format!("{context}/{}", build["dockerfile"].as_str().unwrap_or("Dockerfile"));
            let args = compose::environment(build.get("args").cloned(), env);
            *build = serde_json::json!({"context": context, "dockerfile": dockerfile, "args": args, "target": build["target"]});
        }
        let found = Self {
            user: take_text(&mut service, "user"),
            variables: compose::environment(service.shift_remove("environment"), env).into_iter().collect(),
            ..Self::new(origin(&mut service, &source_file)?)
        };
        service.retain(|key, _| !["command", "depends_on"].contains(&key.as_str()));
        let mounts =
            compose::bind_mounts(service.shift_remove("volumes")).into_iter().map(|(source, _)| source);
        let foreign = mounts.filter(|source| source.starts_with(['/', '~']));
        source_file.refused.extend(foreign.map(|source| format!("the sandbox's own volumes {source}")));
        compose::report_unused_keys(&mut source_file, "the sandbox's own ", service);
        warnings.extend(source_file.finish()?);
        Ok(found)
    }

    /// Makes a plain folder of each volume whose path matches, and warns of that with the reason.
    pub fn drop_volumes(&mut self, matches: impl Fn(&GuestPath) -> bool, reason: &str) {
        for (name, path) in self.volumes.extract_if(.., |_, path| matches(path)) {
            self.warnings.push(format!("the volume `{name}` is left out, since {path} {reason}"));
        }
    }

    /// Returns the dev container's variables with their references filled in. `inherited` holds the image's variables.
    pub fn env(&self, inherited: &BTreeMap<String, String>) -> Result<Env> {
        let mut all = inherited.clone();
        let mut own = Env::default();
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

/// Has the mounts' folders made before the dev container's first command, which may expect them. A folder that the user
/// may not make stops nothing.
fn make_folders(
    folders: &[GuestPath],
    setup: &mut Vec<CommandLine>,
    stack: &mut Stack,
) -> std::result::Result<(), String> {
    if folders.is_empty() {
        return Ok(());
    }
    let command =
        format!("mkdir -p {} || true", shell_line(folders.iter().map(ToString::to_string))).try_into()?;
    if setup.is_empty() {
        let job = ServiceSpec { command: Some(command), once: true, ..ServiceSpec::default() };
        stack.services.insert("make-folders".to_owned().try_into()?, job);
    } else {
        setup.insert(0, command);
    }
    Ok(())
}

/// Builds a job for commands that may need the services, which a set-up does not have. The job leaves a marker file, so
/// a fork or a later start skips the commands.
fn first_start_job(commands: &[CommandLine], stack: &Stack) -> std::result::Result<ServiceSpec, String> {
    let each = String::from_iter(commands.iter().map(|command| format!("(\n{command}\n) && ")));
    Ok(ServiceSpec {
        command: Some(
            format!("test -e {POST_CREATE_MARKER} || {{ {each}: >{POST_CREATE_MARKER}; }}").try_into()?,
        ),
        once: true,
        after: stack.services.keys().cloned().collect(),
        wait_seconds: Some(JOB_SECONDS),
        ..ServiceSpec::default()
    })
}

fn take_text(table: &mut Table, key: &str) -> Option<String> {
    scalar_text(&table.shift_remove(key)?).filter(|text| !text.is_empty())
}

fn origin(table: &mut Table, source_file: &SourceFile<'_>) -> Result<ImageSource> {
    let mut build =
        table.shift_remove("build").and_then(|build| build.as_object().cloned()).unwrap_or_default();
    let image = take_text(table, "image");
    let file = take_text(&mut build, "dockerfile").or(take_text(table, "dockerFile"));
    let Some(file) = file else {
        let image = image.ok_or_else(|| {
            source_file.invalid("it has no `image`, `build.dockerfile` or `dockerComposeFile`")
        })?;
        return image.parse().map(ImageSource::Image).map_err(|cause| source_file.invalid(cause));
    };
    let context = take_text(&mut build, "context").or(take_text(table, "context")).unwrap_or(".".into());
    let [file, context] = [file, context].map(|path| {
        source_file
            .resolve_path(&path)
            .ok_or_else(|| source_file.invalid(format!("{path} is outside the project")))
    });
    let arguments = compose::environment(build.shift_remove("args"), &Env::default());
    let arguments = arguments.into_iter().map(|(name, value)| format!("--build-arg={name}={value}"));
    let options =
        arguments.chain(take_text(&mut build, "target").map(|target| format!("--target={target}"))).collect();
    table.extend(build.into_iter().map(|(key, value)| (format!("build.{key}"), value)));
    Ok(ImageSource::Dockerfile { file: file?, context: context?, options })
}

/// Takes the commands under `key`, which holds a shell line, a program with its arguments, or a table of either.
fn commands(table: &mut Table, key: &str, source_file: &SourceFile<'_>) -> Result<Vec<CommandLine>> {
    let each = match table.shift_remove(key) {
        Some(Value::Object(named)) => named.into_values().collect(),
        one => Vec::from_iter(one),
    };
    let line = |command| match command {
        Value::String(line) => line,
        words => shell_line(as_list(Some(words)).iter().filter_map(scalar_text)),
    };
    let lines = each.into_iter().map(line).filter(|line| !line.trim().is_empty());
    lines
        .map(|line| line.try_into().map_err(|cause| source_file.invalid(format!("`{key}`: {cause}"))))
        .collect()
}

/// Fills in each `${kind:rest}` that `value` knows.
fn substitute(mut text: &str, mut value: impl FnMut(&str, &str) -> Option<String>) -> String {
    let mut filled = String::new();
    while let Some((before, (inside, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        let (kind, rest) = inside.split_once(':').unwrap_or((inside, ""));
        let known = (filled.len() as u64 <= MAX_SIZE).then(|| value(kind, rest)).flatten();
        filled.extend([before, &known.unwrap_or_else(|| format!("${{{inside}}}"))]);
        text = after;
    }
    filled + text
}

/// Looks up a variable that is written as `NAME` or `NAME:default`.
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
        read(DEFAULT_PATHS[0].as_ref(), &files, "shop", &Env::default())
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
            (&ImageSource::Image("example.com/dev:1".parse().unwrap()), Some("dev"))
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
        assert_eq!(found.origin, ImageSource::Dockerfile { file, context, options });
        assert_eq!(
            (found.stack.services.len(), json!(found.env(&BTreeMap::new()).unwrap())),
            (1, json!({"DB": "db"}))
        );
    }

    #[test]
    fn beside_services_its_last_command_waits_for_them_and_runs_once() {
        let text = r#"{"dockerComposeFile": "compose.yaml", "service": "app", "postCreateCommand": "echo ran # all"}"#;
        let DevContainer { setup, stack, .. } = parse(text).unwrap();
        let job = &stack.services[&"post-create".parse().unwrap()];
        let home = tempfile::tempdir().unwrap();
        let run = |()| {
            let line = job.command.as_deref().unwrap().replace("/var/tmp", "~");
            std::process::Command::new("sh")
                .args(["-c", &line])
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
        let error = parse(r#"{"image": "a", "initializeCommand": "id", "privileged": true}"#).err().unwrap();
        assert!(
            error.to_string().starts_with("denied: ")
                && error.message.contains("initializeCommand, privileged")
        );
        let error = parse(r#"{"build": {"dockerfile": "Dockerfile", "context": "../.."}}"#).err().unwrap();
        assert!(error.message.contains("../.. is outside the project"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_under_any_key_is_read_or_named(
            key in "build|dockerFile|dockerComposeFile|service|remoteUser|containerEnv|postCreateCommand|postStartCommand|forwardPorts|mounts|workspaceFolder",
            value in r#"1|true|null|""|"\$\{é"|\[\]|\{\}|\[\[1\], null\]|\{"dockerfile": "a", "args": 1\}"#,
        ) {
            let error = parse(&format!(r#"{{"image": "a", "{key}": {value}}}"#)).err();
            prop_assert!(error.is_none_or(|error| error.message.starts_with(".devcontainer/")));
        }
    }
}
