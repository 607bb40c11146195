//! The row that the history keeps for every request.
//!
//! The journal stores these fields in this order, so a change to them needs a new format of history.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

macro_rules! row_with_texts {
    ($($(#[$doc:meta])* $field:ident,)+) => {
        /// A text that is not known is empty.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct RequestRow<'a> {
            /// A whole number of microseconds.
            pub start_unix_ns: u64,
            pub duration_ns: u64,
            /// It is 0 if the request got no answer.
            pub status: u16,
            pub failed: bool,
            pub request_bytes: u64,
            pub response_bytes: u64,
            $($(#[$doc])* #[serde(borrow)] pub $field: Cow<'a, str>,)+
        }

        pub const TEXT_COLUMNS: &[&str] = &[$(stringify!($field),)+];

        impl<'a> RequestRow<'a> {
            /// In the order of [`TEXT_COLUMNS`].
            pub fn texts(&self) -> [&str; TEXT_COLUMNS.len()] {
                [$(&self.$field,)+]
            }

            pub fn texts_mut(&mut self) -> [&mut Cow<'a, str>; TEXT_COLUMNS.len()] {
                [$(&mut self.$field,)+]
            }

            pub fn into_owned(self) -> RequestRow<'static> {
                RequestRow {
                    start_unix_ns: self.start_unix_ns,
                    duration_ns: self.duration_ns,
                    status: self.status,
                    failed: self.failed,
                    request_bytes: self.request_bytes,
                    response_bytes: self.response_bytes,
                    $($field: self.$field.into_owned().into(),)+
                }
            }
        }
    };
}

row_with_texts! {
    request_id,
    /// Only a request whose trace was kept has this.
    trace_id,
    node,
    operation,
    bucket,
    /// For a listing, its prefix.
    key,
    user,
    tenant,
    client,
    user_agent,
    error,
}

impl RequestRow<'_> {
    pub fn end(&self) -> u64 {
        self.start_unix_ns.saturating_add(self.duration_ns)
    }

    pub fn times(&self) -> [u64; 2] {
        [self.start_unix_ns, self.end()]
    }

    pub fn is_error(&self) -> bool {
        self.failed || self.status >= 400
    }

    /// Such as `photos/cat.jpg`.
    pub fn object(&self) -> String {
        match self.key.is_empty() {
            true => self.bucket.to_string(),
            false => format!("{}/{}", self.bucket, self.key),
        }
    }
}
