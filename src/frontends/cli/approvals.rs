//! Requests for approval on the command line: listing them, answering them, and being asked on a terminal.

use tokio::sync::mpsc;

use super::Shell;
use super::progress::watcher;
use super::terminal::{self, complain, remark};
use crate::api::{Answer, Answered, Approval, ApprovalId, Extent, Lines, Progress, Result};

const VIA: &str = "the command line";

impl Shell {
    pub(super) async fn approvals(&self) -> anyhow::Result<()> {
        let waiting = self.client.approvals(&self.project).await?;
        let describe = |approval: &Approval| {
            let flags =
                approval.choices[1..].iter().map(|extent| format!(" [--{extent}]")).collect::<String>();
            Lines::from(format!("{}, until {}", approval.id, approval.expires_at))
                .and(Lines::trusted(approval))
                .and(format!("fumehood approve {}{flags}", approval.id))
        };
        let text = Lines::paragraphs(waiting.iter().map(describe));
        self.show(&waiting, if waiting.is_empty() { "Nothing waits for approval.".into() } else { text }, &[])
    }

    /// The command may have come from an agent, with any story, so on a terminal the user sees what it is for.
    pub(super) async fn approve(
        &self,
        id: &ApprovalId,
        extent: Option<Extent>,
        is_sure: bool,
    ) -> anyhow::Result<()> {
        if !is_sure
            && terminal::is_attended()
            && let Some(approval) =
                self.client.approvals(&self.project).await?.iter().find(|one| one.id == *id)
        {
            let extent = approval.nearest_choice(extent);
            let is_confirmed = terminal::confirm(
                Lines::trusted(approval).and(format!("Approve {}?", approval.meaning(extent))),
            )
            .await?;
            anyhow::ensure!(
                is_confirmed,
                "it was not approved, and still waits. `fumehood deny {id}` denies it"
            );
        }
        self.answer(id, Answer::Approve(extent)).await
    }

    pub(super) async fn answer(&self, id: &ApprovalId, answer: Answer) -> anyhow::Result<()> {
        let answered = self.client.answer(&self.project, id, answer, VIA).await?;
        let Answered { approval, approved, config } = &answered;
        let verdict = match (approved, config) {
            (Some(Extent::Always), Some(config)) => format!("Approved always, and written to {config}."),
            (Some(extent), None) if !approval.remembered(*extent).is_empty() => {
                "Approved one time, since your config cannot be written.".into()
            }
            (Some(extent), _) => format!("Approved: {}.", approval.meaning(*extent)),
            (None, _) => "Denied.".into(),
        };
        self.show(&answered, Lines::trusted(approval).and(verdict), &[])
    }

    /// Shows a call's progress, and on a terminal puts its questions to the user.
    pub(super) async fn attended<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl FnOnce(Box<dyn FnMut(Progress)>) -> F,
    ) -> Result<T> {
        let ((asked, mut questions), mut show) = (mpsc::unbounded_channel(), watcher());
        let watch = move |progress| match progress {
            Progress::Asking(approval) if terminal::is_attended() => {
                show(Progress::Line(String::new()));
                let _ = asked.send(*approval);
            }
            other => show(other),
        };
        let ask = async {
            while let Some(approval) = questions.recv().await {
                tokio::select! {
                    () = self.client.attend(&self.project, &approval.id, true) => remark("it was settled elsewhere"),
                    answer = prompt(&approval) => {
                        self.client.answer(&self.project, &approval.id, answer, VIA).await.err().inspect(|error| complain(error));
                    }
                }
            }
        };
        crate::wire::beside(call(Box::new(watch)), ask).await
    }
}

async fn prompt(approval: &Approval) -> Answer {
    let choices = approval.choices.iter().map(|&extent| format!("  {extent}: {}", approval.meaning(extent)));
    let question = Lines::trusted(approval)
        .and("Type one of these to approve it. Anything else denies it.")
        .and(Lines::from_iter(choices))
        .and(">");
    let Ok(reply) = terminal::ask(question).await else {
        return Answer::Dismiss;
    };
    let chosen =
        approval.choices.iter().find(|extent| !reply.is_empty() && extent.to_string().starts_with(&reply));
    chosen.map_or(Answer::Deny, |&extent| Answer::Approve(Some(extent)))
}
