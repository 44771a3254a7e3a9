//! Reads which source file imports which.
//!
//! A name counts for the file that defines it, so a `pub use` is no import by itself. Unit tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path from the crate's root, such as `["gate", "audit"]`.
pub type ModulePath = Vec<String>;

struct Module {
    /// The full path of each name that a `use` brings in.
    imported: BTreeMap<String, ModulePath>,
    /// The modules whose names a `use …::*` brings in.
    globs: Vec<ModulePath>,
    /// Every path in the code outside `use` items. A single name is a path too.
    paths: Vec<ModulePath>,
    defined: BTreeSet<String>,
}

pub fn read(source_folder: &Path) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let mut modules = BTreeMap::new();
    read_folder(source_folder, &[], &mut modules);
    let imports_of = |(name, module): (&ModulePath, &Module)| {
        let mut imports =
            BTreeSet::from_iter(module.paths.iter().filter_map(|path| resolve(&modules, name, path)));
        // A trait is used without being named.
        imports.extend(module.imported.values().filter_map(|path| resolve_private(&modules, name, path)));
        imports.remove(name);
        (name.clone(), imports)
    };
    modules.iter().map(imports_of).collect()
}

/// Resolves an import unless it leads into a child module, where it is most likely a re-export.
fn resolve_private(
    modules: &BTreeMap<ModulePath, Module>,
    from: &ModulePath,
    path: &[String],
) -> Option<ModulePath> {
    let is_module = |found: &ModulePath| found.last() == path.last();
    resolve(modules, from, path).filter(|found| !found.starts_with(from) && !is_module(found))
}

/// Returns the module that defines what a path names, unless that is in another crate.
fn resolve(modules: &BTreeMap<ModulePath, Module>, from: &ModulePath, path: &[String]) -> Option<ModulePath> {
    let (first, rest) = path.split_first()?;
    let module = modules.get(from)?;
    let child = [from.as_slice(), std::slice::from_ref(first)].concat();
    let enter =
        |inner: ModulePath| if rest.is_empty() { Some(inner) } else { resolve(modules, &inner, rest) };
    match first.as_str() {
        "crate" => enter(Vec::new()),
        "self" => enter(from.clone()),
        "super" => enter(from[..from.len().saturating_sub(1)].to_vec()),
        _ if !rest.is_empty() && modules.contains_key(&child) => enter(child),
        name if module.defined.contains(name) => Some(from.clone()),
        name => match module.imported.get(name).filter(|target| target[0] != name) {
            Some(target) => resolve(modules, from, &[target.as_slice(), rest].concat()),
            None => module.globs.iter().find_map(|glob| {
                let inner = [from.as_slice(), &glob[glob.len() - 1..]].concat();
                modules.get(&inner)?.defined.contains(name).then_some(inner)
            }),
        },
    }
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut BTreeMap<ModulePath, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = match stem {
            "tests" | "main" | "fuzz" => continue,
            "mod" | "lib" => parent.to_vec(),
            _ => [parent, &[stem.to_owned()]].concat(),
        };
        if path.is_dir() {
            read_folder(&path, &name, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(name, parse(&fs::read_to_string(&path).unwrap()));
        }
    }
}

fn parse(source: &str) -> Module {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let words = tokens(code);
    let mut module =
        Module { imported: BTreeMap::new(), globs: Vec::new(), paths: Vec::new(), defined: BTreeSet::new() };
    let mut rest = words.as_slice();
    let mut previous = "";
    let mut depth = 0;
    while let Some((&word, after)) = rest.split_first() {
        rest = after;
        depth += i32::from(word == "{") - i32::from(word == "}");
        if word == "use" && rest[0] != "<" {
            parse_use(&mut rest, Vec::new(), &mut module);
        } else if is_name(word) && previous != "." && previous != "::" {
            let mut path = vec![word.to_owned()];
            while let ["::", next, after @ ..] = rest {
                path.push((*next).to_owned());
                rest = after;
            }
            if ["struct", "enum", "trait", "type", "const", "static", "fn"].contains(&previous) {
                module.defined.extend((depth == 0).then(|| word.to_owned()));
            } else if path.len() > 1 || !["self", "super", "crate"].contains(&word) {
                module.paths.push(path);
            }
        }
        previous = word;
    }
    module
}

/// Reads one tree of a `use` item, such as `a::{b, c::*}`.
fn parse_use(rest: &mut &[&str], mut path: ModulePath, module: &mut Module) {
    loop {
        let (&word, after) = rest.split_first().unwrap();
        *rest = after;
        match word {
            "::" => {}
            "*" => return module.globs.push(path),
            "{" => {
                while rest[0] != "}" {
                    parse_use(rest, path.clone(), module);
                    *rest = rest.strip_prefix(&[","]).unwrap_or(rest);
                }
                *rest = &rest[1..];
                return;
            }
            name => {
                path.extend((name != "self" || path.is_empty()).then(|| name.to_owned()));
                if let ["as", alias, after @ ..] = *rest {
                    *rest = after;
                    module.imported.insert((*alias).to_owned(), path);
                    return;
                } else if rest[0] != "::" {
                    module.imported.insert(path[path.len() - 1].clone(), path);
                    return;
                }
            }
        }
    }
}

fn is_name(word: &str) -> bool {
    word.starts_with(|first: char| first.is_alphabetic() || first == '_')
}

/// Splits code into names and punctuation, without comments, strings and characters.
fn tokens(mut code: &str) -> Vec<&str> {
    let mut words = Vec::new();
    while let Some(first) = code.chars().next() {
        let end_of = |mark: &str, start: usize| {
            code[start..].find(mark).map_or(code.len(), |at| start + at + mark.len())
        };
        let length = match first {
            _ if code.starts_with("//") => end_of("\n", 0),
            _ if code.starts_with("r#\"") => end_of("\"#", 3),
            _ if code.starts_with("r\"") => end_of("\"", 2),
            _ if code.starts_with("'\"'") => 3,
            _ if code.starts_with("'\\") => end_of("'", 3),
            '"' => {
                let mut is_escaped = false;
                let is_end = |next: char| {
                    let is_end = next == '"' && !is_escaped;
                    is_escaped = next == '\\' && !is_escaped;
                    is_end
                };
                code[1..].find(is_end).map_or(code.len(), |at| at + 2)
            }
            _ if first.is_whitespace() => first.len_utf8(),
            _ => {
                let name =
                    code.find(|next: char| !next.is_alphanumeric() && next != '_').unwrap_or(code.len());
                let length = if code.starts_with("::") { 2 } else { name.max(first.len_utf8()) };
                words.push(&code[..length]);
                length
            }
        };
        code = &code[length..];
    }
    words
}
