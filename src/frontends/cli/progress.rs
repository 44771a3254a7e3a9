//! Slow work, shown on stderr: a bar on a terminal that can draw one, and elsewhere a line for each step.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::terminal::remark;
use crate::api::{self, Lines, Progress};

const WITH_TOTAL: &str = "{wide_msg} [{bar:24}] {bytes}/{total_bytes}, {bytes_per_sec}";
const WITHOUT_TOTAL: &str = "{wide_msg} {bytes}";

/// Shows what it is given, and clears up when it is dropped.
pub fn watcher() -> impl FnMut(Progress) {
    let mut gauge = Gauge::default();
    move |progress| gauge.show(progress)
}

#[derive(Default)]
struct Gauge {
    step: String,
    bar: Option<ProgressBar>,
}

impl Gauge {
    fn show(&mut self, progress: Progress) {
        let (what, done, total) = match progress {
            Progress::Step { what, done, total } => (what, done, total),
            Progress::Line(line) => {
                self.clear();
                let shown = if line.is_empty() { Lines::default() } else { Lines::barred(&line) };
                let _ = writeln!(io::stderr(), "{}", shown.text());
                return;
            }
            Progress::Asking(_) => {
                self.clear();
                return remark(progress);
            }
        };
        if what != self.step {
            self.clear();
            self.bar = Some(bar(&what, total)).filter(|bar| !bar.is_hidden());
            if self.bar.is_none() {
                remark(&what);
            }
            self.step = what;
        }
        self.bar.iter().for_each(|bar| bar.set_position(done));
    }

    fn clear(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}

fn bar(what: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(if total == 0 { WITHOUT_TOTAL } else { WITH_TOTAL });
    let style = style.expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(total).with_style(style).with_message(api::one_line(what))
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.clear();
    }
}
