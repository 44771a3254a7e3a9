//! Waits until a service is healthy, and says why if it is not.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::{self, Error, Name, Result, ServiceSpec};
use crate::sandbox::{Process, Sandbox};
use crate::wire::{Excerpt, Offsets, Report, Wait};

/// Some clients give up on a call after a minute.
const DEFAULT_WAIT: u64 = 40;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// How long a service that has no check must stay up.
const MIN_UPTIME: Duration = Duration::from_millis(300);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_LINES: usize = 20;

pub struct HealthCheck<'a> {
    pub name: &'a Name,
    pub spec: &'a ServiceSpec,
    pub sandbox: &'a Sandbox,
    pub process: &'a Process,
    pub cwd: &'a str,
    /// The service has no check of its own, but says that it is a server.
    pub needs_any_port: bool,
}

impl HealthCheck<'_> {
    pub async fn wait_until_healthy(&self) -> Result<()> {
        let seconds = self.spec.wait_seconds.map_or(DEFAULT_WAIT, |seconds| seconds.get());
        let began = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let cause = match self.process.describe().exit_code {
                Some(0) if self.spec.once => return Ok(()),
                // A server may have put itself in the background.
                None | Some(0) => match self.problem(began).await? {
                    None => return Ok(()),
                    Some(problem) if began.elapsed().as_secs() >= seconds => {
                        Some(format!("was not healthy after {seconds} s: {problem}"))
                    }
                    Some(_) => None,
                },
                Some(code) => Some(format!("exited with {code}")),
            };
            if let Some(cause) = cause {
                return Err(self.failure(&cause).await);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    /// Returns what is wrong with the service, or `None` if it is healthy.
    async fn problem(&self, began: Instant) -> Result<Option<String>> {
        let ServiceSpec { port, health, once, env, .. } = self.spec;
        let guest = &self.sandbox.guest;
        if *once {
            return Ok(Some("it is still running".into()));
        } else if port.is_some() || self.needs_any_port {
            let listening = guest.listening().await?;
            if !listening.iter().any(|&found| port.is_none_or(|port| found == u16::from(port))) {
                return Ok(Some(
                    port.map_or("no port listens".into(), |port| format!("port {port} does not listen")),
                ));
            }
        } else if health.is_none() && self.process.is_running() && began.elapsed() < MIN_UPTIME {
            return Ok(Some("it has only just started".into()));
        }
        let Some(line) = health else { return Ok(None) };
        let env = self.sandbox.spec.env.iter().chain(env.iter()).collect();
        let report = guest.run_internal_for(line, self.cwd, env, Vec::new(), CHECK_TIMEOUT).await?;
        let said = || api::abridged(&last_lines(&report), 500).into_owned();
        Ok((report.exit_code != Some(0))
            .then(|| format!("{} fails. {}", api::quoted(&api::abridged(line, 200)), said())))
    }

    async fn failure(&self, cause: &str) -> Error {
        let watch = self.sandbox.guest.watch(self.process.id.0, Offsets::default(), Wait::default());
        let log = watch.await.map(|report| last_lines(&report)).unwrap_or_default();
        let blocked = self.sandbox.guest.egress().map(|egress| egress.take_blocked()).unwrap_or_default();
        let reasons =
            blocked.into_iter().map(|blocked| blocked.reason).chain(self.sandbox.take_limit_notes());
        Error::unavailable(format!(
            "the service `{}` {}. Correct it where it is declared.{}\n{}",
            self.name,
            cause.trim_end_matches(['.', ' ']),
            String::from_iter(reasons.map(|reason| format!("\n{reason}"))),
            if log.is_empty() { "It logged nothing".into() } else { format!("Its log ended:\n{log}") }
        ))
    }
}

fn last_lines(Report { stdout, stderr, .. }: &Report) -> String {
    let of = |excerpt: &Excerpt| {
        let text = String::from_utf8_lossy(if excerpt.skipped == 0 { &excerpt.head } else { &excerpt.tail })
            .into_owned();
        let lines = Vec::from_iter(text.trim().lines().map(|line| api::printable(&api::abridged(line, 300))));
        lines[lines.len().saturating_sub(LAST_LINES)..].to_vec()
    };
    [of(stdout), of(stderr)].concat().join("\n")
}
