//! Reads the operation, bucket, key and user from a request's head.

use borehole_model::{
    domains::{Ambiguity, Domains, Style},
    operations::{self, Scope},
    text::bounded,
};
use percent_encoding::percent_decode;

use crate::{CorrelationKey, forwarded, http::RequestHead};

/// S3 allows keys of 1,024 bytes; longer ones are refused, and still worth recognising.
const MAX_NAME_LENGTH: usize = 2048;
const MAX_FIELD_LENGTH: usize = 256;
const METHODS: [&str; 9] =
    ["GET", "PUT", "HEAD", "POST", "DELETE", "OPTIONS", "PATCH", "TRACE", "CONNECT"];

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: &'static str,
    pub operation: &'static str,
    /// The path as sent, for telling other routes from S3. Empty when the host names the bucket.
    pub route: String,
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub ambiguity: Ambiguity,
    /// The bucket that a request to another API names in its query.
    pub queried_bucket: Option<String>,
    pub prefix: Option<String>,
    pub copy_source: Option<String>,
    pub upload_id: Option<String>,
    pub part_number: Option<u64>,
    pub range: Option<String>,
    pub access_key: Option<String>,
    pub user_agent: Option<String>,
    /// The nearest first.
    pub forwarded_for: Vec<std::net::IpAddr>,
    pub signature: Option<CorrelationKey>,
    /// The payload's size, when aws-chunked framing makes the body larger.
    pub decoded_size: Option<u64>,
}

fn decode(encoded: &str, limit: usize) -> String {
    bounded(&percent_decode(encoded.as_bytes()).take(limit).collect::<Vec<_>>(), limit)
}

struct Query<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Query<'a> {
    fn new(query: &'a str) -> Self {
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        Self(pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect())
    }

    fn raw(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }

    fn get(&self, name: &str) -> Option<String> {
        Some(decode(&self.raw(name)?.replace('+', " "), MAX_NAME_LENGTH))
    }
}

impl Request {
    pub fn unreadable() -> Self {
        Self { method: "_OTHER", operation: operations::UNKNOWN, ..Self::default() }
    }

    pub fn new(head: &RequestHead, domains: &Domains) -> Self {
        let headers = &head.headers;
        let (path, query) = head.target.split_once('?').unwrap_or((head.target, ""));
        let query = Query::new(query);
        // A client that believes it talks to a proxy puts the host in the target.
        let absolute = path.strip_prefix("http://").or_else(|| path.strip_prefix("https://"));
        let (host, path) =
            match absolute.map(|rest| rest.split_at(rest.find('/').unwrap_or(rest.len()))) {
                Some((host, path)) => (Some(host), path),
                None => (headers.text("host"), path),
            };
        let decoded = decode(path.strip_prefix('/').unwrap_or(path), MAX_NAME_LENGTH);
        let Style { bucket: hosted, ambiguity } = domains.style_of(host, path);
        let hosted = hosted.map(|bucket| bounded(bucket.as_bytes(), MAX_FIELD_LENGTH));
        let (bucket, key) = match &hosted {
            Some(bucket) => (bucket.as_str(), decoded.as_str()),
            None => decoded.split_once('/').unwrap_or((&decoded, "")),
        };
        let scope = match (bucket, key) {
            ("", "") => Scope::Service,
            (_, "") => Scope::Bucket,
            _ => Scope::Object,
        };
        let copy_source = headers.text(operations::COPY);
        let operation = match (head.method, path) {
            ("POST", "/WriteGetObjectResponse") => operations::WRITE_GET_OBJECT_RESPONSE,
            _ => operations::name(scope, head.method, |key| match key {
                operations::COPY => copy_source.is_some(),
                _ => query.raw(key).is_some(),
            }),
        };
        let has_place = operation != operations::WRITE_GET_OBJECT_RESPONSE;
        let present =
            |name: &str| Some(name.to_owned()).filter(|name| has_place && !name.is_empty());
        let header = |name| headers.get(name).map(|value| bounded(value, MAX_FIELD_LENGTH));
        Self {
            method: METHODS.into_iter().find(|known| *known == head.method).unwrap_or("_OTHER"),
            operation,
            route: if hosted.is_some() {
                String::new()
            } else {
                bounded(path.as_bytes(), MAX_FIELD_LENGTH)
            },
            bucket: present(bucket),
            key: present(key),
            ambiguity,
            queried_bucket: query.get("bucket").filter(|bucket| !bucket.is_empty()),
            prefix: query.get("prefix").filter(|_| scope == Scope::Bucket),
            copy_source: copy_source
                .and_then(|source| source.split('?').next())
                .map(|source| decode(source, MAX_NAME_LENGTH)),
            upload_id: query.get("uploadId"),
            part_number: query.raw("partNumber").and_then(|number| number.parse().ok()),
            range: header("range"),
            access_key: access_key(headers.text("authorization"), &query),
            signature: signature(headers.text("authorization"), &query),
            user_agent: header("user-agent"),
            forwarded_for: forwarded::addresses(headers),
            decoded_size: headers.number("x-amz-decoded-content-length"),
        }
    }

    pub fn memory(&self) -> usize {
        let names = [&self.bucket, &self.key, &self.prefix, &self.copy_source, &self.upload_id];
        let fields = [&self.queried_bucket, &self.range, &self.access_key, &self.user_agent];
        self.route.len() + names.into_iter().chain(fields).flatten().map(String::len).sum::<usize>()
    }
}

/// The access key id of a version 4 or 2 signature, in the header or presigned.
fn access_key(authorization: Option<&str>, query: &Query) -> Option<String> {
    // A scope is id/date/region/service/aws4_request, and an id may hold slashes itself.
    let of_scope = |scope: &str| {
        let scope = scope.split([',', ' ']).next()?.strip_suffix("/aws4_request")?;
        let parts = if scope.rsplit('/').nth(1).is_some_and(is_date) { 3 } else { 4 };
        scope.rsplitn(parts, '/').nth(parts - 1).map(str::to_owned)
    };
    let id = match authorization.and_then(|header| header.split_once(' ')) {
        Some(("AWS", rest)) => rest.rsplit_once(':').map(|(id, _)| id.to_owned()),
        Some((scheme, rest)) if scheme.starts_with("AWS4-") => {
            of_scope(rest.split_once("Credential=")?.1)
        }
        _ => query
            .get("X-Amz-Credential")
            .and_then(|scope| of_scope(&scope))
            .or_else(|| query.get("AWSAccessKeyId")),
    };
    id.map(|id| bounded(id.as_bytes(), MAX_FIELD_LENGTH))
}

fn signature(authorization: Option<&str>, query: &Query) -> Option<CorrelationKey> {
    let version_4 = |header: &'_ str| {
        Some(header.split_once("Signature=")?.1.split(',').next()?.trim().to_owned())
    };
    let version_2 = |header: &str| Some(header.rsplit_once(':')?.1.to_owned());
    let signature = match authorization {
        Some(header) => version_4(header).or_else(|| version_2(header)),
        None => query.get("X-Amz-Signature").or_else(|| query.get("Signature")),
    };
    signature.map(|signature| CorrelationKey::signature(signature.as_bytes()))
}

/// Multi-region signatures have no region, so the date comes one place later.
fn is_date(text: &str) -> bool {
    text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use borehole_model::domains::Domain;
    use proptest::prelude::*;

    use super::*;

    fn read(line: &str, headers: &str) -> Request {
        let head = format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n");
        let domain = |name: &str| Domain { name: name.into(), is_stale: false };
        let domains = Domains {
            known: ["example.test", "s3.example.test"].map(domain).into(),
            reserved_paths: &borehole_model::profile::all()[0].addressing.reserved_paths,
            ..Domains::default()
        };
        Request::new(&RequestHead::parse(head.as_bytes()).unwrap(), &domains)
    }

    fn place(line: &str, host: &str) -> String {
        let request = read(line, &format!("Host: {host}"));
        format!(
            "{} {:?} {:?}",
            request.operation,
            request.bucket.unwrap_or_default(),
            request.key.unwrap_or_default()
        )
    }

    #[test]
    fn the_host_names_the_bucket_only_below_a_known_domain() {
        assert_eq!(
            place("GET /a/b", "my.pics.S3.example.test:9000"),
            r#"s3.GetObject "my.pics" "a/b""#
        );
        assert_eq!(
            place("GET /?list-type=2", "pics.example.test"),
            r#"s3.ListObjectsV2 "pics" """#
        );
        assert_eq!(place("GET http://pics.example.test/k", "other"), r#"s3.GetObject "pics" "k""#);
        for host in ["s3.example.test", "pics.elsewhere.test", "picsexample.test", "[::1]:9000"] {
            assert_eq!(place("GET /a/b", host), r#"s3.GetObject "a" "b""#, "{host}");
        }
    }

    #[test]
    fn a_reserved_path_comes_before_the_host_and_an_unknown_host_leaves_the_style_in_doubt() {
        let health = read("GET /minio/health/live", "Host: node1.example.test");
        assert_eq!(health.route, "/minio/health/live");
        let ambiguity = |host| read("DELETE /photo.jpg", &format!("Host: {host}")).ambiguity;
        assert_eq!(ambiguity("pics.elsewhere.test"), Ambiguity::BucketMayBeKey);
        let certain = ["pics.example.test", "example.test", "10.0.0.1:9000", "[::1]", "localhost"];
        assert_eq!(certain.map(ambiguity), [Ambiguity::None; 5]);
    }

    #[test]
    fn keys_are_decoded_once_and_not_cleaned() {
        assert_eq!(
            place("PUT /b//x/../%2541+%C3%A9?x-id=PutObject", "h"),
            r#"s3.PutObject "b" "/x/../%41+é""#
        );
        assert_eq!(read("GET /b/?prefix=a+b%2B%2F", "Host: h").prefix.unwrap(), "a b+/");
    }

    #[test]
    fn every_kind_of_signature_gives_the_id_and_nothing_else() {
        for (line, header) in [
            (
                "GET /",
                "Authorization: AWS4-HMAC-SHA256 Credential=a/id/20260101/eu/s3/aws4_request,Signature=SECRET",
            ),
            (
                "GET /",
                "Authorization: AWS4-ECDSA-P256-SHA256 Credential=a/id/20260101/s3/aws4_request, Signature=SECRET",
            ),
            ("GET /", "Authorization: AWS a/id:SECRET"),
            (
                "GET /?X-Amz-Credential=a%2Fid%2F20260101%2F%2Fs3%2Faws4_request&X-Amz-Signature=SECRET",
                "X: y",
            ),
            ("GET /?AWSAccessKeyId=a%2Fid&Signature=SECRET", "X-Amz-Security-Token: SECRET"),
        ] {
            let request = read(line, header);
            assert_eq!(request.access_key.as_deref(), Some("a/id"), "{line} {header}");
            assert!(!format!("{request:?}").contains("SECRET"));
        }
        assert_eq!(read("GET /", "Authorization: Bearer SECRET").access_key, None);
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn any_key_survives_encoding(key in ".{1,200}") {
            let encoded = percent_encoding::utf8_percent_encode(&key, percent_encoding::NON_ALPHANUMERIC);
            prop_assert_eq!(read(&format!("GET /b/{encoded}"), "Host: h").key, Some(key));
        }
    }
}
