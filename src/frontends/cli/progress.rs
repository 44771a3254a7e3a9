//! Shows progress on stderr: a bar on a terminal that can draw one, and elsewhere a line for each step.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::terminal::print_note;
use crate::api::{self, Lines, Progress};

const WITH_TOTAL: &str = "{wide_msg} [{bar:24}] {bytes}/{total_bytes}, {bytes_per_sec}";
const WITHOUT_TOTAL: &str = "{wide_msg} {bytes}";

/// Returns a callback that shows progress. Dropping the callback clears its bar.
pub fn reporter() -> impl FnMut(Progress) {
    let mut reporter = Reporter::default();
    move |progress| reporter.show(progress)
}

#[derive(Default)]
struct Reporter {
    step: String,
    bar: Option<ProgressBar>,
}

impl Reporter {
    fn show(&mut self, progress: Progress) {
        let (what, done, total) = match progress {
            Progress::Step { what, done, total } => (what, done, total),
            Progress::Line(line) => {
                self.clear();
                let shown = if line.is_empty() { Lines::default() } else { Lines::log_line(&line) };
                // A closed stderr must not fail the call.
                let _ = writeln!(io::stderr(), "{}", shown.text());
                return;
            }
            Progress::AwaitingApproval(_) => {
                self.clear();
                return print_note(progress);
            }
        };
        if what != self.step {
            self.clear();
            self.bar = Some(bar(&what, total)).filter(|bar| !bar.is_hidden());
            if self.bar.is_none() {
                print_note(&what);
            }
            self.step = what;
        }
        if let Some(bar) = &self.bar {
            bar.set_position(done);
        }
    }

    fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

fn bar(what: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(if total == 0 { WITHOUT_TOTAL } else { WITH_TOTAL });
    let style = style.expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(total).with_style(style).with_message(api::one_line(what))
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.clear();
    }
}
