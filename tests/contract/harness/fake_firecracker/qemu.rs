//! Boots what Firecracker was told to boot, in QEMU's `microvm` under emulation.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use serde_json::Value;

use crate::harness::{eventually, text};

const QEMU: &str = "/usr/bin/qemu-system-x86_64";

/// `vsock` is `vhost-device-vsock`, which gives QEMU a vsock device with Firecracker's handshake.
pub fn is_installed(vsock: &Path) -> bool {
    vsock.exists() && Path::new(QEMU).exists()
}

pub fn boot(given: &Value, vsock: &str) {
    let (size, source, socket) = (&given["/machine-config"], &given["/boot-source"], &given["/vsock"]);
    // That device drops a packet that comes in parts, as Linux sends those over 32 KiB.
    let device =
        format!("guest-cid={},socket=vhost,uds-path=early,tx-buffer-size=16384", socket["guest_cid"]);
    drop(spawn_bound_child(vsock, ["--vm".into(), device]));
    eventually("the vsock device listens", || Path::new("vhost").exists());

    // QEMU loads its last part page over the ACPI tables, and for some sizes the kernel then never boots.
    let mut initramfs = std::fs::read(text(&source["initrd_path"])).unwrap();
    initramfs.resize(initramfs.len().next_multiple_of(4096), 0);
    std::fs::write("padded", initramfs).unwrap();

    // With the old timer and interrupt controller, a stray interrupt panics one boot in seven. With a thread for
    // each CPU, one now and then runs a stale translation of code that the kernel has patched, which panics too.
    let machine = format!(
        "-nodefaults -no-user-config -nographic -no-reboot -serial stdio -accel tcg,thread=single,tb-size=256 \
         -cpu qemu64,+cx16 -M microvm,acpi=on,pic=off,pit=off,rtc=on,memory-backend=ram -object memory-backend-memfd,id=ram,share=on,size={}M -smp {} \
         -global virtio-mmio.force-legacy=false -chardev socket,id=vhost,path=vhost -device vhost-user-vsock-device,chardev=vhost \
         -kernel {} -initrd padded",
        size["mem_size_mib"],
        size["vcpu_count"],
        text(&source["kernel_image_path"]),
    );
    let drives = given.as_object().unwrap().values().filter(|body| body["drive_id"].is_string()).map(|drive| {
        let (id, path) = (text(&drive["drive_id"]), text(&drive["path_on_host"]));
        format!(
            " -drive id={id},file={path},readonly={},format=raw,if=none,cache=unsafe -device virtio-blk-device,drive={id}",
            drive["is_read_only"]
        )
    });
    let line = machine + &String::from_iter(drives);
    // An emulated timer is too unsteady to be measured against, and no keyboard controller resets this machine.
    let arguments = text(&source["boot_args"]).replace("reboot=k", "reboot=t");
    let append = format!("tsc_early_khz={} tsc=reliable no_timer_check {arguments}", tsc_khz());
    let mut qemu =
        spawn_bound_child(QEMU, line.split(' ').map(String::from).chain(["-append".into(), append]));
    let (disk, socket) =
        (text(&given["/drives/disk"]["path_on_host"]).to_owned(), text(&socket["uds_path"]).to_owned());
    // A connection that comes while the driver is loading ends the device. The guest mounts its disk after that.
    std::thread::spawn(move || {
        let written = || std::fs::metadata(&disk).and_then(|disk| disk.modified()).ok();
        let formatted = written();
        while written() == formatted {
            std::thread::sleep(Duration::from_millis(20));
        }
        std::fs::rename("early", socket)
    });
    std::thread::spawn(move || std::process::exit(qemu.wait().unwrap().code().unwrap_or(1)));
}

/// Returns the frequency of this machine's time stamp counter, which the guest shares.
fn tsc_khz() -> String {
    let about = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let bogomips =
        about.lines().find_map(|line| line.strip_prefix("bogomips")?.rsplit(' ').next()?.parse::<f64>().ok());
    format!("{:.0}", bogomips.unwrap() * 500.0)
}

/// Starts a program that dies with this process, even if this process dies before the parent-death signal is set.
fn spawn_bound_child(program: &str, arguments: impl IntoIterator<Item = String>) -> Child {
    let unless_orphaned = format!("[ $PPID = {} ] && exec \"$0\" \"$@\"", std::process::id());
    let guard = ["--pdeathsig", "KILL", "/bin/sh", "-c", &unless_orphaned, program];
    Command::new("/usr/bin/setpriv").args(guard).args(arguments).spawn().unwrap()
}
