//! Writes traces as OTLP/JSON lines, leaving out every field that has its default value.

use std::io::{self, Write};

use borehole_model::span::{Attr, Resource, Scalar, Span, Trace, Value};
use flate2::{Compression, write::GzEncoder};

/// A line ends at the first span past this. The Collector splits lines at 1 MiB.
const LINE_BYTES: usize = 512 << 10;
const LINE_START: &[u8] = br#"{"resourceSpans":[{"resource":{"attributes":["#;

/// A line that holds a resource and no spans.
pub fn note_line(attributes: &[(String, Value)]) -> io::Result<Vec<u8>> {
    let mut line = LINE_START.to_vec();
    write_attributes(&mut line, attributes.iter().map(|(name, value)| (name.as_str(), value)))?;
    line.extend(b"]},\"scopeSpans\":[]}]}\n");
    Ok(line)
}

/// `added` attributes join those of each resource, and replace any of the same name.
pub fn span_lines(traces: &[Trace], added: &[(String, String)]) -> io::Result<Vec<Vec<u8>>> {
    let mut by_resource: Vec<_> = traces.iter().collect();
    by_resource.sort_by_key(|trace| trace.origin.pid);
    let mut lines: Vec<Vec<u8>> = Vec::new();
    let mut open_resource = None;
    for trace in by_resource {
        for span in &trace.spans {
            let line = match lines.last_mut() {
                Some(line) if line.len() < LINE_BYTES && open_resource == Some(&trace.resource) => {
                    line.push(b',');
                    line
                }
                _ => lines.push_mut(start_line(&trace.resource, added)?),
            };
            open_resource = Some(&trace.resource);
            write_span(line, trace, span)?;
        }
    }
    lines.iter_mut().for_each(|line| line.extend(b"]}]}]}\n"));
    Ok(lines)
}

/// Those lines, as they go into a recording.
pub fn members(traces: &[Trace], added: &[(String, String)]) -> io::Result<Vec<u8>> {
    let lines = span_lines(traces, added)?;
    Ok(lines.iter().map(|line| compress(line)).collect::<io::Result<Vec<_>>>()?.concat())
}

/// One gzip member. A file of whole members is valid gzip, and damage to one spares the others.
pub fn compress(line: &[u8]) -> io::Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(3));
    gzip.write_all(line)?;
    gzip.finish()
}

fn start_line(resource: &Resource, added: &[(String, String)]) -> io::Result<Vec<u8>> {
    let mut line = LINE_START.to_vec();
    let attributes = resource.overridden_by(added);
    write_attributes(&mut line, attributes.iter().map(|(name, value)| (*name, value)))?;
    let version = env!("CARGO_PKG_VERSION");
    write!(line, r#"]}},"scopeSpans":[{{"scope":{{"name":"borehole","version":"{version}"}},"#)?;
    line.extend(br#""spans":["#);
    Ok(line)
}

fn write_span(out: &mut Vec<u8>, trace: &Trace, span: &Span) -> io::Result<()> {
    write!(out, r#"{{"traceId":"{}","spanId":"{}","#, trace.id, span.id)?;
    if let Some(parent) = span.parent {
        write!(out, r#""parentSpanId":"{parent}","#)?;
    }
    if !trace.state.is_empty() {
        out.extend(br#""traceState":"#);
        serde_json::to_writer(&mut *out, &trace.state)?;
        out.push(b',');
    }
    for (index, link) in span.links.iter().enumerate() {
        let before = if index == 0 { r#""links":["# } else { "" };
        let after = if index + 1 == span.links.len() { "]" } else { "" };
        write!(out, r#"{before}{{"traceId":"{}","spanId":"{}"}}{after},"#, link.trace, link.span)?;
    }
    out.extend(br#""flags":1,"name":"#);
    serde_json::to_writer(&mut *out, &span.name)?;
    write!(
        out,
        r#","kind":{},"startTimeUnixNano":"{}","endTimeUnixNano":"{}","attributes":["#,
        span.kind as i32, span.start, span.end
    )?;
    let trace_type = span.trace_type.name().into();
    let own = span.attributes.0.iter().map(|(attr, value)| (attr.name(), value));
    write_attributes(out, [(Attr::Type.name(), &trace_type)].into_iter().chain(own))?;
    out.write_all(if span.failed { br#"],"status":{"code":2}}"# } else { b"]}" })
}

fn write_attributes<'a>(
    out: &mut Vec<u8>,
    attributes: impl Iterator<Item = (&'a str, &'a Value)>,
) -> io::Result<()> {
    for (index, (name, value)) in attributes.enumerate() {
        out.extend(&br#",{"key":"#[usize::from(index == 0)..]);
        serde_json::to_writer(&mut *out, name)?;
        let [before, after] = if name == Attr::Range.name() {
            [r#"{"arrayValue":{"values":["#, "]}}"]
        } else {
            [""; 2]
        };
        write!(out, r#","value":{before}"#)?;
        match value.scalar() {
            Scalar::Text(text) => {
                out.extend(br#"{"stringValue":"#);
                serde_json::to_writer(&mut *out, &text)?;
            }
            Scalar::Integer(number) => write!(out, r#"{{"intValue":"{number}""#)?,
        }
        write!(out, "}}{after}}}")?;
    }
    Ok(())
}
