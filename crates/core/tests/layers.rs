//! The rules of the source tree that the compiler does not check.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{Item, UseTree};

/// A module's path below its crate.
type Module = Vec<String>;

fn source(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(package).join("src")
}

fn items(file: &Path) -> Vec<Item> {
    let file = syn::parse_file(&fs::read_to_string(file).expect("a module has a file"));
    let is_for_tests = |item: &Item| matches!(item, Item::Mod(module) if module.attrs.iter().any(|it| it.path().is_ident("cfg")));
    file.expect("it compiles").items.into_iter().filter(|item| !is_for_tests(item)).collect()
}

fn expand(tree: &UseTree, mut path: Module, all: &mut Vec<Module>) {
    match tree {
        UseTree::Path(step) => {
            match &*step.ident.to_string() {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" => {}
                name => path.push(name.into()),
            }
            expand(&step.tree, path, all);
        }
        UseTree::Group(group) => {
            group.items.iter().for_each(|tree| expand(tree, path.clone(), all))
        }
        UseTree::Name(name) => all.push([path, vec![name.ident.to_string()]].concat()),
        UseTree::Rename(name) => all.push([path, vec![name.ident.to_string()]].concat()),
        UseTree::Glob(_) => all.push(path),
    }
}

/// Which module uses which of its siblings, from anywhere within it.
fn uses(source: &Path) -> BTreeMap<Module, BTreeSet<Module>> {
    let (mut uses, mut unread) = (BTreeMap::<_, BTreeSet<_>>::new(), vec![Module::new()]);
    while let Some(module) = unread.pop() {
        let file = if module.is_empty() { "lib".into() } else { module.join("/") };
        let mut used = Vec::new();
        for item in items(&source.join(file).with_extension("rs")) {
            match item {
                Item::Use(item) => expand(&item.tree, module.clone(), &mut used),
                Item::Mod(child) if child.content.is_none() => {
                    unread.push([&module[..], &[child.ident.to_string()]].concat());
                }
                _ => {}
            }
        }
        for path in used {
            if let Some(at) = module.iter().zip(&path).position(|(own, other)| own != other) {
                uses.entry(module[..=at].to_vec()).or_default().insert(path[..=at].to_vec());
            }
        }
    }
    uses
}

#[test]
fn no_folder_of_core_uses_one_below_it() {
    let name =
        |item| if let Item::Mod(module) = item { Some(module.ident.to_string()) } else { None };
    let order = Vec::from_iter(items(&source("core").join("lib.rs")).into_iter().filter_map(name));
    let uses = uses(&source("core"));
    assert!(uses.keys().filter(|module| module.len() == 1).count() > order.len() / 2, "{uses:?}");
    for (at, folder) in order.iter().enumerate() {
        for used in uses.get(std::slice::from_ref(folder)).into_iter().flatten() {
            assert!(order[..at].contains(&used[0]), "{folder} uses {}", used[0]);
        }
    }
}

#[test]
fn no_modules_use_each_other_in_a_circle() {
    for package in ["agent", "api", "client", "controller", "core", "formats", "host"] {
        let mut uses = uses(&source(package));
        // Whatever uses none of the rest is in no circle.
        while let Some(free) =
            uses.keys().find(|&key| !uses[key].iter().any(|it| uses.contains_key(it)))
        {
            uses.remove(&free.clone());
        }
        assert!(uses.is_empty(), "{package}: {uses:?}");
    }
}
