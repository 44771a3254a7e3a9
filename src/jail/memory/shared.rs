//! A sandbox's shared memory: /dev/shm, System V segments, memfds and shared anonymous mappings.
//!
//! Each object is counted once and whole, since its pages stay in memory when no process has them mapped.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, MemfdFlags};
use rustix::process::Pid;
use rustix::thread::ThreadNameSpaceType;

use super::process::Process;
use super::procfs::{bytes, number_after, read};
use crate::disk;

pub struct SharedMemory {
    dev_shm: OwnedFd,
    /// The device and the mount of the kernel's own tmpfs, which holds all but /dev/shm.
    device: u64,
    mount: Option<u64>,
    /// The shared memory of the whole machine: at the last check, and the least since the sandbox began.
    on_machine: u64,
    least_on_machine: u64,
}

#[derive(Default)]
pub struct SharedUsage {
    pub bytes: u64,
    /// The id and the size of each System V segment that no process has attached.
    pub detached_segments: Vec<(i32, u64)>,
}

/// An object that is mapped or open, and whose size cannot be asked for.
#[derive(Default)]
struct Unmeasured {
    /// The object has at least the pages that are in page tables, and at most the length that is mapped.
    resident: u64,
    length: u64,
    holders: Vec<usize>,
}

impl SharedMemory {
    pub fn new(init: Pid, init_handle: BorrowedFd<'_>) -> io::Result<Self> {
        let dev_shm = disk::open_folder(CWD, format!("/proc/{init}/root/dev/shm"))?;
        // /proc lists the segments of the reader's namespace.
        rustix::thread::move_into_thread_name_spaces(
            init_handle,
            ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION,
        )?;
        let sample = rustix::fs::memfd_create("sample", MemfdFlags::CLOEXEC)?;
        let mut shared = Self {
            dev_shm,
            device: rustix::fs::fstat(&sample)?.st_dev,
            mount: number_after(&read(CWD, &format!("/proc/self/fdinfo/{}", sample.as_raw_fd())), "mnt_id:"),
            on_machine: 0,
            least_on_machine: u64::MAX,
        };
        shared.of_whole_machine();
        Ok(shared)
    }

    /// Returns the machine's shared and swapped memory. That is no less than the sandbox has, and far quicker to find.
    pub fn of_whole_machine(&mut self) -> u64 {
        let memory = read(CWD, "/proc/meminfo");
        self.on_machine = bytes(&memory, &["Shmem:"]);
        self.least_on_machine = self.least_on_machine.min(self.on_machine);
        self.on_machine + bytes(&memory, &["SwapTotal:"]).saturating_sub(bytes(&memory, &["SwapFree:"]))
    }

    /// Measures the sandbox's shared memory, and sets how much of it each process holds.
    pub fn measure(&self, proc: &OwnedFd, processes: &mut [Process]) -> SharedUsage {
        let mut shared = segments();
        shared.bytes += rustix::fs::fstatvfs(&self.dev_shm)
            .map_or(0, |status| status.f_blocks.saturating_sub(status.f_bfree) * status.f_frsize);
        let mut open = HashMap::new();
        let mut others = HashMap::new();
        for (index, process) in processes.iter_mut().enumerate() {
            let own = self.open_files(proc, process, index, &mut others);
            process.shared = own.values().sum::<u64>().max(process.resident_shared());
            open.extend(own);
            self.add_mappings(proc, process, index, &mut others);
        }
        shared.bytes += open.values().sum::<u64>();
        others.retain(|inode, _| !open.contains_key(inode));
        shared.bytes += others.values().map(|object| object.resident).sum::<u64>();
        // Pages that are in no page table are taken to be there as far as the machine's total has grown.
        let mut unexplained = (self.on_machine - self.least_on_machine).saturating_sub(shared.bytes);
        for Unmeasured { resident, length, holders } in others.into_values() {
            let unmapped = length.saturating_sub(resident).min(unexplained);
            unexplained -= unmapped;
            shared.bytes += unmapped;
            for index in holders {
                processes[index].shared += unmapped;
            }
        }
        shared
    }

    /// Returns the size of each memfd that a process has open, by its inode.
    fn open_files(
        &self,
        proc: &OwnedFd,
        process: &Process,
        index: usize,
        others: &mut HashMap<u64, Unmeasured>,
    ) -> HashMap<u64, u64> {
        if let Ok(descriptors) = disk::open_folder(proc, format!("{}/fd", process.path)) {
            return disk::names(&descriptors)
                .filter_map(|name| rustix::fs::statat(&descriptors, name, AtFlags::empty()).ok())
                .filter(|stat| stat.st_dev == self.device)
                .map(|stat| (stat.st_ino, stat.st_blocks.cast_unsigned() * 512))
                .collect();
        }
        // Of an undumpable process's descriptors, only the mount and the inode can be seen.
        if let Ok(descriptions) = disk::open_folder(proc, format!("{}/fdinfo", process.path)) {
            let texts = disk::names(&descriptions).map(|name| read(&descriptions, &name.to_string_lossy()));
            for text in
                texts.filter(|text| self.mount.is_some() && number_after(text, "mnt_id:") == self.mount)
            {
                others.entry(number_after(&text, "ino:").unwrap_or(0)).or_default().hold(index, u64::MAX);
            }
        }
        HashMap::new()
    }

    fn add_mappings(
        &self,
        proc: &OwnedFd,
        process: &Process,
        index: usize,
        others: &mut HashMap<u64, Unmeasured>,
    ) {
        let device = format!("{:02x}:{:02x}", rustix::fs::major(self.device), rustix::fs::minor(self.device));
        let maps = read(proc, &format!("{}/maps", process.path));
        if !maps.lines().any(|line| mapping(line, &device).is_some()) {
            return;
        }
        let mut inode = None;
        for line in read(proc, &format!("{}/smaps", process.path)).lines() {
            if let Some((found, end)) = mapping(line, &device) {
                others.entry(found).or_default().hold(index, end);
                inode = Some(found);
            } else if let Some(inode) = inode.take_if(|_| line.starts_with("Pss:")) {
                others.entry(inode).or_default().resident += bytes(line, &["Pss:"]);
            }
        }
    }
}

impl Unmeasured {
    fn hold(&mut self, process: usize, length: u64) {
        self.length = self.length.max(length);
        if self.holders.last() != Some(&process) {
            self.holders.push(process);
        }
    }
}

/// Parses a line of `maps`. Returns the inode and the offset at which the mapping ends, if the mapping is on this
/// device and is no System V segment.
fn mapping(line: &str, device: &str) -> Option<(u64, u64)> {
    let [range, _, offset, on, inode, name] = Vec::from_iter(line.split_whitespace().take(6))[..] else {
        return None;
    };
    let (start, end) = range.split_once('-').filter(|_| on == device && !name.starts_with("/SYSV"))?;
    let [start, end, offset] = [start, end, offset].map(|digits| u64::from_str_radix(digits, 16).ok());
    Some((inode.parse().ok()?, offset?.saturating_add(end?.checked_sub(start?)?)))
}

fn segments() -> SharedUsage {
    let mut shared = SharedUsage::default();
    for line in read(CWD, "/proc/sysvipc/shm").lines() {
        if let [_, id, _, _, _, _, attached, .., resident, swapped] =
            Vec::from_iter(line.split_whitespace())[..]
            && let (Ok(id), Ok(resident), Ok(swapped)) =
                (id.parse(), resident.parse::<u64>(), swapped.parse::<u64>())
        {
            shared.bytes += resident + swapped;
            shared.detached_segments.extend((attached == "0").then_some((id, resident + swapped)));
        }
    }
    shared
}
