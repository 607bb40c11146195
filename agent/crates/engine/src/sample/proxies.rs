//! Names the client behind the proxies that a target trusts.

use std::{borrow::Cow, net::IpAddr};

use borehole_model::span::{Attr, Trace};

use super::Network;

/// The client is the nearest address that is not trusted: any before it may be its invention.
pub fn see_through<'a>(trusted: &[Network], mut trace: Cow<'a, Trace>) -> Cow<'a, Trace> {
    let is_trusted = |address: &IpAddr| trusted.iter().any(|network| network.contains(address));
    let behind = |trace: &Trace| {
        let chain = Some(&trace.origin.forwarded_for).filter(|_| !trusted.is_empty())?;
        let client = chain.iter().find(|address| !is_trusted(address)).or(chain.last())?;
        let peer = trace.spans.first()?.attributes.client_address()?;
        is_trusted(&peer).then_some((*client, peer))
    };
    if let Some((client, proxy)) = behind(&trace) {
        let attributes = &mut trace.to_mut().spans[0].attributes;
        attributes.remove(Attr::ClientAddress);
        attributes.set(Attr::ClientAddress, client);
        attributes.remove(Attr::ClientPort);
        attributes.set(Attr::PeerAddress, proxy);
    }
    trace
}
