//! Names the client behind the proxies that a target trusts.

use std::{borrow::Cow, net::IpAddr};

use borehole_model::span::{Attr, Trace};

use super::Network;

/// A proxy's lead over the other addresses counts from the first of these, and stops at the second.
const LEAD: (u32, u32) = (5, 1000);

/// The client behind a trusted proxy, and that proxy. The client is the nearest address that is not
/// trusted: any before it may be its invention.
fn behind(trusted: &[Network], trace: &Trace) -> Option<(IpAddr, IpAddr)> {
    let is_trusted = |address: &IpAddr| trusted.iter().any(|network| network.contains(address));
    let chain = Some(&trace.origin.forwarded_for).filter(|_| !trusted.is_empty())?;
    let client = chain.iter().find(|address| !is_trusted(address)).or(chain.last())?;
    let peer = trace.spans.first()?.attributes.client_address()?;
    is_trusted(&peer).then_some((*client, peer))
}

pub fn client_of(trusted: &[Network], trace: &Trace) -> Option<IpAddr> {
    let peer = || trace.spans.first()?.attributes.client_address();
    behind(trusted, trace).map(|(client, _)| client).or_else(peer)
}

/// The address of a request's proxy, if it came through one that is not trusted.
pub fn untrusted_proxy(trusted: &[Network], trace: &Trace) -> Option<IpAddr> {
    let is_forwarded = !trace.origin.forwarded_for.is_empty();
    let root = trace.spans.first().filter(|_| is_forwarded)?;
    root.attributes.client_address().filter(|peer| !trusted.iter().any(|it| it.contains(peer)))
}

pub fn see_through<'a>(trusted: &[Network], mut trace: Cow<'a, Trace>) -> Cow<'a, Trace> {
    if let Some((client, proxy)) = behind(trusted, &trace) {
        let attributes = &mut trace.to_mut().spans[0].attributes;
        attributes.remove(Attr::ClientAddress);
        attributes.set(Attr::ClientAddress, client);
        attributes.remove(Attr::ClientPort);
        attributes.set(Attr::PeerAddress, proxy);
    }
    trace
}

/// Finds an untrusted proxy that most recent requests come through, by Boyer and Moore's majority vote.
#[derive(Default)]
pub struct ProxyDetector {
    candidate: Option<IpAddr>,
    lead: u32,
}

impl ProxyDetector {
    pub fn count(&mut self, trusted: &[Network], request: &Trace) {
        match untrusted_proxy(trusted, request) {
            proxy if proxy == self.candidate => self.lead = LEAD.1.min(self.lead + 1),
            proxy if self.lead == 0 => *self = Self { candidate: proxy, lead: 1 },
            _ => self.lead -= 1,
        }
    }

    pub fn proxy(&self) -> Option<IpAddr> {
        self.candidate.filter(|_| self.lead >= LEAD.0)
    }
}
