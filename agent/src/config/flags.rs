//! Makes sure that the flags which describe a target reach one that is in use.

use borehole_model::text::switch;

use super::{ConfigError, Entry, Files, Key, Live, Scope, Settings, Shown, Sources};

impl Settings {
    fn default_has(&self, key: Key) -> bool {
        let mut own = self.shown.iter().filter(|it| it.scope == Scope::default_target());
        own.any(|it| it.key == key && it.value != key.default_value())
    }
}

impl Sources {
    fn default_target_flags(&self) -> impl Iterator<Item = &Entry> {
        self.flags.iter().filter(|flag| flag.scope == Scope::default_target())
    }

    /// For a command that exports once. Flags describe the default target, so that must be on.
    pub fn check_flags(&self, settings: &Settings) -> Result<(), ConfigError> {
        let target = &settings.targets[0];
        let is_unused = target.link.is_none() && target.metrics.is_none();
        let Some(Entry { source, .. }) = self.default_target_flags().next().filter(|_| is_unused)
        else {
            return Ok(());
        };
        let turns_it_off = |it: &&Shown| {
            it.scope == Scope::default_target()
                && matches!(it.key, Key::Enable | Key::Traces)
                && it.source != "default"
                && switch(&it.value) == Ok(false)
        };
        let cause = match settings.shown.iter().find(turns_it_off) {
            Some(Shown { source, .. }) => format!("is turned off by {source}; remove that"),
            None => "has no endpoint; add --endpoint URL".into(),
        };
        Err(ConfigError(format!(
            "{source} has no effect, because it describes the default target, which {cause}"
        )))
    }

    /// For `run`. Where the default target has no endpoint, the flags that choose traces go to the
    /// flight recorder, or else to the history. A flag that still has no target is refused.
    pub fn place_flags(&mut self, files: &Files, live: &Live) -> Result<(), ConfigError> {
        let settings = self.resolve(files, live)?;
        // A live change that has turned a target off must not stop the agent from restarting.
        let lasting = self.resolve(files, &Live::default()).ok();
        let both = || [&settings].into_iter().chain(&lasting);
        if both().any(|it| it.default_has(Key::Endpoint)) {
            return Ok(());
        }
        let targets = || both().flat_map(|it| &it.targets);
        let flight = targets().find(|target| target.flight.is_some());
        let own = flight.or_else(|| targets().find(|target| target.history.is_some()));
        let place = |flag: &Entry| match own {
            Some(target) if flag.key.shapes_spans() => {
                Ok(Entry { scope: Scope::Target(target.name.clone()), ..flag.clone() })
            }
            _ => {
                let (source, key) = (&flag.source, flag.key.name());
                let flight = if flag.key.shapes_spans() { " or --flight" } else { "" };
                Err(ConfigError(format!(
                    "{source} has no effect, because the default target has no endpoint; add --endpoint URL{flight}, or put {key} in the --config file for an endpoint that is set later"
                )))
            }
        };
        let placed = self.default_target_flags().map(place).collect::<Result<Vec<_>, _>>()?;
        self.flags.extend(placed);
        Ok(())
    }
}
