//! Requests that are not S3.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::trace_type::TraceType;

/// A route matches when all the tests that it has hold.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub name: String,
    #[serde(rename = "type")]
    pub trace_type: TraceType,
    pub method: Option<String>,
    pub path: Option<String>,
    pub prefix: Option<String>,
    pub port: Option<u16>,
    /// The response's `Server` header, or its start and a `*`.
    pub server: Option<String>,
    /// The request came to another port than that of S3, and no `Server` header says what it is.
    #[serde(default)]
    pub other_port: bool,
    /// The request names no access key.
    #[serde(default)]
    pub anonymous: bool,
}

/// What a route is matched against.
#[derive(Clone, Copy)]
pub struct Served<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub port: u16,
    /// The server's port for S3, if that is known.
    pub s3_port: Option<u16>,
    /// The response's `Server` header.
    pub server: Option<&'a str>,
    pub is_anonymous: bool,
}

impl Route {
    fn matches(
        &self,
        Served { method, path, port, s3_port, server, is_anonymous }: Served,
    ) -> bool {
        let is_server = |wanted: &str| match wanted.strip_suffix('*') {
            Some(start) => server.is_some_and(|server| server.starts_with(start)),
            None => server == Some(wanted),
        };
        self.method.as_deref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(method))
            && self.path.as_deref().is_none_or(|wanted| wanted == path)
            && self.prefix.as_deref().is_none_or(|wanted| path.starts_with(wanted))
            && self.port.is_none_or(|wanted| wanted == port)
            && self.server.as_deref().is_none_or(is_server)
            && (!self.anonymous || is_anonymous)
            && (!self.other_port || server.is_none() && s3_port.is_some_and(|own| own != port))
    }
}

/// A profile's routes in their order. Neighbours whose paths have the same first segment form a
/// group, so that an S3 request is compared with a few segments and not with hundreds of routes.
#[derive(Debug, Default)]
pub struct Routes(Vec<(String, Vec<Route>)>);

impl FromIterator<Route> for Routes {
    fn from_iter<I: IntoIterator<Item = Route>>(routes: I) -> Self {
        let mut groups: Vec<(String, Vec<Route>)> = Vec::new();
        for route in routes {
            let fixed = route.path.as_deref().or(route.prefix.as_deref()).unwrap_or_default();
            let start = fixed.split_inclusive('/').take(2).collect();
            match groups.last_mut().filter(|(last, _)| *last == start) {
                Some((_, group)) => group.push(route),
                None => groups.push((start, vec![route])),
            }
        }
        Self(groups)
    }
}

impl Routes {
    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.0.iter().flat_map(|(_, group)| group)
    }

    /// The first route that matches.
    pub fn find(&self, served: Served) -> Option<&Route> {
        let groups = self.0.iter().filter(|(start, _)| served.path.starts_with(start));
        groups.flat_map(|(_, group)| group).find(|route| route.matches(served))
    }
}

/// Many routes of one type, below one prefix.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    #[serde(rename = "type")]
    trace_type: TraceType,
    prefix: String,
    /// From `METHOD path` to a name. A path that ends in `*` is a prefix.
    operations: BTreeMap<String, String>,
}

impl Api {
    /// A longer path comes before a prefix of it.
    pub fn routes(self) -> impl Iterator<Item = Route> {
        let route = move |(request, name): (String, String)| {
            let (method, path) = request
                .split_once(' ')
                .map_or((None, &*request), |(method, path)| (Some(method.into()), path));
            let path = format!("{}{}", self.prefix, path.trim());
            let prefix = path.strip_suffix('*').map(str::to_owned);
            let (name, trace_type) = (self.trace_type.span_name(&name), self.trace_type);
            Route {
                name,
                trace_type,
                method,
                path: Some(path).filter(|_| prefix.is_none()),
                prefix,
                port: None,
                server: None,
                other_port: false,
                anonymous: false,
            }
        };
        self.operations.into_iter().rev().map(route)
    }
}
