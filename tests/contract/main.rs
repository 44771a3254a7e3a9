//! The contract: what every runtime must do, tested from outside through the real binary.
//!
//! A test whose real component is absent is listed as ignored. With `FUMEHOOD_TEST_STRICT=1`, as in CI,
//! it fails instead.

mod harness;
mod suites;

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
    let strict = std::env::var_os("FUMEHOOD_TEST_STRICT").is_some();
    let mut trials = Vec::new();
    for (index, target) in TARGETS.iter().enumerate() {
        let met = target.survey();
        let once = suites::ONCE.iter().filter(|_| index == 0);
        for (suite, cases) in suites::ON_EVERY_RUNTIME.iter().chain(once) {
            trials.extend(cases.iter().map(|case| trial(target, suite, case, &met, strict)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trial(target: &'static Target, suite: &str, case: &'static Case, met: &[Need], strict: bool) -> Trial {
    let missing = [Need::Runtime].iter().chain(case.needs).find(|need| !met.contains(need)).copied();
    let run = move || match missing {
        Some(need) => Err(format!("this machine lacks {need:?}").into()),
        None => {
            (case.run)(&World::new(target));
            Ok(())
        }
    };
    Trial::test(format!("{}::{suite}::{}", target.name, case.name), run)
        .with_ignored_flag(missing.is_some() && !strict)
}
