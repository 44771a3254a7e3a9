//! A command's output as text for a model: cut only between characters, and honest about what is missing.

use crate::api::incomplete_utf8_len;
use crate::wire::{EXCERPT_HEAD, EXCERPT_TAIL, Excerpt};

pub struct Transcript {
    pub text: String,
    /// Where the next read starts.
    pub read_to: u64,
    pub truncated: bool,
}

impl Transcript {
    /// Returns `None` if the guest sent more than it may. While the command is `running`, a character whose last
    /// bytes have yet to come is left for the next read.
    pub fn of(excerpt: &Excerpt, from: u64, running: bool, spool: &str) -> Option<Self> {
        let Excerpt { head, skipped, tail, spooled } = excerpt;
        if head.len() + tail.len() > EXCERPT_HEAD + EXCERPT_TAIL {
            return None;
        }
        let end = from.checked_add(*skipped)?.checked_add((head.len() + tail.len()) as u64)?;
        let last: &[u8] = if *skipped == 0 { head } else { tail };
        let held_back = if running { incomplete_utf8_len(last) } else { 0 };
        let last = &last[..last.len() - held_back];
        let read_to = end - held_back as u64;
        if *skipped == 0 {
            return Some(Self {
                text: String::from_utf8_lossy(last).into_owned(),
                read_to,
                truncated: false,
            });
        }

        let head = &head[..head.len() - incomplete_utf8_len(head)];
        let tail = &last[last.iter().take(3).take_while(|&&byte| is_continuation(byte)).count()..];
        let (gap_start, gap_end) = (from + head.len() as u64, read_to - tail.len() as u64);
        let whereabouts = if *spooled >= gap_end {
            format!("they are in {spool}")
        } else if *spooled > gap_start {
            format!("{} of them are lost, and the rest are in {spool}", gap_end - spooled)
        } else {
            "they are lost; redirect long output to a file".into()
        };
        let (head, tail) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail));
        let text = format!("{head}\n[… {} bytes left out; {whereabouts} …]\n{tail}", gap_end - gap_start);
        Some(Self { text, read_to, truncated: true })
    }
}

fn is_continuation(byte: u8) -> bool {
    byte & 0b1100_0000 == 0b1000_0000
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn excerpt(head: &[u8], skipped: u64, tail: &[u8], spooled: u64) -> Excerpt {
        Excerpt { head: head.to_vec().into(), skipped, tail: tail.to_vec().into(), spooled }
    }

    #[test]
    fn a_gap_says_its_size_and_where_it_went() {
        let text = |spooled| {
            Transcript::of(&excerpt(b"a\xe2\x82", 100, b"\x82\xacz", spooled), 0, false, "/f").unwrap().text
        };
        assert_eq!(text(106), "a\n[… 104 bytes left out; they are in /f …]\nz");
        assert_eq!(text(50), "a\n[… 104 bytes left out; 55 of them are lost, and the rest are in /f …]\nz");
        assert!(text(0).contains("they are lost"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn reads_that_split_characters_add_up_to_the_text(text: String, steps in prop::collection::vec(1usize..5, 0..40)) {
            let (mut joined, mut from, mut written) = (String::new(), 0, 0);
            for step in steps.into_iter().chain([text.len()]) {
                written = (written + step).min(text.len());
                let unread = &text.as_bytes()[usize::try_from(from).unwrap()..written];
                let transcript = Transcript::of(&excerpt(unread, 0, b"", 0), from, true, "").unwrap();
                joined += &transcript.text;
                from = transcript.read_to;
            }
            prop_assert_eq!(joined, text);
        }

        #[test]
        fn no_lie_of_a_guest_moves_the_cursor_back(head: Vec<u8>, tail: Vec<u8>, skipped: u64, spooled: u64, from: u64, running: bool) {
            let transcript = Transcript::of(&excerpt(&head, skipped, &tail, spooled), from, running, "");
            prop_assert!(transcript.is_none_or(|transcript| transcript.read_to >= from));
        }
    }
}
