//! The trace context that a request carries, in W3C or B3 headers or in a call's fields.
//! A malformed one is none.

use borehole_model::span::Caller;
use opentelemetry::trace::TraceState;

use crate::{http::RequestHead, protobuf::Message};

/// The least that W3C asks to be passed on.
const MAX_STATE_LENGTH: usize = 512;

pub(crate) fn hex(text: &str, lengths: &[usize]) -> Option<u128> {
    let well_formed = lengths.contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    u128::from_str_radix(text, 16).ok().filter(|_| well_formed)
}

pub fn of_request(head: &RequestHead) -> Option<Caller> {
    let headers = &head.headers;
    let in_w3c = || {
        let state = headers.all("tracestate").filter_map(|value| str::from_utf8(value).ok());
        let parent =
            headers.text("traceparent").filter(|_| headers.all("traceparent").count() == 1)?;
        w3c(parent, state)
    };
    let b3_single = || {
        let mut fields = headers.text("b3")?.split('-');
        b3(fields.next()?, fields.next()?, fields.next())
    };
    let b3_multiple = || {
        let debug = headers.text("x-b3-flags").filter(|flags| *flags == "1");
        b3(
            headers.text("x-b3-traceid")?,
            headers.text("x-b3-spanid")?,
            debug.or(headers.text("x-b3-sampled")),
        )
    };
    in_w3c().or_else(b3_single).or_else(b3_multiple)
}

/// Hadoop's trace info, which only a traced call has: the two halves of an HTrace id, or a
/// serialised context that has a `traceparent` in it.
pub fn of_hadoop(info: Message) -> Option<Caller> {
    const LENGTH: usize = 55;
    let mut texts = info.at(&[3]).0.windows(LENGTH).take(1024).filter(|it| it.starts_with(b"00-"));
    let in_text = texts.find_map(|text| w3c(str::from_utf8(text).ok()?, std::iter::empty()));
    in_text.or_else(|| from_ids(info.number(1)?.into(), info.number(2)?.into(), Some(true)))
}

pub(crate) fn from_ids(trace: u128, span: u128, sampled: Option<bool>) -> Option<Caller> {
    (trace != 0 && span != 0).then(|| Caller {
        trace: trace.into(),
        span: (span as u64).into(),
        sampled,
        state: String::new(),
    })
}

pub(crate) fn w3c<'a>(parent: &str, states: impl Iterator<Item = &'a str>) -> Option<Caller> {
    let mut fields = parent.split('-');
    let mut field = |length| hex(fields.next()?, &[length]);
    let (version, trace, span, flags) = (field(2)?, field(32)?, field(16)?, field(2)?);
    // Later versions may add fields.
    if version == 0xff || (version == 0 && fields.next().is_some()) {
        return None;
    }
    let members = states
        .flat_map(|state| state.split(','))
        .map(str::trim)
        .filter(|member| !member.is_empty());
    let state = members.collect::<Vec<_>>().join(",");
    let is_valid = state.len() <= MAX_STATE_LENGTH
        && state.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && state.parse::<TraceState>().is_ok()
        && !crate::credentials::is_in_list(&state);
    Some(Caller {
        state: if is_valid { state } else { String::new() },
        ..from_ids(trace, span, Some(flags & 1 == 1))?
    })
}

fn b3(trace: &str, span: &str, sampled: Option<&str>) -> Option<Caller> {
    let sampled = match sampled {
        None => None,
        Some("1" | "d" | "true") => Some(true),
        Some("0" | "false") => Some(false),
        Some(_) => return None,
    };
    from_ids(hex(trace, &[16, 32])?, hex(span, &[16])?, sampled)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IDS: &str = "000000000000000000000000000000ab-00000000000000cd";

    fn read(headers: &str) -> Option<(Option<bool>, String)> {
        let head = format!("GET / HTTP/1.1\r\n{headers}\r\n\r\n");
        let caller = of_request(&RequestHead::parse(head.as_bytes())?)?;
        assert_eq!((caller.trace, caller.span), (0xab.into(), 0xcd.into()));
        Some((caller.sampled, caller.state))
    }

    #[test]
    fn each_format_gives_the_ids_and_the_decision() {
        let (trace, span) = (&IDS[16..32], &IDS[33..]);
        for (headers, sampled, state) in [
            (
                format!("TraceParent: 00-{IDS}-03\r\ntracestate: a=1 , b=2\r\ntracestate: c=3"),
                Some(true),
                "a=1,b=2,c=3",
            ),
            (format!("traceparent: 01-{IDS}-00-more\r\ntracestate: NOT VALID"), Some(false), ""),
            (format!("b3: {IDS}-d-{span}"), Some(true), ""),
            (format!("traceparent: 00-{IDS}-01\r\ntracestate: a=1,token=SECRET"), Some(true), ""),
            (format!("b3: {IDS}"), None, ""),
            (
                format!("X-B3-TraceId: {trace}\r\nX-B3-SpanId: {span}\r\nX-B3-Sampled: 0"),
                Some(false),
                "",
            ),
        ] {
            assert_eq!(read(&headers), Some((sampled, state.into())), "{headers}");
        }
    }

    #[test]
    fn hadoop_has_two_formats() {
        use crate::testing::{nested, number};
        let serialised =
            nested(3, &[b"\xac\xedtraceparentt\x007", format!("00-{IDS}-01x").as_bytes()]);
        for info in [[number(1, 0xab), number(2, 0xcd)].concat(), serialised] {
            let (trace, span, state) = (0xab.into(), 0xcd.into(), String::new());
            assert_eq!(
                of_hadoop(Message(&info)),
                Some(Caller { trace, span, sampled: Some(true), state })
            );
        }
    }

    #[test]
    fn a_malformed_context_is_none() {
        let good = format!("00-{IDS}-01");
        let twice = format!("{good}\r\ntraceparent: {good}");
        for bad in [
            good.to_uppercase(),
            good.replace("ab", "00"),
            good.replace("cd", "00"),
            format!("ff{}", &good[2..]),
            format!("{good}-x"),
            good[1..].into(),
            good.replace("-01", "-+1"),
            twice,
        ] {
            assert_eq!(read(&format!("traceparent: {bad}")), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn any_state_is_passed_on_printable_and_bounded_or_not_at_all(state in "[a-z=, é\t]{0,700}") {
            let (_, kept) = read(&format!("traceparent: 00-{IDS}-01\r\ntracestate: {state}")).unwrap();
            prop_assert!(kept.len() <= MAX_STATE_LENGTH && kept.chars().all(|c| c.is_ascii() && !c.is_control()));
        }
    }
}
