//! One accepted connection, in whichever version of HTTP it turns out to speak.

use std::sync::Arc;

use super::{
    http::{self, Exchange, Progress},
    http2,
};
use crate::capture::{KernelTime, event::SocketCall};

pub struct Session {
    domains: Arc<[String]>,
    one: http::Connection,
    /// Until it is certain, `one` keeps looking for a request too.
    two: Option<Box<http2::Connection>>,
    last_event: KernelTime,
}

impl Session {
    /// Starts at `first`, wherever in the stream that is.
    pub fn new(first: &SocketCall, lost_before: u64, domains: Arc<[String]>) -> Self {
        let one = http::Connection::new(first, lost_before, domains.clone());
        Self { domains, one, two: None, last_event: KernelTime::default() }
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
            two.abandon("response_unseen", time, out);
            out.extend(later);
        }
        self.two.iter_mut().for_each(|two| two.feed(call, time, out));
    }

    pub fn tick(&mut self, now: KernelTime, out: &mut Vec<Progress>) {
        self.one.tick(now, out);
    }

    /// Ends every open exchange with what is known of it.
    pub fn abandon(&mut self, reason: &'static str, now: KernelTime, out: &mut Vec<Progress>) {
        self.one.abandon(reason, now, out);
        self.two.iter_mut().for_each(|two| two.abandon(reason, now, out));
    }
}
