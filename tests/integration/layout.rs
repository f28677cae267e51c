//! Imports point only downwards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;

/// From the bottom up. A module may use only those on earlier lines. A feature's `api` only parses
/// objects, and so lies beneath the state that stores them.
const LAYERS: [&str; 17] = [
    "util",
    "kube nbdb",
    "ovnkube",
    "settings",
    "egress::api failover::api handover::api idling::api pools::api services::api",
    "cluster",
    "topology",
    "services",
    "active_checks egress rpc",
    "failover",
    "pools",
    "controller node writer",
    "misses offline",
    "handover idling",
    "inspect install",
    "config",
    "cli",
];

/// No module may have more of the code than this.
const MAX_PERCENT: usize = 15;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Each file's module path, with its text up to its tests and without its comments.
pub fn modules() -> BTreeMap<Vec<String>, String> {
    let files = walkdir::WalkDir::new(SOURCE).into_iter().map(|entry| entry.unwrap().into_path());
    let is_product = |path: &PathBuf| {
        path.extension().is_some_and(|extension| extension == "rs")
            && !["lib.rs", "main.rs"].iter().any(|root| *path == Path::new(SOURCE).join(root))
            && !path.ends_with("tests.rs")
            && !path
                .strip_prefix(SOURCE)
                .unwrap()
                .iter()
                .any(|part| part == "tests" || part == "snapshots")
            && !path.starts_with(Path::new(SOURCE).join("testing"))
    };
    let read = |path: PathBuf| {
        let name = path.strip_prefix(SOURCE).unwrap().with_extension("");
        let module =
            name.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod");
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod").next().unwrap().lines();
        (module.collect(), code.filter(|line| !line.trim().starts_with("//")).join("\n"))
    };
    files.filter(is_product).map(read).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The name in [`LAYERS`] of the module with this path.
fn layered_name<'a>(mut path: impl Iterator<Item = &'a str>) -> String {
    let top = path.next().unwrap();
    if path.next() == Some("api") { format!("{top}::api") } else { top.into() }
}

#[test]
fn a_module_uses_only_lower_layers() {
    let layer =
        |name: &str| LAYERS.iter().position(|line| line.split(' ').contains(name)).expect(name);
    for (module, code) in modules() {
        let own = layered_name(module.iter().map(String::as_str));
        for path in code.split("crate::").skip(1) {
            let used = layered_name(words(path));
            assert!(used == own || layer(&used) < layer(&own), "{module:?} uses {used}");
        }
    }
}

#[test]
fn no_module_has_too_much_of_the_code() {
    let modules = modules().into_iter();
    let sizes = modules.map(|(module, code)| (module[0].clone(), code.lines().count()));
    let sizes = sizes.into_grouping_map().sum();
    let total: usize = sizes.values().sum();
    for (module, lines) in sizes {
        assert!(100 * lines <= MAX_PERCENT * total, "{module} has {lines} of {total} lines");
    }
}

#[test]
fn the_files_of_a_module_form_no_cycle() {
    let modules = modules();
    // The child of a folder that has or re-exports a name.
    let child = |folder: &[String], name: &str| {
        let exports =
            modules.get(folder)?.split(';').filter_map(|statement| statement.split_once("use "));
        let own = [folder, &[name.to_owned()]].concat();
        if modules.contains_key(&own) {
            return Some(own);
        }
        let exported = exports
            .map(|(_, path)| words(path).filter(|&word| word != "self").collect_vec())
            .find(|names| names.contains(&name));
        let path = [folder, &[exported?[0].to_owned()]].concat();
        modules.contains_key(&path).then_some(path)
    };
    let mut uses = BTreeMap::<Vec<String>, BTreeSet<Vec<String>>>::new();
    for (module, code) in &modules {
        for import in code
            .split(';')
            .filter_map(|statement| statement.split_once("use "))
            .map(|(_, path)| words(path).collect_vec())
        {
            let (mut folder, mut names) = match import.first().copied().unwrap_or_default() {
                "super" => (module[..module.len() - 1].to_vec(), &import[1..]),
                "crate" => (Vec::new(), &import[1..]),
                _ => continue,
            };
            while module.get(folder.len()).is_some_and(|own| names.len() > 1 && own == names[0]) {
                folder.push(names[0].into());
                names = &names[1..];
            }
            let user = module[..module.len().min(folder.len() + 1)].to_vec();
            let direct = modules.contains_key(&[&folder[..], &[names[0].into()]].concat());
            let used = names
                .iter()
                .take(if direct { 1 } else { usize::MAX })
                .filter_map(|name| child(&folder, name));
            uses.entry(user.clone()).or_default().extend(used.filter(|module| *module != user));
        }
    }
    assert!(uses.values().flatten().count() > 200);
    while let Some(leaf) =
        uses.iter().find(|(_, used)| used.iter().all(|module| !uses.contains_key(module)))
    {
        uses.remove(&leaf.0.clone());
    }
    assert!(uses.is_empty(), "these are in a cycle, or use one: {uses:?}");
}
