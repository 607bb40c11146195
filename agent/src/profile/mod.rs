//! What the agent knows of a product, read from the TOML files in `agent/profiles` and from the
//! user's. No other module knows a product's function names or routes.

mod marks;
mod routes;

use std::sync::OnceLock;

pub use marks::{Kind, Layer, Mark, Marks};
pub use routes::Route;
use serde::Deserialize;

use crate::trace_type::{TraceType, TypeSet};

const BUILT_IN: [&str; 1] = [include_str!("../../profiles/minio.toml")];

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
    pub domain_variable: Option<String>,
    pub paths: Paths,
    pub routes: Vec<Route>,
    pub marks: Marks,
}

/// docs/profiles.md explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    service_name: String,
    recognise: Recognise,
    domain_variable: Option<String>,
    #[serde(default)]
    paths: Paths,
    #[serde(default)]
    routes: Vec<Route>,
    #[serde(default)]
    apis: Vec<routes::Api>,
    #[serde(default)]
    layers: Vec<marks::WrittenLayer>,
    #[serde(default)]
    clients: Vec<marks::WrittenClient>,
    #[serde(default)]
    detach: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recognise {
    pub argument: String,
    pub go_function: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// A folder that lies at the root of every drive, and holds the product's own objects.
    pub drive_marker: Option<String>,
    /// The file that each object has, at `DRIVE/BUCKET/KEY/`.
    pub object_file: Option<String>,
    /// Folders in the marker that hold no objects.
    pub scratch: Vec<String>,
    /// Names that are the product's own, and so survive redaction. `*` stands for digits.
    pub own_names: Vec<String>,
}

impl Paths {
    /// The bucket and key that a path below a drive stands for.
    pub fn object_at<'a>(&self, path: &'a str) -> Option<(&'a str, &'a str)> {
        let folder = path.strip_suffix(self.object_file.as_deref()?)?.strip_suffix('/')?;
        let (bucket, key) = folder.trim_start_matches('/').split_once('/')?;
        let is_scratch = self.scratch.iter().any(|folder| key.split('/').next() == Some(folder));
        (!(self.is_own_bucket(bucket) && is_scratch)).then_some((bucket, key))
    }

    pub fn is_own_bucket(&self, bucket: &str) -> bool {
        self.drive_marker.as_deref() == Some(bucket)
    }
}

impl Profile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let written: Written = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            format!("line {line}: {}", error.message())
        })?;
        let of_apis = written.apis.into_iter().flat_map(routes::Api::routes);
        Ok(Self {
            service_name: written.service_name,
            recognise: written.recognise,
            domain_variable: written.domain_variable,
            paths: written.paths,
            routes: of_apis.chain(written.routes).collect(),
            marks: Marks::new(written.layers, written.clients, written.detach)?,
        })
    }
}

/// The types that come from stacks and probes.
pub fn layer_types() -> TypeSet {
    static TYPES: OnceLock<TypeSet> = OnceLock::new();
    let layers = all().iter().flat_map(|profile| profile.marks.0.values()).filter_map(Mark::layer);
    *TYPES.get_or_init(|| layers.flat_map(Layer::types).collect())
}

/// The types that this agent can make spans of.
pub fn produced_types() -> TypeSet {
    use TraceType::{Disk, Network, Os, S3, Tables};
    let routes = all().iter().flat_map(|profile| &profile.routes).map(|route| route.trace_type);
    routes.chain([S3, Os, Disk, Network, Tables]).collect::<TypeSet>().union(layer_types())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_built_in_profile_names_spans_after_type_and_function_and_has_all_22_types() {
        let function = "github.com/minio/minio/cmd.(*xlStorage).CleanAbandonedData";
        let named = &all()[0].marks.0[function].layer().unwrap().named;
        assert_eq!(
            (&*named.name, named.trace_type),
            ("storage.DeleteAbandonedParts", TraceType::Storage)
        );
        let missing = TypeSet::ALL.iter().filter(|wanted| !produced_types().contains(*wanted));
        assert_eq!(missing.collect::<Vec<_>>(), [TraceType::Rpc, TraceType::Wait]);
    }

    #[test]
    fn only_an_objects_own_file_names_it() {
        let at = |path| all()[0].paths.object_at(path);
        assert_eq!(at("/b/tmp/k/xl.meta"), Some(("b", "tmp/k")));
        assert_eq!(
            at("/.minio.sys/config/config.json/xl.meta"),
            Some((".minio.sys", "config/config.json"))
        );
        assert_eq!(
            ["/.minio.sys/tmp/1/xl.meta", "/b/k/1/part.1", "/b/xl.meta", "/b/k/myxl.meta"].map(at),
            [None; 4]
        );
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
        #![proptest_config(crate::seeded())]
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
