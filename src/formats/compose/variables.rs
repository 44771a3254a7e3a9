//! Parses Compose's own small languages: `${NAME:-default}`, files of variables, and commands as one string.

use std::collections::BTreeMap;

const MAX_DEPTH: usize = 16;
/// The most bytes that a text may have with its variables filled in.
const MAX_SIZE: usize = 120 << 10;

#[derive(Default)]
pub struct Variables {
    pub values: BTreeMap<String, String>,
    /// The variables that were used with no default, and are not set.
    pub unset: Vec<String>,
}

impl Variables {
    pub fn expand(&mut self, text: &str) -> Result<String, String> {
        self.expand_within(text, MAX_DEPTH)
    }

    fn expand_within(&mut self, mut text: &str, depth: usize) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once('$') {
            expanded += before;
            let (value, taken) = match rest.chars().next() {
                Some('$') => ("$".into(), 1),
                Some('{') => {
                    let end = closing_brace(rest)
                        .filter(|_| depth > 0)
                        .ok_or("a `${` is not closed, or lies too deep")?;
                    (self.evaluate(&rest[1..end], depth - 1)?, end + 1)
                }
                _ if leading_name(rest).is_empty() => ("$".into(), 0),
                _ => (self.evaluate(leading_name(rest), 0)?, leading_name(rest).len()),
            };
            expanded += &value;
            text = &rest[taken..];
            if expanded.len() > MAX_SIZE {
                return Err(format!("a value is over {MAX_SIZE} bytes"));
            }
        }
        Ok(expanded + text)
    }

    fn evaluate(&mut self, expression: &str, depth: usize) -> Result<String, String> {
        let (name, rest) = expression.split_at(leading_name(expression).len());
        let (rest, needs_text) = rest.strip_prefix(':').map_or((rest, false), |rest| (rest, true));
        let value = self.values.get(name).filter(|value| !(needs_text && value.is_empty())).cloned();
        match (rest.split_at_checked(1), value) {
            (None | Some(("-" | "?", _)), Some(value)) => Ok(value),
            (None, None) => {
                if !self.unset.iter().any(|known| known == name) {
                    self.unset.push(name.into());
                }
                Ok(String::new())
            }
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => self.expand_within(other, depth),
            (Some(("+", _)), None) => Ok(String::new()),
            (Some(("?", _)), None) => Err(format!("it needs the variable {name}, which `env` can give")),
            _ => Err(format!("`${{{expression}}}` is not a variable")),
        }
    }
}

fn leading_name(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    if text.starts_with(|c: char| c.is_ascii_digit()) { "" } else { &text[..end] }
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 0;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

/// Returns the assignments in an `env_file`.
pub fn assignments(text: &str) -> impl Iterator<Item = (String, String)> {
    text.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
        let value = value.trim();
        let quoted =
            ['"', '\''].into_iter().find_map(|quote| Some(value.strip_prefix(quote)?.rsplit_once(quote)?.0));
        Some((name.trim().into(), quoted.or(value.split(" #").next())?.trim_end().into()))
    })
}

/// Splits a line into words as a shell would, with no expansion.
pub fn words(line: &str) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(characters.next()),
            ('"' | '\'', None) => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (_, Some(open)) if character == open => quote = None,
            (_, None) if character.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    quote.map_or(Ok(words), |open| Err(format!("a {open} is not closed")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let values = [("A".into(), "a".into()), ("EMPTY".into(), String::new())].into();
        Variables { values, ..Variables::default() }.expand(text)
    }

    #[test]
    fn every_form_of_variable_is_filled_in() {
        let text = "$A ${A}b $$A $1 [$B] ${B:-${A}} ${EMPTY:-d} [${EMPTY-d}] ${A:+set} [${B+set}] ${A:?}";
        assert_eq!(expand(text).unwrap(), "a ab $A $1 [] a d [] set [] a");
        assert!(["${B:?why}", "${A", "${A!}"].iter().all(|text| expand(text).is_err()));
    }

    #[test]
    fn a_file_of_variables_may_have_quotes_and_comments() {
        let found = Vec::from_iter(assignments("# a=1\r\nexport A = \"x # y\" # z\r\n\r\nB=b=c # z\nC"));
        assert_eq!(found, [("A".into(), "x # y".into()), ("B".into(), "b=c".into())]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn doubling_each_dollar_keeps_any_text(text in "[${}:AB?+é-]{0,24}") {
            // The text may be malformed. This call only checks that nothing panics.
            let _ = expand(&text);
            prop_assert_eq!(expand(&text.replace('$', "$$")), Ok(text));
        }

        #[test]
        fn quoted_words_come_back(given in prop::collection::vec("[a '\"\\\\$é]{0,5}", 0..5)) {
            prop_assert_eq!(words(&crate::formats::values::shell_line(given.clone())), Ok(given));
        }
    }
}
