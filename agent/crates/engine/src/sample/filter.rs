//! Limits a target to the requests of some buckets, keys, users or clients.

use std::{net::IpAddr, str::FromStr};

use borehole_model::span::{Attr, Span};
use ipnet::IpNet;

/// A request passes when it matches an entry of each list that has any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub buckets: Vec<String>,
    pub prefixes: Vec<String>,
    pub users: Vec<String>,
    pub clients: Vec<Network>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network(IpNet);

impl FromStr for Network {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let network = typed.parse().ok().or_else(|| typed.parse::<IpAddr>().ok().map(IpNet::from));
        network.map(Self).ok_or("give addresses or networks, such as 10.0.0.7 or 10.0.0.0/8")
    }
}

impl Network {
    pub fn contains(&self, address: &IpAddr) -> bool {
        self.0.contains(address)
    }
}

impl Filter {
    pub fn passes(&self, root: &Span) -> bool {
        self.passes_from(root, root.attributes.client_address())
    }

    /// The same, for a request whose client is behind a proxy.
    pub fn passes_from(&self, root: &Span, client: Option<IpAddr>) -> bool {
        if *self == Self::default() {
            return true;
        }
        fn any<T, V: Copy>(list: &[T], value: Option<V>, matches: impl Fn(&T, V) -> bool) -> bool {
            list.is_empty()
                || value.is_some_and(|value| list.iter().any(|entry| matches(entry, value)))
        }
        let text = |name| root.attributes.text(name);
        any(&self.buckets, text(Attr::Bucket), |bucket, seen| bucket.eq_ignore_ascii_case(seen))
            && any(&self.prefixes, text(Attr::Key).or(text(Attr::Prefix)), |prefix, seen| {
                seen.starts_with(prefix)
            })
            && any(&self.users, text(Attr::User), |user, seen| user == seen)
            && any(&self.clients, client, |it, seen| it.contains(&seen))
    }
}
