//! `run_code`: an interpreter for each language, which a small driver keeps alive between calls.
//!
//! The driver travels in a variable, so the image needs nothing but the language. It is as untrusted as the
//! code that it runs.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::processes::{Job, Process, Role, millis};
use super::recording::Step;
use super::sandbox::{Lease, Sandbox};
use super::{commands, guest};
use crate::api::{
    self, CodeResult, CommandResult, Error, Language, Picture, Result, RunCode, Signal, WORKDIR,
};
use crate::gate::Permit;
use crate::util;
use crate::wire::{self, Plumbing, Reply, Request};

/// Some clients give up on a call after a minute.
const DEFAULT_TIMEOUT: u64 = 45;
/// How long interrupted code may take to stop.
const GRACE: Duration = Duration::from_secs(3);
/// The drivers keep within these.
const MAX_TEXT: usize = 96 << 10;
const MAX_IMAGES: usize = 8;
const MAX_IMAGE: usize = 5_000_000;
const MAX_HEARD: usize = 2 * MAX_IMAGES * MAX_IMAGE;
const NOT_FOUND: i32 = 127;
const STATE_IS_GONE: &str = "its variables and imports are gone, and";

/// Each language runs one piece of code at a time.
#[derive(Default)]
pub struct Turns {
    python: Mutex<()>,
    javascript: Mutex<()>,
}

struct Driver {
    program: &'static str,
    template: &'static str,
    line: &'static str,
    source: &'static str,
}

const PYTHON: Driver = Driver {
    program: "python3",
    template: "python",
    line: r#"for python in .venv/bin/python venv/bin/python python3 python; do
        command -v $python >/dev/null && exec $python -uc 'import os; exec(os.environ.pop("FUMEHOOD_DRIVER"))'
    done; exit 127"#,
    source: include_str!("driver.py"),
};

const JAVASCRIPT: Driver = Driver {
    program: "node",
    template: "node",
    line: "exec node -e 'eval([process.env.FUMEHOOD_DRIVER, delete process.env.FUMEHOOD_DRIVER][0])'",
    source: include_str!("driver.cjs"),
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    id: u64,
    result: Option<String>,
    error: Option<String>,
    images: Vec<String>,
}

pub async fn run((sandbox, permit): (Lease, Permit<RunCode>)) -> Result<CodeResult> {
    let (language, began) = (permit.language.unwrap_or_default(), Instant::now());
    let seconds = permit.timeout_seconds.map_or(DEFAULT_TIMEOUT, |seconds| seconds.get());
    let (turn, driver) = match language {
        Language::Python => (&sandbox.interpreters.python, PYTHON),
        Language::Javascript => (&sandbox.interpreters.javascript, JAVASCRIPT),
    };
    let deadline = began + Duration::from_secs(seconds);
    let busy = |_| Error::conflict(format!("earlier {language} code is still running. Try again after that"));
    let _turn = timeout_at(deadline, turn.lock()).await.map_err(busy)?;

    let (process, mut notes) = interpreter(&sandbox, &permit, language, &driver).await?;
    let (answer, timed_out) = match converse(&sandbox, &process, &permit, deadline).await {
        Ok(outcome) => outcome,
        Err(error) => return Err(sandbox.explain(error).await),
    };
    if answer.is_none() && timeout(GRACE / 10, process.ended()).await.is_err() {
        Job::of(&sandbox, &process).kill().await;
    }
    let CommandResult { exit_code, stdout, stderr, truncated, blocked, listening, notes: more, .. } =
        commands::read(&sandbox, &process, None).await?;
    if answer.is_none() && exit_code == Some(NOT_FOUND) {
        return Err(Error::unavailable(format!(
            "this sandbox has no {}. Install it, or use the template `{}`",
            driver.program, driver.template
        )));
    }
    notes.extend(more);
    match exit_code {
        Some(_) => {
            notes.push(format!("the interpreter has ended: {STATE_IS_GONE} the next call starts a new one"))
        }
        None if timed_out => {
            notes.push(format!("the code was interrupted after {seconds} s. Its variables are kept"))
        }
        None => {}
    }
    let Answer { result, error, images, .. } = answer.unwrap_or_else(|| {
        let cause = match timed_out {
            true => format!(
                "the code ran for its {seconds} s and ignored the interrupt, so the interpreter was killed"
            ),
            false => format!("the interpreter exited with {}", exit_code.unwrap_or_default()),
        };
        Answer { error: Some(cause), ..Answer::default() }
    });
    sandbox.journal.record(|| Step::Code { request: RunCode::clone(&permit), has_failed: error.is_some() });
    let truncated = truncated
        || [&result, &error].into_iter().flatten().any(|text| api::abridged(text, MAX_TEXT) != **text);
    let [result, error] = [result, error].map(|text| text.map(|text| api::abridged(&text, MAX_TEXT).into()));
    Ok(CodeResult {
        images: images.into_iter().take(MAX_IMAGES).filter_map(picture).collect(),
        duration_ms: millis(began.elapsed()),
        stdout,
        stderr,
        result,
        error,
        timed_out,
        truncated,
        blocked,
        listening,
        notes,
    })
}

/// With a note if it takes the place of one whose end no caller has heard of.
async fn interpreter(
    sandbox: &Arc<Sandbox>,
    permit: &Permit<RunCode>,
    language: Language,
    driver: &Driver,
) -> Result<(Arc<Process>, Vec<String>)> {
    let role = Role::Interpreter(language);
    let notes = match sandbox.processes.latest(&role) {
        Some(process) if process.is_running() => return Ok((process, Vec::new())),
        Some(ended) if !ended.reported.load(Ordering::Relaxed) => {
            vec![format!("the interpreter had ended: {STATE_IS_GONE} this ran in a new one")]
        }
        _ => Vec::new(),
    };
    let env = vec![("FUMEHOOD_DRIVER".into(), driver.source.into())];
    let command = wire::Command {
        pid: 0,
        line: driver.line.into(),
        cwd: WORKDIR.into(),
        env,
        plumbing: Plumbing::Dialogue,
    };
    let process =
        commands::station(sandbox, permit, (role, &format!("run_code's {language}")), command).await?;
    Ok((process, notes))
}

/// The answer, unless the interpreter has ended or will not stop, and whether the deadline came first.
async fn converse(
    sandbox: &Arc<Sandbox>,
    process: &Process,
    permit: &Permit<RunCode>,
    deadline: Instant,
) -> Result<(Option<Answer>, bool)> {
    let (pid, request) = (process.id.0, serde_json::json!({"id": permit.call, "code": permit.code}));
    let mut interrupt = Interrupt { sandbox: Some(sandbox.clone()), pid };
    let request = Request::Converse { pid, said: format!("\n{request}\n").into_bytes().into() };
    let channel = sandbox.guest.open(&request);
    let mut hearing = pin!(hear(channel.await?, permit.call));
    if let Ok(answer) = timeout_at(deadline, &mut hearing).await {
        interrupt.sandbox = None;
        return Ok((answer?, false));
    }
    drop(interrupt);
    Ok((timeout(GRACE, hearing).await.unwrap_or(Ok(None))?, true))
}

/// It passes over the answers to calls that were cancelled.
async fn hear(mut channel: wire::Channel, id: u64) -> Result<Option<Answer>> {
    let (mut line, mut heard) = (Vec::new(), 0);
    while let Reply::Data(bytes) = guest::receive(&mut channel.rx).await? {
        heard += bytes.len();
        if heard > MAX_HEARD {
            return Ok(None);
        }
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend(part);
            if line.ends_with(b"\n")
                && let Ok(answer) = serde_json::from_slice::<Answer>(&std::mem::take(&mut line))
                && answer.id == id
            {
                return Ok(Some(answer));
            }
        }
    }
    Ok(None)
}

fn picture(content: String) -> Option<Picture> {
    let bytes = BASE64_STANDARD.decode(&content).ok().filter(|_| content.len() <= MAX_IMAGE)?;
    Some(Picture { mime_type: api::picture_type(&bytes)?.into(), content: Some(content) })
}

/// Interrupts the code when it is dropped, as at a timeout or when the call is cancelled.
struct Interrupt {
    sandbox: Option<Arc<Sandbox>>,
    pid: wire::Pid,
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        let signal = Request::Signal { pid: self.pid, signal: Signal::INT.number() };
        self.sandbox.take().map(|sandbox| util::spawn(async move { sandbox.guest.ask(&signal).await }));
    }
}
