//! `fumehood token`.

use super::{Shell, report};
use crate::api::{Minted, Name, Role, TokenInfo, TokenTask};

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

impl Shell {
    pub(super) async fn token(&self, command: Command) -> anyhow::Result<()> {
        let Self { client, project, .. } = self;
        match command {
            Command::Create { name, user, role, expires } => {
                let task = TokenTask::Create {
                    user: user.unwrap_or(name.clone()),
                    name,
                    role,
                    seconds: expires.as_secs(),
                };
                let minted: Minted = client.token(project, task).await?;
                let TokenInfo { user, expires_at, .. } = &minted.info;
                let remark =
                    format!("this is {user}'s, as {role}, until {expires_at}. It cannot be shown again");
                self.show(&minted, minted.token.reveal(), &[remark])
            }
            Command::Ls => {
                let tokens: Vec<TokenInfo> = client.token(project, TokenTask::List).await?;
                self.show(&tokens, report::tokens(&tokens), &[])
            }
            Command::Revoke { name } => {
                let revoked: TokenInfo = client.token(project, TokenTask::Revoke(name)).await?;
                self.show(
                    &revoked,
                    format_args!("{} is revoked. Its user's sandboxes stay.", revoked.name),
                    &[],
                )
            }
        }
    }
}
