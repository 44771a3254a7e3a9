//! Uploads and downloads, of any size that the sandbox has room for.

use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use http::{StatusCode, header};
use http_body_util::BodyExt;
use schemars::JsonSchema;
use serde::Deserialize;

use super::route::RouteRequest;
use crate::api::{Code, Count, Download, Error, GuestPath, Parcel, Reference, Result, Upload, WORKDIR};
use crate::daemon::Next;
use crate::frontends::http::body::{self, READ_TIMEOUT};
use crate::frontends::http::reply::{close_connection, error_response, json_text, status_of};

pub const BYTES: &str = "application/octet-stream";
pub const TAR: &str = "application/x-tar";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    sandbox_id: Reference,
    /// Its folders are made as needed.
    path: GuestPath,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Part {
    sandbox_id: Reference,
    path: GuestPath,
    /// Bytes to leave out.
    offset: Option<Count>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Folder {
    sandbox_id: Reference,
    /// Default /workspace.
    path: Option<GuestPath>,
}

fn or_workspace(path: Option<GuestPath>) -> Result<GuestPath> {
    path.map_or_else(|| WORKDIR.parse().map_err(Error::internal), Ok)
}

pub async fn upload(incoming: RouteRequest, File { sandbox_id, path }: File) -> Result<Response> {
    receive(incoming, Upload { sandbox_id, path, is_archive: false, size: None }).await
}

pub async fn upload_archive(incoming: RouteRequest, Folder { sandbox_id, path }: Folder) -> Result<Response> {
    receive(incoming, Upload { sandbox_id, path: or_workspace(path)?, is_archive: true, size: None }).await
}

pub async fn download(incoming: RouteRequest, Part { sandbox_id, path, offset }: Part) -> Result<Response> {
    send(incoming, Download { sandbox_id, path, is_archive: false, offset: offset.map_or(0, Count::get) })
        .await
}

pub async fn download_archive(
    incoming: RouteRequest,
    Folder { sandbox_id, path }: Folder,
) -> Result<Response> {
    send(incoming, Download { sandbox_id, path: or_workspace(path)?, is_archive: true, offset: 0 }).await
}

async fn receive(RouteRequest { tenant, mut body, .. }: RouteRequest, upload: Upload) -> Result<Response> {
    let task = Upload { size: body.size_hint().exact(), ..upload };
    let content = stream::try_unfold(&mut body, |body| async {
        match tokio::time::timeout(READ_TIMEOUT, body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some((frame.into_data().unwrap_or_default(), body))),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) | Err(_) => Err(body::incomplete()),
        }
    });
    let mut stream = tenant.client.stream(tenant.project(), task).await?;
    // Once the upload has been admitted, the only limit left is its size.
    let (status, error) = match stream.opening().await {
        Err(error) => {
            drop(content);
            (status_of(error.code), error)
        }
        Ok(_) => match stream.upload(content).await {
            Ok(result) => return Ok(json_text(result)),
            Err(error) if error.code == Code::LimitExceeded => (StatusCode::PAYLOAD_TOO_LARGE, error),
            Err(error) => (status_of(error.code), error),
        },
    };
    body::discard(&mut body).await;
    Ok(close_connection(error_response(status, error)))
}

/// Streams a download. An error breaks the connection, so that the client cannot take a part for the whole.
async fn send(RouteRequest { tenant, .. }: RouteRequest, download: Download) -> Result<Response> {
    let kind = if download.is_archive { TAR } else { BYTES };
    let mut stream = tenant.client.stream(tenant.project(), download).await?;
    let size = if let Parcel::Ready(size) = stream.opening().await? { size } else { None };
    let content = stream::try_unfold(stream, |mut stream| async {
        loop {
            match stream.next().await? {
                Next::Parcel(Parcel::Bytes(bytes)) => return Ok(Some((bytes.into_vec(), stream))),
                Next::Done(_) => return Result::Ok(None),
                _ => {}
            }
        }
    });
    let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_DISPOSITION, "attachment")];
    Ok((headers, size.map(|size| [(header::CONTENT_LENGTH, size)]), Body::from_stream(content))
        .into_response())
}
