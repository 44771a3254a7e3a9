//! The system calls that a sandbox may make. Any other fails with `ENOSYS`, which programs take as an
//! old kernel and work around.
//!
//! Absent on purpose, because they widen the kernel's attack surface or reach past a namespace: the
//! mount calls, `unshare`, `setns`, `bpf`, `perf_event_open`, `userfaultfd`, `io_uring_*`, the keyring,
//! `open_by_handle_at`, `pidfd_getfd`, modules and the clock's setters. `clone3` is absent because a
//! filter cannot read its flags. x32 numbers match nothing here, and a 32-bit call kills its process.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::sys::notify;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Files and folders: the mounts decide what they reach.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_openat, SYS_openat2, SYS_close, SYS_close_range, SYS_lseek, SYS_fcntl, SYS_flock, SYS_dup,
    SYS_dup3, SYS_pipe2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_faccessat,
    SYS_faccessat2, SYS_getdents64, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_mkdirat, SYS_mknodat, SYS_unlinkat,
    SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_readlinkat, SYS_fchmod, SYS_fchmodat, FCHMODAT2, SYS_fchown,
    SYS_fchownat, SYS_umask, SYS_utimensat, SYS_truncate, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_fdatasync,
    SYS_sync, SYS_syncfs, SYS_readahead, SYS_copy_file_range, SYS_splice, SYS_tee, SYS_vmsplice,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr, SYS_setxattr,
    SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    SYS_io_setup, SYS_io_destroy, SYS_io_submit, SYS_io_cancel, SYS_io_getevents,
    // A process's own memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_mlock,
    SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_memfd_create, SYS_membarrier, SYS_pkey_alloc,
    SYS_pkey_free, SYS_pkey_mprotect, SYS_get_mempolicy,
    // Processes and signals: the PID namespace decides whom they reach.
    SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_getpid, SYS_getppid,
    SYS_gettid, SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_prctl, SYS_set_tid_address,
    SYS_set_robust_list, SYS_get_robust_list, SYS_rseq, SYS_futex, SYS_futex_waitv, SYS_getrlimit, SYS_setrlimit,
    SYS_getrusage, SYS_times, SYS_kill, SYS_tkill, SYS_tgkill, SYS_pidfd_open, SYS_pidfd_send_signal,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigsuspend,
    SYS_rt_sigtimedwait, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_signalfd4,
    SYS_restart_syscall,
    // Debuggers and sanitizers. The guest is undumpable, so they cannot touch it.
    SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev,
    // Questions about scheduling.
    SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_getparam, SYS_sched_getscheduler, SYS_sched_getattr,
    SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_sched_rr_get_interval, SYS_getpriority,
    SYS_ioprio_get, SYS_getcpu,
    // Identity: the user namespace decides who exists.
    SYS_getuid, SYS_geteuid, SYS_getresuid, SYS_getgid, SYS_getegid, SYS_getresgid, SYS_getgroups, SYS_setuid,
    SYS_setreuid, SYS_setresuid, SYS_setfsuid, SYS_setgid, SYS_setregid, SYS_setresgid, SYS_setfsgid,
    SYS_setgroups, SYS_capget, SYS_capset,
    // Time, and waiting for events.
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_gettimeofday, SYS_nanosleep, SYS_getitimer,
    SYS_setitimer, SYS_timer_create, SYS_timer_delete, SYS_timer_gettime, SYS_timer_settime,
    SYS_timer_getoverrun, SYS_timerfd_create, SYS_timerfd_gettime, SYS_timerfd_settime, SYS_ppoll, SYS_pselect6,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_inotify_init1,
    SYS_inotify_add_watch, SYS_inotify_rm_watch,
    // Sockets: the network namespace has only loopback, and a second filter limits the families.
    SYS_socket, SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom,
    SYS_recvmsg, SYS_recvmmsg,
    // System V and POSIX IPC, in the sandbox's own IPC namespace. Databases need them.
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget,
    SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend, SYS_mq_timedreceive,
    SYS_mq_notify, SYS_mq_getsetattr,
    // Facts about the machine, and a program's means of confining itself further.
    SYS_uname, SYS_sysinfo, SYS_getrandom, SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule,
    SYS_landlock_restrict_self,
];

/// This call has the same number on every CPU, but `libc` does not name it for all of them.
const FCHMODAT2: c_long = 452;

/// Older spellings of the calls above.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_ON_THIS_CPU: &[c_long] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_getdents, SYS_mkdir, SYS_rmdir, SYS_mknod,
    SYS_unlink, SYS_rename, SYS_renameat, SYS_link, SYS_symlink, SYS_readlink, SYS_chmod, SYS_chown, SYS_lchown,
    SYS_utime, SYS_utimes, SYS_futimesat, SYS_dup2, SYS_pipe, SYS_sendfile, SYS_fadvise64, SYS_sync_file_range,
    SYS_fork, SYS_vfork, SYS_arch_prctl, SYS_getpgrp, SYS_pause, SYS_alarm, SYS_time, SYS_poll, SYS_select,
    SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_signalfd, SYS_inotify_init,
];

/// `renameat`, `sendfile`, `sync_file_range` and `fadvise64`, which `libc` does not name on this CPU.
#[cfg(target_arch = "aarch64")]
const ALLOWED_ON_THIS_CPU: &[c_long] = &[38, 71, 84, 223];

const UNKNOWN: SeccompAction = SeccompAction::Errno(ENOSYS.cast_unsigned());

/// Installs the filters that every sandbox has.
pub fn install() -> io::Result<()> {
    apply(foreign_sockets(), SeccompAction::Errno(EAFNOSUPPORT.cast_unsigned()), SeccompAction::Allow)?;
    load(allow_list())
}

/// Builds the allow list. The unconditional calls are listed as runs of numbers, because the kernel takes 3 ms to load
/// them one by one.
fn allow_list() -> Built<BpfProgram> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code.try_into().unwrap_or_default(), jt, jf, k };
    let mut program = compile(allowed_in_part(), SeccompAction::Allow, UNKNOWN)?;
    // Any other call comes to this last step.
    let refusal = program.pop();
    program.push(step(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0));
    let mut calls =
        Vec::from_iter(ALLOWED.iter().chain(ALLOWED_ON_THIS_CPU).flat_map(|&call| u32::try_from(call)));
    calls.sort_unstable();
    for run in calls.chunk_by(|one, next| one + 1 == *next) {
        program.extend([
            step(BPF_JMP | BPF_JGT, run[run.len() - 1], 2, 0),
            step(BPF_JMP | BPF_JGE, run[0], 0, 1),
            step(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
        ]);
    }
    program.extend(refusal);
    Ok(program)
}

/// Matches every socket except those of the families that a network namespace confines, which AF_VSOCK is not, and
/// routing netlink, by which programs list their addresses. The refused sockets get an error of their own, because
/// `useradd` gives up at `ENOSYS`.
fn foreign_sockets() -> Built<Rules> {
    let known = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].into_iter().map(|family| int(0, Ne, family));
    let other_family = SeccompRule::new(known.collect::<Built<_>>()?)?;
    let other_netlink = SeccompRule::new(vec![int(0, Eq, AF_NETLINK)?, int(2, Ne, NETLINK_ROUTE)?])?;
    Ok([(SYS_socket, vec![other_family, other_netlink])].into())
}

/// Makes every change of owner succeed and do nothing. Where there is only one user it would fail, and
/// with it most packages' installers.
pub fn ignore_owners() -> io::Result<()> {
    load(ignoring(&[]))
}

/// Builds the filter under which the sole user seems to be root, and to be able to become anyone. No right changes.
pub fn root_emulation() -> io::Result<BpfProgram> {
    #[rustfmt::skip]
    let calls = [
        SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_setuid, SYS_setreuid, SYS_setresuid, SYS_setgid, SYS_setregid,
        SYS_setresgid,
    ];
    ignoring(&calls).map_err(io::Error::other)
}

/// Builds a filter by which these calls, and every change of owner, return 0 and do nothing.
fn ignoring(more: &[c_long]) -> Built<BpfProgram> {
    #[cfg(target_arch = "x86_64")]
    let older = [SYS_chown, SYS_lchown];
    #[cfg(not(target_arch = "x86_64"))]
    let older = [];
    let calls =
        [SYS_fchown, SYS_fchownat, SYS_setgroups].into_iter().chain(older).chain(more.iter().copied());
    compile(Ok(calls.map(|call| (call, vec![])).collect()), SeccompAction::Errno(0), SeccompAction::Allow)
}

/// Makes every change of CPU affinity succeed and do nothing.
pub fn ignore_affinity() -> io::Result<()> {
    apply(Ok([(SYS_sched_setaffinity, vec![])].into()), SeccompAction::Errno(0), SeccompAction::Allow)
}

/// Holds every rename until the guest's supervisor has seen it, and returns the descriptor on which they arrive.
pub fn hold_renames() -> io::Result<OwnedFd> {
    /// The supervisor is the guest's second thread, and so shares the guest's limits under another id.
    const SUPERVISOR: c_int = 2;
    #[cfg(target_arch = "x86_64")]
    let older = [notify::RENAMEAT, SYS_rename];
    #[cfg(not(target_arch = "x86_64"))]
    let older = [notify::RENAMEAT];
    let rules = || {
        let mut rules = Rules::from_iter(older.map(|call| (call, vec![])));
        rules.insert(
            SYS_renameat2,
            vec![SeccompRule::new(vec![int(5, Ne, notify::UNSUPERVISED.cast_signed())?])?],
        );
        Ok(rules)
    };
    let limits = is(0, SUPERVISOR).map(|rule| [(SYS_prlimit64, vec![rule])].into());
    apply(limits, SeccompAction::Errno(EPERM.cast_unsigned()), SeccompAction::Allow)?;
    // The compiler has no action for this, so `Log` stands in.
    let mut program = compile(rules(), SeccompAction::Log, SeccompAction::Allow).map_err(io::Error::other)?;
    for step in program.iter_mut().filter(|step| u32::from(step.code) == BPF_RET && step.k == SECCOMP_RET_LOG)
    {
        step.k = SECCOMP_RET_USER_NOTIF;
    }
    notify::listen(&program)
}

/// Refuses every way of signalling PID 1. Linux protects it by itself, and gVisor does not.
pub fn protect_init() -> io::Result<()> {
    const F_SETOWN_EX: c_int = 15;
    const FIOSETOWN: c_int = 0x8901;
    const SIOCSPGRP: c_int = 0x8902;
    let rules = || {
        let direct =
            [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_pidfd_open];
        let mut rules: Rules =
            direct.into_iter().map(|call| Ok((call, vec![is(0, 1)?]))).collect::<Built<_>>()?;
        // Signal 0 only asks whether it is there.
        rules.insert(SYS_kill, vec![SeccompRule::new(vec![int(0, Eq, 1)?, int(1, Ne, 0)?])?]);
        // A descriptor can be told to signal a process. Three of the ways name it behind a pointer.
        let owner = |pid| SeccompRule::new(vec![int(1, Eq, F_SETOWN)?, int(2, Eq, pid)?]);
        rules.insert(SYS_fcntl, vec![owner(1)?, owner(-1)?, is(1, F_SETOWN_EX)?]);
        rules.insert(SYS_ioctl, vec![is(1, FIOSETOWN)?, is(1, SIOCSPGRP)?]);
        Ok(rules)
    };
    apply(rules(), SeccompAction::Errno(EPERM.cast_unsigned()), SeccompAction::Allow)
}

/// A call matches if any of its rules does, or if it has none.
type Rules = BTreeMap<c_long, Vec<SeccompRule>>;
type Built<T> = Result<T, BackendError>;

fn apply(rules: Built<Rules>, on_match: SeccompAction, otherwise: SeccompAction) -> io::Result<()> {
    load(compile(rules, on_match, otherwise))
}

fn compile(rules: Built<Rules>, on_match: SeccompAction, otherwise: SeccompAction) -> Built<BpfProgram> {
    SeccompFilter::new(rules?, otherwise, on_match, std::env::consts::ARCH.try_into()?)?.try_into()
}

fn load(program: Built<BpfProgram>) -> io::Result<()> {
    seccompiler::apply_filter(&program.map_err(io::Error::other)?).map_err(io::Error::other)
}

fn int(index: u8, comparison: SeccompCmpOp, value: c_int) -> Built<SeccompCondition> {
    SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, bits(value))
}

fn is(index: u8, value: c_int) -> Built<SeccompRule> {
    SeccompRule::new(vec![int(index, Eq, value)?])
}

/// Returns the rules for the calls that are allowed only with certain arguments.
fn allowed_in_part() -> Built<Rules> {
    let is_not = |request: Ioctl| int(1, Ne, c_int::try_from(request).unwrap_or_default());
    let mut rules = Rules::new();

    // Threads and forks, but no namespace: a new user namespace would hand out capabilities again.
    let namespaces = CLONE_NEWUSER
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWNET
        | CLONE_NEWIPC
        | CLONE_NEWUTS
        | CLONE_NEWCGROUP;
    rules.insert(SYS_clone, vec![SeccompRule::new(vec![int(0, MaskedEq(bits(namespaces)), 0)?])?]);

    rules.insert(SYS_socketpair, vec![is(0, AF_UNIX)?]);

    // No typing into a terminal. The kernel reads only the request's low 32 bits, and so does this.
    rules.insert(SYS_ioctl, vec![SeccompRule::new(vec![is_not(TIOCSTI)?, is_not(TIOCLINUX)?])?]);

    // Commands may change any process's limits and priorities but the guest's, which every later command would inherit.
    // The last two calls can also name a group or a user, and may name only a process.
    for call in
        [SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setparam, SYS_sched_setscheduler, SYS_sched_setattr]
    {
        rules.insert(call, vec![SeccompRule::new(vec![int(0, Ne, 1)?])?]);
    }
    for (call, one_process) in [(SYS_setpriority, 0), (SYS_ioprio_set, 1)] {
        rules.insert(call, vec![SeccompRule::new(vec![int(0, Eq, one_process)?, int(1, Ne, 1)?])?]);
    }

    // The query, and what debuggers set; not the personalities that change how memory is protected.
    rules.insert(SYS_personality, vec![is(0, -1)?, is(0, 0)?, is(0, ADDR_NO_RANDOMIZE)?]);
    Ok(rules)
}

fn bits(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns what the kernel would decide about these words of a `struct seccomp_data`.
    fn verdict(program: &[sock_filter], data: [u32; 16]) -> u32 {
        let mut at = 0;
        let mut word = 0;
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let branch = |holds| usize::from(if holds { jt } else { jf });
            at += 1;
            match u32::from(code) {
                BPF_RET => return k,
                BPF_JMP => at += k as usize,
                code if code == BPF_LD | BPF_ABS => word = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => word &= k,
                code if code == BPF_JMP | BPF_JEQ => at += branch(word == k),
                code if code == BPF_JMP | BPF_JGT => at += branch(word > k),
                code if code == BPF_JMP | BPF_JGE => at += branch(word >= k),
                code => panic!("the unknown step {code}"),
            }
        }
    }

    #[test]
    fn the_runs_decide_as_a_plain_list_would() {
        let mut rules = allowed_in_part().unwrap();
        rules.extend(ALLOWED.iter().chain(ALLOWED_ON_THIS_CPU).map(|&call| (call, vec![])));
        let plain = compile(Ok(rules), SeccompAction::Allow, UNKNOWN).unwrap();
        let short = allow_list().unwrap();
        let own_cpu = plain[1].k;
        for call in (0..600).flat_map(|call| [call, call | 0x4000_0000]).chain([u32::MAX]) {
            for (cpu, argument) in
                [(own_cpu, 0), (own_cpu, 1), (own_cpu, 0x5412), (own_cpu, u32::MAX), (3, 0)]
            {
                let mut data = [argument; 16];
                (data[0], data[1]) = (call, cpu);
                assert_eq!(verdict(&short, data), verdict(&plain, data), "{data:?}");
            }
        }
        assert!(short.len() * 4 < plain.len());
    }
}
