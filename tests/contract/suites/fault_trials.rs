//! One fault in each run of a real workload, at each step in turn. Afterwards all acknowledged work can be had, the
//! user's folder is wholly before or wholly after, and nothing is orphaned.
//!
//! The trials with kills are listed here. Those with a failing disk need `strace`, and are listed in [`super::faults`].

mod aftermath;
mod workload;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use self::workload::{STEPS, Step, Workload};
use crate::cases;
use crate::harness::{Rng, Strace, World, children_of, eventually, setting, short_or_long};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Victim {
    Daemon,
    Client,
    /// SIGTERM to all of them at once, as at a logout.
    Everyone,
    Shim,
    Guest,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Moment {
    During,
    After,
}

/// System calls that the daemon makes on files alone. `write` is not among them, since it also wakes threads and feeds pipes.
const WRITES: [&str; 4] = [
    "pwrite64,ftruncate,fallocate",
    "fsync,fdatasync",
    "?mkdir,mkdirat,?symlink,symlinkat,linkat",
    "?rename,?renameat,renameat2",
];
/// These take no room, so they fail only on a disk that is failing.
const READS_AND_REMOVALS: [&str; 2] = ["pread64,getdents64", "?unlink,unlinkat,?rmdir"];

/// Runs a trial for each number, several at once. A trial returns whether its fault struck in the middle of something.
fn run_trials(
    world: &World,
    what: &str,
    numbers: Range<usize>,
    trial: impl Fn(&World, usize) -> bool + Sync,
) {
    let chosen = setting("TRIALS").map(|range| {
        let (first, end) = range.to_str().unwrap().split_once("..").expect("it is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let numbers = chosen.unwrap_or(numbers);
    let (waiting, outcomes) = (Mutex::new(numbers.clone()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..=std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(number) = next() {
                    let run = || trial(&World::new(world.target, Some(&world.library)), number);
                    let outcome = catch_unwind(AssertUnwindSafe(run)).ok();
                    outcomes.lock().unwrap().push((number, outcome));
                }
            });
        }
    });
    let outcomes = outcomes.into_inner().unwrap();
    let with =
        |wanted| Vec::from_iter(outcomes.iter().filter(|(_, one)| *one == wanted).map(|(number, _)| number));
    let (failed, struck) = (with(None), with(Some(true)).len());
    println!(
        "{}: {} trials, {} failed, {struck} passed {what}",
        world.target.name,
        numbers.len(),
        failed.len()
    );
    assert!(
        failed.is_empty(),
        "these trials failed: {failed:?}. FUMEHOOD_TEST_TRIALS=7..8 runs trial 7 alone"
    );
}

/// Returns the numbers of the trials of one kind. The short run has each fault once, from the snapshot to the last edit.
fn of_each_kind() -> Range<usize> {
    short_or_long(3, 0)..short_or_long(8, 500)
}

fn descendants(parent: Pid) -> Vec<Pid> {
    children_of(parent).into_iter().flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

/// Returns handles on a victim's processes. Unlike an id, a handle cannot come to mean another process.
fn find(victim: Victim, daemon: Pid, workload: &Workload<'_>) -> Vec<OwnedFd> {
    let is_shim = |pid: &Pid| {
        std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"fumehood-guest\0"))
    };
    let shims = || children_of(daemon).into_iter().filter(is_shim);
    let found = match victim {
        Victim::Daemon => vec![daemon],
        Victim::Client => workload.clients(),
        Victim::Everyone => [workload.clients(), vec![daemon], descendants(daemon)].concat(),
        Victim::Shim => shims().collect(),
        Victim::Guest => shims().flat_map(children_of).collect(),
    };
    found.into_iter().flat_map(|pid| pidfd_open(pid, PidfdFlags::empty())).collect()
}

/// Runs the workload with no fault, and returns how long each step takes.
fn time_steps(world: &World) -> [Duration; STEPS.len()] {
    let mut workload = Workload::new(world, "the run with no fault".into());
    let times = STEPS.map(|step| {
        let started = Instant::now();
        assert!(workload.run(step), "{step:?} has failed");
        started.elapsed()
    });
    aftermath::check(workload);
    times
}

fn kill_trial(world: &World, number: usize, times: &[Duration]) -> bool {
    let is_embedded = world.target.runtime == "embedded";
    let victims = [Victim::Daemon, Victim::Client, Victim::Everyone, Victim::Shim, Victim::Guest];
    // The counts of steps, victims and moments have no common factor, so 90 trials in a row have each combination.
    let index = number % STEPS.len();
    let victim = if is_embedded { victims[number % 5] } else { victims[(number + number / STEPS.len()) % 3] };
    let (step, moment) = (STEPS[index], [Moment::During, Moment::After][number % 2]);
    let mut workload = Workload::new(world, format!("kill trial {number}: {victim:?}, {moment:?} {step:?}"));
    for &earlier in &STEPS[..index + usize::from(moment == Moment::After)] {
        assert!(workload.run(earlier), "{earlier:?} has failed");
    }
    if !is_embedded {
        workload.promise_only_the_autosave();
    }
    let daemon = world.daemon().unwrap();
    // The search is slow, so it comes first wherever the processes exist by now.
    let mut processes = find(victim, daemon, &workload);
    workload.note_machines();
    if moment == Moment::During {
        workload.begin(step);
        std::thread::sleep(times[index] * u32::try_from(Rng::new(number).below(100)).unwrap() / 100);
        if matches!(step, Step::Create | Step::Apply | Step::Undo) && victim != Victim::Daemon {
            eventually("the victim exists", || {
                processes = find(victim, daemon, &workload);
                !processes.is_empty()
            });
        }
    }
    for process in processes {
        // The process may have ended with an earlier one.
        pidfd_send_signal(process, if victim == Victim::Everyone { Signal::TERM } else { Signal::KILL }).ok();
    }
    if matches!(victim, Victim::Client | Victim::Everyone) {
        workload.lose_client();
    }
    let is_cut_off = moment == Moment::During && !workload.finish(step);
    if matches!(victim, Victim::Daemon | Victim::Everyone) {
        eventually("the daemon has ended", || world.daemon() != Some(daemon));
    } else if step != Step::Create {
        eventually("the sandbox has ended", || !world.events("ended").is_empty());
    }
    aftermath::check(workload);
    is_cut_off
}

fn a_kill_at_any_step_loses_no_acknowledged_work(world: &World) {
    let (numbers, times) = if world.target.has_image {
        // These start slowly. Their one trial kills the daemon once the sandbox has edits, a commit and a snapshot.
        (
            if world.target.runtime == "embedded" {
                85..short_or_long(86, 105)
            } else {
                49..short_or_long(50, 69)
            },
            [Duration::from_millis(100); STEPS.len()],
        )
    } else {
        (of_each_kind(), time_steps(world))
    };
    run_trials(world, "with a call cut off", numbers, |world, number| kill_trial(world, number, &times));
}

/// The fault is armed at one step, and strikes at the first step from there that makes enough of the chosen system calls.
fn disk_trial(world: &World, number: usize) -> bool {
    let mut rng = Rng::new(number);
    let index = number % STEPS.len();
    let (tampering, is_lasting) = [
        ("error=ENOSPC", false),
        ("error=EIO", false),
        ("error=ENOSPC", true),
        ("error=EIO", true),
        ("signal=KILL", false),
    ][number % 5];
    let mut groups = WRITES.to_vec();
    groups.extend(READS_AND_REMOVALS.iter().filter(|_| tampering != "error=ENOSPC"));
    let (calls, files) = match rng.below(8) {
        0 => ("write".into(), vec![world.state.join("audit/current.jsonl")]),
        1..=3 if is_lasting => (groups.join(","), Vec::new()),
        _ => (rng.pick(&groups).to_owned(), Vec::new()),
    };
    let most = rng.pick(&[2, 6, 18]);
    let tampering = format!("{tampering}:when={}{}", 1 + rng.below(most), if is_lasting { "+" } else { "" });
    let name = format!("disk trial {number}: {calls}:{tampering} from {:?}", STEPS[index]);
    let mut workload = Workload::new(world, name);
    for &earlier in &STEPS[..index] {
        assert!(workload.run(earlier), "{earlier:?} has failed");
    }
    workload.note_machines();
    let mut strace = Some(Strace::inject(world, &calls, &tampering, &files));
    let mut has_struck = false;
    for &step in &STEPS[index..] {
        let is_acknowledged = workload.run(step);
        if let Some(strace) = strace.take_if(|strace| !is_acknowledged || !strace.injected().is_empty()) {
            workload.story.extend(strace.injected().into_iter().take(6));
            has_struck = true;
        }
        if !is_acknowledged {
            break;
        }
    }
    drop(strace);
    aftermath::check_live_sandbox(&mut workload);
    // What the daemon could not put right while its disk failed, the next one must.
    world.cli_ok(&["shutdown"]);
    aftermath::check(workload);
    has_struck
}

pub fn a_failing_disk_at_any_step_loses_no_acknowledged_work(world: &World) {
    run_trials(world, "with a fault that struck", of_each_kind(), disk_trial);
}

cases! {
    a_kill_at_any_step_loses_no_acknowledged_work [Git],
}
