use std::{borrow::Cow, net::IpAddr};

use borehole_common::policy::{DETAILED, RANDOM};
use borehole_model::{
    event::SamplingDecision,
    loss::Losses,
    profile,
    sampling::Rate,
    span::{Attr, Caller, Trace},
    time::KernelTime,
    trace_type::TraceType::*,
};

use super::{testing::sampler, *};
use crate::join::Inherited;

/// An upload that the lowest `keeping_rate` just keeps.
fn upload(keeping_rate: f64) -> Trace {
    let mut trace = Trace::chain(&[S3, Object, Storage, Os]);
    for (span, name) in trace.spans.iter_mut().zip([
        "s3.PutObject",
        "object.PutObject",
        "storage.CreateFile",
        "os.fsync",
    ]) {
        span.name = name.into();
    }
    trace.origin.sampling =
        SamplingDecision(Rate::new(keeping_rate).threshold.min(RANDOM) | DETAILED);
    trace
}

fn called(keeping_rate: f64, sampled: Option<bool>) -> Trace {
    let mut trace = upload(keeping_rate);
    trace.origin.caller =
        Some(Caller { trace: 7.into(), span: 9.into(), sampled, state: "ot=th:8,a=b".into() });
    trace
}

/// Each kept span as its id and its parent's, then the trace state.
fn kept(settings: &str, trace: &Trace) -> String {
    let Some(kept) = sampler(settings)
        .select(
            Cow::Borrowed(trace),
            Inherited::Open,
            &mut TokenBucket::default(),
            &Losses::default(),
        )
        .and_then(|choice| choice.copy)
    else {
        return String::new();
    };
    let number = |id: borehole_model::span::SpanId| u64::from_be_bytes(id.to_bytes());
    let spans = kept
        .spans
        .iter()
        .map(|span| format!("{}<{} ", number(span.id), span.parent.map_or(0, number)));
    (spans.collect::<String>() + &kept.state).trim().into()
}

#[test]
fn thresholds_are_those_of_the_specification() {
    let states = ["1", "0.5", "25%", "0.1", "0.01", "0.001"]
        .map(|rate| Rate::trace_state(rate.parse::<Rate>().unwrap().threshold));
    assert_eq!(
        states,
        ["0", "8", "c", "e666", "fd70a", "ffbe77"].map(|digits| format!("ot=th:{digits}"))
    );
    assert!(!Rate::new(0.0).keeps(RANDOM) && Rate::new(1.0).keeps(0));
    assert!(["1.1", "-0.1", "NaN", "0,5", ""].iter().all(|typed| typed.parse::<Rate>().is_err()));
}

#[test]
fn no_span_points_at_a_parent_that_was_filtered_out() {
    assert_eq!(kept("type=s3,os", &upload(1.0)), "1<0 4<1 ot=th:0");
    assert_eq!(kept("type=storage,os", &upload(1.0)), "3<0 4<3 ot=th:0");
    assert_eq!(kept("type=healing", &upload(1.0)), "");
}

#[test]
fn a_rule_replaces_the_rate_for_its_span_and_children() {
    let trace = upload(0.5);
    assert_eq!(kept("sample_rate=0.1", &trace), "");
    assert_eq!(
        kept("sample_rate=0 span_sampling=CommitKey:1,putOBJECT:0.5", &trace),
        "1<0 2<1 3<2 4<3 ot=th:8"
    );
    assert_eq!(kept("span_sampling=S3.PutObject:0", &trace), "");
    assert_eq!(kept("sample_rate=0 span_sampling=CreateFile:1", &trace), "3<0 4<3");
    assert_eq!(kept("span_sampling=os.fsync:0.1", &trace), "1<0 2<1 3<2 ot=th:0");
}

#[test]
fn slow_and_failed_requests_are_kept_at_rate_0_and_stand_for_no_others() {
    let (mut slow, mut failed) = (upload(1.0), upload(1.0));
    slow.spans[0].end = 500_000_000;
    failed.spans[3].failed = true;
    assert_eq!(kept("sample_rate=0 keep_slow=500ms", &slow), "1<0 2<1 3<2 4<3");
    assert_eq!(kept("sample_rate=0 keep_slow=501ms keep_errors=on", &slow), "");
    assert_eq!(kept("sample_rate=0 keep_errors=on", &failed), "1<0 2<1 3<2 4<3");
}

#[test]
fn a_caller_is_joined_and_followed_unless_that_is_switched_off() {
    assert_eq!(kept("type=s3 sample_rate=0", &called(1.0, Some(true))), "1<9 ot=th:8,a=b");
    assert_eq!(kept("type=s3", &called(1.0, Some(false))), "");
    assert_eq!(kept("type=s3", &called(1.0, None)), "1<9 a=b");
    assert_eq!(kept("type=s3 follow_caller=off", &called(1.0, Some(false))), "1<9 a=b");
    assert_eq!(kept("type=s3 application_aware=off", &called(1.0, Some(false))), "1<0 ot=th:0");
}

/// What the root says of why it was kept.
fn frame_rules(settings: &str, trace: &Trace) -> [Option<String>; 2] {
    let (mut token_bucket, losses) = Default::default();
    let choice =
        sampler(settings).select(Cow::Borrowed(trace), Inherited::Open, &mut token_bucket, &losses);
    let copy = choice.unwrap().copy.unwrap();
    [Attr::KeptFor, Attr::Threshold].map(|name| copy.spans[0].attributes.text(name).map(Into::into))
}

#[test]
fn a_root_says_what_its_trace_state_cannot() {
    let mut failed = upload(0.1);
    failed.spans[3].failed = true;
    assert_eq!(
        frame_rules("type=s3 sample_rate=0.1 keep_errors=on", &failed),
        [Some("error".into()), None]
    );
    assert_eq!(frame_rules("keep_errors=on", &failed), [None, None]);
    let declined = called(0.1, Some(false));
    assert_eq!(
        frame_rules("sample_rate=0.1 follow_caller=off", &declined),
        [None, Some("e666".into())]
    );
    assert_eq!(frame_rules("sample_rate=0.1", &called(0.1, Some(true))), [None, None]);
}

#[test]
fn a_threshold_is_read_back_from_a_trace_state() {
    let weight = |state| Rate::threshold_in(state).map(|it| Rate::weight(it).round());
    let states = ["ot=th:0", "a=b, ot=rv:1a2b3c4d5e6f70;th:e666", "ot=th:fd70a"];
    assert_eq!(states.map(weight), [1.0, 10.0, 100.0].map(Some));
    let wrong = ["", "not=th:8", "ot=th:", "ot=th:+8", "ot=th:é", "ot=th:fffffffffffffff"];
    assert_eq!(wrong.map(weight), [None; 6]);
}

#[test]
fn the_parts_of_a_remote_call_in_a_callers_trace_are_kept_or_dropped_together() {
    for (id, is_kept) in [(7_u128, false), (RANDOM.into(), true)] {
        for mut part in [called(0.01, Some(false)), called(1.0, Some(false))] {
            part.spans[0].trace_type = Rpc;
            part.origin.caller.as_mut().unwrap().trace = id.into();
            assert_eq!(!kept("sample_rate=0.1 follow_caller=off", &part).is_empty(), is_kept);
        }
    }
}

#[test]
fn a_subscription_is_neither_slow_nor_stuck() {
    let mut watch = Trace::chain(&[S3]);
    (watch.spans[0].name, watch.spans[0].end) =
        ("s3.ListenBucketNotification".into(), 60_000_000_000);
    assert_eq!(kept("sample_rate=0 keep_slow=1s", &watch), "");
    assert_eq!(kept("keep_slow=1s", &watch), "1<0 ot=th:0");
    watch.origin.stuck_for = Some(std::time::Duration::from_secs(10));
    assert_eq!(kept("keep_slow=1s", &watch), "");
}

#[test]
fn callers_cannot_force_more_than_the_limit() {
    let (sampler, mut token_bucket, losses) =
        (sampler("sample_rate=0 caller_limit=10"), TokenBucket::default(), Losses::default());
    let followed = (0..10_000).filter(|millisecond| {
        let mut trace = called(1.0, Some(true));
        trace.origin.began = KernelTime(millisecond * 1_000_000);
        sampler.select(Cow::Borrowed(&trace), Inherited::Open, &mut token_bucket, &losses).is_some()
    });
    assert_eq!((followed.count(), losses.summary().as_str()), (119, "caller_capped=9881"));
}

#[test]
fn a_request_must_pass_every_filter() {
    let mut trace = upload(1.0);
    for (name, value) in [(Attr::Bucket, "b"), (Attr::Key, "logs/1"), (Attr::User, "u")] {
        trace.spans[0].attributes.set(name, value);
    }
    trace.spans[0].attributes.set(Attr::ClientAddress, IpAddr::from([10, 1, 2, 3]));
    assert_ne!(kept("bucket=a,B prefix=logs/ user=u client=::1,10.0.0.0/8", &trace), "");
    for miss in ["bucket=bb", "prefix=Logs", "user=U", "client=10.1.2.4"] {
        assert_eq!(kept(miss, &trace), "", "{miss}");
    }
}

#[test]
fn the_kernel_keeps_only_what_a_target_with_children_may_want() {
    let samplers =
        ["type=s3", "sample_rate=0.01 span_sampling=PutObject:0.5 keep_slow=1s"].map(sampler);
    let policy = kernel_policy(&samplers.each_ref(), &[], 0);
    let [low, high] = [0.01, 0.5].map(|share| Rate::new(share).threshold);
    assert_eq!(
        (policy.by_method, policy.background, policy.slow_call),
        ([low, low, high, low], low, 50_000_000)
    );
}

#[test]
fn paths_keep_only_the_drive_and_the_products_own_names() {
    let redacted = |fields: &str, path: &'static str, drive_length| {
        let mut trace = Trace::chain(&[Os]);
        trace.origin.profile = Some(&profile::all()[0]);
        trace.spans[0].attributes.set(Attr::FilePath, path);
        trace.spans[0].drive_length = drive_length;
        Redaction::parse(fields, b"key").unwrap().apply(&mut trace);
        trace.spans[0].attributes.text(Attr::FilePath).unwrap_or("none").to_owned()
    };
    assert_eq!(redacted("key=drop", "/d1/pics/a/b/part.12", Some(3)), "/d1/pics/-/part.12");
    assert_eq!(redacted("Bucket : DROP", "/d1/pics/a/xl.meta", Some(3)), "/d1/-/a/xl.meta");
    assert_eq!(redacted("drop", "/d1", Some(3)), "/d1");
    assert_eq!(
        redacted("user=drop", "/d1/.minio.sys/config/iam/users/ann/xl.meta", Some(3)),
        "/d1/.minio.sys/config/iam/-/-/xl.meta"
    );
    assert_eq!(redacted("key=drop", "/elsewhere/a", None), "none");
    // The start of HMAC-SHA256 with the key "key" over this well-known sentence.
    assert_eq!(
        redacted("bucket", "/d1/The quick brown fox jumps over the lazy dog", Some(3)),
        "/d1/f7bc83f430538424"
    );
    assert!(Redaction::parse("keys", b"").is_err());
}

#[test]
fn a_name_is_hidden_as_the_strictest_thing_that_it_could_be() {
    use borehole_model::domains::Ambiguity;
    let left = |fields: &str, ambiguity| {
        let mut trace = Trace::chain(&[S3]);
        trace.origin.ambiguity = ambiguity;
        let attributes = &mut trace.spans[0].attributes;
        attributes.set(Attr::Bucket, "first");
        attributes.set(Attr::Key, String::from("rest?X-Amz-Signature=SECRET"));
        attributes.set(Attr::MountPoint, "/srv/photos");
        attributes.set(Attr::DeviceStack, "dm-0 (vg-photos) on md0 (raid1) on [sda, sdb]");
        Redaction::parse(fields, b"key").unwrap().apply(&mut trace);
        let names = [Attr::Bucket, Attr::Key, Attr::MountPoint, Attr::DeviceStack];
        names.map(|name| trace.spans[0].attributes.text(name).unwrap_or("-")).join(" ")
    };
    assert_eq!(
        left("off", Ambiguity::Any),
        "first rest?REDACTED /srv/photos dm-0 (vg-photos) on md0 (raid1) on [sda, sdb]"
    );
    let stack = "- dm-0 on md0 on [sda, sdb]";
    assert_eq!(left("key=drop", Ambiguity::None), format!("first - {stack}"));
    assert_eq!(left("key=drop", Ambiguity::BucketMayBeKey), format!("- - {stack}"));
    assert_eq!(left("user=drop", Ambiguity::Any), format!("- - {stack}"));
}
