//! Sends requests one at a time and waits for each, for a caller that can afford to.

use std::{cell::RefCell, io, time::Duration};

use borehole_model::text::bounded;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use tokio::{runtime::Runtime, time::Instant};

use super::{
    OtlpEndpoint,
    exporter::advice,
    retry,
    transport::{SendError, Transport},
};
use crate::runtime::runtime;

/// How long a collector may be out of reach: before its first answer, and after it.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
const LATER_CONTACT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);

pub struct BlockingExporter {
    transport: Transport,
    runtime: Runtime,
    has_answered: bool,
}

pub enum ExportResult {
    Accepted,
    Refused {
        spans: usize,
        cause: String,
    },
    /// It could not be reached, or the caller gave up.
    Undelivered(String),
}

impl BlockingExporter {
    pub fn new(link: OtlpEndpoint) -> io::Result<Self> {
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
        goes_on: impl FnMut(&str) -> bool,
    ) -> ExportResult {
        let Self { transport, runtime, has_answered } = self;
        let body = Bytes::from(request.encode_to_vec());
        let (goes_on, mut contact) = (&RefCell::new(goes_on), Instant::now());
        let pause = |error: SendError, wait| {
            if error.answered {
                (*has_answered, contact) = (true, Instant::now());
            }
            let timeout = if *has_answered { LATER_CONTACT } else { FIRST_CONTACT };
            let (mut retries, since) = (contact.elapsed() <= timeout, Instant::now());
            async move {
                while retries && since.elapsed() < wait {
                    retries = goes_on.borrow_mut()(&error.cause);
                    tokio::time::sleep(POLL).await;
                }
                retries
            }
        };
        let attempt = || transport.send(body.clone());
        let outcome = runtime.block_on(retry::persist(Duration::MAX, attempt, pause));
        self.has_answered = true;
        match outcome.map(|response| response.partial_success) {
            Ok(Some(partial)) if partial.rejected_spans > 0 => ExportResult::Refused {
                spans: spans.min(partial.rejected_spans as usize),
                cause: bounded(partial.error_message.as_bytes(), 200),
            },
            Ok(_) => ExportResult::Accepted,
            Err(SendError { retryable: false, cause, .. }) => {
                ExportResult::Refused { spans, cause }
            }
            Err(error) => ExportResult::Undelivered(advice(self.transport.destination(), &error)),
        }
    }
}
