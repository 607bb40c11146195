//! Tells whether a request names its bucket in its host (`photos.s3.example/cat.jpg`) or in its path
//! (`s3.example/photos/cat.jpg`). The host alone cannot tell, because a bucket's name may hold dots.

use std::net::Ipv4Addr;

/// What the bucket and key that were read from a request could really be. Redaction hides each as
/// the strictest thing that it could be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ambiguity {
    #[default]
    None,
    /// The host may name the bucket. What was read as the bucket is then the start of the key.
    BucketMayBeKey,
    /// Either may hold any name. The request may not even be for S3.
    Any,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    /// In lower case, with no dot at either end.
    pub name: String,
    /// It comes from a file that has changed since the server read it.
    pub is_stale: bool,
}

/// What is known of the domains below which a server reads the bucket from the host.
#[derive(Debug, Default)]
pub struct Domains {
    pub known: Vec<Domain>,
    /// The server has no others.
    pub is_complete: bool,
    /// Names directly below a domain that are not buckets.
    pub reserved_hosts: &'static [String],
    /// The starts of paths that the server matches before it looks at the host.
    pub reserved_paths: &'static [String],
}

#[derive(Debug, Default, PartialEq)]
pub struct Style {
    /// Absent when the path names it.
    pub bucket: Option<String>,
    pub ambiguity: Ambiguity,
}

impl Domains {
    /// `authority` is the `Host` header, or its like in the target.
    pub fn style_of(&self, authority: Option<&str>, path: &str) -> Style {
        let in_path = |is_certain| Style {
            bucket: None,
            ambiguity: if is_certain { Ambiguity::None } else { Ambiguity::BucketMayBeKey },
        };
        if (self.is_complete && self.known.is_empty())
            || self.reserved_paths.iter().any(|start| path.starts_with(start))
        {
            return in_path(true);
        }
        let Some(authority) = authority else { return in_path(false) };
        let host = authority.rsplit('@').next().and_then(|rest| rest.split(':').next());
        let host = host.unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
        let below = self.known.iter().filter_map(|domain| {
            let rest = host.strip_suffix(&domain.name)?;
            Some((if rest.is_empty() { rest } else { rest.strip_suffix('.')? }, domain))
        });
        match below.min_by_key(|(bucket, _)| bucket.len()) {
            Some((name, _))
                if name.is_empty() || self.reserved_hosts.iter().any(|it| it == name) =>
            {
                in_path(true)
            }
            Some((bucket, domain)) => Style {
                bucket: Some(bucket.into()),
                ambiguity: if domain.is_stale { Ambiguity::Any } else { Ambiguity::None },
            },
            None => {
                let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
                in_path(self.is_complete || is_address || host == "localhost")
            }
        }
    }
}
