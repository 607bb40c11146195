//! Finds credentials in text that was meant to be a name, such as a key that holds a presigned URL.
//!
//! The allow-list of attributes keeps out the headers and query fields that carry credentials. This
//! module is for the client that puts one somewhere else, perhaps encoded as percent escapes, base64
//! or hex. It recognises a credential by the name in front of it, or by the form of a JWT or a URL's
//! password. A bare random string cannot be told from a key.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use memchr::memmem;
use percent_encoding::percent_decode;

/// Takes the place of what is removed, as in OpenTelemetry's conventions for URLs.
const REDACTED: &str = "REDACTED";

/// How the names of fields that hold a credential end, in lower case.
const FIELD_ENDINGS: [&str; 14] = [
    "accesskey",
    "accesskeyid",
    "authorization",
    "credential",
    "customer-key",
    "jwt",
    "password",
    "secret",
    "secretkey",
    "sessionid",
    "sig",
    "signature",
    "token",
    "cookie",
];
/// One of these comes before a field of a query, a header or JSON. A slash is not among them,
/// because `trades/token=ETH/0.parquet` is an ordinary key of a partitioned table.
const FIELD_SEPARATORS: &[u8] = b"?&;,# \"\\";
/// Text with more layers of percent escapes than this is taken for a credential.
const MAX_ESCAPE_LAYERS: usize = 8;
const MAX_ENCODING_LAYERS: usize = 3;
/// Base64 or hex that is shorter than this has no room for a name and a credential.
const MIN_ENCODED_LENGTH: usize = 20;

/// Replaces the first credential, and all that follows it, with `REDACTED`.
pub fn scrub(text: &str) -> Cow<'_, str> {
    let Some(start) = find(text.as_bytes(), 0) else { return text.into() };
    let kept = &text[..text.floor_char_boundary(start)];
    // The rest of a query is of no use, and may hold a credential with an unknown name.
    let kept = kept.find('?').map_or(kept, |at| &kept[..=at]);
    format!("{kept}{REDACTED}").into()
}

/// Whether a list of `name=value` fields has a credential, in its first field or any other.
pub fn is_in_list(list: &str) -> bool {
    find(format!(",{list}").as_bytes(), 0).is_some()
}

/// An offset at or before the first credential. `layer` counts the decodings that led here.
fn find(text: &[u8], layer: usize) -> Option<usize> {
    let Some(first_escape) = memchr::memchr(b'%', text) else { return find_unescaped(text, layer) };
    let mut unescaped = text.to_vec();
    for _ in 0..=MAX_ESCAPE_LAYERS {
        match Cow::from(percent_decode(&unescaped)) {
            Cow::Owned(next) => unescaped = next,
            // Offsets are the same in both texts only up to the first escape.
            Cow::Borrowed(_) => return Some(find_unescaped(&unescaped, layer)?.min(first_escape)),
        }
    }
    Some(first_escape)
}

fn find_unescaped(text: &[u8], layer: usize) -> Option<usize> {
    let finds = [named_field(text, layer), jwt(text), url_password(text), encoded(text, layer)];
    finds.into_iter().flatten().min()
}

/// Such as `?token=…`, `X-Amz-Signature=…` or `"SessionToken":…`.
fn named_field(text: &[u8], layer: usize) -> Option<usize> {
    memchr::memchr2_iter(b'=', b':', text).find_map(|sign| {
        let unquoted = text[..sign].strip_suffix(b"\"");
        let before = unquoted.unwrap_or(&text[..sign]);
        let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
        let start = before.len() - before.iter().rev().take_while(is_in_name).count();
        let name = str::from_utf8(&before[start..]).ok()?.to_ascii_lowercase();
        // Decoded text can begin in the middle of a query.
        let is_separated =
            before[..start].last().map_or(layer > 0, |byte| FIELD_SEPARATORS.contains(byte));
        let is_field = name.contains("x-amz-")
            || name == "authorization"
            || (is_separated && (text[sign] == b'=' || unquoted.is_some()));
        (is_field && FIELD_ENDINGS.iter().any(|ending| name.ends_with(ending))).then_some(start)
    })
}

/// A JWT's header and claims are both JSON objects, whose base64 begins with `eyJ`.
fn jwt(text: &[u8]) -> Option<usize> {
    let mut dots = memchr::memchr_iter(b'.', text);
    let claims = dots.find(|dot| text[dot + 1..].starts_with(b"eyJ"))?;
    memmem::find(&text[..claims], b"eyJ")
}

/// Such as `https://user:password@host`. A path on a drive has only one of the slashes left.
fn url_password(text: &[u8]) -> Option<usize> {
    memchr::memchr_iter(b':', text).find_map(|colon| {
        let rest = text[colon + 1..].strip_prefix(b"/")?;
        let rest = rest.strip_prefix(b"/").unwrap_or(rest);
        let authority = rest.split(|byte| *byte == b'/').next()?;
        let user = &authority[..memchr::memchr(b'@', authority)?];
        user.contains(&b':').then_some(text.len() - rest.len())
    })
}

/// A run of base64 or hex that holds a credential. A slash ends a run, as it does a part of a path.
fn encoded(text: &[u8], layer: usize) -> Option<usize> {
    let mut start = 0;
    for run in text.split(|byte| !byte.is_ascii_alphanumeric() && !b"+-_".contains(byte)) {
        if run.len() >= MIN_ENCODED_LENGTH
            && layer < MAX_ENCODING_LAYERS
            && decodings(run).iter().any(|decoded| find(decoded, layer + 1).is_some())
        {
            return Some(start);
        }
        start += run.len() + 1;
    }
    None
}

/// Other text can come first in a run, so each alignment is tried.
fn decodings(run: &[u8]) -> Vec<Vec<u8>> {
    let mut decoded = Vec::new();
    // Most long runs are UUIDs and hashes, which these two tests spare the decoding.
    if run.iter().any(u8::is_ascii_uppercase) {
        let to_standard = |byte: &u8| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => *other,
        };
        let run: Vec<_> = run.iter().map(to_standard).collect();
        decoded.extend((0..4).filter_map(|skip| {
            BASE64_STANDARD_NO_PAD.decode(run[skip..].as_chunks::<4>().0.as_flattened()).ok()
        }));
    }
    let digits = run.split(|byte| !byte.is_ascii_hexdigit());
    for digits in digits.filter(|digits| digits.len() >= MIN_ENCODED_LENGTH) {
        decoded.extend((0..2).filter_map(|skip| {
            let pairs = digits[skip..].as_chunks::<2>().0;
            let is_ascii = pairs.iter().rev().take(MIN_ENCODED_LENGTH / 2).all(|it| it[0] < b'8');
            is_ascii.then(|| const_hex::decode(pairs.as_flattened()).ok())?
        }));
    }
    decoded
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_ends_where_a_credential_begins() {
        for (text, kept) in [
            ("a.jpg?X-Amz-Algorithm=AWS4&X-Amz-Credential=id&X-Amz-Signature=S", "a.jpg?"),
            ("a.jpg%253FAWSAccessKeyId%253Did%2526Signature%253DS", "a.jpg"),
            ("é&amp;Signature=S", "é&amp;"),
            ("x-amz-security-token=S", ""),
            ("a;jsessionid=S", "a;"),
            ("cli Authorization: Bearer S", "cli "),
            (r#"{"SessionToken": "S"}"#, "{\""),
            ("/d1/b/eyJhbGciOiJIUzUxMiJ9.eyJhIjoxfQ.S/xl.meta", "/d1/b/"),
            ("/d1/b/https:/user:S@host/xl.meta", "/d1/b/https:/"),
        ] {
            assert_eq!(scrub(text), format!("{kept}REDACTED"));
        }
    }

    #[test]
    fn ordinary_names_stay_whole() {
        for name in [
            "trades/token=ETH/signature=a/0.parquet",
            "token=ETH/0.parquet",
            "My secret: a diary, 100% true?.txt",
            "https://example.test:80/a@b?page=2",
            "/d1/.minio.sys/tmp/0b5e3a1c-7d52-4a59-9d0e-1f6f3c2b8a47/part.1",
            "MmY0YjE2ZDQtN2M0Zi00YjQ0LWE5YzEtMGQ2ZjNhMmI4YTQ3LjFiNWUzYTFj",
            "Boto3/1.43.0 md/Botocore#1.43.0 ua/2.1 os/linux#6.1 cfg/retry-mode#legacy",
        ] {
            assert_eq!(scrub(name), name);
        }
    }

    fn encode(text: String, encoding: &u8) -> String {
        match encoding {
            0 => utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string(),
            1 => BASE64_STANDARD.encode(text),
            2 => BASE64_URL_SAFE_NO_PAD.encode(text),
            _ => const_hex::encode(text),
        }
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]

        /// What is kept is the same for any secret, so it cannot tell anything of the secret.
        #[test]
        fn nothing_of_a_secret_is_left_in_any_three_layers_of_encoding(
            dir in "[a-z/é]{0,9}",
            key in "[a-z/]{1,9}",
            field in "X-Amz-Signature|Signature|X-Amz-Security-Token|WebIdentityToken",
            secrets in ["[a-f0-9]{40}", "[a-f0-9]{40}"],
            encodings in proptest::collection::vec(0..4_u8, 0..=3),
        ) {
            let [one, other] = secrets.map(|secret| {
                let url = format!("http://host/bucket/{key}?{field}={secret}");
                scrub(&format!("{dir}{}", encodings.iter().fold(url, encode))).into_owned()
            });
            prop_assert!(one == other && one.ends_with(REDACTED), "{one} {other}");
        }

        #[test]
        fn any_text_keeps_a_start_of_itself(text in r#"([%=:/@.?"é]|eyJ|token|25|[A-Za-z0-9]{24}){0,20}"#) {
            prop_assert!(text.starts_with(scrub(&text).trim_end_matches(REDACTED)));
        }
    }
}
