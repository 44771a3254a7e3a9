//! What property tests share. `PROPTEST_CASES` makes any of them a longer run.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use crate::wire::{
    self, Area, Change, Entry, EntryKind, Excerpt, Failure, FailureKind, FileKind, FolderEntry, Piece, Reply,
    Report, ResourceUsage,
};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// One of the samples, after up to three changes. Random bytes would never get past a reader's first check.
pub fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let largest_number = [[0xff; 9].as_slice(), &[1]].concat();
    let words =
        [&b""[..], b"\0", b"../", b"/", b"\n", b"\x1b[", b"77777777777", &largest_number].map(<[u8]>::to_vec);
    let patch = prop_oneof![select(words.to_vec()), prop::collection::vec(any::<u8>(), 1..3)];
    let changes = prop::collection::vec((any::<Index>(), 0..3usize, patch), 0..4);
    (select(samples), changes).prop_map(|(mut bytes, changes)| {
        for (at, manner, patch) in changes {
            let start = at.index(bytes.len() + 1);
            let end = bytes.len().min(start + [0, 1, patch.len()][manner]);
            bytes.splice(start..end, patch);
        }
        bytes
    })
}

/// A frame from a guest, whose header at least is true.
pub fn reply() -> impl Strategy<Value = Vec<u8>> {
    let bytes = || b"\x1b[2J\xffline\n".to_vec();
    let entry = |kind| {
        let (area, path) = (Area::Workspace, b"a/b".into());
        Piece::Entry(Entry { area, path, kind, mode: 0o644, owner: None, modified: Default::default() })
    };
    let report = |exit_code| Report {
        exit_code,
        stdout: Excerpt { head: bytes().into(), skipped: 0, tail: bytes().into(), spooled: 1 },
        started: vec!["a b".into()],
        listening: vec![80],
        ..Report::default()
    };
    let pieces = [
        entry(EntryKind::File),
        entry(EntryKind::Folder),
        entry(EntryKind::HardLink(b"a".into())),
        Piece::Data(bytes()),
        Piece::Reuse { entry: 1, size: 1 },
        Piece::End,
    ];
    let others = [
        Reply::Done,
        Reply::Failed(Failure::new(FailureKind::Invalid, "\x1b[2Jno")),
        Reply::Report(report(Some(0))),
        Reply::Report(report(None)),
        Reply::Stdout(bytes().into()),
        Reply::Data(bytes().into()),
        Reply::Data(b"{\"text\": \"a\"}\n".to_vec().into()),
        Reply::File { size: 10, more: true },
        Reply::Folder {
            entries: vec![FolderEntry { name: "a".into(), kind: FileKind::File, size: 1 }],
            more: true,
        },
        Reply::Written { size: 1 },
        Reply::Digests(vec![("a".into(), Some([0; 32]))]),
        Reply::ResourceUsage(ResourceUsage::default()),
        Reply::Output { is_stderr: false, offset: 0, bytes: bytes().into() },
        Reply::Changed(vec![(Change::Created, "a".into())]),
    ];
    let bodies = pieces
        .map(Reply::Piece)
        .into_iter()
        .chain(others)
        .map(|reply| wire::encode(&reply).unwrap().split_off(4));
    damaged(bodies.collect())
        .prop_map(|body| [&u32::try_from(body.len()).unwrap().to_le_bytes(), &body[..]].concat())
}
