//! Where and how spans are sent, and how people write that down.

use std::{fmt, str::FromStr, time::Duration};

use borehole_model::text;
use http::{HeaderName, HeaderValue, Uri};

use super::Tls;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    pub headers: Vec<Header>,
    pub tls: Tls,
    pub gzip: bool,
    pub timeout: Duration,
    /// Attributes for every resource. A later one replaces an earlier one, and the agent's own.
    pub resource: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Grpc,
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        match text::fold(typed).as_str() {
            opentelemetry_otlp::OTEL_EXPORTER_OTLP_PROTOCOL_HTTP_PROTOBUF | "http" => {
                Ok(Self::Http)
            }
            opentelemetry_otlp::OTEL_EXPORTER_OTLP_PROTOCOL_GRPC => Ok(Self::Grpc),
            _ => Err("use http/protobuf or grpc"),
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Http { "http/protobuf" } else { "grpc" })
    }
}

/// An `http` or `https` URL.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(Uri);

impl Endpoint {
    pub fn is_secure(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    /// Where OTLP/HTTP posts: a URL without a path gets the standard one, unless it ends in `/?`.
    pub fn uri_with_default(&self, path: &str) -> Uri {
        if self.0.query() == Some("") {
            return self
                .0
                .to_string()
                .trim_end_matches('?')
                .parse()
                .unwrap_or_else(|_| self.0.clone());
        }
        if self.0.path() != "/" {
            return self.0.clone();
        }
        let query = self.0.query().map_or(String::new(), |query| format!("?{query}"));
        format!("{self}{path}{query}").parse().unwrap_or_else(|_| self.0.clone())
    }

    /// With this path after its own, unless it ends in it already.
    pub fn ending_in(&self, path: &str) -> Self {
        let query = self.0.query().map_or(String::new(), |query| format!("?{query}"));
        let base = self.to_string();
        format!("{}{path}{query}", base.trim_end_matches(path))
            .parse()
            .unwrap_or_else(|_| self.clone())
    }

    /// Beside the standard path for traces. With any other, it is not known.
    pub fn for_metrics(&self) -> Option<Self> {
        let traces = self.uri_with_default("/v1/traces");
        let (scheme, authority) = (traces.scheme()?, traces.authority()?);
        let base = traces.path().strip_suffix("/v1/traces")?;
        let query = traces.query().map_or(String::new(), |query| format!("?{query}"));
        format!("{scheme}://{authority}{base}/v1/metrics{query}").parse().ok().map(Self)
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "give a URL such as http://localhost:4318 (or :4317 with --protocol grpc)";
        let (scheme, rest) = text::unquote(typed).split_once("://").ok_or(FORM)?;
        let uri: Uri =
            format!("{}://{rest}", scheme.to_ascii_lowercase()).parse().map_err(|_| FORM)?;
        let authority =
            uri.authority().filter(|authority| !authority.host().is_empty()).ok_or(FORM)?;
        if !matches!(uri.scheme_str(), Some("http" | "https")) {
            return Err("the URL must start with http:// or https://, also for gRPC");
        }
        if authority.as_str().contains('@') {
            return Err("a URL cannot hold a user or password; send an Authorization header");
        }
        if authority.as_str() != authority.host()
            && authority.port_u16().is_none_or(|port| port == 0)
        {
            return Err("the URL's port must be a number from 1 to 65535");
        }
        Ok(Self(uri))
    }
}

/// Shows no query, which may hold a token.
impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let authority = self.0.authority().map_or("", |authority| authority.as_str());
        let path = self.0.path().strip_suffix('/').unwrap_or(self.0.path());
        write!(out, "{}://{authority}{path}", self.0.scheme_str().unwrap_or("http"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Header(pub HeaderName, pub HeaderValue);

impl FromStr for Header {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let (name, value) =
            text::unquote(typed).split_once(['=', ':']).ok_or("write a header as NAME=VALUE")?;
        let name = text::unquote(name)
            .parse()
            .map_err(|_| "a header's name can hold letters, digits and hyphens")?;
        let mut value: HeaderValue = text::unquote(value)
            .parse()
            .map_err(|_| "a header's value cannot hold control characters")?;
        value.set_sensitive(true);
        Ok(Self(name, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_url_without_a_path_gets_the_standard_one() {
        let posted = |typed: &str| {
            typed.parse::<Endpoint>().unwrap().uri_with_default("/v1/traces").to_string()
        };
        assert_eq!(posted(" \"HTTP://host:4318/\"\r\n"), "http://host:4318/v1/traces");
        assert_eq!(posted("https://[::1]?token=1"), "https://[::1]/v1/traces?token=1");
        assert_eq!(posted("http://host/otlp/v1/traces"), "http://host/otlp/v1/traces");
    }

    #[test]
    fn metrics_go_beside_the_standard_path() {
        let posted = |it: &str| Some(it.parse::<Endpoint>().unwrap().for_metrics()?.0.to_string());
        assert_eq!(posted("http://host:4318").unwrap(), "http://host:4318/v1/metrics");
        assert_eq!(posted("http://h/a/v1/traces?b=1").unwrap(), "http://h/a/v1/metrics?b=1");
        assert_eq!(posted("http://host/spans"), None);
    }

    #[test]
    fn bad_urls_are_refused() {
        for typed in [
            "",
            "host:4318",
            "ftp://host",
            "http://",
            "http://host:99999",
            "http://host:x",
            "http://a b",
            "http://u:p@host",
        ] {
            assert!(typed.parse::<Endpoint>().is_err(), "{typed}");
        }
    }

    #[test]
    fn headers_read_as_curl_and_opentelemetry_write_them() {
        for typed in ["Authorization: Basic YQ==", "authorization = 'Basic YQ=='"] {
            let Header(name, value) = typed.parse().unwrap();
            assert_eq!((name.as_str(), value.as_bytes()), ("authorization", &b"Basic YQ=="[..]));
        }
    }
}
