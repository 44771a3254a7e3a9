//! Carries one admitted request of git's HTTP protocol to an SSH server, and returns the server's answer.
//!
//! Over HTTP each request stands alone, and repeats all that the server must know. So each gets an ssh of its own,
//! whose input ends with the request. That holds for every version of git's protocol.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_compression::tokio::bufread::GzipDecoder;
use futures_util::{TryStreamExt, stream};
use http::header::{self, HeaderName};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::ChildStdin;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use super::program::SshServer;
use super::service::GitRequest;
use super::session::Session;
use crate::api::{Error, Result};
use crate::egress::admission::Admission;
use crate::egress::relay::{self, BUFFER, Body, Tasks};
use crate::egress::traffic::Counters;
use crate::gate::{Outbound, Permit};
use crate::policy::network::TrafficKind;

pub const PROTOCOL_HEADER: HeaderName = HeaderName::from_static("git-protocol");
pub const VERSION_2: &str = "version=2";
/// The most ssh processes that one sandbox has at once. OpenSSH's server begins to drop logins at ten.
const MAX_SESSIONS: usize = 8;
/// How long a request waits for one of those to end.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long either side may be silent. A server's hooks may take minutes.
const IDLE_TIMEOUT: Duration = Duration::from_mins(10);
/// The status with which ssh reports a failure of its own.
const SSH_FAILURE: i32 = 255;

pub struct SshBridge {
    admission: Arc<Admission>,
    tasks: Tasks,
    slots: Arc<Semaphore>,
}

/// An ssh whose server has sent its advertisement, and waits for the request.
struct Connected {
    session: Session,
    stdin: ChildStdin,
    advertisement: Vec<u8>,
    slot: OwnedSemaphorePermit,
}

impl SshBridge {
    pub fn new(admission: Arc<Admission>, tasks: Tasks) -> Self {
        Self { admission, tasks, slots: Arc::new(Semaphore::new(MAX_SESSIONS)) }
    }

    /// Sends a request to the command that its permit names.
    pub async fn send(
        &self,
        permit: Permit<Outbound>,
        server: &SshServer,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let asked = match &permit.attempt.kind {
            TrafficKind::Http(seen) if seen.is_over_ssh => GitRequest::split(&seen.target),
            _ => None,
        };
        let (_, asked) = asked.ok_or_else(|| Error::internal("not a permit for git over SSH"))?;
        let is_version_2 = request.headers().contains_key(PROTOCOL_HEADER);
        let Connected { mut session, stdin, advertisement, slot } =
            self.connect(server, asked, is_version_2).await.inspect_err(|error| {
                self.admission.refund(&permit);
                self.admission.blocked.add_refusal(&permit.attempt, error);
            })?;
        let counters = self.admission.traffic.counters(&server.to);
        counters.received.fetch_add(advertisement.len() as u64, Ordering::Relaxed);
        if asked.is_discovery {
            self.tasks.spawn(async move {
                let _slot = slot;
                // A flush tells the server that nothing is wanted. If the server has gone, so much the better.
                let _ = { stdin }.write_all(b"0000").await;
                session.wait().await
            });
            let title = format!("# service={}\n", asked.service.command());
            let content =
                [format!("{:04x}{title}0000", title.len() + 4).into_bytes(), advertisement].concat();
            return response(asked.content_type("advertisement"), relay::boxed(Full::from(content)));
        }

        let (chunks, mut received) = mpsc::channel(1);
        let admission = self.admission.clone();
        self.tasks.spawn(async move {
            let _slot = slot;
            let upload = upload(decoded(request), stdin, &admission, &counters);
            let result = tokio::select! {
                result = download(&mut session, upload, &chunks, &counters) => result,
                () = chunks.closed() => Ok(()),
            };
            drop(session);
            let error = result.err()?;
            admission.blocked.add_refusal(&permit.attempt, &error);
            chunks.send_timeout(Err(error), IDLE_TIMEOUT).await.ok()
        });
        let frames = stream::poll_fn(move |context| received.poll_recv(context)).map_ok(Frame::data);
        response(asked.content_type("result"), relay::boxed(StreamBody::new(frames)))
    }

    async fn connect(&self, server: &SshServer, asked: GitRequest, is_version_2: bool) -> Result<Connected> {
        let slot = timeout(QUEUE_TIMEOUT, self.slots.clone().acquire_owned()).await.map_err(|_| {
            Error::limit(format!(
                "this sandbox has {MAX_SESSIONS} requests over SSH under way, which is the most. Let some finish"
            ))
        })?;
        let slot = slot.map_err(Error::internal)?;
        let mut command = server.program.command(asked.service)?;
        command.envs(is_version_2.then_some(("GIT_PROTOCOL", VERSION_2)));
        let (mut session, stdin) = Session::start(command, server.program.url.login())?;
        let advertisement = session.advertisement().await?;
        Ok(Connected { session, stdin, advertisement, slot })
    }
}

fn response(content_type: String, body: Body) -> Result<Response<Body>> {
    Response::builder().header(header::CONTENT_TYPE, content_type).body(body).map_err(Error::internal)
}

/// Returns a request's body without its compression, which git's protocol over SSH lacks.
fn decoded(request: Request<Body>) -> Pin<Box<dyn AsyncRead + Send>> {
    let is_compressed = request.headers().contains_key(header::CONTENT_ENCODING);
    let body =
        StreamReader::new(TryStreamExt::map_err(request.into_body().into_data_stream(), io::Error::other));
    if is_compressed { Box::pin(GzipDecoder::new(body)) } else { Box::pin(body) }
}

/// Writes the request to the server, and then closes the server's input.
async fn upload(
    mut body: Pin<Box<dyn AsyncRead + Send>>,
    mut stdin: ChildStdin,
    admission: &Admission,
    counters: &Counters,
) -> Result<()> {
    let policy = admission.policy()?;
    let stalled = |_| Error::unavailable("a request over SSH stalled for ten minutes. Try again");
    let mut buffer = vec![0; BUFFER];
    loop {
        let read = timeout(IDLE_TIMEOUT, body.read(&mut buffer)).await.map_err(stalled)?;
        let count = read.map_err(|_| Error::invalid("the request broke off"))?;
        if count == 0 {
            return Ok(());
        }
        admission.traffic.check_sent(&policy)?;
        if timeout(IDLE_TIMEOUT, stdin.write_all(&buffer[..count])).await.map_err(stalled)?.is_err() {
            // The server has stopped reading, and its answer says why.
            return Ok(());
        }
        admission.traffic.add_sent(count as u64);
        counters.sent.fetch_add(count as u64, Ordering::Relaxed);
    }
}

/// Passes the server's answer on as it comes, and drives the upload meanwhile.
async fn download(
    session: &mut Session,
    upload: impl Future<Output = Result<()>>,
    chunks: &mpsc::Sender<Result<Bytes>>,
    counters: &Counters,
) -> Result<()> {
    let mut upload = pin!(upload);
    let mut is_uploaded = false;
    let mut has_answered = false;
    let mut buffer = vec![0; BUFFER];
    loop {
        let read = tokio::select! {
            uploaded = &mut upload, if !is_uploaded => {
                uploaded?;
                is_uploaded = true;
                continue;
            }
            () = tokio::time::sleep(IDLE_TIMEOUT), if is_uploaded => {
                Err(io::Error::other("the server was silent for ten minutes"))
            }
            read = session.stdout.read(&mut buffer) => read,
        };
        let count = read.map_err(|error| session.failure(&error.to_string()))?;
        if count == 0 {
            break;
        }
        has_answered = true;
        counters.received.fetch_add(count as u64, Ordering::Relaxed);
        let sent = chunks.send_timeout(Ok(Bytes::copy_from_slice(&buffer[..count])), IDLE_TIMEOUT).await;
        if sent.is_err() {
            // The sandbox's git has gone, or has stopped reading.
            return Ok(());
        }
    }
    // In the first protocol, a server fails whenever its input ends between two rounds. Its answer is whole even so.
    match session.wait().await.and_then(|status| status.code()) {
        Some(code) if code == SSH_FAILURE || code != 0 && !has_answered => Err(session.failure("")),
        _ => Ok(()),
    }
}
