//! A guest with no files, whose commands end at once.

use fumehood::wire::{self, Channel, Piece, Reply, Report, Request};

pub async fn reply(request: Request, channel: &mut Channel) -> Result<Reply, wire::Error> {
    Ok(match request {
        Request::Start { .. } => Reply::Report(Report { exit_code: Some(0), ..Report::default() }),
        Request::Capture { .. } => Reply::Piece(Piece::End),
        Request::Import(_) => {
            // An earlier answer would close the channel while the host still sends.
            while channel.rx.receive::<Piece>().await? != Piece::End {}
            Reply::Done
        }
        _ => Reply::Done,
    })
}
