use std::{io::Cursor, sync::Arc};

use borehole_model::{
    span::{Attr, Attributes, Trace},
    trace_type::TraceType::{Disk, Object, Os, S3, Storage},
};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use proptest::prelude::*;

use super::{lines::MAX_LINE_LENGTH, testing::lines_of, *};
use crate::encode;

/// The lines of a file whose spans are named `0`, `1` and so on.
fn numbered(count: usize) -> Vec<Vec<u8>> {
    let line = |index: usize| {
        let mut trace = Trace::chain(&[S3]);
        trace.spans[0].name = index.to_string().into();
        span_lines(&[trace], &[]).unwrap().concat()
    };
    (0..count).map(line).collect()
}

fn members(count: usize) -> Vec<Vec<u8>> {
    numbered(count).iter().map(|line| compress(line).unwrap()).collect()
}

/// The names of the spans that can be read, and the verdict.
fn read(bytes: Vec<u8>) -> (String, Result<Option<String>, String>) {
    let (mut lines, mut line, mut names) = (lines_of(bytes), Line::default(), String::new());
    loop {
        match lines.read(&mut line) {
            Ok(true) => {}
            ended => {
                return (names, ended.and_then(|_| lines.verdict()).map_err(|it| it.to_string()));
            }
        }
        match json::parse(&line.bytes) {
            Ok(document) => {
                let scopes = document.resource_spans.iter().flat_map(|group| &group.scope_spans);
                names.extend(scopes.flat_map(|scope| &scope.spans).map(|span| &*span.name));
            }
            Err(cause) => lines.reject(line.number, &cause),
        }
    }
}

#[test]
fn every_container_and_way_of_saving_reads_the_same() {
    let (lines, plain) = (numbered(3), numbered(3).concat());
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 0).unwrap();
    let prefixed = |line: &Vec<u8>| {
        let frame = zstd(line.trim_ascii());
        [(frame.len() as u32).to_be_bytes().to_vec(), frame].concat()
    };
    let indented = |line: &Vec<u8>| {
        format!("{:#}\n", serde_json::from_slice::<serde_json::Value>(line).unwrap()).into_bytes()
    };
    let text = String::from_utf8(plain.clone()).unwrap();
    let files = [
        members(3).concat(),
        compress(&plain).unwrap(),
        zstd(&plain),
        lines.iter().flat_map(prefixed).collect(),
        lines.iter().flat_map(indented).collect(),
        format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")).into(),
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.replace('\n', "").into(),
        format!("[\n{}\n]\n", text.trim_end().replace('\n', ",\n")).into(),
        text.replace("[{", "[\n  {").into(),
        format!("{{\"resourceLogs\":[]}}\n{}", text.trim_end()).into(),
    ];
    for (index, file) in files.into_iter().enumerate() {
        assert_eq!(read(file), ("012".into(), Ok(None)), "file {index}");
    }
}

const CANONICAL: &str = r#"{"resourceSpans":[{"resource":{},"scopeSpans":[{"scope":{"name":"s"},"spans":[{"traceId":"000102030405060708090a0b0c0d0e0f","spanId":"fbfffffffffffff0","name":"a","kind":2,"flags":1,"startTimeUnixNano":"1700000000000000000","attributes":[{"key":"list","value":{"arrayValue":{"values":[]}}},{"key":"n","value":{"doubleValue":1.5}}],"status":{"code":2}}]}]}]}"#;

#[test]
fn every_spelling_of_otlp_json_gives_analyze_and_replay_the_same_spans() {
    let read = |text: &str| {
        let request = json::parse_request(text.as_bytes()).unwrap();
        (format!("{:?}", json::parse(text.as_bytes()).unwrap()), request)
    };
    let edits: [&[(&str, &str)]; 11] = [
        &[(r#"{"values":[]}"#, "{}")],
        &[(r#""name":"a""#, r#""name":"a","parentSpanId":null,"events":null,"links":null"#)],
        &[(r#""resource":{}"#, r#""resource":{"attributes":null},"unknown":[1.5]"#)],
        &[("1.5", r#""1.5""#), (r#""flags":1"#, r#""flags":"1""#)],
        &[(r#""1700000000000000000""#, "1.7e18")],
        &[
            (r#""kind":2"#, r#""kind":"SPAN_KIND_SERVER""#),
            (r#""code":2"#, r#""code":"STATUS_CODE_ERROR""#),
        ],
        &[
            ("000102030405060708090a0b0c0d0e0f", "AAECAwQFBgcICQoLDA0ODw=="),
            ("fbfffffffffffff0", "-_________A"),
        ],
        &[
            ("resourceSpans", "resource_spans"),
            ("scopeSpans", "scope_spans"),
            ("TimeUnixNano", "_time_unix_nano"),
        ],
        &[
            ("scopeSpans", "instrumentationLibrarySpans"),
            (r#""scope""#, r#""instrumentationLibrary""#),
        ],
        &[("resourceSpans", "batches")],
        &[(r#"{"resourceSpans""#, r#"{"result":{"resourceSpans""#), ("]}]}]}", "]}]}]}}")],
    ];
    for edits in edits {
        let text =
            edits.iter().fold(CANONICAL.to_owned(), |text, (old, new)| text.replace(old, new));
        assert_ne!(text, CANONICAL);
        assert_eq!(read(&text), read(CANONICAL), "{text}");
    }
    let (analysed, request) = read(&CANONICAL.replace("1.5", r#""NaN""#));
    assert!(
        analysed.contains(r#"Text("NaN")"#) && format!("{request:?}").contains("DoubleValue(NaN)")
    );
}

#[test]
fn spans_that_cannot_be_read_are_refused_with_the_cause() {
    for (old, new, cause) in [
        ("scopeSpans", "librarySpans", "under librarySpans"),
        ("fbfffffffffffff0", "fbff", "16 hex digits"),
        (r#"{"resourceSpans""#, r#"{"about":"resourceSpans","list""#, "no list of resourceSpans"),
    ] {
        let text = CANONICAL.replace(old, new);
        assert!(json::parse_request(text.as_bytes()).unwrap_err().contains(cause), "{text}");
        assert!(read(text.into()).1.unwrap_err().contains(cause), "{cause}");
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_lines_and_says_so() {
    let (members, plain) = (members(3), numbered(3));
    for pieces in [members, plain] {
        let (whole, two) = (pieces.concat(), pieces[..2].concat().len());
        for length in two + 1..whole.len() - 1 {
            let (names, verdict) = read(whole[..length].to_vec());
            let verdict = verdict.unwrap().unwrap_or_default();
            let place = format!("at line {} (", names.len() + 1);
            assert!(names.starts_with("01") && verdict.contains(&place), "{length}: {verdict}");
            assert!(verdict.ends_with("stopped there"), "{length}: {verdict}");
        }
    }
}

#[test]
fn damage_to_one_flush_spares_the_others_and_never_alters_a_span() {
    for at in 10..members(2)[1].len() {
        let mut members = members(40);
        members[1][at] ^= 0x10;
        let (names, verdict) = read(members.concat());
        let intact: String = (0..40).map(|index| index.to_string()).collect();
        // A broken stream can run on into the members that follow.
        assert!(
            names == intact || intact.ends_with(&names[1..]) && names.ends_with("3839"),
            "{names}"
        );
        assert_eq!(verdict.unwrap().is_none(), names == intact, "byte {at}");
    }
}

#[test]
fn other_kinds_of_file_and_endless_lines_are_refused() {
    let refusal = |bytes: Vec<u8>| read(bytes).1.unwrap_err();
    assert!(refusal(Vec::new()).contains("is empty"));
    assert!(refusal(members(1)[0][..30].to_vec()).contains("cut or damaged at line 1"));
    let others =
        [&b"a,b\n1,2\n"[..], br#"{"data":[]}"#, br#"{"resourceMetrics":[]}"#, &[0; 3 << 20]];
    for other in others {
        assert!(refusal(other.into()).contains("is not a recording"));
        assert!(refusal(compress(other).unwrap()).contains("is not a recording"));
    }
    let endless = std::io::Read::chain(Cursor::new(numbered(1).concat()), std::io::repeat(b' '));
    let (mut lines, mut line) = (Lines::new("file".as_ref(), endless).unwrap(), Line::default());
    assert!(lines.read(&mut line).unwrap());
    assert!(matches!(lines.read(&mut line), Err(ReadError::LineTooLong(_, 2))));
    assert_eq!(line.bytes.len(), MAX_LINE_LENGTH + 1);
}

#[test]
fn lines_stay_below_what_the_collector_reads_whole() {
    let lines = span_lines(&[Trace::chain(&[Os; 9000])], &[]).unwrap();
    assert!(lines.len() > 2 && lines.iter().all(|line| line.len() < 1 << 20));
    assert_eq!(read(lines.concat()).0, "OS".repeat(9000));
}

#[test]
fn dropping_types_leaves_no_dangling_parent_and_a_shift_keeps_lengths() {
    let line = span_lines(&[Trace::chain(&[S3, Object, Storage, Os, Disk])], &[]).unwrap().concat();
    let mut survey = Survey::new("object,disk".parse().unwrap());
    survey.add(&json::parse(&line).unwrap());
    let rewrite = survey.rewrite(Some(100));
    let mut request: ExportTraceServiceRequest = serde_json::from_slice(&line).unwrap();
    let spans = &mut request.resource_spans[0].scope_spans[0].spans;
    spans.retain_mut(|span| rewrite.apply(span));
    let seen = spans.iter().map(|span| {
        (
            &*span.name,
            span.parent_span_id.last().copied(),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
        )
    });
    assert_eq!(seen.collect::<Vec<_>>(), [("Object", None, 99, 100), ("Disk", Some(2), 99, 100)]);
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn a_recording_holds_what_a_collector_would_get(text in "\\PC*[\\x00-\\x22\\\\]{3}", number: u64, failed: bool) {
        let mut trace = Trace::chain(&[S3, Os]);
        trace.resource = Arc::new(Attributes(vec![("service.name", "a".into()), ("process.pid", 7.into())]));
        (trace.state, trace.spans[0].failed, trace.spans[1].end) = (text.clone(), failed, number);
        for (name, value) in [(Attr::Key, text.clone().into()), (Attr::Range, text.clone().into()), (Attr::Bytes, number.into())] {
            trace.spans[0].attributes.0.push((name, value));
        }
        let added = [("service.name".to_owned(), text)];
        let line = span_lines(std::slice::from_ref(&trace), &added).unwrap().concat();
        let line_text = str::from_utf8(&line)?;
        prop_assert_eq!(super::compact::parse(line_text), Some(serde_json::from_str(line_text)?));
        let recorded: ExportTraceServiceRequest = serde_json::from_slice(&line).unwrap();
        let exported = encode::requests_of(&[trace], &added).remove(0).body;
 prop_assert_eq!(recorded, prost::Message::decode(exported)?);
    }

    #[test]
    fn the_fast_way_agrees_with_serde_on_any_edit(at in 0..700usize, cut in 0..12usize, edit in r#"[]\[{}:,"\\ 1a-]{0,2}|"spans":\["#) {
        let mut trace = Trace::chain(&[S3, Os]);
        trace.spans[0].failed = true;
        trace.spans[1].attributes.set(Attr::Bytes, 10);
        let mut line = String::from_utf8(span_lines(&[trace], &[]).unwrap().concat())?;
        line.replace_range(at.min(line.len())..(at + cut).min(line.len()), &edit);
        if let (Ok(document), Some(fast)) = (serde_json::from_str(&line), super::compact::parse(&line)) {
            prop_assert_eq!(fast, document);
        }
    }

    #[test]
    fn no_edit_makes_a_span_vanish_without_an_error(at in 0..CANONICAL.len(), cut in 0..6usize, edit in r#"null|_|[\[\]{}:,"1]{0,2}"#) {
        let mut text = CANONICAL.to_owned();
        text.replace_range(at..(at + cut).min(text.len()), &edit);
        if let Ok(request) = json::parse_request(text.as_bytes()) {
            let scopes = request.resource_spans.iter().flat_map(|group| &group.scope_spans);
            prop_assert!(scopes.flat_map(|it| &it.spans).count() == 1 || !text.contains(r#""spans":[{"#), "{text}");
        }
    }

    #[test]
    fn any_bytes_end_in_a_verdict_and_only_in_recorded_spans(edits in prop::collection::vec((10..900usize, any::<u8>()), 0..8)) {
        let mut bytes = members(5).concat();
        edits.iter().for_each(|(at, byte)| bytes.iter_mut().skip(*at).take(1).for_each(|old| *old = *byte));
        let (names, verdict) = read(bytes);
        prop_assert!(names.as_bytes().is_sorted() && names.chars().all(|name| "01234".contains(name)));
        prop_assert!(names == "01234" || verdict != Ok(None));
    }
}
