//! Sends requests to Firecracker's API. Its answers are untrusted: a guest may have taken it over.
//!
//! No request adds a network device, or names a path outside the machine's own folder.

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::api::{abridged, printable};

const MAX_ANSWER: usize = 16 << 10;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Request {
    Machine { vcpu_count: u64, mem_size_mib: u64, track_dirty_pages: bool },
    BootSource { kernel_image_path: &'static str, initrd_path: &'static str, boot_args: String },
    Drive { drive_id: &'static str, path_on_host: &'static str, is_root_device: bool, is_read_only: bool },
    Vsock { guest_cid: u32, uds_path: &'static str },
    Action { action_type: Action },
    SetState { state: VmState },
    Save { snapshot_type: SnapshotType, snapshot_path: &'static str, mem_file_path: &'static str },
    Load { snapshot_path: &'static str, mem_backend: Memory, track_dirty_pages: bool, resume_vm: bool },
}

#[derive(Serialize)]
pub enum Action {
    InstanceStart,
}

#[derive(Serialize)]
pub enum VmState {
    Paused,
    Resumed,
}

#[derive(Serialize)]
pub enum SnapshotType {
    Full,
    /// Only the pages that were written since the boot, the load or the last save.
    Diff,
}

#[derive(Serialize)]
#[serde(tag = "backend_type", content = "backend_path")]
pub enum Memory {
    File(&'static str),
}

#[derive(Deserialize)]
struct Fault {
    fault_message: String,
}

impl Request {
    /// Returns the request's HTTP method and path.
    pub fn route(&self) -> (&'static str, String) {
        let path = match self {
            Self::SetState { .. } => return ("PATCH", "/vm".into()),
            Self::Drive { drive_id, .. } => &format!("/drives/{drive_id}"),
            Self::Machine { .. } => "/machine-config",
            Self::BootSource { .. } => "/boot-source",
            Self::Vsock { .. } => "/vsock",
            Self::Action { .. } => "/actions",
            Self::Save { .. } => "/snapshot/create",
            Self::Load { .. } => "/snapshot/load",
        };
        ("PUT", path.into())
    }

    /// Sends the request. The inner error is Firecracker's own refusal, made safe to show.
    pub async fn send(
        &self,
        socket: UnixStream,
    ) -> Result<Result<(), String>, Box<dyn std::error::Error + Send + Sync>> {
        let (method, path) = self.route();
        let request =
            http::Request::builder().method(method).uri(path).header("Content-Type", "application/json");
        let request = request.body(Full::new(Bytes::from(serde_json::to_vec(self)?)))?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        let exchange = async {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER).collect().await?.to_bytes();
            let cause = || {
                serde_json::from_slice(&body)
                    .map_or(head.status.to_string(), |fault: Fault| fault.fault_message)
            };
            Ok(if head.status.is_success() { Ok(()) } else { Err(printable(&abridged(&cause(), 600))) })
        };
        crate::wire::with_background(exchange, connection).await
    }
}
