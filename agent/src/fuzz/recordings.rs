//! Reads any bytes as a recording, through to the report, the page and a replay.

use std::io::Cursor;

use borehole_analysis::{
    analyze::{Analysis, compare, load::load},
    present::{html, report},
};
use borehole_model::{
    span::{Attr, Trace},
    trace_type::TraceType::{Disk, Internal, Object, Os, S3, Scanner, Storage},
};
use borehole_otlp::recording::*;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

pub fn read(bytes: &[u8]) -> usize {
    replay(bytes);
    let lines = Lines::new("file".as_ref(), Cursor::new(bytes.to_vec()));
    let Some(loaded) = lines.ok().and_then(|lines| load(vec![lines]).ok()) else { return 0 };
    let analysis = Analysis::new(loaded);
    let mut overview = analysis.overview();
    compare::compare(&compare::Before::of(&analysis), &analysis, &mut overview);
    html::render(&analysis, &overview);
    assert!(!report::render(&analysis, &overview).contains('\x1b'));
    analysis.files[0].spans as usize
}

fn replay(line: &[u8]) -> Option<()> {
    let mut survey = Survey::new("s3,os".parse().ok()?);
    survey.add(&json::parse(line).ok()?);
    let rewrite = survey.rewrite(Some(1 << 60));
    let request: ExportTraceServiceRequest = serde_json::from_slice(line).ok()?;
    let scopes = request.resource_spans.into_iter().flat_map(|group| group.scope_spans);
    scopes.flat_map(|scope| scope.spans).for_each(|mut span| _ = rewrite.apply(&mut span));
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut request = Trace::chain(&[S3, Object, Internal, Storage, Os, Disk]);
    request.spans[0].attributes.set(Attr::Bucket, "b");
    request.spans[0].attributes.set(Attr::Status, 503);
    request.spans[4].attributes.set(Attr::Bytes, 10);
    (request.spans[4].failed, request.spans[0].end) = (true, 2_000_000_000);
    let line = span_lines(&[request], &[]).unwrap().concat();
    let other = span_lines(&[Trace::chain(&[Scanner, Os])], &[]).unwrap().concat();
    let indented = format!("{:#}", serde_json::from_slice::<serde_json::Value>(&other).unwrap());
    let frame = zstd::encode_all(other.trim_ascii(), 0).unwrap();
    let mut released = Lines::new("file".as_ref(), testing::FORMAT_1).unwrap();
    let mut notes = Line::default();
    released.read(&mut notes).unwrap();
    vec![
        [notes.bytes.trim_ascii(), b"\n", &other].concat(),
        [compress(&line).unwrap(), compress(&other).unwrap()].concat(),
        [&(frame.len() as u32).to_be_bytes()[..], &frame].concat(),
        frame,
        indented.into(),
        line,
    ]
}
