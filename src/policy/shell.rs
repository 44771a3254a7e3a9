//! Finds the commands that a shell line would run, as far as its text tells.
//!
//! The search errs towards finding too many. It does not see what a variable, an alias or a script file holds.

use std::ops::ControlFlow;

use tree_sitter::{Node, ParseOptions, Parser, Tree};

use crate::api::{Error, Result};

const SHELLS: [&str; 9] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "su", "script"];
/// Each of these programs runs a command that begins at some later word.
#[rustfmt::skip]
const WRAPPERS: &[&str] = &[
    "env", "command", "builtin", "exec", "nohup", "time", "timeout", "nice", "ionice", "chrt", "taskset", "stdbuf",
    "setsid", "sudo", "doas", "xargs", "find", "flock", "watch", "busybox", "strace", "unshare", "chroot", "coproc",
];
/// The most that one line may cost, in bytes, with all that is nested in the line.
const BUDGET: usize = 16 << 20;
/// The cost of starting the parser, and of each hundred steps that it takes.
const PARSER_COST: usize = 512;

/// Returns each command as its unquoted words with single spaces between, with and without the program's folder.
pub fn commands(line: &str, stdin: Option<&str>) -> Result<Vec<String>> {
    let mut search = Search {
        scripts: vec![line.into()],
        input: Vec::from_iter(stdin.map(Into::into)),
        ..Search::default()
    };
    search.run().ok_or_else(|| {
        Error::limit(
            "this command is too long or too deeply nested for the user's rules to be checked. Simplify it",
        )
    })?;
    Ok(search.found)
}

#[derive(Default)]
struct Search {
    scripts: Vec<String>,
    /// Text that may reach a command's standard input.
    input: Vec<String>,
    /// Whether some shell may read its commands from `input`.
    runs_input: bool,
    found: Vec<String>,
    spent: usize,
}

impl Search {
    fn run(&mut self) -> Option<()> {
        while let Some(script) = self.scripts.pop().or_else(|| self.input.pop_if(|_| self.runs_input)) {
            self.spend(script.len() + PARSER_COST)?;
            let tree = self.parse(&script)?;
            // A shell runs the lines before its first syntax error, and the parser may have lost those lines.
            if tree.root_node().has_error() {
                for part in script.split(['\n', ';', '&', '|', '(', ')', '`']) {
                    self.command(&Vec::from_iter(part.split_whitespace().map(unquoted)))?;
                }
            }
            nodes(&tree).try_for_each(|node| self.visit(node, &script))?;
        }
        Some(())
    }

    fn parse(&mut self, script: &str) -> Option<Tree> {
        let mut parser = Parser::new();
        parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
        let mut count = |_: &_| self.spend(PARSER_COST).map_or(ControlFlow::Break(()), ControlFlow::Continue);
        let mut read = |offset, _| script.as_bytes().get(offset..).unwrap_or_default();
        parser.parse_with_options(&mut read, None, Some(ParseOptions::new().progress_callback(&mut count)))
    }

    fn visit(&mut self, node: Node<'_>, script: &str) -> Option<()> {
        let text = |node: Node<'_>| script.get(node.byte_range()).unwrap_or_default();
        match node.kind() {
            "command" | "redirected_statement" => {
                self.spend(node.byte_range().len())?;
                self.command(&Vec::from_iter(words(node).into_iter().map(|word| unquoted(text(word)))))?;
            }
            "pipeline" => {
                self.spend(node.byte_range().len())?;
                self.found.push(normalize_spaces(text(node)));
            }
            "heredoc_body" => {
                // The grammar sees no backticks in a here-document.
                let mut before = std::iter::successors(node.prev_sibling(), Node::prev_sibling);
                if !before.any(|sibling| {
                    sibling.kind() == "heredoc_start" && text(sibling).contains(['\'', '"', '\\'])
                }) {
                    self.scripts.extend(text(node).split('`').skip(1).step_by(2).map(Into::into));
                }
                self.input.push(text(node).into());
            }
            "herestring_redirect" => self.input.push(unquoted(text(node).trim_start_matches(['<', ' ']))),
            _ => {}
        }
        Some(())
    }

    fn command(&mut self, words: &[String]) -> Option<()> {
        let is_wrapped = words.first().is_some_and(|first| WRAPPERS.contains(&program(first)));
        for start in 0..if is_wrapped { words.len() } else { words.len().min(1) } {
            let name = program(&words[start]);
            let arguments = &words[start + 1..];
            let rest = arguments.join(" ");
            self.spend(rest.len() + name.len())?;
            self.found.push(normalize_spaces(&format!("{name} {rest}")));
            if name != words[start] {
                self.found.push(normalize_spaces(&format!("{} {rest}", words[start])));
            }
            let operands = || arguments.iter().filter(|word| !word.starts_with('-')).cloned();
            let has_line = arguments
                .iter()
                .any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains('c'));
            match name {
                "eval" => self.scripts.push(rest),
                "trap" => self.scripts.extend(operands()),
                "echo" | "printf" => {
                    self.input.push(operands().collect::<Vec<_>>().join(" ").replace("\\n", "\n"))
                }
                _ if SHELLS.contains(&name) && has_line => self.scripts.extend(operands()),
                _ if SHELLS.contains(&name) || ["source", "."].contains(&name) => self.runs_input = true,
                _ => {}
            }
        }
        Some(())
    }

    fn spend(&mut self, cost: usize) -> Option<()> {
        self.spent += cost;
        (self.spent <= BUDGET).then_some(())
    }
}

/// Walks a tree without recursion, since a line can be nested to any depth.
fn nodes(tree: &Tree) -> impl Iterator<Item = Node<'_>> {
    let mut cursor = tree.walk();
    std::iter::successors(Some(tree.root_node()), move |_| {
        let mut has_moved = cursor.goto_first_child() || cursor.goto_next_sibling();
        while !has_moved && cursor.goto_parent() {
            has_moved = cursor.goto_next_sibling();
        }
        has_moved.then(|| cursor.node())
    })
}

/// Returns the words of a command. In `a && b >file c`, the grammar gives `c` to a redirection of the whole list.
fn words<'a>(statement: Node<'a>) -> Vec<Node<'a>> {
    let children =
        |node, field| Vec::from_iter(Node::children_by_field_name(&node, field, &mut statement.walk()));
    let last_part = |node: &Node<'a>| match node.kind() {
        "redirected_statement" => node.child_by_field_name("body"),
        "list" | "pipeline" | "negated_command" => node.named_children(&mut node.walk()).last(),
        _ => None,
    };
    let command = std::iter::successors(Some(statement), last_part).last().unwrap_or(statement);
    let after_redirects = children(statement, "redirect")
        .into_iter()
        .flat_map(|node| children(node, "destination").into_iter().skip(1));
    [children(command, "name"), children(command, "argument"), after_redirects.collect()].concat()
}

fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub fn normalize_spaces(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns a word without its quotes and backslashes. Expansions stay as they were written.
fn unquoted(word: &str) -> String {
    let mut plain = String::new();
    let mut quote = None;
    let mut characters = word.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, quote) {
            (_, Some(open)) if character == open => quote = None,
            ('\'' | '"', None) => quote = Some(character),
            ('$', None) if characters.peek().is_some_and(|next| "'\"".contains(*next)) => {}
            ('\\', None) => plain.extend(characters.next().filter(|next| *next != '\n')),
            ('\\', Some('"')) => {
                plain.push(characters.next_if(|next| "\"\\$`".contains(*next)).unwrap_or('\\'))
            }
            _ => plain.push(character),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::shell_word;

    fn finds(line: &str) -> bool {
        commands(line, None).unwrap().iter().any(|command| command.starts_with("tf apply"))
    }

    #[test]
    fn spelling_and_wrapping_hide_no_command() {
        for line in [
            " tf   apply a/b",
            "cd x && ls | tf apply -y",
            "ls\n(tf apply) &",
            "A=1 /usr/bin/tf 'apply'",
            "t\\f \"ap\"ply",
            "tf \\\n apply",
            "tf >log apply",
            "true && tf 2>&1 apply",
            "true | tf >log apply",
            "cat <<E\n`tf apply`\nE",
            "2>&1 tf apply",
            "env -i A=1 -u B ./tf apply",
            "sudo -u me timeout 5 nice tf apply",
            "bash -euc 'cd x; tf apply'",
            "eval tf apply",
            "echo \"$(tf apply)\"",
            "x=`tf apply`",
            "diff <(tf apply) b",
            "if true; then for a in b; do tf apply; done; fi",
            "f() { tf apply; }",
            "find . -exec tf apply {} +",
            "sh <<E\ntf apply\nE",
            "bash <<< 'tf apply'",
            "echo 'tf apply' | sh",
            "tf apply\necho 'unclosed",
        ] {
            assert!(finds(line), "{line}: {:?}", commands(line, None));
        }
        assert!(commands("bash", Some("tf apply")).unwrap().contains(&"tf apply".into()));
    }

    #[test]
    fn a_mere_mention_is_no_command() {
        for line in [
            "tf plan",
            "echo tf apply",
            "git commit -m 'run; tf apply'",
            "# tf apply",
            "cat > notes <<'E'\n`tf apply`\nE",
            "cat > notes <<E\ntf apply\nE",
        ] {
            assert!(!finds(line), "{line}");
        }
    }

    #[test]
    fn a_line_too_intricate_to_read_is_refused() {
        let nested = format!("{}tf apply{}", "a $(".repeat(20_000), ")".repeat(20_000));
        assert!(commands(&nested, None).is_err());
        assert!(finds(&format!("{}tf apply", "echo one two three\n".repeat(6000))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_stack_of_wrappers_hides_a_command(wrappers in prop::collection::vec(0..6, 0..5)) {
            let line = wrappers.iter().fold("tf apply".to_owned(), |line, wrapper| match wrapper {
                0 => format!("sh -c {}", shell_word(&line)),
                1 => format!("env A=b /bin/bash -c {}", shell_word(&line)),
                2 => format!("eval {}", shell_word(&line)),
                3 => format!("true && {{ {line}; }}"),
                4 => format!("echo $( {line} )"),
                _ => format!("{line} | cat"),
            });
            prop_assert!(finds(&line), "{}", line);
        }

        #[test]
        fn any_text_gets_an_answer(line in r#"[a-c $'"`(){}<>|&;\\\né]{0,60}"#) {
            prop_assert!(commands(&line, None).is_ok());
        }
    }
}
