//! Joining two byte streams.

use std::io;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

const BUFFER: usize = 64 << 10;
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Carries bytes both ways. A peer that has only stopped sending looks like one that has gone. So once a
/// side has ended, the other goes on until it has been idle for that side's time in `patience`.
pub async fn splice(a: impl AsyncRead + AsyncWrite, b: impl AsyncRead + AsyncWrite, patience: [Duration; 2]) {
    let ((from_a, to_a), (from_b, to_b), moved) = (tokio::io::split(a), tokio::io::split(b), Notify::new());
    let (mut of_a, mut of_b) = (pin!(pour(from_a, to_b, &moved)), pin!(pour(from_b, to_a, &moved)));
    let idle = async |limit| while tokio::time::timeout(limit, moved.notified()).await.is_ok() {};
    // A side that takes no more has gone, and all that is left to do is to pass on what it said before.
    let limit = |ended: usize, is_whole: bool| {
        if is_whole { patience[ended] } else { patience[ended].min(LAST_WORDS) }
    };
    tokio::select! {
        is_whole = &mut of_a => tokio::select! { _ = of_b => {}, () = idle(limit(0, is_whole)) => {} },
        is_whole = &mut of_b => tokio::select! { _ = of_a => {}, () = idle(limit(1, is_whole)) => {} },
    }
}

/// False if it failed.
async fn pour(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, moved: &Notify) -> bool {
    let mut buffer = Vec::with_capacity(BUFFER);
    let poured = async {
        while from.read_buf(&mut buffer).await? > 0 {
            to.write_all(&buffer).await?;
            to.flush().await?;
            buffer.clear();
            moved.notify_one();
        }
        io::Result::Ok(())
    };
    poured.await.and(to.shutdown().await).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_open_half_lasts_while_it_is_used_and_no_longer() {
        let ((mut left, a), (b, mut right)) = (tokio::io::duplex(8), tokio::io::duplex(8));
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
