//! The method on recordings that have statistics and few traces or none, as a small sample does.

use borehole_model::stats::*;
use borehole_otlp::recording::{note_line, notes};

use super::*;

const SECOND: u64 = 1000 * MS;

/// A hundred uploads that each take this many milliseconds.
fn hundred(took: u64) -> RequestGroup {
    RequestGroup {
        operation: "s3.PutObject".into(),
        trace_type: "S3".into(),
        bucket: "b".into(),
        client: "10.0.0.1".into(),
        status: 200,
        sums: RequestSums { count: 100, duration_ns: 100 * took * MS, ..Default::default() },
        ..Default::default()
    }
}

fn refused(status: u16, error: &str) -> RequestGroup {
    RequestGroup { status, error: error.into(), failed: status >= 500, ..hundred(1) }
}

/// Four drives, which are quick and have little to do.
fn idle() -> Resources {
    let drive = |index| FileSystem {
        mount_point: format!("/d{index}"),
        drives: vec![format!("/d{index}")],
        device: format!("sd{index}"),
        space: Some(Space { free_bytes: 1 << 39, total_bytes: 1 << 40, ..Space::default() }),
        io: Some(DeviceIo { writes: 200, busy_ns: 40 * MS, ..DeviceIo::default() }),
        ..FileSystem::default()
    };
    Resources { cpus: 2, file_systems: (0..4).map(drive).collect(), ..Resources::default() }
}

fn note_of(requests: Vec<RequestGroup>, resources: Resources) -> Vec<u8> {
    let stats = Stats { requests, resources: Some(resources), ..Stats::default() };
    let json = serde_json::to_string(&stats).unwrap();
    note_line(&[(notes::FORMAT.into(), 1_u64.into()), (notes::STATS.into(), json.into())]).unwrap()
}

/// The findings of 30 seconds, of which `fault` changes the last 20.
fn with_fault(fault: impl Fn(&mut Vec<RequestGroup>, &mut Resources)) -> Vec<findings::Finding> {
    let second = |index: u64| {
        let (mut requests, mut resources) = (vec![hundred(3)], idle());
        if index >= 10 {
            fault(&mut requests, &mut resources);
        }
        let end = EPOCH + (index + 1) * SECOND;
        requests.iter_mut().for_each(|group| group.end_unix_ns = end);
        (resources.start_unix_ns, resources.end_unix_ns) = (end - SECOND, end);
        note_of(requests, resources)
    };
    let text = (0..30).flat_map(second).collect();
    findings::diagnose(&Analysis::new(load(vec![lines_of(text)]).unwrap())).findings
}

fn titles(findings: &[findings::Finding]) -> Vec<String> {
    let title = |it: &findings::Finding| {
        format!("{} {} {}", it.severity.name(), it.cause.name(), it.subject)
    };
    findings.iter().map(title).collect()
}

fn slowed(change: impl Fn(&mut Resources)) -> Vec<String> {
    titles(&with_fault(|requests, resources| {
        requests[0] = hundred(200);
        change(resources);
    }))
}

fn set_io(drive: &mut FileSystem, writes: u64, written_bytes: u64) {
    drive.io = Some(DeviceIo { writes, written_bytes, busy_ns: SECOND, ..DeviceIo::default() });
}

#[test]
fn a_limit_that_is_reached_while_requests_are_slow_is_named() {
    assert_eq!(slowed(|_| ()), [""; 0]);
    assert_eq!(slowed(|it| it.usage.stopped_ns = 500 * MS), ["warning server-stall unknown"]);
    assert_eq!(
        slowed(|it| (it.usage.cpu_periods, it.usage.throttled_periods) = (10, 9)),
        ["warning cpu unknown"]
    );
    assert_eq!(
        slowed(|it| (it.memory_limit_bytes, it.usage.memory_stall_ns) = (Some(1 << 28), 400 * MS)),
        ["warning memory unknown"]
    );
}

#[test]
fn sampled_victims_in_slots_far_apart_are_compared_with_the_requests_between_the_slots() {
    let findings = |requests_a_second| {
        let second = |index: u64| {
            let end = EPOCH + (index + 1) * SECOND;
            let sums = RequestSums {
                count: requests_a_second,
                duration_ns: requests_a_second * MS,
                ..Default::default()
            };
            let resources = Resources {
                start_unix_ns: end - SECOND,
                end_unix_ns: end,
                slot_period_ns: 10 * SECOND,
                ..idle()
            };
            note_of(vec![RequestGroup { end_unix_ns: end, sums, ..hundred(1) }], resources)
        };
        // Each stands for a hundred requests, so 200 a second have waited.
        let held = |id: u64| {
            let start = 500 + id / 20 * 10_000;
            let mut sketch = Sketch::new(id + 1, "s3.PutObject", S3, [start, start + 60]);
            sketch.set(Attr::Queued, 50 * MS).0.state = "ot=th:fd70a".into();
            sketch.0
        };
        let spans = span_lines(&(0..80).map(held).collect::<Vec<_>>(), &[]).unwrap().concat();
        let text = (0..31).flat_map(second).chain(spans).collect();
        findings::diagnose(&Analysis::new(load(vec![lines_of(text)]).unwrap())).findings.len()
    };
    assert_eq!([findings(500), findings(10_000)], [1, 0]);
}

#[test]
fn a_limit_that_hurts_nobody_is_no_finding() {
    let throttled =
        with_fault(|_, it| (it.usage.cpu_periods, it.usage.throttled_periods) = (10, 9));
    assert_eq!(titles(&throttled), [""; 0]);
}

#[test]
fn one_slow_device_is_at_fault_and_four_are_saturated_or_throttled() {
    assert_eq!(slowed(|it| set_io(&mut it.file_systems[2], 30, 0)), ["warning slow-drive /d2"]);
    let all = |writes| {
        slowed(|it| {
            for drive in &mut it.file_systems {
                set_io(drive, 100, 400_000);
                drive.io_limits.writes = writes;
            }
        })
    };
    assert_eq!(all(None), ["warning drive-saturation /d0, /d1, /d2, /d3"]);
    assert_eq!(all(Some(100)), ["warning io-limit /d0, /d1, /d2, /d3"]);
}

#[test]
fn one_unusual_second_does_not_decide_whether_the_only_drive_is_slow_or_saturated() {
    // In the first second of the fault, the drive has done another number of operations.
    let with_writes = |first, later| {
        let writes = std::cell::Cell::new(first);
        slowed(|it| {
            it.file_systems.truncate(1);
            set_io(&mut it.file_systems[0], writes.replace(later), 0);
        })
    };
    assert_eq!(with_writes(5000, 30), ["warning slow-drive /d0"]);
    assert_eq!(with_writes(1, 300), ["warning drive-saturation /d0"]);
}

#[test]
fn the_tenant_that_fills_the_drives_is_named_and_no_drive() {
    let found = with_fault(|requests, resources| {
        let sums = RequestSums {
            count: 25,
            duration_ns: 10 * SECOND,
            request_bytes: 100 << 20,
            ..Default::default()
        };
        *requests =
            vec![hundred(200), RequestGroup { client: "10.0.0.7".into(), sums, ..hundred(0) }];
        resources.file_systems.iter_mut().for_each(|drive| set_io(drive, 300, 50 << 20));
    });
    assert_eq!(titles(&found), ["warning noisy-neighbor 10.0.0.7"]);
}

#[test]
fn a_finding_says_from_when_to_when_and_whom_it_hurt() {
    let [found] = &with_fault(|requests, it| {
        (requests[0], it.usage.stopped_ns) = (hundred(200), 500 * MS)
    })[..] else {
        panic!()
    };
    assert!((EPOCH + 9 * SECOND..=EPOCH + 11 * SECOND).contains(&found.start_unix_ns));
    assert_eq!((found.ongoing, found.evidence.requests), (true, 2000));
}

#[test]
fn errors_go_to_the_fault_that_explains_them_or_to_what_they_share() {
    let full = with_fault(|requests, it| {
        requests[0] = refused(507, "XMinioStorageFull");
        it.file_systems[1].space.as_mut().unwrap().free_bytes = 1 << 20;
    });
    assert_eq!(
        (titles(&full), full[0].evidence.failed_requests),
        (vec!["critical drive-full /d1".into()], 2000)
    );
    let from_another = |status, error| {
        titles(&with_fault(|requests, _| {
            requests[0].sums =
                RequestSums { count: 200, duration_ns: 600 * MS, ..Default::default() };
            requests.push(RequestGroup { client: "10.0.0.2".into(), ..refused(status, error) })
        }))
    };
    assert_eq!(from_another(403, "AccessDenied"), ["warning request-errors 10.0.0.2"]);
    assert_eq!(from_another(404, "NoSuchKey"), ["info request-errors 10.0.0.2"]);
}

#[test]
fn a_user_agent_is_named_without_the_details_of_each_request() {
    let found = with_fault(|requests, _| {
        let from = |agent: &str| RequestGroup {
            user_agent: agent.into(),
            ..refused(500, "InternalError")
        };
        requests.extend(["Boto3/1.4 md/a m/E,c", "Boto3/1.4 md/a m/g"].map(from));
    });
    assert_eq!(titles(&found), ["critical request-errors Boto3/1.4"]);
}

#[test]
fn refusals_name_who_holds_the_slots() {
    let found = with_fault(|requests, _| {
        let sums = RequestSums {
            count: 2,
            duration_ns: 2 * SECOND,
            client_wait_ns: 1990 * MS,
            ..Default::default()
        };
        *requests = vec![
            refused(429, "TooManyRequests"),
            RequestGroup { client: "10.0.0.8".into(), sums, ..hundred(0) },
        ];
    });
    assert_eq!(titles(&found), ["critical admission-limit 10.0.0.8", "info slow-client 10.0.0.8"]);
}

#[test]
fn a_request_that_was_reported_stuck_and_then_answered_does_not_hang() {
    let upload = |end: u64, mark: Option<&'static str>| {
        let mut sketch = Sketch::new(1, "s3.PutObject", S3, [0, end]);
        sketch.set(Attr::Method, "PUT").sync(1, [1, end]);
        // A report has ids of its own.
        for (id, span) in (end..).zip(&mut sketch.0.spans) {
            (span.id, span.parent) = (id.into(), span.parent.map(|_| (id - 1).into()));
            mark.inspect(|mark| span.attributes.set(Attr::Incomplete, *mark));
        }
        vec![sketch.0]
    };
    let first =
        |files: &[Vec<Trace>]| findings::diagnose(&analysis(files)).findings[0].cause.name();
    assert_eq!(first(&[upload(10_000, Some("stuck"))]), "hang");
    assert_eq!(first(&[upload(10_000, Some("stuck")), upload(14_000, None)]), "slow-drive");
}

#[test]
fn the_parts_of_one_upload_do_not_queue_on_its_key() {
    let writes = |are_parts: bool| {
        let write = move |index: u64| {
            let mut sketch = Sketch::new(index + 1, "s3.Any", S3, [0, 1500 + 10 * index]);
            sketch.set(Attr::Bucket, "b").set(Attr::Key, "big").set(Attr::Method, "PUT");
            if are_parts {
                sketch.set(Attr::PartNumber, index + 1);
            }
            sketch.0
        };
        causes((0..8).map(write).collect())
    };
    assert_eq!(writes(false), ["lock b/big"]);
    assert_eq!(writes(true), [""; 0]);
}
