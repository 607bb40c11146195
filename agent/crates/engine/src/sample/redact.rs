//! Drops or hashes the names of buckets, keys, users and clients, wherever a span has them.
//! Of a path, only the parts that are known not to be such names survive.
//! Credentials that a client has put in a name are removed under any setting.

use std::borrow::Cow;

use borehole_model::{
    domains::Ambiguity,
    profile::Profile,
    span::{Attr, Privacy, Span, Trace, Value},
    text,
};
use borehole_protocol::credentials;
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// Stands for a dropped name inside a path.
const DROPPED: &str = "-";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    #[default]
    Keep,
    Hash,
    Drop,
}

#[derive(Clone, Default, PartialEq)]
pub struct Redaction {
    bucket: Mode,
    key: Mode,
    user: Mode,
    client: Mode,
    secret: Vec<u8>,
}

impl Redaction {
    /// Reads a list such as `bucket,key=drop` or `all`.
    pub fn parse(typed: &str, secret: &[u8]) -> Result<Self, &'static str> {
        const FORM: &str = "list any of bucket, key, user, client or all, each alone (hashed) or with =drop or =hash";
        let mut it = Self { secret: secret.into(), ..Self::default() };
        for item in text::items(typed) {
            let (field, mode) = item.split_once(['=', ':']).unwrap_or((item, "hash"));
            let (field, mode) = match (text::fold(field).as_str(), text::fold(mode).as_str()) {
                ("off" | "none" | "false", _) => ("all".into(), Mode::Keep),
                ("on" | "true" | "hash", _) => ("all".into(), Mode::Hash),
                ("drop", _) => ("all".into(), Mode::Drop),
                (field, "hash") => (field.to_owned(), Mode::Hash),
                (field, "drop") => (field.to_owned(), Mode::Drop),
                _ => return Err(FORM),
            };
            let fields = [
                ("bucket", &mut it.bucket),
                ("key", &mut it.key),
                ("user", &mut it.user),
                ("client", &mut it.client),
            ];
            let named = fields.into_iter().filter(|(name, _)| field == *name || field == "all");
            if named.map(|(_, slot)| *slot = mode).count() == 0 {
                return Err(FORM);
            }
        }
        Ok(it)
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    /// Hides all that either does, and hashes with this `secret`.
    pub fn with(&self, other: &Self, secret: &[u8]) -> Self {
        Self {
            bucket: self.bucket.max(other.bucket),
            key: self.key.max(other.key),
            user: self.user.max(other.user),
            client: self.client.max(other.client),
            secret: secret.into(),
        }
    }

    fn hide(&self, mode: Mode, name: &str) -> Option<String> {
        match mode {
            Mode::Keep => Some(name.into()),
            Mode::Drop => None,
            Mode::Hash => {
                let digest = Hmac::<Sha256>::new_from_slice(&self.secret)
                    .ok()?
                    .chain_update(name)
                    .finalize()
                    .into_bytes();
                Some(format!("{:016x}", u64::from_be_bytes(*digest.first_chunk()?)))
            }
        }
    }

    /// A bucket's name as a label of metrics.
    pub fn bucket(&self, name: &str, ambiguity: Ambiguity) -> Option<String> {
        self.hide(self.modes_of_names(ambiguity).0, &credentials::scrub(name))
    }

    /// The start of a key, as a label of metrics.
    pub fn prefix(&self, name: &str, ambiguity: Ambiguity) -> Option<String> {
        self.hide(self.modes_of_names(ambiguity).1, &credentials::scrub(name))
    }

    /// A user's or a tenant's name.
    pub fn user(&self, name: &str) -> Option<String> {
        self.hide(self.user, &credentials::scrub(name))
    }

    pub fn client(&self, address: &str) -> Option<String> {
        self.hide(self.client, address)
    }

    /// The host that a server has called.
    pub fn peer(&self, host: &str) -> Option<String> {
        self.hide(self.bucket, host)
    }

    /// An operator may well name a mount after the bucket or the tenant that it holds.
    pub fn mount_point(&self, path: &str) -> Option<String> {
        self.hide(self.strictest(), path)
    }

    /// The modes for what was read as a bucket, and as a key.
    fn modes_of_names(&self, ambiguity: Ambiguity) -> (Mode, Mode) {
        match ambiguity {
            Ambiguity::None => (self.bucket, self.key),
            Ambiguity::BucketMayBeKey => (self.bucket.max(self.key), self.key),
            Ambiguity::Any => (self.strictest(), self.strictest()),
        }
    }

    fn hide_part(&self, mode: Mode, name: &str) -> String {
        self.hide(mode, name).unwrap_or_else(|| DROPPED.into())
    }

    /// For text that may hold a bucket, a key or a user.
    fn strictest(&self) -> Mode {
        self.bucket.max(self.key).max(self.user)
    }

    pub fn hides_any(&self) -> bool {
        self.strictest().max(self.client) != Mode::Keep
    }

    pub fn apply(&self, trace: &mut Trace) {
        if self.hides_any() {
            self.hide_names(trace);
        }
        for (_, value) in trace.spans.iter_mut().flat_map(|span| &mut span.attributes.0) {
            if let Value::Text(Cow::Owned(text)) = value
                && let Cow::Owned(scrubbed) = credentials::scrub(text)
            {
                *text = scrubbed;
            }
        }
    }

    fn hide_names(&self, trace: &mut Trace) {
        let profile = trace.origin.profile;
        let (bucket_mode, key_mode) = self.modes_of_names(trace.origin.ambiguity);
        for Span { attributes, drive_length, .. } in &mut trace.spans {
            // The key of one of the product's own objects can name a bucket or a user.
            let bucket = attributes.text(Attr::Bucket).zip(profile);
            let is_own = bucket.is_some_and(|(bucket, it)| it.paths.is_own_bucket(bucket));
            let drive = drive_length.and_then(|it| attributes.text(Attr::FilePath)?.get(..it));
            let drive = drive.map(str::to_owned);
            attributes.0.retain_mut(|(attr, value)| {
                let text = || value.to_text().unwrap_or_default();
                let hidden = match attr.privacy() {
                    Privacy::Public => return true,
                    Privacy::ClientDetail => return self.client == Mode::Keep,
                    Privacy::DeviceLabels if self.strictest() == Mode::Keep => return true,
                    Privacy::DeviceLabels => Some(without_labels(&text())),
                    Privacy::Bucket => self.hide(bucket_mode, &text()),
                    Privacy::Key if is_own => self.hide(self.strictest(), &text()),
                    Privacy::Key => self.hide(key_mode, &text()),
                    Privacy::KeyPrefix => self.hide(self.key, &text()),
                    Privacy::User => self.hide(self.user, &text()),
                    Privacy::Client => self.hide(self.client, &text()),
                    Privacy::MayHoldBucket => self.hide(self.bucket, &text()),
                    Privacy::MayHoldAnyName => self.hide(self.strictest(), &text()),
                    Privacy::ThreadName => self.hide(self.strictest().max(self.client), &text()),
                    Privacy::BucketAndKey => {
                        Some(self.hide_object(text().trim_start_matches('/'), &[]))
                    }
                    Privacy::FilePath => self.hide_path(&text(), drive.as_deref(), profile),
                };
                hidden.map(|hidden| *value = hidden.into()).is_some()
            });
        }
    }

    /// `drive` is the directory of the drive that the call's file is on, if that is known.
    fn hide_path(
        &self,
        path: &str,
        drive: Option<&str>,
        profile: Option<&Profile>,
    ) -> Option<String> {
        let below =
            drive.and_then(|drive| Some((drive, path.strip_prefix(drive)?.strip_prefix('/')?)));
        match below.zip(profile) {
            _ if Some(path) == drive => Some(path.into()),
            Some(((drive, below), profile)) => {
                Some(format!("{drive}/{}", self.hide_below_drive(below, profile)))
            }
            None => self.hide(self.strictest(), path),
        }
    }

    fn hide_below_drive(&self, path: &str, profile: &Profile) -> String {
        if path.split('/').next() != profile.paths.drive_marker.as_deref() {
            return self.hide_object(path, &profile.paths.own_names);
        }
        let hide = |name| {
            if is_own(name, &profile.paths.own_names) {
                name.into()
            } else {
                self.hide_part(self.strictest(), name)
            }
        };
        path.split('/').map(hide).collect::<Vec<String>>().join("/")
    }

    /// `bucket/key`, perhaps followed by one of the product's own file names.
    fn hide_object(&self, path: &str, own_names: &[String]) -> String {
        let Some((bucket, rest)) = path.split_once('/') else {
            return self.hide_part(self.bucket, path);
        };
        let (key, file) = match rest.rsplit_once('/') {
            Some((key, file)) if is_own(file, own_names) => rest.split_at(key.len()),
            _ => (rest, ""),
        };
        format!("{}/{}{file}", self.hide_part(self.bucket, bucket), self.hide_part(self.key, key))
    }
}

/// Makes `dm-0 on sda` of `dm-0 (vg-photos) on sda`: a volume can be named after a bucket too.
fn without_labels(stack: &str) -> String {
    let mut parts = stack.split(" (");
    let first = parts.next().unwrap_or_default();
    [first].into_iter().chain(parts.filter_map(|part| Some(part.rsplit_once(')')?.1))).collect()
}

fn is_own(name: &str, own_names: &[String]) -> bool {
    own_names.iter().any(|own| match own.split_once('*') {
        None => own == name,
        Some((before, after)) => {
            let digits = name.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
            digits.is_some_and(|digits| digits.parse::<u16>().is_ok())
        }
    })
}
