//! `fumehood token`.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use super::{Context, Service, json, timestamp};
use crate::api::{self, Digest, Error, Minted, Result, Secret, TokenInfo, TokenTask};
use crate::gate::Permit;
use crate::store::Tokens;
use crate::util::{blocking, lock};

const MAX_TOKENS: usize = 10_000;
const MAX_DAYS: u64 = 3650;

impl Service {
    pub async fn token_task(&self, context: &Context, task: TokenTask) -> Result<String> {
        context.insist_on_user()?;
        let (permit, tokens) = (self.gate.admit(context, None, task).await?, self.state.tokens());
        let call = permit.call;
        self.sync_audit()?;
        blocking(move || carry_out(&tokens, permit))
            .await
            .inspect_err(|error| self.note_failure(context, None, call, error))
    }
}

fn carry_out(tokens: &Tokens, permit: Permit<TokenTask>) -> Result<String> {
    static TURN: Mutex<()> = Mutex::new(());
    let failed = |error| Error::unavailable(format!("{}: {error}. Check that folder", tokens.0.display()));
    let _turn = lock(&TURN);
    let all = tokens.all().map_err(failed)?;
    let named = |name| all.iter().find(|(_, info)| info.name == name);
    match permit.into_inner() {
        TokenTask::List => json(Vec::from_iter(all.iter().map(|(_, info)| info))),
        TokenTask::Revoke(name) => {
            let unknown = || Error::not_found(format!("there is no token `{name}`. See `fumehood token ls`"));
            let (digest, info) = named(name.clone()).ok_or_else(unknown)?;
            tokens.remove(digest).map_err(failed).and_then(|()| json(info))
        }
        TokenTask::Create { name, user, role, seconds } => {
            if !(1..=MAX_DAYS * 24 * 3600).contains(&seconds) {
                return Err(Error::invalid(format!("a token lasts from a second to {MAX_DAYS} days")));
            }
            match named(name.clone()) {
                Some((digest, old)) if old.has_expired() => tokens.remove(digest).map_err(failed)?,
                Some(_) => {
                    return Err(Error::conflict(format!(
                        "a token named `{name}` exists. Revoke it, or choose another name"
                    )));
                }
                None if all.len() >= MAX_TOKENS => {
                    return Err(Error::limit(format!(
                        "there are {MAX_TOKENS} tokens, which is the most. Revoke some"
                    )));
                }
                None => {}
            }
            let end = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(seconds));
            let info = TokenInfo { name, user, role, created_at: timestamp(), expires_at: end.to_string() };
            let token = Tokens::PREFIX.to_owned() + &api::random_secret()?;
            tokens.add(&Digest::of(token.as_bytes()), &info).map_err(failed)?;
            json(Minted { info, token: Secret::new(token) })
        }
    }
}
