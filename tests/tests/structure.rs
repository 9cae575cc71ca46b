//! The shape of the source: what each crate may depend on, and that no files import each other in a circle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{Item, UseTree, visit::Visit};

/// Each product crate, with our own crates that it may use, and libraries that it may not.
const CRATES: [(&str, &[&str], &[&str]); 8] = [
    ("proto", &[], &["tokio", "rocksdb", "openraft", "tonic", "hyper", "reqwest", "ethers-providers"]),
    ("store", &["proto"], &["openraft", "tonic", "hyper", "ethers-providers"]),
    ("cluster", &["proto", "store"], &["axum", "reqwest", "ethers-providers", "secp256k1"]),
    ("overlay", &["proto"], &["rocksdb", "openraft", "ethers-providers"]),
    ("chain", &["proto"], &["rocksdb", "openraft", "toml", "figment"]),
    ("client", &["proto", "chain", "overlay"], &["rocksdb", "openraft", "clap", "ethers-providers"]),
    (
        "node",
        &["proto", "store", "cluster", "overlay", "chain", "client"],
        &["rocksdb", "openraft", "ethers-providers", "clap", "indicatif", "comfy-table"],
    ),
    (
        "cli",
        &["proto", "store", "cluster", "overlay", "chain", "client", "node"],
        &["rocksdb", "openraft", "ethers-providers"],
    ),
];

/// From the crate's root, which is the empty path.
type ModulePath = Vec<String>;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

#[test]
fn no_crate_depends_on_what_it_should_know_nothing_of() {
    for (name, own, forbidden) in CRATES {
        let manifest: toml::Table = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap().parse().unwrap();
        for dependency in manifest["dependencies"].as_table().unwrap().keys() {
            let is_allowed = match dependency.strip_prefix("pombal-") {
                Some(ours) => own.contains(&ours),
                None => !forbidden.contains(&dependency.as_str()),
            };
            assert!(is_allowed, "{name} depends on {dependency}");
        }
    }
}

/// The paths that one file names, leaving out its tests.
#[derive(Default)]
struct Mentions {
    used: Vec<ModulePath>,
    /// What it only passes on with `pub use`, by the name that it gives it.
    passed_on: BTreeMap<String, ModulePath>,
    children: Vec<String>,
}

fn flatten(tree: &UseTree, mut path: ModulePath, found: &mut Vec<(String, ModulePath)>) {
    match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            flatten(&step.tree, path, found);
        }
        UseTree::Group(group) => group.items.iter().for_each(|tree| flatten(tree, path.clone(), found)),
        UseTree::Name(name) => found.push((name.ident.to_string(), [path, vec![name.ident.to_string()]].concat())),
        UseTree::Rename(it) => found.push((it.rename.to_string(), [path, vec![it.ident.to_string()]].concat())),
        UseTree::Glob(_) => found.push(("*".into(), path)),
    }
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if module.ident == "tests" => {}
            Item::Mod(module) if module.content.is_none() => self.children.push(module.ident.to_string()),
            Item::Use(import) => {
                let mut found = Vec::new();
                flatten(&import.tree, Vec::new(), &mut found);
                match import.vis {
                    syn::Visibility::Inherited => self.used.extend(found.into_iter().map(|(_, path)| path)),
                    _ => self.passed_on.extend(found),
                }
            }
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let steps: ModulePath = path.segments.iter().map(|step| step.ident.to_string()).collect();
        if steps.len() > 1 || steps.first().is_some_and(|name| self.passed_on.contains_key(name)) {
            self.used.push(steps);
        }
        syn::visit::visit_path(self, path);
    }
}

fn read_modules(source: &Path, module: ModulePath, files: &mut BTreeMap<ModulePath, Mentions>) {
    let base = source.join(module.join("/"));
    let names = [base.join("lib.rs"), base.join("main.rs"), base.join("mod.rs"), base.with_extension("rs")];
    let text = names.iter().find_map(|name| fs::read_to_string(name).ok()).expect("a module has no file");
    let mut mentions = Mentions::default();
    mentions.visit_file(&syn::parse_file(&text).unwrap());
    for child in &mentions.children {
        read_modules(source, [&module[..], std::slice::from_ref(child)].concat(), files);
    }
    files.insert(module, mentions);
}

/// The file that defines what `path` names, as seen from the file `from`. `None` for another crate's.
fn definer(files: &BTreeMap<ModulePath, Mentions>, from: &ModulePath, path: &[String]) -> Option<ModulePath> {
    let mut at = from.clone();
    for (index, step) in path.iter().enumerate() {
        match step.as_str() {
            "crate" => at.clear(),
            "super" => _ = at.pop(),
            "self" => {}
            _ if files[&at].children.contains(step) => at.push(step.clone()),
            _ if files[&at].passed_on.contains_key(step) => {
                return definer(files, &at, &[&files[&at].passed_on[step], &path[index + 1..]].concat());
            }
            _ => return (index > 0).then_some(at),
        }
    }
    Some(at)
}

/// Each group of files that can all reach each other by imports.
fn circles(source: &Path) -> BTreeSet<BTreeSet<String>> {
    let mut files = BTreeMap::new();
    read_modules(source, Vec::new(), &mut files);
    let imports = |file: &ModulePath| -> BTreeSet<ModulePath> {
        files[file].used.iter().filter_map(|path| definer(&files, file, path)).filter(|other| other != file).collect()
    };
    let reach = |start: &ModulePath| {
        let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(imports(start)));
        while let Some(file) = next.pop() {
            if reached.insert(file.clone()) {
                next.extend(imports(&file));
            }
        }
        reached
    };
    let reaches: BTreeMap<_, _> = files.keys().map(|file| (file, reach(file))).collect();
    let circle_of = |file: &ModulePath| -> BTreeSet<String> {
        reaches[file].iter().filter(|other| reaches[other].contains(file)).map(|other| other.join("/")).collect()
    };
    files.keys().map(circle_of).filter(|circle| !circle.is_empty()).collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let found = CRATES.map(|(name, ..)| (name, circles(&folder(name).join("src"))));
    let found: Vec<_> = found.into_iter().filter(|(_, circles)| !circles.is_empty()).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_through_the_crates_root_is_found() {
    let source = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use c::C;"),
        ("a.rs", "use crate::b::B; pub struct A(B);"),
        ("b.rs", "pub struct B(Box<crate::A>);"),
        ("c.rs", "use crate::A; pub struct C(A);"),
    ] {
        fs::write(source.path().join(name), text).unwrap();
    }
    assert_eq!(circles(source.path()), [["a".to_owned(), "b".to_owned()].into()].into());
}
