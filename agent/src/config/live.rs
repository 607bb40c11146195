//! Changes made with `config set`, and the file that carries them over a restart.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::{ConfigError, Entry, Key, Scope, file::read_text};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Change {
    scope: Scope,
    key: Key,
    value: String,
    /// When it undoes itself, in milliseconds since the Unix epoch.
    until: Option<u64>,
}

/// A key has at most one lasting change, and one temporary change on top of that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Live {
    format: u32,
    changes: Vec<Change>,
}

impl Default for Live {
    fn default() -> Self {
        Self { format: FORMAT, changes: Vec::new() }
    }
}

impl Live {
    pub fn set(&mut self, Entry { scope, key, value, .. }: Entry, until: Option<u64>) {
        let outlasts = |old: &Change| until.is_some() && old.until.is_none();
        self.changes.retain(|old| (&old.scope, old.key) != (&scope, key) || outlasts(old));
        self.changes.push(Change { scope, key, value, until });
    }

    /// Without a scope or keys, all of them.
    pub fn reset(&mut self, scope: Option<&Scope>, keys: &[Key]) {
        self.changes.retain(|change| {
            scope.is_some_and(|scope| *scope != change.scope)
                || !(keys.is_empty() || keys.contains(&change.key))
        });
    }

    /// As it will be at `time`.
    pub fn at(&self, time: u64) -> Self {
        let lasting =
            self.changes.iter().filter(|change| change.until.is_none_or(|until| until > time));
        Self { format: FORMAT, changes: lasting.cloned().collect() }
    }

    pub fn deadlines(&self) -> impl Iterator<Item = u64> {
        self.changes.iter().filter_map(|change| change.until)
    }

    /// The newest first.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.changes.iter().rev().map(|change| {
            let until =
                change.until.map(|until| UNIX_EPOCH + Duration::from_millis(until.min(1 << 47)));
            let until =
                until.map(|until| format!(" until {}", humantime::format_rfc3339_seconds(until)));
            Entry::new(
                &change.scope,
                change.key,
                &change.value,
                &format!("live change{}", until.unwrap_or_default()),
            )
        })
    }

    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let unusable = |cause: &str| {
            ConfigError(format!("{}, which holds the live changes, {cause}", path.display()))
        };
        let damaged = |_| unusable("is damaged; move it away to start without them");
        let stored: serde_json::Value = serde_json::from_str(&read_text(path)?).map_err(damaged)?;
        if stored["format"].as_u64().is_some_and(|format| format > FORMAT.into()) {
            return Err(unusable("is from a newer borehole; upgrade, or move it away"));
        }
        serde_json::from_value(stored).map_err(damaged)
    }

    /// Replaces the file in one step. It is private, because headers hold tokens.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(dir)?;
        let new = path.with_added_extension("new");
        let _ = fs::remove_file(&new);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&new)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.sync_all()?;
        fs::rename(new, path)?;
        File::open(dir)?.sync_all()
    }
}
