//! Waiting until a service is healthy, and saying why it is not.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::{self, Error, Name, Result, ServiceSpec};
use crate::service::processes::Process;
use crate::service::sandbox::Sandbox;
use crate::wire::{Excerpt, Offsets, Report, Request, Wait};

/// Some clients give up on a call after a minute.
const DEFAULT_WAIT: u64 = 40;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// How long one that has no check must stay up, and how long one check may take.
const SETTLING: Duration = Duration::from_millis(300);
const CHECK_TIME: Duration = Duration::from_secs(10);
const LAST_LINES: usize = 20;

pub struct Patient<'a> {
    pub name: &'a Name,
    pub spec: &'a ServiceSpec,
    pub sandbox: &'a Sandbox,
    pub process: &'a Process,
    pub cwd: &'a str,
    /// It has no check of its own, but says that it is a server.
    pub needs_any_port: bool,
}

impl Patient<'_> {
    pub async fn recover(&self) -> Result<()> {
        let seconds = self.spec.wait_seconds.map_or(DEFAULT_WAIT, |seconds| seconds.get());
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let verdict = match self.process.describe().exit_code {
                Some(0) if self.spec.once => return Ok(()),
                // A server may have put itself in the background.
                None | Some(0) => match self.symptom(began).await? {
                    None => return Ok(()),
                    Some(symptom) if began.elapsed().as_secs() >= seconds => {
                        Some(format!("was not healthy after {seconds} s: {symptom}"))
                    }
                    Some(_) => None,
                },
                Some(code) => Some(format!("exited with {code}")),
            };
            if let Some(verdict) = verdict {
                return Err(self.failure(&verdict).await);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    /// `None` if it is healthy.
    async fn symptom(&self, began: Instant) -> Result<Option<String>> {
        let (ServiceSpec { port, health, once, env, .. }, guest) = (self.spec, &self.sandbox.guest);
        if *once {
            return Ok(Some("it is still running".into()));
        } else if port.is_some() || self.needs_any_port {
            let listening = guest.listening().await?;
            if !listening.iter().any(|&found| port.is_none_or(|port| found == u16::from(port))) {
                return Ok(Some(
                    port.map_or("no port listens".into(), |port| format!("port {port} does not listen")),
                ));
            }
        } else if health.is_none() && self.process.is_running() && began.elapsed() < SETTLING {
            return Ok(Some("it has only just started".into()));
        }
        let Some(line) = health else { return Ok(None) };
        let env = self.sandbox.origin.makeup.env.iter().chain(env.iter()).collect();
        let report = guest.try_aside(line, self.cwd, env, Vec::new(), CHECK_TIME).await?;
        let said = || api::abridged(&last_lines(&report), 500).into_owned();
        Ok((report.exit_code != Some(0))
            .then(|| format!("{} fails. {}", api::quoted(&api::abridged(line, 200)), said())))
    }

    async fn failure(&self, verdict: &str) -> Error {
        let watch =
            Request::Watch { pid: self.process.id.0, from: Offsets::default(), wait: Wait::default() };
        let log =
            self.sandbox.guest.report(watch).await.map(|report| last_lines(&report)).unwrap_or_default();
        let blocked = self.sandbox.guest.egress().map(|egress| egress.take_blocked()).unwrap_or_default();
        let reasons = blocked.into_iter().map(|blocked| blocked.reason).chain(self.sandbox.notes());
        Error::unavailable(format!(
            "the service `{}` {}. Correct it where it is declared.{}\n{}",
            self.name,
            verdict.trim_end_matches(['.', ' ']),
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
