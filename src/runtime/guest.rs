//! The guest binary, and the settings that a runtime boots it with.

use crate::api::Limits;
use crate::image::ConfiguredImage;
use crate::wire::Boot;

/// Returns the static Linux binary that is PID 1 in every sandbox. It is embedded in compressed form.
pub fn guest_binary() -> Vec<u8> {
    const COMPRESSED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest.zst"));
    zstd::decode_all(COMPRESSED).expect("build.rs has compressed it")
}

/// Returns what the guest of a container or a virtual machine is told at boot. Without an image, the user is root.
///
/// The caller sets `gvisor` if the guest is to run under gVisor.
pub fn boot_config(configured: Option<&ConfiguredImage>, limits: Limits) -> Boot {
    Boot {
        gvisor: false,
        user: configured.map(|configured| configured.user.clone()).unwrap_or_default(),
        home: configured.and_then(|configured| configured.env.get("HOME").cloned()),
        memory_bytes: limits.memory_mb.get() << 20,
        disk_bytes: limits.disk_mb.get() << 20,
        pids: limits.pids.get(),
    }
}
