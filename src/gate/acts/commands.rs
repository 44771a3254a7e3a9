//! Running commands and code, and giving them input.

use super::act::{Act, about, names, text};
use crate::api::audit::Arguments;
use crate::api::{self, Env, Exec, Operation, Process, RunCode};
use crate::policy::CallAttributes;

impl Act for Exec {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            command: Some(self.command.to_string()),
            cwd: text(&self.cwd),
            user: text(&self.user),
            env_names: names(self.env.as_ref()),
            bytes: self.stdin.as_ref().map(|stdin| stdin.len()),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes {
            command: Some(&self.command),
            stdin: self.stdin.as_deref(),
            ..CallAttributes::default()
        }
    }

    fn details(&self) -> Vec<String> {
        let variables = self.env.iter().flat_map(Env::iter).map(|(name, value)| format!("{name}={value}"));
        let input = self.stdin.iter().map(|stdin| format!("stdin {}", api::abridged(stdin, 1000)));
        let user = self.user.iter().map(|user| format!("user {user}"));
        self.cwd.iter().map(|cwd| format!("cwd {cwd}")).chain(user).chain(variables).chain(input).collect()
    }

    fn approval_key(&self) -> Option<String> {
        text(&self.stdin)
    }

    fn env(&self) -> Option<&Env> {
        self.env.as_ref()
    }
}

impl Act for Process {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            action: Some(self.action),
            process: self.process_id,
            signal: self.signal,
            bytes: self.input.as_ref().map(|input| input.len()),
            ..about(&self.sandbox_id)
        }
    }

    /// Whatever reads the input may be a shell.
    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes {
            command: self.input.as_deref(),
            runs_code: self.input.is_some(),
            ..CallAttributes::default()
        }
    }

    fn details(&self) -> Vec<String> {
        let process = self.process_id.iter().map(|id| format!("process {id}"));
        let signal = self.signal.iter().map(|signal| format!("signal {}", signal.number()));
        let input = self.input.iter().map(|input| format!("input {}", api::abridged(input, 1000)));
        [format!("action {:?}", self.action).to_lowercase()]
            .into_iter()
            .chain(process)
            .chain(signal)
            .chain(input)
            .collect()
    }

    fn approval_key(&self) -> Option<String> {
        text(&self.input)
    }
}

impl Act for RunCode {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        let command = Some(self.code.to_string());
        let language = Some(self.language.unwrap_or_default());
        Arguments { command, language, ..about(&self.sandbox_id) }
    }

    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes { runs_code: true, ..CallAttributes::default() }
    }

    fn script(&self) -> Option<&str> {
        Some(&self.code)
    }
}
