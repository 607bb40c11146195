//! Which processes a profile is for.

use std::path::Path;

use serde::Deserialize;

use super::Profile;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recognise {
    pub argument: Option<String>,
    pub go_function: Option<String>,
    pub executable: Option<String>,
}

/// One of the programs of a product that runs on the JVM.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Role {
    pub main_class: String,
    pub service_name: String,
    /// Otherwise its HTTP is a web interface, and TLS that it accepts is taken for RPC.
    #[serde(default)]
    pub serves_s3: bool,
    /// It looks up blocks in RocksDB.
    #[serde(default)]
    pub stores_blocks: bool,
    /// It serves nobody, so its exit is no fault.
    #[serde(default)]
    pub is_client: bool,
}

impl Recognise {
    pub fn is_given(&self) -> bool {
        self.go_function.is_some() || self.executable.is_some()
    }

    fn has_argument(&self, arguments: &[String]) -> bool {
        self.argument.as_ref().is_none_or(|argument| arguments.contains(argument))
    }

    pub fn runs(&self, file_name: &str, arguments: &[String]) -> bool {
        self.executable.as_deref() == Some(file_name) && self.has_argument(arguments)
    }
}

impl Profile {
    pub fn role_in(&self, arguments: &[String]) -> Option<&Role> {
        self.roles.iter().find(|role| arguments.contains(&role.main_class))
    }

    /// Whether this command line makes it worth looking at the executable.
    pub fn may_be(&self, arguments: &[String]) -> bool {
        let started_as = arguments.first().and_then(|first| Path::new(first).file_name()?.to_str());
        self.role_in(arguments).is_some()
            || (self.recognise.go_function.is_some()
                && self.recognise.argument.as_ref().is_some_and(|it| arguments.contains(it)))
            || started_as.is_some_and(|name| self.recognise.runs(name, arguments))
    }
}
