//! What the agent knows of a product, read from the TOML files in `agent/profiles` and from the
//! user's. No other module knows a product's function names or routes.

mod addressing;
mod frame_rules;
mod paths;
mod recognise;
mod routes;

use std::sync::OnceLock;

pub use addressing::{Addressing, ConfigFormat, Setting};
pub use frame_rules::{FrameRule, FrameRules, Kind, Layer};
pub use paths::{FileRole, Paths};
pub use recognise::{Recognise, Role};
pub use routes::{Route, Routes, Served};
use serde::Deserialize;

use crate::trace_type::TypeSet;

/// The status that some servers and proxies give a request whose client has closed its connection.
pub const CLIENT_CLOSED_REQUEST: u16 = 499;

const BUILT_IN: [&str; 8] = [
    include_str!("../../../../profiles/minio.toml"),
    include_str!("../../../../profiles/ozone.toml"),
    include_str!("../../../../profiles/hdfs.toml"),
    include_str!("../../../../profiles/seaweedfs.toml"),
    include_str!("../../../../profiles/garage.toml"),
    include_str!("../../../../profiles/radosgw.toml"),
    include_str!("../../../../profiles/versity.toml"),
    include_str!("../../../../profiles/rustfs.toml"),
];

static PROFILES: OnceLock<Vec<Profile>> = OnceLock::new();

fn built_in() -> impl Iterator<Item = Profile> {
    BUILT_IN
        .into_iter()
        .map(|text| Profile::parse(text).expect("a test parses the built-in profiles"))
}

/// The first that recognises a program is used.
pub fn all() -> &'static [Profile] {
    PROFILES.get_or_init(|| built_in().collect())
}

/// Puts the user's profiles before the built-in ones. It has to come before any use of those.
pub fn add(own: Vec<Profile>) {
    let _ = PROFILES.set(own.into_iter().chain(built_in()).collect());
}

#[derive(Debug)]
pub struct Profile {
    pub service_name: String,
    pub recognise: Recognise,
    pub roles: Vec<Role>,
    /// Its threads go from one request's work to another's with no system call between.
    pub shares_threads: bool,
    pub addressing: Addressing,
    pub paths: Paths,
    pub routes: Routes,
    pub frame_rules: FrameRules,
    pub long_running: Vec<String>,
}

/// docs/profiles.md explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    service_name: String,
    #[serde(default)]
    recognise: Recognise,
    #[serde(default)]
    roles: Vec<Role>,
    #[serde(default)]
    shares_threads: bool,
    domain_variable: Option<String>,
    #[serde(default)]
    addressing: Addressing,
    #[serde(default)]
    paths: Paths,
    #[serde(default)]
    routes: Vec<Route>,
    #[serde(default)]
    apis: Vec<routes::Api>,
    #[serde(default)]
    layers: Vec<frame_rules::WrittenLayer>,
    #[serde(default)]
    clients: Vec<frame_rules::WrittenClient>,
    #[serde(default)]
    detach: Vec<String>,
    #[serde(default)]
    long_running: Vec<String>,
}

impl Profile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut written: Written = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            format!("line {line}: {}", error.message())
        })?;
        if !written.recognise.is_given() && written.roles.is_empty() {
            return Err(
                "line 1: give [recognise] a go_function or an executable, or add roles".into()
            );
        }
        written.addressing.domains.variables.extend(written.domain_variable);
        let of_apis = written.apis.into_iter().flat_map(routes::Api::routes);
        Ok(Self {
            service_name: written.service_name,
            recognise: written.recognise,
            roles: written.roles,
            shares_threads: written.shares_threads,
            addressing: written.addressing,
            paths: written.paths,
            long_running: written.long_running,
            routes: of_apis.chain(written.routes).collect(),
            frame_rules: FrameRules::new(written.layers, written.clients, written.detach)?,
        })
    }
}

/// The types that come from stacks and probes.
pub fn layer_types() -> TypeSet {
    static TYPES: OnceLock<TypeSet> = OnceLock::new();
    let layers = all()
        .iter()
        .flat_map(|profile| profile.frame_rules.0.values())
        .filter_map(FrameRule::layer);
    *TYPES.get_or_init(|| layers.flat_map(Layer::types).collect())
}

/// Whether the length of a request with this span name says nothing about the server.
pub fn is_long_running(name: &str) -> bool {
    all().iter().flat_map(|profile| &profile.long_running).any(|listed| listed == name)
}

/// The same, for one request. A subscription that is refused is an ordinary request.
pub fn stays_open(name: &str, status: Option<u64>) -> bool {
    is_long_running(name)
        && status.is_none_or(|status| status < 400 || status == u64::from(CLIENT_CLOSED_REQUEST))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::trace_type::TraceType;

    #[test]
    fn the_built_in_profile_names_spans_after_type_and_function_and_has_every_type() {
        let function = "github.com/minio/minio/cmd.(*xlStorage).CleanAbandonedData";
        let named = &all()[0].frame_rules.0[function].layer().unwrap().named;
        assert_eq!(
            (&*named.name, named.trace_type),
            ("storage.DeleteAbandonedParts", TraceType::Storage)
        );
        use TraceType::{Disk, Os, Rpc, S3};
        let of_routes = all()[0].routes.iter().map(|route| route.trace_type);
        let produced: TypeSet = of_routes.chain([S3, Os, Disk, Rpc]).collect();
        assert_eq!(produced.union(layer_types()), TypeSet::ALL);
    }

    #[test]
    fn a_mistake_is_refused_with_its_line() {
        let refusal = |tail: &str| {
            Profile::parse(&format!(
                "service_name='s'\nrecognise={{argument='a',go_function='f'}}\n{tail}"
            ))
            .unwrap_err()
        };
        assert!(refusal("layer = []").starts_with("line 3: unknown field `layer`"));
        assert!(refusal("[[layers]]\ntype='Sotrage'").contains("storage"));
        assert!(refusal("[[layers]]\ntype='s3'\nfunctions=['f', 'f']").contains("twice"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_damaged_profile_is_taken_or_refused_in_a_line(at in 0..BUILT_IN[0].len(), edit in "[]\\[=\"é\n]{1,3}") {
            let mut text = BUILT_IN[0].to_owned();
            text.insert_str(text.floor_char_boundary(at), &edit);
            if let Err(refusal) = Profile::parse(&text) {
                prop_assert!(refusal.starts_with("line "), "{refusal}");
            }
        }
    }
}
