//! The command line of `sudo`. There is no password, and the environment is always kept, so most options have nothing to do.

const USAGE: &str = "usage: sudo [-u USER] [-i | -s] [NAME=VALUE...] COMMAND [ARGUMENT...]";
const SHELL: &str = "exec \"$(command -v bash || echo sh)\" \"$@\"";

#[derive(Debug, PartialEq)]
pub struct Invocation {
    pub user: String,
    pub variables: Vec<(String, String)>,
    /// There are none if `sudo` is only asked whether it would work.
    pub arguments: Vec<String>,
}

impl Invocation {
    pub fn parse(words: Vec<String>) -> Result<Self, String> {
        let (mut user, mut variables) = ("root".to_owned(), Vec::new());
        let (mut wants_shell, mut only_asks, mut only_lists) = (false, false, false);
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next_if(|word| word.starts_with('-') || is_assignment(word)) {
            let letters = match word.split_once('=').map_or((&*word, ""), |pair| pair) {
                ("--", _) => break,
                ("--user", name) => format!("u{name}"),
                ("--login" | "--shell", _) => "s".into(),
                ("--validate" | "--version" | "--reset-timestamp", _) => "v".into(),
                ("--list", _) => "l".into(),
                ("--preserve-env" | "--set-home" | "--non-interactive" | "--stdin", _) => continue,
                (name, value) if !name.starts_with('-') => {
                    variables.push((name.into(), value.into()));
                    continue;
                }
                _ => word[1..].to_owned(),
            };
            for (at, letter) in letters.char_indices() {
                match letter {
                    'u' | 'p' => {
                        let rest = Some(letters[at + 1..].to_owned()).filter(|rest| !rest.is_empty());
                        let value = rest.or_else(|| words.next()).ok_or(USAGE)?;
                        if letter == 'u' {
                            user = value.trim_start_matches('#').into();
                        }
                        break;
                    }
                    'i' | 's' => wants_shell = true,
                    'v' | 'V' | 'k' | 'K' => only_asks = true,
                    'l' => (only_asks, only_lists) = (true, true),
                    'A' | 'E' | 'H' | 'n' | 'S' => {}
                    _ => return Err(format!("this sandbox's sudo has no option {word}. {USAGE}")),
                }
            }
        }
        let mut arguments = Vec::from_iter(words);
        match (wants_shell, &arguments[..]) {
            (true, []) => arguments = ["sh", "-c", SHELL].map(Into::into).into(),
            (false, []) if !only_asks => return Err(USAGE.into()),
            _ if only_lists => arguments.clear(),
            _ => {}
        }
        Ok(Self { user, variables, arguments })
    }
}

fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| !name.is_empty() && !name.contains('/'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(line: &str) -> Result<Invocation, String> {
        Invocation::parse(line.split_whitespace().map(Into::into).collect())
    }

    #[test]
    fn the_usual_spellings_name_one_user_and_one_command() {
        for line in [
            "-u db A=1 ls -u x",
            "-nEHudb A=1 -- ls -u x",
            "--user=db --preserve-env=A A=1 ls -u x",
            "--user db -i A=1 ls -u x",
        ] {
            let (variables, arguments) =
                (vec![("A".into(), "1".into())], ["ls", "-u", "x"].map(Into::into).into());
            assert_eq!(parse(line), Ok(Invocation { user: "db".into(), variables, arguments }), "{line}");
        }
        assert!(["-nv", "-l rm x", "--version"].iter().all(|line| parse(line).unwrap().arguments.is_empty()));
        assert!(["", "-u", "-e file", "--other ls"].iter().all(|line| parse(line).is_err()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_command_is_the_end_of_the_line(line in "[-u=éE a]{0,12}") {
            if let Ok(Invocation { arguments, .. }) = parse(&line) {
                prop_assert!(Vec::from_iter(line.split_whitespace().map(String::from)).ends_with(&arguments));
            }
        }
    }
}
