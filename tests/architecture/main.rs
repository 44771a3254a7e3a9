//! Holds the source to the layers that `docs/architecture.md` lists.

mod imports;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;

use imports::ModulePath;

type Graph = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// Returns the shortest way from a module back to itself.
fn cycle_through<'a>(graph: &'a Graph, start: &'a ModulePath) -> Option<Vec<&'a ModulePath>> {
    let mut seen = BTreeSet::new();
    let mut ways = VecDeque::from([vec![start]]);
    while let Some(way) = ways.pop_front() {
        for next in graph.get(way[way.len() - 1]).into_iter().flatten() {
            let longer = [way.as_slice(), &[next]].concat();
            if next == start {
                return Some(longer);
            } else if seen.insert(next) {
                ways.push_back(longer);
            }
        }
    }
    None
}

fn assert_has_no_cycle(graph: &Graph) {
    let describe =
        |way: Vec<&ModulePath>| Vec::from_iter(way.iter().map(|name| name.join("::"))).join(" -> ");
    let cycles = Vec::from_iter(graph.keys().filter_map(|name| cycle_through(graph, name)).map(describe));
    assert!(cycles.is_empty(), "these modules import themselves:\n{}", cycles.join("\n"));
}

#[test]
fn no_file_imports_itself_through_others() {
    let graph = imports::read("src".as_ref());
    let name = |path: &str| Vec::from_iter(path.split("::").map(String::from));
    assert!(graph[&name("daemon::server")].contains(&name("daemon::socket")), "the imports were not read");
    assert_has_no_cycle(&graph);
}

#[test]
fn no_folder_imports_itself_through_its_siblings() {
    let mut siblings = Graph::new();
    for (from, imports) in imports::read("src".as_ref()) {
        for to in imports.iter().filter(|to| !to.starts_with(&from) && !from.starts_with(to)) {
            let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
            siblings.entry(from[..=shared].to_vec()).or_default().insert(to[..=shared].to_vec());
        }
    }
    assert_has_no_cycle(&siblings);
}

#[test]
fn each_module_imports_only_those_below_it_in_the_architecture_page() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let table = page.split("## Modules").nth(1).unwrap().split("\n## ").next().unwrap();
    let layers =
        Vec::from_iter(table.lines().filter_map(|row| row.strip_prefix("| `")?.split(['/', '.']).next()));
    let rank = |name: &str| {
        layers.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("`{name}` is not listed"))
    };
    let mut upward = Vec::new();
    for (from, imports) in imports::read("src".as_ref()).iter().filter(|(from, _)| !from.is_empty()) {
        let own = rank(&from[0]);
        let above = imports.iter().filter(|to| to.first().is_some_and(|top| rank(top) < own));
        upward.extend(above.map(|to| format!("{} imports {}", from.join("::"), to.join("::"))));
    }
    assert!(upward.is_empty(), "{}", upward.join("\n"));
}
