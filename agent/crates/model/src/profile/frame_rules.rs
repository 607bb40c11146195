//! What it means to find a Go function on a stack.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, PoisonError},
};

use serde::Deserialize;

use crate::trace_type::TraceType;

/// Each probed function costs a few probes in each process.
const MAX_PROBED: usize = 256;
const MAX_STEP_NAMES: usize = 256;
const MAX_STEP_NAME_LENGTH: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub enum FrameRule {
    /// The work below it is a span.
    Span(Layer),
    /// An HTTP request that is sent below it has this name, and this type if one is given.
    Client { name: String, trace_type: Option<TraceType> },
    /// The work below it belongs to no request, whichever request started it.
    Detach,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Named {
    pub name: String,
    pub trace_type: TraceType,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Layer {
    pub named: Named,
    pub kind: Kind,
    /// Whether it is also what [`FrameRule::Detach`] is.
    pub detaches: bool,
    /// What it is instead, below a span of one of these types.
    pub within: Vec<Named>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Seen on stacks alone.
    #[default]
    Layer,
    /// One piece of background work. A probe at its entry tells each from the one before.
    Unit,
    /// Probed at its entry and its returns. The goroutines that it starts leave it when it returns.
    Call,
    /// A call that is named by its first argument.
    Step,
}

impl Kind {
    pub fn is_timed(self) -> bool {
        matches!(self, Self::Call | Self::Step)
    }
}

impl FrameRule {
    pub fn layer(&self) -> Option<&Layer> {
        if let Self::Span(layer) = self { Some(layer) } else { None }
    }
}

impl Layer {
    /// The span name of a [`Kind::Step`] with this argument. Span names must come from a bounded
    /// set, so only the first arguments that are seen get their own.
    pub fn step_name(&self, argument: &[u8]) -> Option<&'static str> {
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" ._".contains(byte);
        let argument = str::from_utf8(argument).ok().filter(|text| {
            (1..=MAX_STEP_NAME_LENGTH).contains(&text.len()) && text.as_bytes().iter().all(is_plain)
        })?;
        let name = self.named.trace_type.span_name(&argument.replace(' ', "_"));
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        if names.len() < MAX_STEP_NAMES && !names.contains(&*name) {
            names.insert(name.clone().leak());
        }
        names.get(&*name).copied()
    }

    pub fn types(&self) -> impl Iterator<Item = TraceType> {
        [&self.named].into_iter().chain(&self.within).map(|named| named.trace_type)
    }
}

/// Marks by the full name of their Go function.
#[derive(Debug)]
pub struct FrameRules(pub BTreeMap<String, FrameRule>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenLayer {
    #[serde(rename = "type")]
    trace_type: TraceType,
    #[serde(default)]
    kind: Kind,
    #[serde(default)]
    within: Vec<TraceType>,
    #[serde(default)]
    go_prefix: String,
    #[serde(default)]
    functions: Vec<String>,
    /// Functions whose span has another name.
    #[serde(default)]
    renamed: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WrittenClient {
    #[serde(rename = "type")]
    trace_type: Option<TraceType>,
    #[serde(default)]
    go_prefix: String,
    names: BTreeMap<String, String>,
}

impl FrameRules {
    pub fn new(
        layers: Vec<WrittenLayer>,
        clients: Vec<WrittenClient>,
        detach: Vec<String>,
    ) -> Result<Self, String> {
        let mut listed = Vec::new();
        for WrittenLayer { trace_type, kind, within, go_prefix, functions, renamed } in layers {
            for (function, name) in functions.into_iter().map(|it| (it.clone(), it)).chain(renamed)
            {
                let named = |trace_type: &TraceType| Named {
                    name: trace_type.span_name(&name),
                    trace_type: *trace_type,
                };
                let function = format!("{go_prefix}{function}");
                let layer = Layer {
                    detaches: detach.contains(&function),
                    named: named(&trace_type),
                    kind,
                    within: within.iter().map(named).collect(),
                };
                listed.push((function, FrameRule::Span(layer)));
            }
        }
        for WrittenClient { trace_type, go_prefix, names } in clients {
            let mark = |(function, name)| {
                (format!("{go_prefix}{function}"), FrameRule::Client { name, trace_type })
            };
            listed.extend(names.into_iter().map(mark));
        }
        let probed = listed
            .iter()
            .filter_map(|(_, mark)| mark.layer())
            .filter(|layer| layer.kind != Kind::Layer);
        if probed.count() > MAX_PROBED {
            return Err(format!(
                "at most {MAX_PROBED} functions can be probed; give some the kind \"layer\""
            ));
        }
        let mut frame_rules = BTreeMap::new();
        for (function, mark) in listed {
            if frame_rules.insert(function.clone(), mark).is_some() {
                return Err(format!("{function} is listed twice; keep one"));
            }
        }
        detach
            .into_iter()
            .for_each(|function| _ = frame_rules.entry(function).or_insert(FrameRule::Detach));
        Ok(Self(frame_rules))
    }
}
