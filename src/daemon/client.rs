//! A door's connection to the daemon. It is made at the first call, and made again if the daemon has gone.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::protocol::{Answer, Errand, Event, FRAME_LIMIT, Greeting, Task, VERSION};
use super::{Stream, launch, socket};
use crate::api::{
    self, Answered, Approval, ApprovalId, ApprovalTask, Call, Caller, Check, CommandResult, Door, Error,
    Exec, Operation, PolicyTask, Progress, Project, Question, Reference, Replayed, Result, Ruling, Secrets,
    Settings, TemplateInfo, TemplateTask, WorkTask,
};
use crate::gate::{Log, Patience};
use crate::service::{self, Circumstances, Output};
use crate::store::StateFolder;
use crate::wire::{self, Channel, Dialer, Input, Window};

/// How long a daemon may take to come up, which includes waiting for an earlier one to leave.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Client {
    state: PathBuf,
    caller: Caller,
    patience: Patience,
    dialer: Mutex<Option<Dialer>>,
    /// Read again for each new sandbox.
    secrets: std::sync::Mutex<Option<Secrets>>,
}

impl Client {
    /// `patience` is that of a call that must wait for the user.
    pub fn new(door: Door, patience: Patience) -> Result<Self> {
        let (state, caller) = super::surroundings(door)?;
        Ok(Self { state, caller, patience, dialer: Mutex::new(None), secrets: Default::default() })
    }

    /// For a server that has let an approver in.
    pub fn on_behalf_of(mut self, person: Option<String>) -> Self {
        self.caller.person = person;
        self
    }

    /// The result as JSON. Dropping the future cancels the call.
    pub async fn call_json(
        &self,
        project: &Project,
        call: Call,
        patience: Patience,
        watch: impl FnMut(Progress),
    ) -> Result<String> {
        self.follow(self.begin(project, Task::Call(call), patience).await?, watch).await
    }

    pub async fn call<O: Operation>(
        &self,
        project: &Project,
        request: O,
        watch: impl FnMut(Progress),
    ) -> Result<O::Output> {
        parse(&self.finish(project, Task::Call(request.into()), watch).await?)
    }

    /// The result as JSON.
    pub async fn create_once(
        &self,
        project: &Project,
        request: api::Create,
        key: api::IdempotencyKey,
    ) -> Result<String> {
        self.finish(project, Task::CreateOnce(request, key), drop).await
    }

    pub async fn stream(&self, project: &Project, task: api::StreamTask) -> Result<Stream> {
        Ok(Stream {
            channel: self.begin(project, Task::Stream(task), self.patience).await?,
            lost: self.lost(),
        })
    }

    /// Each task says what `T` is.
    pub async fn token<T: DeserializeOwned>(&self, project: &Project, task: api::TokenTask) -> Result<T> {
        parse(&self.finish(project, Task::Token(task), drop).await?)
    }

    pub async fn metrics(&self, project: &Project) -> Result<String> {
        self.finish(project, Task::Metrics, drop).await
    }

    /// It starts the daemon if need be.
    pub async fn check_health(&self) -> Result<()> {
        self.dialer().await.map(drop)
    }

    pub async fn doctor(&self, project: &Project, watch: impl FnMut(Progress)) -> Result<Vec<Check>> {
        parse(&self.finish(project, Task::Doctor, watch).await?)
    }

    pub async fn trial(&self, project: &Project, request: api::Create) -> Result<api::Created> {
        parse(&self.finish(project, Task::Trial(request), drop).await?)
    }

    pub async fn check(&self, project: &Project, question: Question) -> Result<Ruling> {
        parse(&self.finish(project, Task::Check(question), drop).await?)
    }

    pub async fn template(
        &self,
        project: &Project,
        task: TemplateTask,
        watch: impl FnMut(Progress),
    ) -> Result<Vec<TemplateInfo>> {
        parse(&self.finish(project, Task::Template(task), watch).await?)
    }

    pub async fn approvals(&self, project: &Project) -> Result<Vec<Approval>> {
        parse(&self.finish(project, Task::Approval(ApprovalTask::List), drop).await?)
    }

    /// `via` is where the user gave it.
    pub async fn answer(
        &self,
        project: &Project,
        id: &ApprovalId,
        answer: api::Answer,
        via: &str,
    ) -> Result<Answered> {
        let task = ApprovalTask::Answer { id: id.clone(), answer, via: via.into() };
        parse(&self.finish(project, Task::Approval(task), drop).await?)
    }

    /// Lasts while a request is unanswered. If `holds`, whatever waits for it waits as long.
    pub async fn attend(&self, project: &Project, id: &ApprovalId, holds: bool) {
        let _ =
            self.finish(project, Task::Approval(ApprovalTask::Attend { id: id.clone(), holds }), drop).await;
    }

    pub async fn policy(&self, project: &Project, task: PolicyTask) -> Result<Settings> {
        parse(&self.finish(project, Task::Policy(task), drop).await?)
    }

    /// Each task says what `T` is.
    pub async fn work<T: DeserializeOwned>(
        &self,
        project: &Project,
        task: WorkTask,
        watch: impl FnMut(Progress),
    ) -> Result<T> {
        parse(&self.finish(project, Task::Work(task), watch).await?)
    }

    pub async fn replay(
        &self,
        project: &Project,
        sandbox: Option<Reference>,
        values: Secrets,
        watch: impl FnMut(Progress),
    ) -> Result<Replayed> {
        parse(&self.finish(project, Task::Replay(sandbox, values), watch).await?)
    }

    pub async fn history(&self, project: &Project, sandbox: Reference) -> Result<Vec<api::audit::Record>> {
        parse(&self.finish(project, Task::History(sandbox), drop).await?)
    }

    pub async fn pause(&self, project: &Project, request: api::Pause) -> Result<api::SandboxInfo> {
        parse(&self.finish(project, Task::Pause(request), drop).await?)
    }

    pub async fn collect(&self, project: &Project, request: api::Collect) -> Result<api::Collected> {
        parse(&self.finish(project, Task::Collect(request), drop).await?)
    }

    pub async fn has_daemon(&self) -> bool {
        self.reach().await.is_ok_and(|stream| stream.is_some())
    }

    /// It is read here, so it needs no daemon. One that is running first anchors all that it has written.
    pub async fn audit_log(&self, project: &Project) -> Result<Log> {
        if self.reach().await?.is_some() {
            let _ = self.finish(project, Task::SyncAudit, drop).await;
        }
        let folder = StateFolder(self.state.clone()).audit();
        match folder.read_dir().is_ok_and(|mut files| files.next().is_some()) {
            true => Ok(Log(folder)),
            false => Err(Error::not_found(format!(
                "there is no audit log in {}. Nothing has run yet, or it was removed",
                folder.display()
            ))),
        }
    }

    /// Runs a command with its input and output streamed. `input` gives `None` at its end.
    pub async fn attach(
        &self,
        project: &Project,
        (request, window): (Exec, Option<Window>),
        mut input: impl AsyncFnMut() -> Option<Input>,
        mut output: impl AsyncFnMut(Output) -> Result<()>,
        mut watch: impl FnMut(Progress),
    ) -> Result<CommandResult> {
        let mut channel = self.begin(project, Task::Attach(request, window), self.patience).await?;
        let feed = async {
            while let Some(input) = input().await {
                channel.tx.send(&input).await?;
            }
            channel.tx.send(&Input::End).await
        };
        let relay = async {
            loop {
                match channel.rx.receive().await.map_err(|_| self.lost())? {
                    Event::Stdout(bytes) => output(Output::Stdout(bytes.into_vec())).await?,
                    Event::Stderr(bytes) => output(Output::Stderr(bytes.into_vec())).await?,
                    Event::Progress(progress) => watch(parse(&progress)?),
                    Event::Done(result) => return parse(&result?),
                    Event::Parcel(_) => return Err(self.lost()),
                }
            }
        };
        wire::beside(relay, feed).await
    }

    /// Ends the daemon and all its sandboxes. False if none was running.
    pub async fn shut_down(&self) -> Result<bool> {
        let Some(mut stream) = self.reach().await? else { return Ok(false) };
        let _ = wire::send(&mut stream, &Greeting::Shutdown).await;
        let _ = stream.read_to_end(&mut Vec::new()).await;
        Ok(true)
    }

    async fn finish(&self, project: &Project, task: Task, watch: impl FnMut(Progress)) -> Result<String> {
        self.follow(self.begin(project, task, self.patience).await?, watch).await
    }

    async fn follow(&self, mut channel: Channel, mut watch: impl FnMut(Progress)) -> Result<String> {
        loop {
            match channel.rx.receive().await {
                Ok(Event::Progress(progress)) => watch(parse(&progress)?),
                Ok(Event::Done(result)) => return result,
                _ => return Err(self.lost()),
            }
        }
    }

    async fn begin(&self, project: &Project, task: Task, patience: Patience) -> Result<Channel> {
        let secrets = {
            let mut known = crate::util::lock(&self.secrets);
            known.take_if(|_| {
                matches!(
                    task,
                    Task::Call(Call::Create(_)) | Task::CreateOnce(..) | Task::Doctor | Task::Replay(..)
                )
            });
            known.get_or_insert_with(|| service::secrets(&self.caller)).clone()
        };
        let circumstances = Circumstances { project: project.clone(), secrets, patience };
        let errand = serde_json::to_string(&Errand { circumstances, task })
            .map_err(|error| Error::invalid(format!("the project's folder cannot be used: {error}")))?;
        let mut channel = self.dialer().await?.open().await.map_err(|_| self.lost())?;
        channel.tx.send(&errand).await.map_err(|_| self.lost())?;
        Ok(channel)
    }

    async fn dialer(&self) -> Result<Dialer> {
        let mut slot = self.dialer.lock().await;
        match slot.as_ref().filter(|dialer| !dialer.is_closed()) {
            Some(dialer) => Ok(dialer.clone()),
            None => Ok(slot.insert(self.connect().await?).clone()),
        }
    }

    async fn connect(&self) -> Result<Dialer> {
        let caller = serde_json::to_string(&self.caller)
            .map_err(|error| Error::invalid(format!("HOME cannot be used: {error}")))?;
        let greeting = Greeting::Hello { version: VERSION.into(), caller };
        let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::ZERO);
        while Instant::now() < deadline {
            if let Some(mut stream) = self.reach().await? {
                let _ = wire::send(&mut stream, &greeting).await;
                match tokio::time::timeout_at(deadline, wire::receive(&mut stream, wire::REPLY_LIMIT)).await {
                    Ok(Ok(Answer::Welcome)) => return Ok(Dialer::new(stream, FRAME_LIMIT)),
                    Ok(Ok(Answer::Busy { version })) => {
                        return Err(Error::unavailable(format!(
                            "a Fumehood daemon of version {version} is in use, and this is {VERSION}. Restart its clients, or \
                             run `fumehood shutdown`, which ends its sandboxes"
                        )));
                    }
                    // It is on its way out.
                    _ => {}
                }
            } else {
                launch::start(&self.state).await?;
            }
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            pause = (pause + Duration::from_millis(5)).min(Duration::from_millis(200));
        }
        Err(Error::unavailable(format!(
            "the daemon does not answer. See {}",
            self.state.join(launch::LOG).display()
        )))
    }

    async fn reach(&self) -> Result<Option<UnixStream>> {
        socket::connect(&self.state).await.map_err(|error| {
            Error::unavailable(format!(
                "cannot reach the daemon in {}: {error}. Mend that, or set FUMEHOOD_HOME",
                self.state.display()
            ))
        })
    }

    fn lost(&self) -> Error {
        let log = self.state.join(launch::LOG);
        Error::unavailable(format!(
            "the daemon stopped during this call, and its sandboxes with it. A persistent one starts again at its next call; for any other, create a new one. See {}",
            log.display()
        ))
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(Error::internal)
}
