//! Settings: where they are read from, and what they come to.
//! Each source gives entries of text. `resolve` picks the winners and is the only parser.

mod entry;
mod environment;
mod file;
mod flags;
mod live;
mod ozone;
mod resolve;
mod sources;
#[cfg(test)]
mod tests;
mod toml_file;

use entry::DEFAULT_TARGET;
pub use entry::{ConfigError, Entry, Key, Scope, join_pairs};
pub use file::read_text;
pub use live::Live;
pub use resolve::{Settings, Shown, Target, switch};
pub use sources::{Files, Sources};

/// The default target that `key=value …` gives.
#[cfg(test)]
pub fn target_for_test(settings: &str) -> Target {
    let entry = |pair| Entry::typed(&Scope::default_target(), pair, "test").unwrap();
    resolve::resolve(&settings.split(' ').map(entry).collect::<Vec<_>>()).unwrap().targets.remove(0)
}
