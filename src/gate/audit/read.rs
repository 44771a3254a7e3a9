//! Reading the log, and checking its chain. A daemon may be writing meanwhile.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{CURRENT, FORMAT, Tip, read_head, unseal};
use crate::api::audit::{Event, Record, Verification};
use crate::api::{Error, Result};

const MAX_FAULTS: usize = 50;

pub struct Log(pub PathBuf);

pub struct Line<'a> {
    /// With its newline, unless it is still being written.
    pub bytes: &'a [u8],
    file: &'a Path,
    number: usize,
}

impl Line<'_> {
    pub fn record(&self) -> Option<Record> {
        serde_json::from_slice(self.bytes).ok()
    }

    /// Much quicker than reading the whole record.
    pub fn seq(&self) -> Option<u64> {
        let field = self.bytes.split(|&byte| byte == b',').nth(1)?.strip_prefix(br#""seq":"#)?;
        str::from_utf8(field).ok()?.parse().ok()
    }

    pub fn place(&self) -> String {
        format!("{}, line {}", self.file.file_name().unwrap_or_default().display(), self.number)
    }
}

impl Log {
    /// Gives each line to `visit`, oldest first.
    pub fn read<E: From<Error>>(
        &self,
        mut visit: impl FnMut(Line<'_>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.read_while(0, |line| visit(line).map(|()| true))
    }

    /// The first records after a number that pass a test, up to `most` of them.
    pub fn after(&self, seq: u64, most: usize, test: impl Fn(&Record) -> bool) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        self.read_while(seq, |line| {
            records.extend(line.seq().filter(|&own| own > seq).and_then(|_| line.record()).filter(&test));
            Result::Ok(records.len() < most)
        })?;
        Ok(records)
    }

    /// It leaves out most of what comes before the record `from`, and numbers lines from where it begins.
    fn read_while<E: From<Error>>(
        &self,
        from: u64,
        mut visit: impl FnMut(Line<'_>) -> std::result::Result<bool, E>,
    ) -> std::result::Result<(), E> {
        let current = self.0.join(CURRENT);
        let (older, newest) = self.files(&current, from).map_err(|error| self.unreadable(error))?;
        let older = older.into_iter().map(|path| (File::open(&path), path));
        for (file, path) in older.chain(newest.map(|file| (Ok(file), current))) {
            let (mut reader, mut bytes) =
                (BufReader::new(file.map_err(|error| self.unreadable(error))?), Vec::new());
            skip_towards(&mut reader, from).map_err(|error| self.unreadable(error))?;
            for number in 1.. {
                bytes.clear();
                if reader.read_until(b'\n', &mut bytes).map_err(|error| self.unreadable(error))? == 0 {
                    break;
                } else if !visit(Line { bytes: &bytes, file: &path, number })? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The current file is opened first, so that it is read once even if it is set aside just then.
    fn files(&self, current: &Path, from: u64) -> io::Result<(Vec<PathBuf>, Option<File>)> {
        let newest = match File::open(current) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        let inode = newest.as_ref().map(File::metadata).transpose()?.map(|metadata| metadata.ino());
        let mut older = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl"));
            if name.is_some_and(|name| name.parse::<u64>().is_ok_and(|last| last >= from))
                && Some(fs::metadata(&path)?.ino()) != inode
            {
                older.push(path);
            }
        }
        older.sort();
        Ok((older, newest))
    }

    /// `noted` is a hash from an earlier check, which must still be in the chain. `visit` sees each line too.
    pub fn verify(&self, mut noted: Option<&str>, mut visit: impl FnMut(&Line<'_>)) -> Result<Verification> {
        let head = read_head(&self.0).map_err(|error| self.unreadable(error))?;
        let mut check = Check { head, ..Check::default() };
        self.read(|line| {
            if let Some(fault) = check.follow(&line) {
                check.fault(format!("{}: {fault}", line.place()));
            }
            noted.take_if(|noted| *noted == check.tip.hash);
            visit(&line);
            Result::Ok(())
        })?;
        match &check.head {
            None => check.fault("the head is gone, so the log's end cannot be checked".into()),
            Some(head) if head.seq > check.tip.seq => {
                check.fault(format!("the log was cut off: {}", missing(check.tip.seq + 1, head.seq)));
            }
            Some(_) => {}
        }
        if let Some(noted) = noted {
            check.fault(format!("no record has the hash {noted}, so the log was rewritten or is another"));
        }
        Ok(Verification { hash: (check.tip.seq > 0).then_some(check.tip.hash), ..check.found })
    }

    fn unreadable(&self, error: io::Error) -> Error {
        Error::unavailable(format!("the audit log in {} cannot be read: {error}", self.0.display()))
    }
}

/// Goes to the start of a line that is shortly before a record, by halving.
fn skip_towards(reader: &mut BufReader<File>, seq: u64) -> io::Result<()> {
    let (mut low, mut high) = (0, if seq == 0 { 0 } else { reader.get_ref().metadata()?.len() });
    while high.saturating_sub(low) > 4096 {
        let (middle, mut bytes) = (low.midpoint(high), Vec::new());
        let start = reader.seek(SeekFrom::Start(middle))? + reader.skip_until(b'\n')? as u64;
        reader.read_until(b'\n', &mut bytes)?;
        let own = Line { bytes: &bytes, file: "".as_ref(), number: 0 }.seq();
        (low, high) = if own.is_some_and(|own| own <= seq) { (start, high) } else { (low, middle) };
    }
    reader.seek(SeekFrom::Start(low)).map(drop)
}

#[derive(Default)]
struct Check {
    head: Option<Tip>,
    tip: Tip,
    found: Verification,
}

impl Check {
    fn follow(&mut self, line: &Line<'_>) -> Option<String> {
        let is_anchored = self.head.as_ref().is_none_or(|head| self.tip.seq < head.seq);
        if !line.bytes.ends_with(b"\n") && !is_anchored {
            return None;
        }
        let Some((link, is_intact)) = unseal(line.bytes) else {
            return Some("this is not a whole record".into());
        };
        let (seq, due) = (link.seq, self.tip.seq + 1);
        let is_unanchored = || line.record().is_some_and(|record| matches!(record.event, Event::Unanchored));
        let fault = if link.v > FORMAT {
            Some(format!("record {seq} is from a later Fumehood. Upgrade this one"))
        } else if !is_intact
            || self.head.as_ref().is_some_and(|head| head.seq == seq && head.hash != link.hash)
        {
            Some(format!("record {seq} was edited"))
        } else if seq > due {
            Some(missing(due, seq - 1))
        } else if seq < due {
            Some(format!("record {seq} is repeated or out of place"))
        } else if link.prev != self.tip.hash {
            Some(format!("record {seq} does not follow the one before it, so one of them was replaced"))
        } else {
            let may_be = memchr::memmem::find(line.bytes, b"\"unanchored\"").is_some();
            (may_be && is_unanchored())
                .then(|| format!("the head was gone before record {seq}, so a cut there would not show"))
        };
        self.found.records += 1;
        // An edited record's number cannot be believed.
        self.tip = Tip { seq: if is_intact { seq } else { due }, hash: link.hash };
        fault
    }

    fn fault(&mut self, fault: String) {
        if self.found.faults.len() < MAX_FAULTS {
            self.found.faults.push(fault);
        }
    }
}

fn missing(first: u64, last: u64) -> String {
    if first == last {
        format!("record {first} is missing")
    } else {
        format!("records {first} to {last} are missing")
    }
}
