//! The contract: what every runtime must do, tested from outside through the real binary.
//!
//! A test whose real component is absent is listed as ignored. With `FUMEHOOD_TEST_STRICT=1`, as in CI,
//! it fails instead, unless all that it lacks is root, KVM or a real node.

mod harness;
mod suites;

use std::cell::LazyCell;
use std::path::PathBuf;

use harness::{Need, TARGETS, Target, World};
use libtest_mimic::{Arguments, Trial};

pub struct Case {
    name: &'static str,
    run: fn(&World),
    needs: &'static [Need],
}

/// Lists a suite's tests, each with what it needs besides its runtime.
#[macro_export]
macro_rules! cases {
    ($($name:ident $([$($need:ident),*])?),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$($crate::Case {
            name: stringify!($name),
            run: $name,
            needs: &[$($($crate::harness::Need::$need),*)?],
        }),*];
    };
}

fn main() -> std::process::ExitCode {
    harness::fake_firecracker::run_if_invoked_as_fake();
    let (arguments, strict) = (Arguments::from_args(), std::env::var_os("FUMEHOOD_TEST_STRICT").is_some());
    let is_root = rustix::process::geteuid().is_root();
    let scratch = tempfile::Builder::new().prefix("fumehood-test-").tempdir().unwrap();
    let libraries = harness::setting("LIBRARY").unwrap_or_else(|| scratch.path().into());
    let mut trials = Vec::new();
    for target in TARGETS {
        // `auto` would take Firecracker wherever it finds a kernel that has booted.
        let library = libraries.join(if target.runtime == "firecracker" { target.name } else { "shared" });
        // Probing a target pulls an image, so a target that the filter leaves out is not probed.
        let met = LazyCell::new(|| target.probe(&library));
        for suite in suites::ALL.iter().filter(|suite| suite.is_for(target)) {
            let library = (!suite.has_own_images).then(|| library.clone());
            for case in suite.cases {
                let name = format!("{}::{}::{}", target.name, suite.name, case.name);
                if !arguments.is_filtered_out(&Trial::test(&name, || Ok(()))) {
                    let missing = [Need::Runtime].iter().chain(case.needs).find(|need| !met.contains(need));
                    let trial = trial(name, target, case, library.clone(), missing.copied());
                    let is_excused = !strict
                        || target.is_optional()
                        || matches!(
                            missing,
                            Some(Need::OwnEngine | Need::Root | Need::LoopDevice | Need::Strace)
                        ) && !is_root;
                    trials.push(trial.with_ignored_flag(missing.is_some() && is_excused));
                }
            }
        }
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    harness::CLUSTERS.lock().unwrap().clear();
    harness::unlock(scratch.path());
    conclusion.exit_code()
}

fn trial(
    name: String,
    target: &'static Target,
    case: &'static Case,
    library: Option<PathBuf>,
    missing: Option<Need>,
) -> Trial {
    Trial::test(name, move || match missing {
        Some(need) => Err(format!("this machine lacks {need:?}").into()),
        None => {
            (case.run)(&World::new(target, library.as_deref()));
            Ok(())
        }
    })
}
