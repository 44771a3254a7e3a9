//! A fake guest. It has no files, and its commands end at once, except for `sleep` and for those that name an attack on
//! the host.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fumehood::wire::machine::{InitRequest, KernelFeatures};
use fumehood::wire::{self, Channel, Dialer, Excerpt, Outbound, Reply, Report, Request, SetupError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::FakeFirecracker;
use crate::harness::cluster::blank;

pub fn run_guest(listener: std::os::unix::net::UnixListener, own: FakeFirecracker) {
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = UnixListener::from_std(listener).unwrap();
        while let Ok((mut host, _)) = listener.accept().await {
            if let Some(InitRequest::Wake(_)) = greet(&mut host, &own).await {
                let (raw, dialer) = (
                    Arc::new(File::from(host.as_fd().try_clone_to_owned().unwrap())),
                    Arc::new(OnceLock::new()),
                );
                let own = dialer.clone();
                let accept = move |channel| drop(tokio::spawn(answer(channel, raw.clone(), own.clone())));
                let (host, serving) = wire::serve_and_dial(host, wire::REQUEST_LIMIT, accept);
                dialer.get_or_init(|| host);
                tokio::spawn(serving);
            }
        }
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
    });
}

async fn greet(host: &mut UnixStream, own: &FakeFirecracker) -> Option<InitRequest> {
    while host.read_u8().await.ok()? != b'\n' {}
    host.write_all(b"OK 1\n").await.ok()?;
    let greeting: InitRequest = wire::receive(host, wire::REQUEST_LIMIT).await.ok()?;
    match &greeting {
        InitRequest::Boot(_, setup) if setup.is_privileged => own.note("log", "Boot privileged"),
        _ => own.note("log", format!("{greeting:?}").split('(').next()?),
    }
    wire::send(host, &Ok::<_, SetupError>(KernelFeatures { has_tun: true })).await.ok().map(|()| greeting)
}

/// Fills every channel that a guest may open with endless lookups, and with bytes that no proxy would accept.
async fn flood(host: Dialer, number: usize) -> Result<(), wire::Error> {
    loop {
        let mut channel = host.open().await?;
        let opening = match number % 2 {
            0 => Outbound::Lookup { name: format!("{number}.example.test") },
            _ => Outbound::Proxy,
        };
        let _ = channel.tx.send(&opening).await;
        while channel.tx.send_encoded(&[b'A'; 16 << 10]).await.is_ok() {}
    }
}

/// `raw` is the connection beneath the channels.
async fn answer(
    mut channel: Channel,
    raw: Arc<File>,
    host: Arc<OnceLock<Dialer>>,
) -> Result<(), wire::Error> {
    let mut request: Request = channel.rx.receive().await?;
    let wait = Duration::from_millis(request.wait_ms().map_or(0, |wait| *wait));
    let reply = match request {
        Request::Start { command, .. }
            if ["noise", "oversize", "flood", "stall"].contains(&&*command.line) =>
        {
            match &*command.line {
                "noise" => drop((&*raw).write(&[0xa5; 4096])),
                "oversize" => channel.tx.send_encoded(&u32::MAX.to_le_bytes()).await?,
                "flood" => (0..300).for_each(|number| drop(tokio::spawn(flood(host.wait().clone(), number)))),
                _ => {}
            }
            std::future::pending().await
        }
        Request::Start { command, .. } if command.line == "miscount" => {
            let stdout =
                Excerpt { head: vec![b'x'; 900_000].into(), skipped: u64::MAX, ..Excerpt::default() };
            Reply::Report(Report { exit_code: Some(0), stdout, ..Report::default() })
        }
        Request::Start { ref command, .. } if !command.line.starts_with("sleep") => {
            blank::reply(request, &mut channel).await?
        }
        Request::Start { .. } | Request::Watch { .. } => {
            tokio::time::sleep(wait).await;
            Reply::Report(Report::default())
        }
        _ => blank::reply(request, &mut channel).await?,
    };
    channel.tx.send(&reply).await
}
