//! Puts the sources in their order: live changes, flags, files, environment.

use std::path::PathBuf;

use super::{
    ConfigError, Entry, Key, Live, Scope, Settings, Shown, Target, environment, file::read_text,
    ozone, resolve::resolve, toml_file,
};

#[derive(Clone, Default)]
pub struct Sources {
    pub flags: Vec<Entry>,
    pub settings_file: Option<PathBuf>,
    pub ozone_site: Option<PathBuf>,
    pub environment: Vec<Entry>,
    /// The command is `run`, which has a history unless it is told otherwise.
    pub has_history: bool,
    /// The secret of the history's hashes, unless the operator gives one.
    pub history_key: Option<String>,
}

/// The text of the files at one moment.
#[derive(Clone, Default, PartialEq)]
pub struct Files {
    pub(super) settings: String,
    pub(super) ozone_site: Option<String>,
}

fn variables() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

impl Sources {
    pub fn own_environment() -> Result<Vec<Entry>, ConfigError> {
        environment::read(variables())
    }

    /// Only what holds for all targets, so that a mistake in an exporter's variables is no obstacle.
    pub fn shared_environment() -> Result<Vec<Entry>, ConfigError> {
        environment::read(variables().filter(|(name, _)| environment::is_shared(name)))
    }

    /// Opens each path anew, so a swapped symbolic link is followed.
    pub fn read_files(&self) -> Result<Files, ConfigError> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_text).transpose();
        Ok(Files {
            settings: read(&self.settings_file)?.unwrap_or_default(),
            ozone_site: read(&self.ozone_site)?,
        })
    }

    pub fn resolve(&self, files: &Files, live: &Live) -> Result<Settings, ConfigError> {
        let name = |path: &Option<PathBuf>| {
            path.as_ref().map_or(String::new(), |path| path.display().to_string())
        };
        let own_file = toml_file::parse(&files.settings, &name(&self.settings_file))?;
        let ozone =
            files.ozone_site.as_ref().map(|text| ozone::parse(text, &name(&self.ozone_site)));
        let [ozone, ozone_defaults] = ozone.transpose()?.unwrap_or_default();
        let mut sources = [
            live.entries().collect(),
            self.flags.clone(),
            own_file,
            ozone,
            self.environment.clone(),
            ozone_defaults,
        ];
        // Within one source, a target's own value beats one for all targets.
        sources
            .iter_mut()
            .for_each(|entries| entries.sort_by_key(|entry| entry.scope == Scope::Agent));
        let mut entries = sources.concat();
        self.add_history(&mut entries);
        resolve(&entries)
    }

    fn add_history(&self, entries: &mut Vec<Entry>) {
        let scope = Scope::history_target();
        // An operator can have a collector's target of that name.
        let is_taken = |it: &Entry| {
            it.scope == scope
                && matches!(it.key, Key::Endpoint | Key::MetricsEndpoint | Key::Flight)
        };
        if self.has_history && !entries.iter().any(|it| it.key == Key::History || is_taken(it)) {
            entries.push(Entry::new(&scope, Key::History, "on", "`run` keeps a history"));
        }
        let owner = entries.iter().find(|it| it.key == Key::History).map(|it| it.scope.clone());
        let Some(owner) = owner else { return };
        // It follows what the default target says of all targets.
        let shared =
            entries.iter().filter(|it| it.scope == Scope::default_target() && it.key.is_shared());
        let shared: Vec<_> =
            shared.map(|it| Entry { scope: owner.clone(), ..it.clone() }).collect();
        let key = self
            .history_key
            .iter()
            .map(|key| Entry::new(&owner, Key::RedactSecret, key, "the history's own"));
        entries.extend(shared.into_iter().chain(key));
    }
}

/// The one target of a command that exports nothing, and its settings.
pub fn local_target(flags: Vec<Entry>) -> Result<(Target, Vec<Shown>), ConfigError> {
    let sources =
        Sources { flags, environment: Sources::shared_environment()?, ..Sources::default() };
    let mut settings = sources.resolve(&Default::default(), &Live::default())?;
    Ok((Target { enabled: true, ..settings.targets.remove(0) }, settings.shown))
}
