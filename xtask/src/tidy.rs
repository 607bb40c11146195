//! `cargo xtask tidy`: checks that the code keeps to the structure in docs/architecture.md.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use borehole_tests::{process::output, workspace};

use crate::cargo::cargo;

/// Each library crate, and the others that it may depend on.
const LAYERS: [(&str, &[&str]); 7] = [
    ("model", &[]),
    ("protocol", &["model"]),
    ("engine", &["model", "protocol"]),
    ("probe", &["model"]),
    ("otlp", &["model"]),
    ("analysis", &["model", "otlp"]),
    ("history", &["model"]),
];
/// Outside crates, and the only library crates that may reach each of them.
const CONFINED: [(&str, &[&str]); 3] =
    [("aya", &["probe"]), ("tokio", &["otlp", "analysis"]), ("clap", &[])];
const PRODUCTS: [&str; 6] = ["minio", "ozone", "ratis", "seaweed", "garage", "radosgw"];

/// A file's path below `src`, and its text without its tests.
type Source = (PathBuf, String);

pub fn run() -> Result<()> {
    let mut problems = import_cycles("agent", &sources(&workspace().join("agent/src"))?);
    for (name, _) in LAYERS {
        let tree = format!("tree --locked --package borehole-{name} --edges normal --prefix none");
        let tree = output(&mut cargo(&tree))?;
        let reached = tree.lines().filter_map(|line| line.split(' ').next()).collect();
        problems.extend(forbidden_dependencies(name, &reached));
        let sources = sources(&workspace().join("agent/crates").join(name).join("src"))?;
        problems.extend(import_cycles(name, &sources));
        if name == "engine" {
            problems.extend(product_names(&sources));
        }
    }
    ensure!(problems.is_empty(), "the code is not tidy:\n{}", problems.join("\n"));
    Ok(())
}

fn sources(root: &Path) -> Result<Vec<Source>> {
    let (mut waiting, mut found) = (vec![root.to_owned()], Vec::new());
    while let Some(path) = waiting.pop() {
        let stem = path.file_stem().unwrap_or_default();
        if ["tests", "testing", "fuzz"].iter().any(|name| stem == *name) {
            continue;
        } else if path.is_dir() {
            for entry in fs::read_dir(&path)? {
                waiting.push(entry?.path());
            }
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path)?;
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
            found.push((path.strip_prefix(root)?.to_owned(), code.to_owned()));
        }
    }
    Ok(found)
}

/// `reached` has every crate that this one depends on, also through others.
fn forbidden_dependencies(name: &str, reached: &BTreeSet<&str>) -> Vec<String> {
    let allowed = LAYERS.iter().find(|layer| layer.0 == name).map_or(&[][..], |layer| layer.1);
    let own = LAYERS.iter().map(|layer| layer.0).filter(|it| *it != name && !allowed.contains(it));
    let outside = CONFINED.iter().filter(|(_, users)| !users.contains(&name));
    let forbidden = own.map(|it| format!("borehole-{it}")).chain(outside.map(|it| it.0.into()));
    let found = forbidden.filter(|other| reached.contains(other.as_str()));
    found.map(|other| format!("{name} may not depend on {other}")).collect()
}

/// The first names of the paths that `text` starts with: `a` and `c` for `{a::{b, x}, c}`.
fn first_names(text: &str) -> Vec<&str> {
    fn name(text: &str) -> &str {
        let mut words = text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().unwrap_or_default()
    }
    if !text.starts_with('{') {
        return vec![name(text)];
    }
    let (mut depth, mut names) = (0, Vec::new());
    for (at, mark) in text.match_indices(['{', ',', '}']) {
        depth += i32::from(mark == "{") - i32::from(mark == "}");
        match depth {
            0 => break,
            1 if mark != "}" => names.push(name(&text[at + 1..])),
            _ => {}
        }
    }
    names
}

/// Finds the top-level modules of a crate that import themselves through others.
fn import_cycles(name: &str, sources: &[Source]) -> Vec<String> {
    let mut imports = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (path, code) in sources {
        let top = path.iter().next().and_then(|top| top.to_str()).unwrap_or_default();
        let module = top.trim_end_matches(".rs");
        let is_top_file = path.iter().count() == 1 || *path == Path::new(top).join("mod.rs");
        for root in ["crate::"].into_iter().chain(is_top_file.then_some("super::")) {
            let names = code.split(root).skip(1).flat_map(first_names);
            imports.entry(module).or_default().extend(names.filter(|other| *other != module));
        }
    }
    let cycle_from = |start: &str| {
        let (mut paths, mut seen) = (vec![(start, start.to_owned())], BTreeSet::new());
        while let Some((last, path)) = paths.pop() {
            for next in imports.get(last).into_iter().flatten() {
                if *next == start {
                    return Some(format!("{name} has an import cycle: {path} -> {start}"));
                }
                paths.extend(seen.insert(next).then(|| (*next, format!("{path} -> {next}"))));
            }
        }
        None
    };
    imports.keys().filter_map(|module| cycle_from(module)).collect()
}

fn product_names(sources: &[Source]) -> Vec<String> {
    let mut problems = Vec::new();
    for (path, code) in sources {
        let code = code.to_lowercase();
        problems.extend(PRODUCTS.iter().filter(|name| code.contains(*name)).map(|name| {
            format!(
                "engine's {path:?} names {name}; move that to a profile or to protocol's products"
            )
        }));
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planted(files: &[(&str, &str)]) -> Vec<Source> {
        files.iter().map(|(path, code)| (path.into(), (*code).into())).collect()
    }

    #[test]
    fn a_crate_may_reach_only_the_layers_below_it() {
        let reached = ["borehole-engine", "borehole-model", "borehole-probe", "tokio"].into();
        assert_eq!(
            forbidden_dependencies("engine", &reached),
            ["engine may not depend on borehole-probe", "engine may not depend on tokio"]
        );
    }

    #[test]
    fn a_cycle_is_found_through_any_form_of_import() {
        let mut files = vec![
            ("a/x.rs", "use super::c;\nuse crate::{\n    a::y,\n    d::{a, c},\n    b::B,\n};"),
            ("b/mod.rs", "use super::c::C;"),
        ];
        assert_eq!(import_cycles("it", &planted(&files)), [""; 0]);
        files.push(("c.rs", "fn f() { crate::a::g() }"));
        assert_eq!(
            import_cycles("it", &planted(&files))[0],
            "it has an import cycle: a -> b -> c -> a"
        );
    }

    #[test]
    fn a_product_is_found_in_code_and_in_comments() {
        let files = [("a.rs", "// As MinIO does."), ("b.rs", "ozone::f()"), ("c.rs", "fn f() {}")];
        assert_eq!(product_names(&planted(&files)).len(), 2);
    }
}
