//! Prometheus's text format, and OpenMetrics, which adds exemplars.

use std::fmt::{self, Display, Formatter};

use borehole_model::text::Escaped;

use super::{
    family::{Family, Labels, Series, Unit},
    histogram::{Exemplar, Histogram, bounds, seconds},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Prometheus,
    OpenMetrics,
}

impl Format {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Prometheus => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}

pub struct Page<'a>(pub &'a [Family], pub Format);

fn pairs(labels: &Labels) -> Vec<String> {
    let pair = |(name, value): &(&str, String)| {
        let escaped = Escaped(value).to_string().replace('\\', r"\\").replace('"', r#"\""#);
        format!("{name}=\"{escaped}\"")
    };
    labels.iter().filter(|(_, value)| !value.is_empty()).map(pair).collect()
}

fn braced(pairs: &[String]) -> String {
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

impl Page<'_> {
    fn histogram(
        &self,
        out: &mut Formatter,
        name: &str,
        labels: &Labels,
        histogram: &Histogram,
    ) -> fmt::Result {
        let (pairs, mut so_far) = (pairs(labels), 0);
        let first: String = pairs.iter().flat_map(|pair| [pair, ","]).collect();
        let bounds = bounds().map(|bound| format!("{bound:?}")).chain(["+Inf".into()]);
        for ((bound, count), exemplar) in bounds.zip(histogram.counts).zip(histogram.exemplars) {
            so_far += count;
            write!(out, "{name}_bucket{{{first}le=\"{bound}\"}} {so_far}")?;
            if let Some(Exemplar { trace, span, nanoseconds, end }) = exemplar
                && self.1 == Format::OpenMetrics
            {
                let (value, end) = (seconds(nanoseconds), seconds(end));
                write!(out, " # {{trace_id=\"{trace}\",span_id=\"{span}\"}} {value} {end:.3}")?;
            }
            writeln!(out)?;
        }
        let labels = braced(&pairs);
        writeln!(out, "{name}_sum{labels} {}\n{name}_count{labels} {so_far}", histogram.seconds)
    }
}

impl Display for Page<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        for Family { name, unit, help, series } in self.0 {
            let unit = match unit {
                Unit::None => "",
                Unit::Seconds => "_seconds",
                Unit::Bytes => "_bytes",
            };
            let name = format!("borehole_{}{unit}", name.replace('.', "_"));
            let (kind, suffix) = match series {
                Series::Counters(_) => ("counter", "_total"),
                Series::Gauges(_) => ("gauge", ""),
                Series::Histograms(_) => ("histogram", ""),
            };
            let in_heading = if self.1 == Format::Prometheus { suffix } else { "" };
            writeln!(out, "# HELP {name}{in_heading} {help}\n# TYPE {name}{in_heading} {kind}")?;
            match series {
                Series::Counters(all) | Series::Gauges(all) => {
                    for (labels, value) in all {
                        writeln!(out, "{name}{suffix}{} {value}", braced(&pairs(labels)))?;
                    }
                }
                Series::Histograms(all) => {
                    for (labels, histogram) in all {
                        self.histogram(out, &name, labels, histogram)?;
                    }
                }
            }
        }
        out.write_str(if self.1 == Format::OpenMetrics { "# EOF\n" } else { "" })
    }
}
