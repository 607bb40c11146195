//! Takes any bytes for each message between agents, and acts on it as an agent would.

use borehole_engine::join::{DecisionMessage, Skew, testing::*};
use borehole_otlp::encode::requests_of;
use prost::Message;

use super::{
    clocks::Clocks,
    wire::{DecisionBatch, Receipt},
};
use crate::{
    config::{Entry, Key, Scope, Sources},
    control::Request,
    tap::CaptureRequest,
};

pub fn read(bytes: &[u8]) -> usize {
    let mut clocks = Clocks::default();
    if let Ok(receipt) = Receipt::decode(bytes) {
        clocks.note(receipt.asked_at, receipt.clock, at(20).0);
    }
    let letter = DecisionBatch::decode(bytes).map_or(0, |letter| join(&letter));
    let settings = CaptureRequest::decode(bytes).ok().and_then(|opening| resolve(&opening));
    let change = serde_json::from_slice::<Request>(bytes).is_ok();
    letter + settings.unwrap_or(0) + usize::from(change)
}

fn join(letter: &DecisionBatch) -> usize {
    let (mut joiner, _) = joiner();
    joiner.offer(subtrace(0), true, at(0));
    letter.unpack().for_each(|message| joiner.hear(message, letter.skew(), at(1)));
    let Some(ready) = joiner.next_ready() else { return 0 };
    let kept = select("span_sampling=OS:0.5", &ready.trace, ready.inherited(TARGET));
    requests_of(kept.and_then(|it| it.copy).as_slice(), &[]).len()
}

fn resolve(opening: &CaptureRequest) -> Option<usize> {
    let entry = |pair: &String| Entry::typed(&Scope::default_target(), pair, "--cluster").ok();
    let mut flags = opening.settings.iter().map(entry).collect::<Option<Vec<_>>>()?;
    flags.retain(|entry| entry.key.shapes_spans() && entry.key != Key::RedactSecret);
    let sources = Sources { flags, ..Sources::default() };
    sources.resolve(&Default::default(), &Default::default()).ok().map(|_| opening.settings.len())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let messages = [DecisionMessage::Pending(HOP.key), decided("sample_rate=1", &request())];
    let letter = DecisionBatch::pack(messages.iter(), Some(Skew { ahead: -5, error: 9 })).remove(0);
    let settings = "type=s3,os sample_rate=0.1 span_sampling=PutObject:1 keep_slow=1s keep_errors=on \
        client=10.0.0.0/8 redact=bucket,user=drop prefix=a resource_attributes=a=b";
    let opening = CaptureRequest {
        settings: settings.split(' ').map(String::from).collect(),
        ..CaptureRequest::default()
    };
    let change = serde_json::to_vec(&Request::Status).unwrap();
    vec![letter.encode_to_vec(), opening.encode_to_vec(), change]
}
