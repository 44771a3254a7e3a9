//! Reading secrets on the host. They are read again for each request, so a rotated one holds at once.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::Instant;

use super::mask::Mask;
use crate::api::{Caller, Error, Result, Secret, Secrets};
use crate::gate::Ledger;
use crate::policy::network::{Credential, SecretSource};
use crate::util::lock;

const MAX_SECRET: usize = 16 << 10;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// A command's answer is used for this many times as long as it took, and at most for [`LONGEST_KEPT`].
/// So a quick one is as good as fresh, and a slow one does not slow every request.
const KEPT_FOR: u32 = 10;
const LONGEST_KEPT: Duration = Duration::from_secs(60);
/// Old secrets that are still masked.
const REMEMBERED: usize = 64;

pub struct Vault {
    variables: Secrets,
    /// Told of each secret, to keep it out of the audit log.
    ledger: Arc<Ledger>,
    /// Held while a command runs, so that requests share one run.
    running: tokio::sync::Mutex<()>,
    answers: Mutex<HashMap<Vec<String>, Answer>>,
    seen: Mutex<(Vec<Secret>, Mask)>,
}

struct Answer {
    secret: Result<Secret>,
    until: Instant,
}

impl Vault {
    pub fn new(variables: Secrets, ledger: Arc<Ledger>) -> Self {
        variables.values().for_each(|secret| ledger.redactor.learn(secret));
        Self {
            variables,
            ledger,
            running: Default::default(),
            answers: Mutex::default(),
            seen: Mutex::default(),
        }
    }

    pub async fn read(&self, credential: &Credential, caller: &Caller) -> Result<Secret> {
        let secret = match &credential.source {
            SecretSource::Known(secret) => Ok(secret.clone()),
            SecretSource::Env(name) => self.variable(name),
            SecretSource::File(path) => {
                let content = crate::store::read_settings(&caller.expand(path));
                content
                    .map_err(|error| Error::unavailable(format!("its file cannot be read ({error})")))
                    .and_then(|bytes| tidy(&bytes))
            }
            SecretSource::Command(words) => self.ask(words, caller).await,
        };
        let secret = secret.map_err(|error| {
            Error::unavailable(format!(
                "{} is not to be had on the host: {}. The user must mend that",
                credential.name(),
                error.message
            ))
        })?;
        let (known, mask) = &mut *lock(&self.seen);
        if !known.contains(&secret) {
            self.ledger.redactor.learn(&secret);
            known.insert(0, secret.clone());
            known.truncate(REMEMBERED);
            *mask = Mask::new(known);
        }
        Ok(secret)
    }

    pub fn variable(&self, name: &str) -> Result<Secret> {
        let unset =
            || Error::unavailable(format!("{name} was not set for the client that made this sandbox"));
        tidy(self.variables.get(name).ok_or_else(unset)?.reveal().as_bytes())
    }

    /// Masks every secret that has been read.
    pub fn mask(&self) -> Mask {
        lock(&self.seen).1.clone()
    }

    /// A server has refused a secret, so it may have been rotated.
    pub fn expire(&self) {
        lock(&self.answers).retain(|_, answer| answer.secret.is_err());
    }

    async fn ask(&self, words: &[String], caller: &Caller) -> Result<Secret> {
        let (began, _turn) = (Instant::now(), self.running.lock().await);
        if let Some(kept) = lock(&self.answers).get(words).filter(|kept| kept.until > began) {
            return kept.secret.clone();
        }
        let (began, late) = (Instant::now(), |_| Err(Error::unavailable("its command took too long")));
        let answer = tokio::time::timeout(COMMAND_TIMEOUT, run(words, caller)).await.unwrap_or_else(late);
        let until = Instant::now() + (began.elapsed() * KEPT_FOR).min(LONGEST_KEPT);
        lock(&self.answers).insert(words.to_vec(), Answer { secret: answer.clone(), until });
        answer
    }
}

/// In the user's home, and not in a project, whose files an agent may have had a hand in. What it says on
/// stderr may hold the secret, and is dropped.
async fn run(words: &[String], caller: &Caller) -> Result<Secret> {
    let failed = |error| Error::unavailable(format!("its command cannot be run ({error})"));
    let mut command = tokio::process::Command::new(caller.expand(&words[0]));
    command.args(&words[1..]).envs(&caller.variables).env("HOME", &caller.home).current_dir(&caller.home);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .map_err(failed)?;
    let mut output = Vec::new();
    if let Some(stdout) = child.stdout.take() {
        stdout.take(MAX_SECRET as u64 + 1).read_to_end(&mut output).await.map_err(failed)?;
    }
    match child.wait().await.map_err(failed)? {
        status if status.success() => tidy(&output),
        status => Err(Error::unavailable(format!("its command failed ({status})"))),
    }
}

fn tidy(bytes: &[u8]) -> Result<Secret> {
    let text = str::from_utf8(bytes).unwrap_or_default().trim_start_matches('\u{feff}').trim();
    if text.is_empty() || bytes.len() > MAX_SECRET || text.contains(char::is_control) {
        return Err(Error::unavailable(format!("it is not one line of text, of up to {MAX_SECRET} bytes")));
    }
    Ok(Secret::new(text))
}
