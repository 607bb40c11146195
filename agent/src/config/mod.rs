//! Settings: where they are read from, and what they come to.
//! Each source gives entries of text. `resolve` picks the winners and is the only parser.

mod entry;
mod environment;
mod file;
mod flags;
mod live;
mod ozone;
mod recorded;
mod resolve;
mod sources;
mod tenants;
#[cfg(test)]
mod tests;
mod toml_file;

use entry::DEFAULT_TARGET;
pub use entry::{ConfigError, Entry, Key, Scope, join_pairs};
pub use file::read_text;
pub use live::Live;
pub use recorded::recorded_settings;
pub use resolve::{Settings, Shown, Target, random_secret};
pub use sources::{Files, Sources, local_target};
pub use tenants::read_tenants;
