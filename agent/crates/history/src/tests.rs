//! A writer and a reader on a real directory.

use std::{
    fs,
    io::{Read, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use borehole_model::{
    live_finding::LiveFinding,
    request_row::RequestRow,
    stats::{RequestGroup, RequestSums, Stats},
    time::{MINUTE, SECOND, Window},
};
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};

use crate::*;

/// 2026-12-31T00:00:00Z.
const START: u64 = 1_798_675_200 * SECOND;
const LIMITS: Limits = Limits { max_bytes: 1 << 30, max_age: Duration::from_secs(7 * 86_400) };
const ORDINARY: Kind = Kind::Requests(Class::Ordinary);
const SLOW_OR_FAILED: Kind = Kind::Requests(Class::SlowOrFailed);

fn at(second: u64) -> u64 {
    START + second * SECOND
}

fn row(second: u64, number: u64) -> RequestRow<'static> {
    let mut random = fastrand::Rng::with_seed(second << 20 | number);
    RequestRow {
        start_unix_ns: at(second) + number * 1000,
        duration_ns: 500,
        status: 200,
        response_bytes: number,
        request_id: format!("{second}-{number}").into(),
        key: format!("=é\"\n/{:032x}", random.u128(..)).into(),
        ..RequestRow::default()
    }
}

fn add_rows(writer: &mut Writer, kind: Kind, second: u64, numbers: std::ops::Range<u64>) {
    let mut rows = Vec::new();
    numbers.for_each(|number| append_row(&mut rows, &row(second, number)));
    writer.append(kind, &rows, at(second + 1)).unwrap();
}

fn gzip(text: &str) -> Vec<u8> {
    let mut member = GzEncoder::new(Vec::new(), Compression::fast());
    member.write_all(text.as_bytes()).unwrap();
    member.finish().unwrap()
}

fn all_rows(dir: &Path) -> Vec<RequestRow<'static>> {
    History::open(dir)
        .unwrap()
        .rows(Window::ALL, None, |_| true)
        .unwrap()
        .map(Result::unwrap)
        .collect()
}

fn recorded(dir: &Path, window: Window) -> String {
    let mut text = String::new();
    for members in
        History::open(dir).unwrap().recordings(window, Detail::AllTraces, at(1000)).unwrap()
    {
        MultiGzDecoder::new(&*members.unwrap()).read_to_string(&mut text).unwrap();
    }
    text
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn rows_are_the_same_in_the_journal_and_in_parquet_and_are_found_by_time_and_by_id() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(dir.path(), LIMITS).unwrap();
    for second in 0..700 {
        add_rows(&mut writer, ORDINARY, second, 0..60);
        add_rows(&mut writer, SLOW_OR_FAILED, second, 60..61);
        writer.maintain(at(second + 1)).unwrap();
    }
    let expected: Vec<_> =
        (0..700).flat_map(|second| (0..61).map(move |it| row(second, it))).collect();
    for is_closed in [false, true] {
        let history = History::open(dir.path()).unwrap();
        assert!(all_rows(dir.path()) == expected, "closed: {is_closed}");
        let window = Window { since: at(299), until: at(302) };
        let ids =
            |rows: Rows| rows.map(|it| it.unwrap().request_id.into_owned()).collect::<Vec<_>>();
        let is_last = |row: &RequestRow| row.response_bytes >= 59;
        assert_eq!(
            ids(history.rows(window, Some(3), is_last).unwrap()),
            ["300-60", "301-59", "301-60"]
        );
        assert_eq!(history.rows(window, None, is_last).unwrap().count(), 6);
        for id in ["0-0", "290-60", "699-7"] {
            assert_eq!(ids(history.rows_with_id(id).unwrap()), [id]);
        }
        assert_eq!(history.rows_with_id("700-0").unwrap().count(), 0);
        writer.close_segments().unwrap();
    }
    assert_eq!(dir.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(
        files(dir.path()).iter().all(|it| it.metadata().unwrap().permissions().mode() & 0o077 == 0)
    );
}

#[test]
fn whatever_byte_a_crash_cuts_at_the_earlier_writes_open() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = Writer::open(dir.path(), LIMITS).unwrap();
        writer.set_header(&gzip("header ")).unwrap();
        for second in 0..3 {
            add_rows(&mut writer, ORDINARY, second, 0..10);
            writer
                .append(Kind::Traces(Class::Ordinary), &gzip(&format!("{second} ")), at(second))
                .unwrap();
        }
        drop(writer);
        for path in files(&dir.path().join("open")) {
            let file = fs::File::options().write(true).open(path).unwrap();
            file.set_len(file.metadata().unwrap().len() - random.u64(1..50)).unwrap();
        }
        for _before_and_after_recovery in 0..2 {
            assert_eq!(all_rows(dir.path()).len(), 20);
            assert_eq!(recorded(dir.path(), Window::ALL), "header 0 1 ");
            Writer::open(dir.path(), LIMITS).unwrap().maintain(at(10)).unwrap();
        }
        assert_eq!(files(&dir.path().join("open")).len(), 0);
    }
}

#[test]
fn a_window_reads_only_its_own_writes() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = Writer::open(dir.path(), LIMITS).unwrap();
    writer.set_header(&gzip("header ")).unwrap();
    for second in (0..600).step_by(50) {
        writer.append(Kind::Stats, &gzip(&format!("{second} ")), at(second)).unwrap();
        writer.maintain(at(second)).unwrap();
    }
    assert_eq!(
        recorded(dir.path(), Window { since: at(240), until: at(340) }),
        "header 250 300 header 350 "
    );
}

#[test]
fn a_full_history_keeps_its_size_and_its_slow_requests_and_totals_outlast_the_rest() {
    // In the second, nearly every request fails.
    for failures in [5, 200] {
        let dir = tempfile::tempdir().unwrap();
        let limits = Limits { max_bytes: 1_000_000, ..LIMITS };
        let mut writer = Writer::open(dir.path(), limits).unwrap();
        for second in 0..400 {
            add_rows(&mut writer, ORDINARY, second, failures..220);
            add_rows(&mut writer, SLOW_OR_FAILED, second, 0..failures);
            writer.append(Kind::Totals, &gzip("totals"), at(second)).unwrap();
            writer.maintain(at(second + 1)).unwrap();
            let used: u64 = files(dir.path()).iter().map(|it| it.metadata().unwrap().len()).sum();
            assert!(used <= limits.max_bytes, "{used}");
        }
        let [ordinary, slow, totals] =
            [ORDINARY, SLOW_OR_FAILED, Kind::Totals].map(|it| writer.oldest(it).unwrap());
        assert!(
            ordinary > at(100) && slow <= ordinary && totals == START,
            "{ordinary} {slow} {totals}"
        );
        assert!(writer.used_bytes() > 800_000 && (failures > 5 || slow == at(1)));
    }
}

#[test]
fn what_is_too_old_goes_also_while_nothing_is_written() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer =
        Writer::open(dir.path(), Limits { max_age: Duration::from_secs(80), ..LIMITS }).unwrap();
    add_rows(&mut writer, ORDINARY, 0, 0..1);
    for (second, left) in [(79, 1), (82, 0)] {
        writer.maintain(at(second)).unwrap();
        assert_eq!(all_rows(dir.path()).len(), left);
    }
}

#[test]
fn a_directory_that_is_not_free_for_a_history_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let refusal = || Writer::open(dir.path(), LIMITS).err().unwrap().to_string();
    fs::write(dir.path().join("notes"), "mine").unwrap();
    assert!(refusal().contains("other files") && files(dir.path()).len() == 1);
    fs::remove_file(dir.path().join("notes")).unwrap();
    let first = Writer::open(dir.path(), LIMITS).unwrap();
    assert!(refusal().contains("another agent"));
    assert_eq!([first.redact_key("a").unwrap(), first.redact_key("b").unwrap()], ["a", "a"]);
    drop(first);
    fs::write(dir.path().join("format"), "2\n").unwrap();
    assert!(refusal().contains("newer"));
}

#[test]
fn damage_to_one_file_is_an_error_and_spares_the_others() {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let mut writer = Writer::open(dir.path(), LIMITS).unwrap();
    for second in 0..2 {
        add_rows(&mut writer, ORDINARY, second, 0..50);
        writer.close_segments().unwrap();
    }
    let path = files(&dir.path().join("requests")).into_iter().min().unwrap();
    let (whole, file) =
        (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
    for _ in 0..500 {
        file.write_all_at(&whole, 0).unwrap();
        file.write_all_at(&[random.u8(..)], random.u64(..whole.len() as u64)).unwrap();
        let rows = History::open(dir.path()).unwrap().rows(Window::ALL, None, |_| true).unwrap();
        assert!(rows.flatten().filter(|it| it.request_id.starts_with("1-")).count() >= 50);
    }
}

#[test]
fn a_minute_of_many_names_stays_small_and_loses_no_request() {
    let mut totals = MinuteTotals::default();
    for second in 0..70 {
        let group = |number: u64| RequestGroup {
            end_unix_ns: at(second),
            user: format!("user-{}", number % 3),
            client: format!("{second}.{number}"),
            sums: RequestSums { count: 2, request_bytes: 10, ..RequestSums::default() },
            ..RequestGroup::default()
        };
        totals
            .add(&"server", Stats { requests: (0..300).map(group).collect(), ..Stats::default() });
    }
    assert_eq!(totals.take(START + MINUTE).len(), 0);
    let [(_, minute)] = &totals.take(at(70))[..] else { panic!("one minute is over") };
    let of_user = minute.requests.iter().filter(|group| group.user == "user-0");
    assert_eq!(of_user.map(|it| it.sums.count).sum::<u64>(), 60 * 100 * 2);
    assert!(minute.requests.len() <= 384 && minute.is_per_minute);
}

/// The directory was left by a writer that was killed. It must never change.
#[test]
fn format_1_opens_whole() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("format-1");
    let full = RequestRow {
        start_unix_ns: at(1),
        duration_ns: 2,
        status: 503,
        failed: true,
        request_bytes: 3,
        response_bytes: 4,
        request_id: "request_id".into(),
        trace_id: "trace_id".into(),
        node: "node".into(),
        operation: "operation".into(),
        bucket: "bucket".into(),
        key: "key".into(),
        user: "user".into(),
        tenant: "tenant".into(),
        client: "client".into(),
        user_agent: "user_agent".into(),
        error: "error".into(),
    };
    let copy = tempfile::tempdir().unwrap();
    for path in files(&stored) {
        let into = copy.path().join(path.strip_prefix(&stored).unwrap());
        fs::create_dir_all(into.parent().unwrap()).and_then(|()| fs::copy(path, into)).unwrap();
    }
    for _before_and_after_recovery in 0..2 {
        assert_eq!(all_rows(copy.path()), [full.clone(), full.clone()]);
        assert_eq!(recorded(copy.path(), Window::ALL), "header closed header open ");
        let findings = History::open(copy.path()).unwrap().findings(Window::ALL).unwrap();
        assert_eq!(
            findings.iter().map(LiveFinding::key).collect::<Vec<_>>(),
            ["hang//mnt/d3@node1"; 2]
        );
        Writer::open(copy.path(), LIMITS).unwrap().close_segments().unwrap();
    }
}

#[test]
fn an_open_finding_holds_after_it_was_last_written_but_not_before_it_began() {
    let dir = tempfile::tempdir().unwrap();
    let finding =
        LiveFinding { start_unix_ns: at(100), end_unix_ns: at(110), ..LiveFinding::default() };
    let line = serde_json::to_string(&finding).unwrap() + "\n";
    let mut writer = Writer::open(dir.path(), LIMITS).unwrap();
    writer.append(Kind::Findings, line.as_bytes(), at(110)).unwrap();
    let history = History::open(dir.path()).unwrap();
    let found_at = |second| {
        history.findings(Window { since: at(second), until: at(second + 1) }).unwrap().len()
    };
    assert_eq!([90, 105, 150, 200].map(found_at), [0, 1, 1, 0]);
}
