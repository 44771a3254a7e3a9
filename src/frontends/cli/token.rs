//! `fumehood token`: creates, lists and revokes the tokens of a shared server.

use super::context::Context;
use super::report;
use crate::api::{CreateToken, ListTokens, Minted, Name, RevokeToken, Role, TokenInfo};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print it this once
    Create {
        /// What to list and revoke it by
        name: Name,
        /// Whose it is. A user's tokens share their sandboxes and quota [default: its name]
        #[arg(long)]
        user: Option<Name>,
        /// `agent` runs sandboxes. `approver` sees all of them, and answers requests. `monitor` reads /metrics
        #[arg(long, default_value = "agent")]
        role: Role,
        /// How long it lasts, such as 12h or 30d
        #[arg(long, value_name = "TIME", default_value = "90d")]
        expires: humantime::Duration,
    },
    /// List the tokens
    Ls,
    /// End a token, and its open calls
    Revoke { name: Name },
}

pub async fn token(context: &Context, command: Command) -> anyhow::Result<()> {
    let Context { client, project, .. } = context;
    match command {
        Command::Create { name, user, role, expires } => {
            let task =
                CreateToken { user: user.unwrap_or(name.clone()), name, role, seconds: expires.as_secs() };
            let minted: Minted = client.call(project, task, drop).await?;
            let TokenInfo { user, expires_at, .. } = &minted.info;
            let note = format!("this is {user}'s, as {role}, until {expires_at}. It cannot be shown again");
            context.show(&minted, minted.token.reveal(), &[note])
        }
        Command::Ls => {
            let tokens: Vec<TokenInfo> = client.call(project, ListTokens, drop).await?;
            context.show(&tokens, report::tokens(&tokens), &[])
        }
        Command::Revoke { name } => {
            let revoked: TokenInfo = client.call(project, RevokeToken(name), drop).await?;
            context.show(
                &revoked,
                format_args!("{} is revoked. Its user's sandboxes stay.", revoked.name),
                &[],
            )
        }
    }
}
