//! Turns a terminal's output into the text that a reader would see, line by line.

use vte::{Params, Parser, Perform};

/// How far a move of the cursor may pad a line.
const MAX_COLUMN: usize = 500;

#[derive(Default)]
struct Page {
    text: String,
    line: Vec<char>,
    column: usize,
    /// How many more spaces padding may add.
    padding_left: usize,
}

/// Returns the text without colours, and without what was overwritten within a line, as a progress bar is.
pub fn plain(output: &str) -> String {
    let mut page = Page { padding_left: output.len(), ..Page::default() };
    Parser::new().advance(&mut page, output.as_bytes());
    page.text + &String::from_iter(page.line)
}

impl Page {
    fn end_line(&mut self) {
        self.text.extend(self.line.drain(..).chain(['\n']));
        self.column = 0;
    }
}

impl Perform for Page {
    fn print(&mut self, character: char) {
        if character.is_control() && character != '\t' {
            return;
        }
        let padding = self.column.saturating_sub(self.line.len()).min(self.padding_left);
        self.padding_left -= padding;
        self.line.resize(self.line.len() + padding, ' ');
        self.column = self.column.min(self.line.len());
        match self.line.get_mut(self.column) {
            Some(old) => *old = character,
            None => self.line.push(character),
        }
        self.column += 1;
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\n' => self.end_line(),
            b'\r' => self.column = 0,
            b'\t' => self.print('\t'),
            0x08 => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, _: &[u8], _: bool, action: char) {
        let first = parameters.iter().flatten().next().map_or(0, |&first| usize::from(first));
        let count = first.clamp(1, MAX_COLUMN);
        match action {
            'C' => self.column += count,
            'D' => self.column = self.column.saturating_sub(count),
            'G' => self.column = count - 1,
            'K' | 'J' if first == 0 => self.line.truncate(self.column),
            'K' => self.line.clear(),
            // Another row is another line, wherever it is.
            'A' | 'B' | 'E' | 'F' | 'H' | 'd' | 'f' if !self.line.is_empty() => self.end_line(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_reader_sees_what_is_left_on_each_line() {
        let cases = [
            ("\x1b[1;31mred\x1b[0m\r\n>>> ", "red\n>>> "),
            (" 10%\r 55%\r100%\r\n", "100%\n"),
            ("a long line\r\x1b[Kshort", "short"),
            ("\x1b]0;title\x07tpyo\x08\x08\x08ypo\x07", "typo"),
            ("\x1b[1G\x1b[0J> \x1b[3G1 + é", "> 1 + é"),
            ("top\x1b[5;1Hbottom", "top\nbottom"),
        ];
        for (output, seen) in cases {
            assert_eq!(plain(output), seen);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_control_is_left_and_little_is_added(output in "(\x1b|\\[|\\]|[0-9]{1,4}|[CGKHm;x\r\n\x07\x08\x7f\u{9b}]){0,60}") {
            let text = plain(&output);
            prop_assert!(text.chars().all(|c| c == '\n' || !c.is_control()) && text.len() <= 2 * output.len());
        }
    }
}
