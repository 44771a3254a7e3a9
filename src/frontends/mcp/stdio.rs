//! MCP's stdio transport, with an answer for every bad message.
//!
//! rmcp's transport drops what it cannot parse, which leaves a client waiting for ever on a call whose argument is
//! nested too deeply. This transport still finds the id, and names the cause.

use std::io;
use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ErrorData, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::io::{StdioWriter, stdio_pipes};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use crate::util;

pub const MAX_MESSAGE: usize = 32 << 20;
const MAX_OUTLINE: usize = 4096;

pub struct Stdio {
    incoming: mpsc::Receiver<ClientJsonRpcMessage>,
    output: Arc<Mutex<StdioWriter>>,
}

/// Returns the transport, and a token that is cancelled when stdin closes.
pub fn open() -> (Stdio, CancellationToken) {
    let (input, output) = stdio_pipes();
    let output = Arc::new(Mutex::new(output));
    let closed = CancellationToken::new();
    let (deliver, incoming) = mpsc::channel(16);
    let replies = output.clone();
    let guard = closed.clone().drop_guard();
    util::spawn(async move {
        let mut input = BufReader::with_capacity(64 << 10, input);
        while let Ok(Some(line)) = next_line(&mut input, MAX_MESSAGE).await {
            match interpret(&line) {
                Some(Ok(message)) => drop(deliver.send(message).await),
                Some(Err(refusal)) => drop(write(&replies, &refusal).await),
                None => {}
            }
        }
        drop(guard);
    });
    (Stdio { incoming, output }, closed)
}

async fn write(output: &Mutex<StdioWriter>, message: &ServerJsonRpcMessage) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    let mut output = output.lock().await;
    output.write_all(&line).await?;
    output.flush().await
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let output = self.output.clone();
        // The write is a task of its own, because rmcp drops the send of a cancelled call, and half a line would
        // corrupt the next.
        async move { util::spawn(async move { write(&output, &message).await }).await? }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.output.lock().await.flush().await
    }
}

enum Line {
    Whole(Vec<u8>),
    Oversized(Outline),
}

async fn next_line(input: &mut (impl AsyncBufRead + Unpin), limit: usize) -> io::Result<Option<Line>> {
    let mut line = Line::Whole(Vec::new());
    loop {
        let available = input.fill_buf().await?;
        if available.is_empty() {
            return Ok(Some(line).filter(|line| !matches!(line, Line::Whole(bytes) if bytes.is_empty())));
        }
        let end = available.iter().position(|&byte| byte == b'\n');
        let part = &available[..end.map_or(available.len(), |end| end + 1)];
        match &mut line {
            Line::Whole(bytes) if bytes.len() + part.len() <= limit => bytes.extend(part),
            Line::Whole(bytes) => line = Line::Oversized(Outline::default().with(bytes).with(part)),
            Line::Oversized(outline) => *outline = std::mem::take(outline).with(part),
        }
        let consumed = part.len();
        input.consume(consumed);
        if end.is_some() {
            return Ok(Some(line));
        }
    }
}

/// Does as [`interpret`] for a whole message from another transport.
pub fn parse_message(message: Vec<u8>) -> Option<Result<ClientJsonRpcMessage, ServerJsonRpcMessage>> {
    interpret(&Line::Whole(message))
}

/// Returns the message, or the error to send back, or `None` if the line calls for no answer.
fn interpret(line: &Line) -> Option<Result<ClientJsonRpcMessage, ServerJsonRpcMessage>> {
    let (envelope, error) = match line {
        Line::Oversized(outline) => {
            let cause = format!(
                "limit_exceeded: the message is over the limit of {} MiB. Send less at once",
                MAX_MESSAGE >> 20
            );
            (outline.envelope(), ErrorData::invalid_request(cause, None))
        }
        Line::Whole(bytes) => {
            let bytes = util::text::strip_bom(bytes).trim_ascii();
            let error = match serde_json::from_slice(bytes) {
                Ok(message) => return Some(Ok(message)),
                Err(_) if bytes.is_empty() => return None,
                Err(error) if error.is_data() => {
                    let cause = "invalid_argument: the message is not an MCP request. Check its `jsonrpc`, `id`, `method` and `params`";
                    ErrorData::invalid_request(cause, None)
                }
                Err(error) => {
                    let cause = error
                        .to_string()
                        .replace("recursion limit exceeded", "it is nested more than 127 deep");
                    ErrorData::parse_error(
                        format!("invalid_argument: the message cannot be read as JSON: {cause}"),
                        None,
                    )
                }
            };
            (Outline::default().with(bytes).envelope(), error)
        }
    };
    match envelope {
        // A notification or a response is never answered, so two confused peers cannot keep each other busy.
        Some(
            Envelope { id: None, method: Some(_), .. }
            | Envelope { result: Some(_), .. }
            | Envelope { error: Some(_), .. },
        ) => None,
        envelope => Some(Err(ServerJsonRpcMessage::error(error, envelope.and_then(|envelope| envelope.id)))),
    }
}

#[derive(Deserialize)]
struct Envelope {
    id: Option<RequestId>,
    method: Option<IgnoredAny>,
    result: Option<IgnoredAny>,
    error: Option<IgnoredAny>,
}

/// The top level of a JSON object, with nested values emptied. It takes constant memory however large or deep the
/// object is.
#[derive(Default)]
struct Outline {
    text: Vec<u8>,
    depth: u64,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    fn with(mut self, bytes: &[u8]) -> Self {
        for &byte in bytes {
            let depth_before = self.depth;
            match (self.in_string, byte) {
                (true, _) if self.escaped => self.escaped = false,
                (true, b'\\') => self.escaped = true,
                (_, b'"') => self.in_string = !self.in_string,
                (false, b'{' | b'[') => self.depth += 1,
                (false, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if depth_before.min(self.depth) <= 1 && self.text.len() < MAX_OUTLINE {
                self.text.push(byte);
            }
        }
        self
    }

    fn envelope(&self) -> Option<Envelope> {
        serde_json::from_slice(&self.text).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn answer(line: &Line) -> Option<Value> {
        interpret(line).map(|outcome| serde_json::to_value(outcome.unwrap_err()).unwrap())
    }

    #[test]
    fn a_bad_notification_or_response_gets_no_answer() {
        for line in ["\r\n", r#"{"method": 5}"#, r#"{"id": null, "error": 5}"#] {
            assert_eq!(answer(&Line::Whole(line.into())), None, "{line}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_oversized_request_is_answered_by_its_id(id in r#"[a-z"\\{\[]{1,8}"#, noise in r#"[a-z"\\{}\[\]]{40,80}"#, step in 1usize..50) {
            let request = json!({"method": "x", "params": {"id": 1, "text": [noise]}, "id": id});
            let input = format!("{request}\nnext");
            let mut input = BufReader::with_capacity(step, input.as_bytes());
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let mut next = || runtime.block_on(next_line(&mut input, 40)).unwrap();
            prop_assert_eq!(&answer(&next().unwrap()).unwrap()["id"], &json!(id));
            prop_assert!(matches!(next(), Some(Line::Whole(bytes)) if bytes == b"next"));
            prop_assert!(next().is_none());
        }
    }
}
