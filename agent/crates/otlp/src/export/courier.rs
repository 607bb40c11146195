//! Sends requests one at a time and waits for each, for a caller that can afford to.

use std::{io, time::Duration};

use borehole_model::text::bounded;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tokio::{runtime::Runtime, time::Instant};

use super::{
    Link,
    exporter::{advice, runtime},
    retry,
    transport::{SendError, Transport},
};

/// How long a collector may be out of reach: before its first answer, and after it.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
const LATER_CONTACT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);

pub struct Courier {
    transport: Transport,
    runtime: Runtime,
    has_answered: bool,
}

pub enum Receipt {
    Accepted,
    Refused {
        spans: usize,
        cause: String,
    },
    /// It could not be reached, or the caller gave up.
    Undelivered(String),
}

impl Courier {
    pub fn new(link: Link) -> io::Result<Self> {
        let runtime = runtime()?;
        let transport = runtime.block_on(async { Transport::new(link) });
        Ok(Self { transport, runtime, has_answered: false })
    }

    /// Waits for as long as the collector says that it is busy and `goes_on` returns true.
    /// `goes_on` is told why the last attempt failed.
    pub fn deliver(
        &mut self,
        request: &ExportTraceServiceRequest,
        spans: usize,
        mut goes_on: impl FnMut(&str) -> bool,
    ) -> Receipt {
        let Self { transport, runtime, has_answered } = self;
        let body = Bytes::from(request.encode_to_vec());
        let outcome = runtime.block_on(async {
            let (mut contact, mut backoffs) = (Instant::now(), retry::backoffs());
            loop {
                let error = match transport.send(body.clone()).await {
                    Err(error) if error.retryable => error,
                    settled => return settled,
                };
                if error.answered {
                    (*has_answered, contact) = (true, Instant::now());
                }
                if contact.elapsed() > if *has_answered { LATER_CONTACT } else { FIRST_CONTACT } {
                    return Err(error);
                }
                let (wait, since) =
                    (backoffs.next().max(error.wait).unwrap_or_default(), Instant::now());
                while since.elapsed() < wait {
                    if !goes_on(&error.cause) {
                        return Err(error);
                    }
                    tokio::time::sleep(POLL).await;
                }
            }
        });
        self.has_answered = true;
        match outcome.map(|response| response.partial_success) {
            Ok(Some(partial)) if partial.rejected_spans > 0 => Receipt::Refused {
                spans: spans.min(partial.rejected_spans as usize),
                cause: bounded(partial.error_message.as_bytes(), 200),
            },
            Ok(_) => Receipt::Accepted,
            Err(SendError { retryable: false, cause, .. }) => Receipt::Refused { spans, cause },
            Err(error) => Receipt::Undelivered(advice(self.transport.destination(), &error.cause)),
        }
    }
}
