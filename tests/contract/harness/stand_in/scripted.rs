//! A guest that only plays one. It has no files, and its commands end at once, but for `sleep`.

use std::time::Duration;

use fumehood::wire::machine::{Abilities, Greeting};
use fumehood::wire::{self, Channel, Piece, Reply, Report, Request, SetupError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::StandIn;

pub fn play(listener: std::os::unix::net::UnixListener, own: StandIn) {
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = UnixListener::from_std(listener).unwrap();
        while let Ok((mut host, _)) = listener.accept().await {
            if let Some(Greeting::Wake(_)) = greet(&mut host, &own).await {
                tokio::spawn(wire::serve(host, wire::REQUEST_LIMIT, |channel| {
                    drop(tokio::spawn(answer(channel)))
                }));
            }
        }
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
    });
}

async fn greet(host: &mut UnixStream, own: &StandIn) -> Option<Greeting> {
    while host.read_u8().await.ok()? != b'\n' {}
    host.write_all(b"OK 1\n").await.ok()?;
    let greeting: Greeting = wire::receive(host, wire::REQUEST_LIMIT).await.ok()?;
    own.note("log", format!("{greeting:?}").split('(').next()?);
    wire::send(host, &Ok::<_, SetupError>(Abilities { has_tun: true })).await.ok().map(|()| greeting)
}

async fn answer(mut channel: Channel) -> Result<(), wire::Error> {
    let mut request: Request = channel.rx.receive().await?;
    let wait = Duration::from_millis(request.wait_ms().map_or(0, |wait| *wait));
    let reply = match request {
        Request::Start { command, .. } if !command.line.starts_with("sleep") => {
            Reply::Report(Report { exit_code: Some(0), ..Report::default() })
        }
        Request::Start { .. } | Request::Watch { .. } => {
            tokio::time::sleep(wait).await;
            Reply::Report(Report::default())
        }
        Request::Capture { .. } => Reply::Piece(Piece::End),
        _ => Reply::Done,
    };
    channel.tx.send(&reply).await
}
