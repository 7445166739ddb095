//! Reads the workspace's source, so that tests can hold its layers. **Internal: this crate has no stable API.**

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{FnArg, Item, ItemMod, ItemUse, Signature, Type, UseTree};

/// A function whose name starts with one of these words reads like a question.
const QUESTIONS: [&str; 9] = ["is", "are", "has", "can", "may", "must", "should", "wants", "needs"];

/// What the modules of one crate refer to, their tests apart. A module is a file or a folder directly in `src`.
#[derive(Debug, Default)]
pub struct Source {
    /// For each module, the others that it uses. A name that the root re-exports counts for the module that has it.
    pub uses: BTreeMap<String, BTreeSet<String>>,
    /// Every path that is named, as in `btrlog::internal::LogExt`.
    pub paths: BTreeSet<String>,
    /// Functions that read like a question, and may change something.
    pub impure_questions: Vec<String>,
}

#[derive(Default)]
struct Scan {
    /// The module that is being read, from the crate's root.
    module: Vec<String>,
    paths: Vec<Vec<String>>,
    impure_questions: Vec<String>,
}

impl Source {
    pub fn read(src: &Path) -> Source {
        let root = ["lib.rs", "main.rs"].map(|name| src.join(name)).into_iter().find(|path| path.exists());
        let items = parse(&root.expect("a crate has a root"));
        let mut exports = Scan::default();
        items.iter().filter(|item| matches!(item, Item::Use(_))).for_each(|item| exports.visit_item(item));
        let modules: Vec<_> = items.iter().filter_map(as_module).collect();
        let is_module = |name: &String| modules.iter().any(|module| module.ident == name);
        let owner = |name: &String| {
            let export = exports.paths.iter().find(|path| path.last() == Some(name));
            let origin = export?.iter().find(|part| !["crate", "self"].contains(&part.as_str()));
            origin.filter(|origin| is_module(origin)).cloned()
        };

        let mut source = Source::default();
        for module in &modules {
            let mut scan = Scan::default();
            scan.read_module(src, module);
            let own = scan.paths.iter().filter(|path| path[0] == "crate").filter_map(|path| path.get(1));
            let used = own.filter_map(|name| if is_module(name) { Some(name.clone()) } else { owner(name) });
            source.uses.insert(module.ident.to_string(), used.filter(|name| module.ident != name).collect());
            source.paths.extend(scan.paths.iter().map(|path| path.join("::")));
            source.impure_questions.extend(scan.impure_questions);
        }
        source.paths.extend(exports.paths.iter().map(|path| path.join("::")));
        source
    }

    /// The modules that use themselves by way of others.
    pub fn cyclic_modules(&self) -> Vec<&str> {
        let is_cyclic = |start: &&String| {
            let mut reached = BTreeSet::new();
            let mut pending = vec![*start];
            while let Some(module) = pending.pop() {
                pending.extend(self.uses[module].iter().filter(|&used| reached.insert(used)));
            }
            reached.contains(start)
        };
        self.uses.keys().filter(is_cyclic).map(String::as_str).collect()
    }
}

fn parse(path: &Path) -> Vec<Item> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display())).items
}

fn as_module(item: &Item) -> Option<&ItemMod> {
    let Item::Mod(module) = item else { return None };
    let is_for_tests = |attribute: &syn::Attribute| {
        attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    };
    (!module.attrs.iter().any(is_for_tests)).then_some(module)
}

impl Scan {
    fn read_module(&mut self, parent: &Path, module: &ItemMod) {
        let folder = parent.join(module.ident.to_string());
        let items = match &module.content {
            Some((_, items)) => items.clone(),
            None if folder.join("mod.rs").exists() => parse(&folder.join("mod.rs")),
            None => parse(&folder.with_extension("rs")),
        };
        self.module.push(module.ident.to_string());
        for item in &items {
            match item {
                Item::Mod(_) => as_module(item).into_iter().for_each(|child| self.read_module(&folder, child)),
                _ => self.visit_item(item),
            }
        }
        self.module.pop();
    }

    fn add_path(&mut self, mut path: Vec<String>) {
        let levels = path.iter().take_while(|part| *part == "super").count();
        if levels > 0 {
            let base = &self.module[..self.module.len() - levels];
            path.splice(..levels, std::iter::once("crate".into()).chain(base.iter().cloned()));
        }
        self.paths.push(path);
    }

    fn add_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let longer = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&longer(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_tree(prefix, tree)),
            UseTree::Name(name) => self.add_path(longer(&name.ident)),
            UseTree::Rename(name) => self.add_path(longer(&name.ident)),
            UseTree::Glob(_) => self.add_path(prefix.to_vec()),
        }
    }
}

impl Visit<'_> for Scan {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// The path in `pub(in crate::node)` is no use of that module.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_signature(&mut self, signature: &Signature) {
        let name = signature.ident.to_string();
        let is_mutable = |input: &FnArg| {
            let (FnArg::Receiver(syn::Receiver { ty, .. }) | FnArg::Typed(syn::PatType { ty, .. })) = input;
            matches!(&**ty, Type::Reference(reference) if reference.mutability.is_some())
        };
        if QUESTIONS.iter().any(|word| name.split('_').next() == Some(word)) && signature.inputs.iter().any(is_mutable)
        {
            self.impure_questions.push(format!("{}::{name}", self.module.join("::")));
        }
        visit::visit_signature(self, signature);
    }
}
