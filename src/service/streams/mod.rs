//! Calls whose input or result is streamed. Each moves at its reader's pace, so none holds more than a few chunks.

mod events;
mod output;
mod transfer;
mod watch;

use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

pub use self::transfer::Downloaded;
use super::{Context, Service, job};
use crate::api::{Error, Parcel, Result, StreamTask};
use crate::wire::Input;

/// In one sandbox. They share its wire's channels with its commands.
const MAX_STREAMS: usize = 64;

/// The caller's end.
pub struct Flow {
    pub input: mpsc::Receiver<Input>,
    pub outlet: mpsc::Sender<Parcel>,
}

struct Outlet(mpsc::Sender<Parcel>);

impl Outlet {
    async fn send(&self, parcel: Parcel) -> Result<()> {
        self.0.send(parcel).await.map_err(|_| cancelled())
    }
}

fn cancelled() -> Error {
    Error::unavailable("the call was cancelled")
}

pub struct Room(Semaphore);

impl Default for Room {
    fn default() -> Self {
        Self(Semaphore::new(MAX_STREAMS))
    }
}

impl Room {
    fn enter(&self) -> Result<SemaphorePermit<'_>> {
        let full = |_| {
            Error::limit(format!(
                "{MAX_STREAMS} streams are open in this sandbox, which is the most. Close some"
            ))
        };
        self.0.try_acquire().map_err(full)
    }
}

impl Service {
    /// Returns the result as JSON.
    pub async fn stream(
        self: &Arc<Self>,
        context: &Context,
        task: StreamTask,
        Flow { input, outlet }: Flow,
    ) -> Result<String> {
        let outlet = &Outlet(outlet);
        macro_rules! carry_out {
            ($way:ident, $request:ident, $work:expr) => {{
                context.insist_on_runner()?;
                let reference = $request.sandbox_id.clone();
                let work = self.$way(context, &reference, $request, $work);
                self.with_questions(context, Some(&reference), job(work)).await
            }};
        }
        match task {
            StreamTask::Exec(request) => {
                carry_out!(in_workspace, request, |admitted| output::exec(admitted, outlet))
            }
            StreamTask::Follow(request) => {
                carry_out!(in_workspace, request, |admitted| output::follow(admitted, outlet))
            }
            StreamTask::Upload(request) => {
                carry_out!(in_workspace, request, |admitted| transfer::upload(admitted, input, outlet))
            }
            StreamTask::Download(request) => {
                carry_out!(in_workspace, request, |admitted| transfer::download(admitted, outlet))
            }
            StreamTask::Watch(request) => {
                carry_out!(in_sandbox, request, |admitted| watch::watch(admitted, outlet))
            }
            StreamTask::Events(request) => job(self.events(context, request, outlet)).await,
        }
    }
}
