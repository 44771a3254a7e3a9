//! Works out all that one start of an agent needs, and fails before any sandbox exists if something is missing.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::{Value, json};

use super::file::{AgentFile, HomePath, Login, Overrides};
use super::home::{Home, variable};
use super::login::KeptLogin;
use super::models::{self, Requests, UsersModel};
use super::secrets::SecretFilter;
use super::settings::{HomeFiles, fill, merge};
use crate::api::{
    AgentAccess, Allowance, Caller, CommandLine, Env, Error, GuestPath, HomeFile, LoginAccess, ModelRoute,
    Name, Project, Result, Secrets, Volumes, shell_word,
};

/// By these variables a program tells what its terminal can do.
const TERMINAL_VARIABLES: [&str; 9] = [
    "COLORTERM",
    "COLORFGBG",
    "NO_COLOR",
    "TERM_PROGRAM",
    "TERM_PROGRAM_VERSION",
    "LC_TERMINAL",
    "KITTY_WINDOW_ID",
    "VTE_VERSION",
    "WT_SESSION",
];

pub struct LaunchOptions<'a> {
    pub name: &'a Name,
    pub args: &'a [String],
    /// The folder that the agent works in.
    pub workdir: &'a Path,
    pub login: LoginChoice,
    /// The user has chosen what the sandbox has in it, so the program need not be on the host.
    pub has_own_files: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoginChoice {
    /// The kept login is used if no model is ready without it.
    WithoutKey,
    Kept,
    /// The agent runs only to log in.
    New,
}

pub struct Launch {
    pub access: AgentAccess,
    pub keys: Secrets,
    /// The hosts of the agent's routes.
    pub hosts: Vec<Allowance>,
    pub command: CommandLine,
    pub env: Env,
    pub files: Vec<HomeFile>,
    /// Where the sandbox has each of the login's files, by the path that the agent's file gives.
    pub login_files: Vec<(String, GuestPath)>,
    pub volumes: Volumes,
    pub link_hosts: Vec<String>,
    pub notes: Vec<String>,
}

impl Launch {
    pub fn prepare(
        caller: &Caller,
        project: &Project,
        kept: &KeptLogin,
        options: &LaunchOptions<'_>,
    ) -> Result<Self> {
        let name = options.name;
        let (agent, source) = AgentFile::find(caller, name)?;
        let home = Home { caller, moved: &agent.moved, workdir: options.workdir };
        let command = command_line(&agent, &home, project, options)?;
        let mut models =
            models::find(&agent.models, &home, Path::new(&source).is_absolute().then_some(&source))?;
        let all_keys =
            Vec::from_iter(models.iter().flat_map(|model| &model.keys).map(|key| key.secret.clone()));
        let login = choose_login(&agent, &models, kept, options)?;
        match login {
            Some(_) => {
                models.retain(|model| model.set_by.is_some());
                models.iter_mut().for_each(|model| model.keys.clear());
            }
            None => models.retain(UsersModel::is_ready),
        }

        let is_new = options.login == LoginChoice::New;
        let of_login = || login.iter().flat_map(|login| &login.routes).map(Requests::of_route);
        let to_models = Vec::from_iter(models.iter().flat_map(UsersModel::routes).chain(of_login()));
        let for_tokens = login
            .map(|Login { token_url, .. }| Requests::new(&token_url.0, &["POST".into()], token_url.0.path()));
        let for_setup = login.iter().filter(|_| is_new).flat_map(|login| &login.setup_routes);
        let others = Vec::from_iter(agent.routes.iter().chain(for_setup).map(Requests::of_route));
        let rules = Vec::from_iter(to_models.iter().chain(&for_tokens).chain(&others).map(Requests::rule));
        let hosts =
            rules.iter().filter_map(|rule| rule["host"].as_str()?.to_owned().try_into().ok()).collect();
        let checked_routes =
            to_models.iter().filter(|_| !agent.provider_may_fetch).map(Requests::place).collect();
        let gateways = models.iter().filter(|users| login.is_some() && users.model.takes_login);
        let tokens = of_login()
            .chain(gateways.flat_map(UsersModel::routes))
            .map(|route| route.credential(json!({"from_file": kept.access_file().to_string_lossy()})));
        let credentials = Vec::from_iter(models.iter().flat_map(UsersModel::credentials).chain(tokens));
        let login_access = for_tokens.as_ref().map(Requests::place).map(|token_route| LoginAccess {
            token_route,
            access_file: kept.access_file(),
            refresh_file: kept.refresh_file(),
            is_new,
        });
        let shown = Vec::from_iter(
            agent.show.iter().map(|folder| home.locate(folder).to_string_lossy().into_owned()),
        );
        let config =
            toml::to_string(&json!({"rules": rules, "credentials": credentials, "host": {"show": shown}}))
                .map_err(Error::internal)?;
        let of_login = login.and_then(|login| login.routes.first()).map(|route| ModelRoute {
            method: route.methods.last().cloned().unwrap_or_default(),
            url: route.target.to_string(),
            set_by: None,
            has_key: true,
        });
        let first_routes = models.iter().filter_map(UsersModel::first_route).chain(of_login).collect();

        let project = options.workdir.to_string_lossy();
        let files =
            HomeFiles { home: &home, filter: SecretFilter(all_keys.iter().collect()), project: &project };
        let (mut files, notes) = files.build(&agent, overrides(&agent, &models, login))?;
        if let Some(login) = login.filter(|_| !is_new) {
            files.extend(kept.home_files(login, &home)?);
        }
        Ok(Self {
            access: AgentAccess {
                name: name.clone(),
                source,
                config,
                models: first_routes,
                checked_routes,
                login: login_access,
            },
            keys: models
                .iter()
                .flat_map(|model| &model.keys)
                .map(|key| (key.variable.clone(), key.secret.clone()))
                .collect(),
            hosts,
            command,
            env: environment(&agent, &models, login)?,
            files,
            login_files: login
                .iter()
                .flat_map(|login| &login.files)
                .map(|file| Ok((file.0.to_string(), home.guest_path(file)?)))
                .collect::<Result<_>>()?,
            volumes: agent
                .conversations
                .iter()
                .map(|(name, folder)| Ok((name.clone(), home.guest_path(folder)?)))
                .collect::<Result<_>>()?,
            link_hosts: agent.link_hosts.clone(),
            notes,
        })
    }
}

/// Returns the command that runs the host's program where the sandbox has that, and else the sandbox's own of that name.
fn command_line(
    agent: &AgentFile,
    home: &Home<'_>,
    project: &Project,
    options: &LaunchOptions<'_>,
) -> Result<CommandLine> {
    let caller = home.caller;
    let program = caller.expand(&agent.program);
    let is_program = |file: &std::path::PathBuf| {
        file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
    };
    let on_host =
        caller.path_outside(project).into_iter().map(|folder| folder.join(&program)).find(is_program);
    let install = agent.install.as_ref().map(|command| format!(" with `{command}`")).unwrap_or_default();
    if on_host.is_none() && !options.has_own_files {
        return Err(Error::not_found(format!(
            "`{}` is not on your PATH. Install it{install}, or name a --template that has it",
            agent.program
        )));
    }
    let name = shell_word(&program.file_name().unwrap_or_default().to_string_lossy());
    let path = on_host.map_or(name.clone(), |path| shell_word(&path.to_string_lossy()));
    let missing = shell_word(&format!(
        "fumehood: this sandbox has no `{}`. Use --template host, or have --setup install it{install}",
        agent.program
    ));
    let folders = agent
        .conversations
        .values()
        .map(|folder| format!("mkdir -p ~/{}; ", shell_word(&home.inside(folder).to_string_lossy())));
    let moved = home.moving_variables().map(|(name, folder)| {
        format!("export {}=\"$HOME\"/{}; ", shell_word(name), shell_word(&folder.to_string_lossy()))
    });
    let preparation = String::from_iter(folders.chain(moved));
    let args = match agent.login.as_ref().filter(|_| options.login == LoginChoice::New) {
        Some(login) => login.args.clone(),
        None => [&agent.args, options.args].concat(),
    };
    let args = String::from_iter(args.iter().map(|word| format!(" {}", shell_word(word))));
    let line = format!(
        "{preparation}program=$(command -v {path} || command -v {name}) || {{ echo {missing} >&2; exit 127; }}\n{}\nexec \"$program\" \"$@\"{args}",
        agent.prepare
    );
    line.try_into().map_err(|_| {
        Error::limit(
            "the agent's arguments are too long, or hold a NUL. Put a long prompt in a file of the project",
        )
    })
}

/// Returns the agent's login if that is to be used, which it is where no model is ready without one.
fn choose_login<'a>(
    agent: &'a AgentFile,
    models: &[UsersModel<'_>],
    kept: &KeptLogin,
    options: &LaunchOptions<'_>,
) -> Result<Option<&'a Login>> {
    let name = options.name;
    match &agent.login {
        Some(login) if options.login != LoginChoice::WithoutKey => Ok(Some(login)),
        None if options.login != LoginChoice::WithoutKey => {
            Err(Error::invalid(format!("the agent {name} has no login. Leave --login out")))
        }
        _ if agent.models.is_empty() && agent.login.is_none() || models.iter().any(UsersModel::is_ready) => {
            Ok(None)
        }
        Some(login) if kept.exists() => Ok(Some(login)),
        login => {
            let variables = models.iter().filter_map(|users| users.unset.first().map(String::as_str));
            let set = Some(Vec::from_iter(variables).join(" or "))
                .filter(|names| !names.is_empty())
                .map(|names| format!("export {names}"));
            let log_in =
                login.as_ref().map(|_| format!("log in once inside with `fumehood agent {name} --login`"));
            let remedy = Vec::from_iter(set.into_iter().chain(log_in)).join(", or ");
            let remedy = if remedy.is_empty() { "set its base URL" } else { &remedy };
            Err(Error::not_found(format!("{name} has no API key and no login for its sandboxes: {remedy}")))
        }
    }
}

fn environment(agent: &AgentFile, models: &[UsersModel<'_>], login: Option<&Login>) -> Result<Env> {
    let names = TERMINAL_VARIABLES.into_iter().chain(agent.pass_env.iter().map(String::as_str));
    let passed = names.filter_map(|name| Some((name.to_owned(), variable(name)?)));
    let of_models = models.iter().flat_map(|users| {
        users.model.env.iter().map(|(name, value)| (name, value.replace("{url}", users.url.text())))
    });
    let all = agent
        .env
        .iter()
        .chain(passed)
        .chain(of_models)
        .chain(login.iter().flat_map(|login| login.env.iter()));
    BTreeMap::from_iter(all).try_into().map_err(Error::invalid)
}

fn overrides(
    agent: &AgentFile,
    models: &[UsersModel<'_>],
    login: Option<&Login>,
) -> BTreeMap<HomePath, Value> {
    let mut all = BTreeMap::new();
    let mut add = |set: &Overrides, url: &str| {
        for (path, values) in set {
            merge(all.entry(path.clone()).or_insert(Value::Null), fill(&values.clone().into(), "{url}", url));
        }
    };
    add(&agent.set, "");
    models.iter().filter(|_| login.is_none()).for_each(|users| add(&users.model.set, users.url.text()));
    login.iter().for_each(|login| add(&login.set, ""));
    all
}
