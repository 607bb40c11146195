//! The flags that say where `run` sends its live findings.

use borehole_model::text;
use borehole_otlp::export::{Endpoint, Header};

use crate::alerts::Receivers;

#[derive(clap::Args)]
#[command(next_help_heading = "Alerts")]
pub struct AlertFlags {
    /// Send live findings to this Alertmanager, such as http://localhost:9093 (repeatable)
    #[arg(long, value_name = "URL", env = "BOREHOLE_ALERTMANAGER", hide_env_values = true, value_parser = Secretive(url))]
    alertmanager: Vec<Endpoint>,
    /// POST each live finding as JSON to this URL when it opens and resolves (repeatable)
    #[arg(long, value_name = "URL", env = "BOREHOLE_WEBHOOK", hide_env_values = true, value_parser = Secretive(url))]
    webhook: Vec<Endpoint>,
    /// Send this header to both, such as Authorization=Bearer TOKEN (repeatable)
    #[arg(long, value_name = "NAME=VALUE", env = "BOREHOLE_ALERT_HEADER", hide_env_values = true, value_parser = Secretive(str::parse::<Header>))]
    alert_header: Vec<Header>,
    /// Give every alert this label, such as cluster=eu1; use the same on all nodes (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    alert_label: Vec<(String, String)>,
}

/// A parser whose errors do not repeat the value, which can hold a token.
#[derive(Clone)]
struct Secretive<T>(fn(&str) -> Result<T, &'static str>);

impl<T: Clone + Send + Sync + 'static> clap::builder::TypedValueParser for Secretive<T> {
    type Value = T;

    fn parse_ref(
        &self,
        _: &clap::Command,
        flag: Option<&clap::Arg>,
        typed: &std::ffi::OsStr,
    ) -> Result<T, clap::Error> {
        self.0(&typed.to_string_lossy()).map_err(|fix| {
            let flag = flag.and_then(clap::Arg::get_long).unwrap_or_default();
            clap::Error::raw(
                clap::error::ErrorKind::ValueValidation,
                format!("invalid --{flag}: {fix}"),
            )
        })
    }
}

fn url(typed: &str) -> Result<Endpoint, &'static str> {
    typed.parse().map_err(|_| match typed.contains('@') {
        true => "a URL cannot hold a user or password; give --alert-header Authorization=VALUE",
        false => "give a URL that starts with http:// or https://, such as http://localhost:9093",
    })
}

fn label(typed: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text::unquote(typed).split_once('=').ok_or("write it as NAME=VALUE")?;
    let (name, is_allowed) = (name.trim(), |c: char| c.is_ascii_alphanumeric() || c == '_');
    match name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_allowed) {
        true => Ok((name.into(), text::unquote(value).into())),
        false => {
            Err("a label's name starts with a letter, and holds letters, digits and underscores")
        }
    }
}

impl AlertFlags {
    pub fn receivers(self) -> Receivers {
        let Self { alertmanager, webhook, alert_header, alert_label } = self;
        Receivers {
            alertmanagers: alertmanager,
            webhooks: webhook,
            headers: alert_header,
            labels: alert_label,
        }
    }
}
