//! One accepted connection, in whichever version of HTTP it turns out to speak.

mod exchange;
mod http1;
mod http2;
mod proxy_header;

use std::sync::Arc;

use borehole_model::{
    domains::Domains,
    event::{SocketAction, SocketCall},
    span::Incomplete,
    time::KernelTime,
};
pub use exchange::{Break, Exchange, Progress, Response};
use proxy_header::{Header, HeaderReader};

use crate::http::StreamSlice;

pub struct Session {
    domains: Arc<Domains>,
    /// Until it is known whether the connection starts with a PROXY-protocol header.
    proxy_header: Option<HeaderReader>,
    one: http1::Connection,
    /// Until it is certain, `one` keeps looking for a request too.
    two: Option<Box<http2::Connection>>,
    last_event: KernelTime,
}

impl Session {
    /// Starts at `first`, wherever in the stream that is.
    pub fn new(first: &SocketCall, lost_before: u64, domains: Arc<Domains>) -> Self {
        let one = http1::Connection::new(first, lost_before, domains.clone());
        let proxy_header = (!first.encrypted).then(HeaderReader::default);
        Self { domains, proxy_header, one, two: None, last_event: KernelTime::default() }
    }

    /// Whether its requests are streams, which are served side by side.
    pub fn has_streams(&self) -> bool {
        self.two.is_some()
    }

    pub fn has_had_request(&self) -> bool {
        self.one.has_had_request()
    }

    pub fn memory(&self) -> usize {
        self.one.memory() + self.two.as_ref().map_or(0, |two| two.memory())
    }

    pub fn last_event(&self) -> KernelTime {
        self.last_event
    }

    pub fn needs_ticks(&self) -> bool {
        self.one.is_busy()
    }

    /// A request that has begun and not ended, and when it last moved a byte.
    pub fn exchange(&self, number: u64) -> Option<(&Exchange, KernelTime)> {
        match &self.two {
            Some(two) => two.exchange(number).map(|exchange| (exchange, exchange.end)),
            None => self.one.current().map(|exchange| (exchange, self.last_event)),
        }
    }

    pub fn has_read_to(&self, sequence: u32) -> bool {
        self.one.has_read_to(sequence)
    }

    pub fn feed(
        &mut self,
        call: &SocketCall,
        time: KernelTime,
        lost_before: u64,
        out: &mut Vec<Progress>,
    ) {
        self.last_event = time;
        let Some(call) = &self.past_proxy_header(call, lost_before) else { return };
        if self.two.is_none() && !self.one.has_had_request() {
            self.two = http2::Connection::starting_at(call, &self.domains).map(Box::new);
        }
        if let Some(two) = self.two.as_mut().filter(|two| two.is_certain) {
            return two.feed(call, time, out);
        }
        let before = out.len();
        self.one.feed(call, time, lost_before, out);
        if let Some(mut two) = self.two.take_if(|_| self.one.has_had_request()) {
            let later = out.split_off(before);
            two.abandon(Incomplete::ResponseUnseen, time, out);
            out.extend(later);
        }
        self.two.iter_mut().for_each(|two| two.feed(call, time, out));
    }

    /// Returns what is left of a call for HTTP.
    fn past_proxy_header<'a>(
        &mut self,
        call: &SocketCall<'a>,
        lost_before: u64,
    ) -> Option<SocketCall<'a>> {
        let reader = self.proxy_header.take().filter(|_| call.action == SocketAction::Received);
        let Some(mut reader) = reader else { return Some(*call) };
        match reader.feed(StreamSlice::of(call)) {
            Header::Absent => Some(*call),
            Header::Ends(length) => {
                let rest = SocketCall {
                    starts_call: true,
                    read_at: call.read_at.wrapping_add(length),
                    length: call.length - length,
                    data: call.data.get(length as usize..).unwrap_or_default(),
                    ..*call
                };
                self.one = http1::Connection::new(&rest, lost_before, self.domains.clone());
                (rest.length > 0).then_some(rest)
            }
            open => {
                self.proxy_header = Some(reader);
                (open == Header::Undecided).then_some(*call)
            }
        }
    }

    pub fn tick(&mut self, now: KernelTime, out: &mut Vec<Progress>) {
        self.one.tick(now, out);
    }

    /// Ends every open exchange with what is known of it.
    pub fn abandon(&mut self, reason: Incomplete, now: KernelTime, out: &mut Vec<Progress>) {
        self.one.abandon(reason, now, out);
        self.two.iter_mut().for_each(|two| two.abandon(reason, now, out));
    }
}
