//! What the agent knows of a product, read from the TOML files in `agent/profiles`.
//! No other module knows a product's function names or routes.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

use crate::trace_type::TraceType;

pub static PROFILES: LazyLock<Vec<Profile>> = LazyLock::new(|| {
    let built_in = [include_str!("../profiles/minio.toml")];
    built_in.map(|text| toml::from_str(text).expect("a test parses the built-in profiles")).into()
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub service_name: String,
    pub recognise: Recognise,
    /// The environment variable that lists the domains of virtual-host requests.
    pub domain_variable: Option<String>,
    /// A folder that lies at the root of every drive.
    pub drive_marker: Option<String>,
    /// Names in paths that are the product's own, and so survive redaction. `*` stands for digits.
    #[serde(default)]
    pub own_names: Vec<String>,
    #[serde(default)]
    pub routes: Vec<Route>,
    #[serde(flatten)]
    pub marks: Marks,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recognise {
    pub argument: String,
    pub go_function: String,
}

/// Requests that are not S3. A route matches when all the tests that it has hold.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub name: String,
    #[serde(rename = "type")]
    pub trace_type: TraceType,
    pub method: Option<String>,
    pub path: Option<String>,
    pub prefix: Option<String>,
    /// The response's `Server` header.
    pub server: Option<String>,
}

impl Route {
    pub fn matches(&self, method: &str, path: &str, server: Option<&str>) -> bool {
        self.method.as_deref().is_none_or(|wanted| wanted == method)
            && self.path.as_deref().is_none_or(|wanted| wanted == path)
            && self.prefix.as_deref().is_none_or(|wanted| path.starts_with(wanted))
            && self.server.as_deref().is_none_or(|wanted| Some(wanted) == server)
    }
}

/// What it means to find a Go function on a stack.
#[derive(Debug, PartialEq, Eq)]
pub enum Mark {
    /// The work below it is a span.
    Span { name: String, trace_type: TraceType },
    /// The work below it belongs to no request, whichever request started it.
    Detach,
}

/// Marks by the full name of their Go function.
#[derive(Debug, Deserialize)]
#[serde(from = "WrittenMarks")]
pub struct Marks(pub BTreeMap<String, Mark>);

#[derive(Deserialize)]
struct WrittenMarks {
    #[serde(default)]
    layers: Vec<Layer>,
    #[serde(default)]
    detach: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layer {
    #[serde(rename = "type")]
    trace_type: TraceType,
    go_prefix: String,
    #[serde(default)]
    functions: Vec<String>,
    /// Functions whose span has another name.
    #[serde(default)]
    renamed: BTreeMap<String, String>,
}

impl From<WrittenMarks> for Marks {
    fn from(written: WrittenMarks) -> Self {
        let mut marks: BTreeMap<_, _> =
            written.detach.into_iter().map(|function| (function, Mark::Detach)).collect();
        for Layer { trace_type, go_prefix, functions, renamed } in written.layers {
            for (function, name) in functions.into_iter().map(|f| (f.clone(), f)).chain(renamed) {
                let name = format!("{}.{name}", trace_type.name().to_lowercase());
                marks.insert(format!("{go_prefix}{function}"), Mark::Span { name, trace_type });
            }
        }
        Self(marks)
    }
}

impl Profile {
    /// The types that come from stacks.
    pub fn layer_types(&self) -> impl Iterator<Item = TraceType> {
        self.marks.0.values().filter_map(|mark| match mark {
            Mark::Span { trace_type, .. } => Some(*trace_type),
            Mark::Detach => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_profile_names_spans_after_type_and_function() {
        let function = "github.com/minio/minio/cmd.(*xlStorage).CleanAbandonedData";
        let name = "storage.DeleteAbandonedParts".to_owned();
        assert_eq!(
            PROFILES[0].marks.0[function],
            Mark::Span { name, trace_type: TraceType::Storage }
        );
    }
}
