//! Names the client behind the proxies that a target trusts.

use std::{borrow::Cow, net::IpAddr};

use borehole_model::span::{Trace, key};

use super::Network;

/// The client is the nearest address that is not trusted: any before it may be its invention.
pub fn see_through<'a>(trusted: &[Network], mut trace: Cow<'a, Trace>) -> Cow<'a, Trace> {
    let is_trusted = |address: &IpAddr| trusted.iter().any(|network| network.contains(address));
    let behind = |trace: &Trace| {
        let chain = Some(&trace.origin.forwarded_for).filter(|_| !trusted.is_empty())?;
        let client = chain.iter().find(|address| !is_trusted(address)).or(chain.last())?;
        let peer = trace.spans.first()?.attributes.text(key::CLIENT_ADDRESS)?;
        is_trusted(&peer.parse().ok()?).then(|| (client.to_string(), peer.to_owned()))
    };
    if let Some((client, proxy)) = behind(&trace) {
        let attributes = &mut trace.to_mut().spans[0].attributes;
        attributes.rewrite(key::CLIENT_ADDRESS, |_| Some(client.clone()));
        attributes.remove(key::CLIENT_PORT);
        attributes.set(key::PEER_ADDRESS, proxy);
    }
    trace
}
