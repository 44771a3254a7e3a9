//! Runs `git http-backend` as a web server would.

use std::path::Path;
use std::process::Stdio;

use http::Response;
use http::request::Parts;
use hyper::body::Bytes;
use tokio::io::AsyncWriteExt;

pub async fn answer(root: &Path, path: &str, head: &Parts, body: Bytes) -> Response<Vec<u8>> {
    let header = |name| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
    let mut backend = tokio::process::Command::new("/usr/bin/git");
    backend.arg("http-backend").env_clear().env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "test"),
        ("PATH_INFO", &format!("/{path}")),
        ("REQUEST_METHOD", head.method.as_str()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut backend = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = backend.stdin.take().unwrap();
    let (_, output) = tokio::join!(async move { input.write_all(&body).await }, backend.wait_with_output());
    let output = output.unwrap().stdout;
    let end = output.windows(4).position(|four| four == b"\r\n\r\n").unwrap();
    let fields = str::from_utf8(&output[..end]).unwrap().lines().map(|line| line.split_once(": ").unwrap());
    let response = fields.fold(Response::builder(), |response, (name, value)| match name {
        "Status" => response.status(&value[..3]),
        _ => response.header(name, value),
    });
    response.body(output[end + 4..].into()).unwrap()
}
