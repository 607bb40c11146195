//! Where a product's settings say how clients address it: its domains and its S3 port.

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Addressing {
    pub domains: Setting,
    /// The server can get a domain from nowhere but `domains`.
    pub is_complete: bool,
    /// The `HOST:PORT` on which it serves S3.
    pub address: Setting,
    pub config_file: Setting,
    pub config_format: ConfigFormat,
    /// Names directly below a domain that are not buckets.
    pub reserved_hosts: Vec<String>,
    /// The starts of paths that the server matches before it looks at the host.
    pub reserved_paths: Vec<String>,
}

/// The places in which a server looks for one setting. The first kind that has it wins.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setting {
    /// Without their dashes.
    pub flags: Vec<String>,
    /// In the config file.
    pub keys: Vec<String>,
    pub variables: Vec<String>,
    pub default: Option<String>,
    /// With this flag, the setting can come from a place that the agent does not read.
    pub unknown_with_flag: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum ConfigFormat {
    /// Lines of `export NAME="value"`.
    #[default]
    Env,
    /// Lines of `name = value`, in any section.
    Ini,
    Toml,
    /// Hadoop's XML. The default files are looked for on the JVM's class path.
    Hadoop,
}
