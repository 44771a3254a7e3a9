//! Filters a sandbox's output for the user's own terminal. All that an editor needs to draw passes, and nothing
//! that reaches past the screen.
//!
//! So no title, clipboard, link, file transfer or window operation passes. The only query that passes asks for the
//! cursor's position, and its answer is digits. What passes is written anew, so the terminal cannot read it another
//! way.

use std::fmt::Write;

use vte::{Params, Parser, Perform};

/// The private modes that pass: cursor keys, wrapping, the cursor's look, the mouse, the alternate screen and
/// bracketed paste.
const MODES: [u16; 14] = [1, 6, 7, 12, 25, 47, 1000, 1002, 1003, 1006, 1047, 1048, 1049, 2004];
const ALTERNATE_SCREEN: [u16; 3] = [47, 1047, 1049];
const RESET: &str = "\x1b7\x1b[r\x1b[?6l\x1b8\x0f\x1b(B\x1b>\x1b[0m\x1b[4l\x1b[0 q\x1b[?7;25h\x1b[?1;1000;1002;1003;1006;2004l";

#[derive(Default)]
pub struct Filter {
    parser: Parser,
    passed: Passed,
}

#[derive(Default)]
struct Passed {
    text: String,
    is_on_alternate_screen: bool,
}

impl Filter {
    pub fn pass(&mut self, output: &[u8]) -> String {
        self.parser.advance(&mut self.passed, output);
        std::mem::take(&mut self.passed.text)
    }

    /// Returns the sequence that resets whatever the sandbox has left switched on.
    pub fn reset_sequence(&self) -> String {
        format!("{}{RESET}", if self.passed.is_on_alternate_screen { "\x1b[?1049l" } else { "" })
    }
}

impl Perform for Passed {
    fn print(&mut self, character: char) {
        self.text.extend((!character.is_control()).then_some(character));
    }

    fn execute(&mut self, control: u8) {
        self.text.extend((0x07..=0x0f).contains(&control).then_some(char::from(control)));
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], is_too_long: bool, action: char) {
        let numbers = Vec::from_iter(parameters.iter().flatten().copied());
        let mut kept = Vec::from_iter(parameters.iter());
        let (before, after) = match (intermediates, action) {
            _ if is_too_long => return,
            ([], '@'..='M' | 'P' | 'S' | 'T' | 'X' | 'Z' | '`' | 'd' | 'f' | 'm' | 'r' | 's' | 'u') => {
                ("", "")
            }
            ([], 'b') if numbers.iter().all(|&count| count <= 1000) => ("", ""),
            ([], 'h' | 'l') if numbers == [4] => ("", ""),
            ([], 'n') if numbers == [6] => ("", ""),
            ([b' '], 'q') => ("", " "),
            ([b'?'], 'h' | 'l') if numbers.iter().any(|mode| MODES.contains(mode)) => {
                kept.retain(|mode| matches!(mode, [mode] if MODES.contains(mode)));
                if numbers.iter().any(|mode| ALTERNATE_SCREEN.contains(mode)) {
                    self.is_on_alternate_screen = action == 'h';
                }
                ("?", "")
            }
            _ => return,
        };
        let spell = |parts: &[u16]| Vec::from_iter(parts.iter().map(u16::to_string)).join(":");
        let kept = if numbers == [0] {
            String::new()
        } else {
            Vec::from_iter(kept.into_iter().map(spell)).join(";")
        };
        // Writing to a string cannot fail.
        let _ = write!(self.text, "\x1b[{before}{kept}{after}{action}");
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, action: u8) {
        if let ([], b'7' | b'8' | b'D' | b'E' | b'M' | b'=' | b'>') | ([b'(' | b')'], b'0' | b'B') =
            (intermediates, action)
        {
            self.text.extend([&[0x1b], intermediates, &[action]].concat().into_iter().map(char::from));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn drawing_passes_and_the_rest_does_not() {
        let drawing = "\x1b[?1049h\x1b[2J\x1b[H\x1b[3;4H\x1b[38:5:9;1mé\x1b[m\x1b(B\x1b[6n\x1b[2 q\r\n";
        assert_eq!(Filter::default().pass(drawing.as_bytes()), drawing);
        for reaching in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]0;title\x1b\\",
            "\x1bP$qm\x1b\\",
            "\x1b_Gf=1\x1b\\",
            "\x1b[21t",
            "\x1b[5i",
            "\x1b[c",
            "\x1b[>4;2m",
            "\x1b[?3h",
            "\x1bZ\x1bc\x05\u{9d}",
        ] {
            assert_eq!(Filter::default().pass(reaching.as_bytes()), "", "{reaching:?}");
        }
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn what_has_passed_passes_again_however_it_is_cut(
                output in "(\x1b|\x1b\\[|[\\]P_\\\\?;: ]|[0-9]{1,4}|[hlmntqHc\x07\x18\u{9b}]){0,40}",
                cut: prop::sample::Index,
            ) {
                let mut filter = Filter::default();
                let (start, rest) = output.as_bytes().split_at(cut.index(output.len() + 1));
                let passed = filter.pass(start) + &filter.pass(rest);
                let openings = ["\x1b]", "\x1bP", "\x1b_", "\u{9b}"];
    prop_assert!(!openings.iter().any(|opening| passed.contains(opening)));
                prop_assert_eq!(Filter::default().pass(passed.as_bytes()), passed);
            }
        }
}
