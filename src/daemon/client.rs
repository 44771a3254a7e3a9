//! A door's connection to the daemon. It is made at the first call, and made again if the daemon has gone.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::protocol::{Answer, Errand, Event, FRAME_LIMIT, Greeting, Task, VERSION};
use super::{launch, socket};
use crate::api::{
    Call, Caller, Check, CommandResult, Door, Error, Exec, Operation, Progress, Project, Question, Result,
    Ruling, Secrets, TemplateInfo, TemplateTask,
};
use crate::service::{Output, Session};
use crate::wire::{self, Channel, Dialer};

/// How long a daemon may take to come up, which includes waiting for an earlier one to leave.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Client {
    state: PathBuf,
    caller: Caller,
    dialer: Mutex<Option<Dialer>>,
}

impl Client {
    pub fn new(door: Door) -> Result<Self> {
        let (state, caller) = super::surroundings(door)?;
        Ok(Self { state, caller, dialer: Mutex::new(None) })
    }

    /// The result as JSON. Dropping the future cancels the call.
    pub async fn call_json(
        &self,
        project: &Project,
        call: Call,
        watch: impl FnMut(Progress),
    ) -> Result<String> {
        self.finish(project, Task::Call(call), watch).await
    }

    pub async fn call<O: Operation>(
        &self,
        project: &Project,
        request: O,
        watch: impl FnMut(Progress),
    ) -> Result<O::Output> {
        parse(&self.call_json(project, request.into(), watch).await?)
    }

    pub async fn doctor(&self, project: &Project, watch: impl FnMut(Progress)) -> Result<Vec<Check>> {
        parse(&self.finish(project, Task::Doctor, watch).await?)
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

    /// Runs a command with its input and output streamed. `input` gives `None` at its end.
    pub async fn attach(
        &self,
        project: &Project,
        request: Exec,
        mut input: impl AsyncFnMut() -> Option<Vec<u8>>,
        mut output: impl FnMut(Output) -> Result<()>,
    ) -> Result<CommandResult> {
        let mut channel = self.begin(project, Task::Attach(request)).await?;
        let feed = async {
            while let Some(bytes) = input().await {
                channel.tx.send(&Some(ByteBuf::from(bytes))).await?;
            }
            channel.tx.send(&None::<ByteBuf>).await
        };
        let relay = async {
            loop {
                match channel.rx.receive().await.map_err(|_| self.lost())? {
                    Event::Stdout(bytes) => output(Output::Stdout(bytes.into_vec()))?,
                    Event::Stderr(bytes) => output(Output::Stderr(bytes.into_vec()))?,
                    Event::Progress(_) => {}
                    Event::Done(result) => return parse(&result?),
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

    async fn finish(&self, project: &Project, task: Task, mut watch: impl FnMut(Progress)) -> Result<String> {
        let mut channel = self.begin(project, task).await?;
        loop {
            match channel.rx.receive().await {
                Ok(Event::Progress(progress)) => watch(progress),
                Ok(Event::Done(result)) => return result,
                _ => return Err(self.lost()),
            }
        }
    }

    async fn begin(&self, project: &Project, task: Task) -> Result<Channel> {
        let secrets = match task {
            Task::Call(Call::Create(_)) | Task::Doctor => Session::new(self.caller.clone()).secrets(),
            _ => Secrets::new(),
        };
        let errand = serde_json::to_string(&Errand { project: project.clone(), secrets, task })
            .map_err(|error| Error::invalid(format!("the project's folder cannot be used: {error}")))?;
        let dialer = {
            let mut slot = self.dialer.lock().await;
            match slot.as_ref().filter(|dialer| !dialer.is_closed()) {
                Some(dialer) => dialer.clone(),
                None => slot.insert(self.connect().await?).clone(),
            }
        };
        let mut channel = dialer.open().await.map_err(|_| self.lost())?;
        channel.tx.send(&errand).await.map_err(|_| self.lost())?;
        Ok(channel)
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
            "the daemon stopped during this call, and its sandboxes with it. Create a new one; see {}",
            log.display()
        ))
    }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(Error::internal)
}
