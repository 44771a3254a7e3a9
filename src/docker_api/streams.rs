//! The responses that go on: a program's input and output, a container's log, its exit, and the events.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, stream};
use http::StatusCode;
use http::header::{self, HeaderValue};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::container::{Container, Phase, Status};
use super::describe::precise;
use super::engine::Engine;
use super::filters::Filters;
use super::http_io::{self, Call, Reply};
use crate::api::{Error, Result};
use crate::egress::relay;
use crate::sandbox::Written;
use crate::util::lock;
use crate::wire::{self, CHUNK, Input, Window};

const MAX_ATTACHED: usize = 16;
/// The Python client reads an upgraded connection past its buffer, and so loses what comes with the response's head.
const HEAD_START: Duration = Duration::from_millis(10);

/// Which of a program's output a client gets, and in which form.
#[derive(Clone, Copy)]
pub struct Form {
    pub has_tty: bool,
    pub stdout: bool,
    pub stderr: bool,
}

/// Where a client's input goes.
pub struct InputEnd {
    pub sender: mpsc::Sender<Input>,
    /// The program's input ends with the client's.
    pub is_once: bool,
}

impl Form {
    fn of(call: &Call, container: &Container) -> Self {
        Self {
            has_tty: container.settings.has_tty(),
            stdout: call.flag("stdout"),
            stderr: call.flag("stderr"),
        }
    }

    fn content_type(self) -> &'static str {
        if self.has_tty {
            "application/vnd.docker.raw-stream"
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    /// Without a terminal, each piece begins with its stream and its length.
    fn frame(self, is_stderr: bool, bytes: &[u8]) -> Vec<u8> {
        let length = u32::try_from(bytes.len()).unwrap_or_default().to_be_bytes();
        match self.has_tty {
            _ if !(if is_stderr { self.stderr } else { self.stdout }) => Vec::new(),
            true => bytes.into(),
            false => [&[1 + u8::from(is_stderr), 0, 0, 0], &length, bytes].concat(),
        }
    }
}

/// Joins a client to a program. A client that does not ask for an upgrade gets only the output.
pub fn join(
    engine: &Engine,
    call: Call,
    form: Form,
    mut output: mpsc::Receiver<Written>,
    input: Option<InputEnd>,
) -> Reply {
    let frames = stream::poll_fn(move |context| output.poll_recv(context));
    let mut frames = frames.map(move |written| form.frame(written.is_stderr, &written.bytes));
    if !call.headers.contains_key(header::UPGRADE) {
        return http_io::streamed(
            form.content_type(),
            frames.filter(|frame| std::future::ready(!frame.is_empty())),
        );
    }
    let is_python = call
        .headers
        .get(header::USER_AGENT)
        .is_some_and(|agent| memchr::memmem::find(agent.as_bytes(), b"python").is_some());
    engine.spawn(async move {
        let (mut reader, mut writer) = tokio::io::split(TokioIo::new(call.upgrade.await.ok()?));
        let feed = async {
            let InputEnd { sender, is_once } = input?;
            let mut bytes = Vec::with_capacity(CHUNK / 4);
            while reader.read_buf(&mut bytes).await.is_ok_and(|read| read > 0) {
                sender.send(Input::Data(bytes.clone().into())).await.ok()?;
                bytes.clear();
            }
            if is_once && !form.has_tty { sender.send(Input::End).await.ok() } else { None }
        };
        let pass = async {
            if is_python {
                tokio::time::sleep(HEAD_START).await;
            }
            while let Some(frame) = frames.next().await {
                writer.write_all(&frame).await.ok()?;
                writer.flush().await.ok()?;
            }
            writer.shutdown().await.ok()
        };
        wire::with_background(pass, feed).await
    });
    let mut reply = http_io::with_body(StatusCode::SWITCHING_PROTOCOLS, form.content_type(), relay::empty());
    reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    reply.headers_mut().insert(header::UPGRADE, HeaderValue::from_static("tcp"));
    reply
}

pub fn attach(engine: &Engine, container: &Container, call: Call) -> Result<Reply> {
    let earlier = if call.flag("logs") {
        container.log.borrow().from(0).map(|(_, line)| line.clone()).collect()
    } else {
        Vec::new()
    };
    let (client, output) = mpsc::channel(earlier.len() + 4);
    // There is room for all of them.
    earlier.into_iter().for_each(|line| drop(client.try_send(line)));
    if call.flag("stream") && !(call.flag("logs") && container.status().phase == Phase::Exited) {
        let mut attached = lock(&container.attached);
        attached.retain(|other| !other.is_closed());
        if attached.len() >= MAX_ATTACHED {
            return Err(Error::limit(format!(
                "{MAX_ATTACHED} clients are attached to this container, which is the most"
            )));
        }
        attached.push(client);
    }
    let config = &container.settings.config;
    let input = (call.flag("stdin") && config.open_stdin == Some(true)).then(|| InputEnd {
        sender: lock(&container.input).0.clone(),
        is_once: config.stdin_once == Some(true),
    });
    let form = Form::of(&call, container);
    Ok(join(engine, call, form, output, input))
}

pub fn resize(input: &mpsc::Sender<Input>, call: &Call) -> Result<Reply> {
    let side = |name| call.text(name).parse().map_err(|_| Error::invalid("a terminal's size is `h` and `w`"));
    // A program that does not read its input keeps its size.
    input.try_send(Input::Resize(Window { rows: side("h")?, columns: side("w")? })).ok();
    Ok(http_io::status(StatusCode::OK))
}

fn time_of(call: &Call, name: &str) -> Option<SystemTime> {
    let seconds = call.text(name).parse().ok().filter(|seconds| *seconds > 0.0)?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

/// A follower never holds the container up, and so misses what has left the log before it reads.
pub fn logs(container: &Container, call: &Call) -> Reply {
    let (form, has_times, follows) =
        (Form::of(call, container), call.flag("timestamps"), call.flag("follow"));
    let (since, until) = (time_of(call, "since"), time_of(call, "until"));
    let (log, status) = (container.log.subscribe(), container.status.subscribe());
    let first = call.text("tail").parse().map_or(0, |tail| log.borrow().end().saturating_sub(tail));
    let chunks = stream::unfold((log, status, first), move |(mut log, mut status, mut next)| async move {
        loop {
            let is_last = !follows || !status.borrow_and_update().is_running();
            let mut chunk = Vec::new();
            {
                let lines = log.borrow_and_update();
                next = next.max(lines.end() - lines.from(0).count());
                for (time, Written { is_stderr, bytes }) in lines.from(next) {
                    next += 1;
                    if since.is_none_or(|since| *time >= since) && until.is_none_or(|until| *time <= until) {
                        let start = if has_times { precise(*time) + " " } else { String::new() };
                        chunk.extend(form.frame(*is_stderr, &[start.as_bytes(), bytes].concat()));
                    }
                    if chunk.len() >= CHUNK {
                        break;
                    }
                }
            }
            if !chunk.is_empty() {
                return Some((chunk, (log, status, next)));
            } else if is_last {
                return None;
            }
            tokio::select! { changed = log.changed() => changed.ok()?, changed = status.changed() => changed.ok()? }
        }
    });
    http_io::streamed(form.content_type(), chunks)
}

/// The head is sent at once, since `docker run` waits for that before it starts the container.
pub fn wait(container: Arc<Container>, call: &Call) -> Reply {
    let (condition, exits) = (call.text("condition").to_owned(), container.status().exits);
    let is_met = move |status: &Status| match &*condition {
        _ if status.phase == Phase::Removed => true,
        "removed" => false,
        "next-exit" => status.exits > exits,
        _ => !status.is_running() || status.exits > exits,
    };
    http_io::json_lines(stream::once(async move {
        let mut status = container.status.subscribe();
        json!({"StatusCode": status.wait_for(is_met).await.map_or(-1, |status| status.exit_code)})
    }))
}

/// Only what happens to containers from now on is told.
pub fn events(engine: &Engine, call: &Call) -> Result<Reply> {
    let filters = Filters::of(call, &["type", "event", "container"])?;
    let is_wanted = move |event: &Value| {
        let (actor, action) = (&event["Actor"], event["Action"].as_str().unwrap_or_default());
        let is_meant = |name: &str| {
            actor["Attributes"]["name"] == name || actor["ID"].as_str().is_some_and(|id| id.starts_with(name))
        };
        let labels = serde_json::from_value(actor["Attributes"].clone()).unwrap_or_default();
        std::future::ready(
            filters.admits("type", |kind| kind == "container")
                && filters.admits("event", |wanted| action.starts_with(wanted))
                && filters.admits("container", is_meant)
                && filters.admits_labels(&labels),
        )
    };
    let left = time_of(call, "until")
        .map_or(Duration::MAX, |until| until.duration_since(SystemTime::now()).unwrap_or_default());
    let all = stream::unfold(engine.events.subscribe(), |mut events| async move {
        Some((events.recv().await.ok()?, events))
    });
    Ok(http_io::json_lines(all.filter(is_wanted).take_until(tokio::time::sleep(left))))
}
