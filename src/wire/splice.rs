//! Joining two byte streams.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

const BUFFER: usize = 64 << 10;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Copies bytes both ways. A peer that has only stopped sending looks like a peer that has gone. So once `a` or `b` has
/// ended, the other side goes on until it has been idle for the ended side's entry in `idle_timeouts`.
pub async fn splice(
    a: impl AsyncRead + AsyncWrite,
    b: impl AsyncRead + AsyncWrite,
    idle_timeouts: [Duration; 2],
) {
    let (from_a, to_a) = tokio::io::split(a);
    let (from_b, to_b) = tokio::io::split(b);
    let moved = Notify::new();
    let mut of_a = pin!(copy(from_a, to_b, &moved));
    let mut of_b = pin!(copy(from_b, to_a, &moved));
    let idle = async |limit| while tokio::time::timeout(limit, moved.notified()).await.is_ok() {};
    // A side that accepts no more bytes has gone, so only what it sent earlier remains to be delivered.
    let limit = |ended: usize, succeeded: bool| {
        if succeeded { idle_timeouts[ended] } else { idle_timeouts[ended].min(DRAIN_TIMEOUT) }
    };
    tokio::select! {
        succeeded = &mut of_a => tokio::select! { _ = of_b => {}, () = idle(limit(0, succeeded)) => {} },
        succeeded = &mut of_b => tokio::select! { _ = of_a => {}, () = idle(limit(1, succeeded)) => {} },
    }
}

/// Copies `from` to `to`, and then shuts `to` down. Returns false if either step failed.
async fn copy(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, moved: &Notify) -> bool {
    let mut buffer = Vec::with_capacity(BUFFER);
    let copied = async {
        while from.read_buf(&mut buffer).await? > 0 {
            to.write_all(&buffer).await?;
            to.flush().await?;
            buffer.clear();
            moved.notify_one();
        }
        io::Result::Ok(())
    };
    copied.await.and(to.shutdown().await).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_open_half_lasts_while_it_is_used_and_no_longer() {
        let (mut left, a) = tokio::io::duplex(8);
        let (b, mut right) = tokio::io::duplex(8);
        let joined = tokio::spawn(splice(a, b, [Duration::from_secs(2), Duration::ZERO]));
        left.shutdown().await.unwrap();
        for byte in 0..5 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            right.write_u8(byte).await.unwrap();
            assert_eq!(left.read_u8().await.unwrap(), byte);
        }
        tokio::time::timeout(Duration::from_secs(3), joined).await.unwrap().unwrap();
    }
}
