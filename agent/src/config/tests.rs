use proptest::prelude::*;

use super::*;

#[derive(Default)]
struct Given {
    live: Live,
    flags: &'static [&'static str],
    toml: String,
    ozone: Option<String>,
    environment: &'static [&'static str],
}

impl Given {
    fn resolve(&self) -> Result<Settings, ConfigError> {
        self.sources()?.resolve(&self.files(), &self.live)
    }

    /// As `run` starts.
    fn start(&self) -> Result<Settings, ConfigError> {
        let mut sources = self.sources()?;
        sources.place_flags(&self.files(), &self.live)?;
        sources.resolve(&self.files(), &self.live)
    }

    fn files(&self) -> Files {
        Files { settings: self.toml.clone(), ozone_site: self.ozone.clone() }
    }

    fn sources(&self) -> Result<Sources, ConfigError> {
        let variables = self
            .environment
            .iter()
            .map(|pair| pair.split_once('=').unwrap())
            .map(|(name, value)| (name.into(), value.into()));
        Ok(Sources {
            flags: self
                .flags
                .iter()
                .map(|pair| Entry::typed(&Scope::default_target(), pair, "flag").unwrap())
                .collect(),
            settings_file: Some("b.toml".into()),
            ozone_site: Some("site.xml".into()),
            environment: environment::read(variables)?,
            ..Sources::default()
        })
    }

    /// Every value that is not a plain default.
    fn shown(&self) -> String {
        let shown =
            self.resolve().unwrap().shown.into_iter().filter(|shown| shown.source != "default");
        shown
            .map(|Shown { scope, key, value, source }| {
                format!("{scope} {}={value} ({source})\n", key.name())
            })
            .collect()
    }

    /// All that the settings decide, without how it was written.
    fn meaning(&self) -> Vec<String> {
        let describe = |target: Target| {
            format!(
                "{} {} {:?} {:?}",
                target.name,
                target.enabled,
                target.link.map(|link| link.destination),
                target.sampler
            )
        };
        self.resolve().unwrap().targets.into_iter().map(describe).collect()
    }

    fn error(&self) -> String {
        self.resolve().err().expect("an error").0
    }
}

fn toml(text: &str) -> Given {
    Given { toml: text.into(), ..Given::default() }
}

fn variables(environment: &'static [&'static str]) -> Given {
    Given { environment, ..Given::default() }
}

fn site(properties: &[(&str, &str)], environment: &'static [&'static str]) -> Given {
    let property = |(name, value): &(&str, &str)| {
        format!(
            "<property><name>ozone.tracing.{name}</name><tag/><value>{value}</value></property><!-- -->\n"
        )
    };
    let ozone = Some(format!(
        "<?xml version=\"1.0\"?>\n<configuration>{}<other/></configuration>",
        properties.iter().map(property).collect::<String>()
    ));
    Given { ozone, ..variables(environment) }
}

#[test]
fn live_changes_beat_flags_which_beat_files_which_beat_the_environment() {
    let mut given = Given {
        flags: &["type=os", "user=flag"],
        toml: "redact = 'key'\n[target]\ntype = 's3'\nuser = 'file'\nbucket = ['a', 'b']\n[target.Debug]\nredact = 'off'\nheaders = { a = 'SECRET' }".into(),
        ..variables(&["BOREHOLE_TARGET_BUCKET=env", "BOREHOLE_TARGET_SAMPLE_RATE_debug=0.5", "BOREHOLE_TARGET_REDACT=off", "BOREHOLE_REDACT_KEY=SECRET"])
    };
    given.live.set(Entry::typed(&Scope::default_target(), "type=disk", "").unwrap(), None);
    insta::assert_snapshot!(given.shown(), @r"
    target type=disk (live change)
    target bucket=a,b (b.toml)
    target user=flag (flag)
    target redact=key (b.toml)
    target redact_key=******** (BOREHOLE_REDACT_KEY)
    target:debug headers=a=******** (b.toml)
    target:debug sample_rate=0.5 (BOREHOLE_TARGET_SAMPLE_RATE_DEBUG)
    target:debug redact=off (b.toml)
    target:debug redact_key=******** (BOREHOLE_REDACT_KEY)
    ");
}

#[test]
fn flags_go_to_the_default_target_or_else_to_the_flight_recorder_or_are_refused() {
    const FLIGHT: &str = "[target.f]\nflight = '500ms'";
    let given = |flags, file| Given { flags, ..toml(file) };
    let rates = |given: Given| {
        let enabled = given.start().unwrap().targets.into_iter().filter(|it| it.enabled);
        enabled.map(|it| it.sampler.rate.share).collect::<Vec<_>>()
    };
    assert_eq!(rates(given(&["sample_rate=0.01"], FLIGHT)), [0.01]);
    assert_eq!(rates(given(&["sample_rate=0.01", "endpoint=http://a"], FLIGHT)), [0.01, 0.1]);
    assert_eq!(rates(given(&["sample_rate=0.01"], "[target]\nendpoint = 'http://a'")), [0.01]);
    let mut turned_off = given(&["sample_rate=0.01"], FLIGHT);
    let flight = Scope::Target("f".into());
    turned_off.live.set(Entry::typed(&flight, "flight=off", "").unwrap(), None);
    assert_eq!(rates(turned_off), [0.0; 0]);

    let named = "[target.a]\nendpoint = 'http://a'";
    for unused in [
        given(&["keep_slow=1s"], ""),
        given(&["type=s3"], named),
        given(&["protocol=grpc"], FLIGHT),
    ] {
        assert!(unused.start().is_err_and(|error| error.0.contains("has no effect")));
        assert!(unused.sources().unwrap().check_flags(&unused.resolve().unwrap()).is_err());
    }
}

#[test]
fn the_flight_recorder_keeps_what_saves_it_whatever_callers_and_keep_slow_say() {
    let entry = |pair| Entry::typed(&Scope::default_target(), pair, "test").unwrap();
    let settings = resolve::resolve(&["flight=500ms", "keep_slow=2s"].map(entry)).unwrap();
    let sampler = &settings.targets[0].sampler;
    assert_eq!((sampler.keep_slow.unwrap().as_millis(), sampler.follows()), (500, false));
}

#[test]
fn minios_variables_keep_minios_defaults() {
    let given = variables(&[
        "MINIO_TELEMETRY_TARGET_ENDPOINT=http://a",
        "MINIO_TELEMETRY_TARGET_ENABLE_x=on",
        "MINIO_TELEMETRY_TARGET_ENDPOINT_x=http://b",
        "MINIO_TELEMETRY_TARGET_TYPE_x=healing, scanner",
        "MINIO_TELEMETRY_TARGET_SAMPLE_RATE_x=0.1",
        "MINIO_TELEMETRY_TARGET_UNKNOWN=1",
    ]);
    let same = toml(
        "[target]\nenable = false\ntype = 's3'\n[target.x]\nendpoint = 'http://b'\ntype = 'scanner,healing'\nsample_rate = 0.1",
    );
    assert_eq!(given.meaning(), same.meaning());
}

#[test]
fn each_signal_goes_by_its_own_variables_and_then_by_the_general_ones() {
    let sent = |given: &'static [&'static str]| {
        let target = variables(given).resolve().unwrap().targets.remove(0);
        let describe = |link: &borehole_otlp::export::OtlpEndpoint, path| {
            let headers = link.destination.headers.iter().map(|header| format!(" {}", header.0));
            let uri = link.destination.endpoint.uri_with_default(path);
            format!("{uri}{}", headers.collect::<String>())
        };
        let metrics = target
            .metrics
            .map(|(link, period)| format!("{} {period:?}", describe(&link, "/v1/metrics")));
        [target.link.map(|link| describe(&link, "/v1/traces")), metrics]
            .map(Option::unwrap_or_default)
    };
    assert_eq!(
        sent(&[
            "OTEL_EXPORTER_OTLP_ENDPOINT=http://a",
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS=of-traces=1",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=http://b/push",
            "OTEL_METRIC_EXPORT_INTERVAL=5000",
        ]),
        ["http://a/v1/traces of-traces", "http://b/push 5s"]
    );
    assert_eq!(
        sent(&[
            "OTEL_EXPORTER_OTLP_ENDPOINT=http://a/otlp",
            "OTEL_EXPORTER_OTLP_HEADERS=general=1",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://b",
            "OTEL_EXPORTER_OTLP_METRICS_HEADERS=of-metrics=1",
            "OTEL_METRICS_EXPORTER=otlp",
        ]),
        ["http://b/ general", "http://a/otlp/v1/metrics of-metrics 60s"]
    );
    const GENERAL: &str = "OTEL_EXPORTER_OTLP_ENDPOINT=http://a";
    assert_eq!(sent(&[GENERAL, "OTEL_TRACES_EXPORTER=none"]), ["", ""]);
    assert_eq!(
        sent(&[GENERAL, "OTEL_TRACES_EXPORTER=None", "OTEL_METRICS_EXPORTER=otlp"]),
        ["", "http://a/v1/metrics 60s"]
    );
    const OF_METRICS: &str = "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=http://b";
    assert_eq!(sent(&[OF_METRICS]), ["", "http://b/ 60s"]);
    assert_eq!(sent(&[OF_METRICS, "OTEL_METRICS_EXPORTER=none"]), ["", ""]);
}

#[test]
fn opentelemetrys_variables_reach_the_default_target_only() {
    let given = variables(&[
        "OTEL_EXPORTER_OTLP_ENDPOINT=http://a/otlp/",
        "OTEL_EXPORTER_OTLP_HEADERS=token=a%20b%2C",
        "OTEL_EXPORTER_OTLP_TIMEOUT=500",
        "OTEL_TRACES_SAMPLER=traceidratio",
        "OTEL_TRACES_SAMPLER_ARG=0.25",
        "OTEL_SERVICE_NAME=store",
        "BOREHOLE_TARGET_ENDPOINT_other=http://b",
    ]);
    let targets = given.resolve().unwrap().targets;
    let [first, other] = [0, 1].map(|index| &targets[index].link.as_ref().unwrap().destination);
    assert_eq!(
        (
            first.endpoint.uri_with_default("/v1/traces").to_string().as_str(),
            first.timeout.as_millis()
        ),
        ("http://a/otlp/v1/traces", 500)
    );
    assert_eq!((first.headers[0].1.as_bytes(), other.headers.len()), (&b"a b,"[..], 0));
    assert_eq!(
        (
            targets[0].sampler.rate.share,
            targets[0].sampler.follow_caller,
            targets[1].sampler.rate.share
        ),
        (0.25, false, 1.0)
    );
    assert_eq!(other.resource, [("service.name".into(), "store".into())]);

    let exact = variables(&[
        "OTEL_EXPORTER_OTLP_ENDPOINT=http://a",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=b:1",
        "OTEL_EXPORTER_OTLP_INSECURE=TRUE",
    ]);
    assert_eq!(
        exact
            .resolve()
            .unwrap()
            .targets
            .remove(0)
            .link
            .unwrap()
            .destination
            .endpoint
            .uri_with_default("/v1/traces"),
        "http://b:1/"
    );
    assert!(
        !variables(&["OTEL_EXPORTER_OTLP_ENDPOINT=http://a", "OTEL_SDK_DISABLED=True"])
            .resolve()
            .unwrap()
            .targets[0]
            .enabled
    );
}

#[test]
fn an_ozone_site_means_what_it_means_to_ozone() {
    let environment =
        &["OTEL_EXPORTER_OTLP_ENDPOINT=http://env:4317", "OTEL_TRACES_SAMPLER_ARG=0.2"];
    let on = site(
        &[
            ("enabled", " TRUE "),
            ("endpoint", "http://file:4317"),
            ("sampler", "-1"),
            ("span.sampling", "a:2, b:0,c,d:0.5"),
        ],
        environment,
    );
    let same = toml(
        "[target]\nendpoint = 'http://file:4317'\nprotocol = 'grpc'\nsample_rate = 0.2\nspan_sampling = { a = 1, d = 0.5 }",
    );
    assert_eq!(on.meaning(), same.meaning());
    let aware = site(&[("sampler", "0.5"), ("span.sampling", "a:1")], environment);
    assert_eq!(
        aware.meaning(),
        toml("[target]\nendpoint = 'http://env:4317'\nprotocol = 'grpc'\nsample_rate = 0")
            .meaning()
    );
    assert!(
        !site(&[("client.application-aware", "false")], &[]).resolve().unwrap().targets[0].enabled
    );
}

#[test]
fn settings_mean_the_same_however_they_were_saved_or_typed() {
    let clean = toml(
        "[target.a]\nendpoint = 'http://h:1'\ntype = 's3,os'\nsample_rate = 0.1\nkeep_slow = '5m'",
    )
    .meaning();
    let messy = "\u{feff}\r\n [ Target . A ] \r\n\r\nENDPOINT=\" HTTP://h:1 \"\r\nTypes = ['S3', ' OS ']\r\nsample-rate = '10 %'\r\nKeep_Slow = \"5 M\"\r\n";
    let utf16: Vec<u8> = messy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [messy.as_bytes(), &utf16] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(toml(&file::read_text(file.path()).unwrap()).meaning(), clean);
    }
    let typed = variables(&[
        "\u{feff}borehole_target_endpoint_A=\"http://h:1\"\r",
        "BOREHOLE_TARGET_TYPE_a= 'S3 , Os' ",
        "BOREHOLE_TARGET_SAMPLE_RATE_a=.1\r",
        "BOREHOLE_TARGET_KEEP_SLOW_a=5min",
        "BOREHOLE_TARGET_ENABLE_a= ",
    ]);
    assert_eq!(typed.meaning(), clean);
}

#[test]
fn mistakes_are_named_with_their_place_and_without_secrets() {
    for (given, words) in [
        (toml("[target]\n\nheaders = SECRET"), "b.toml, line 3"),
        (toml("[target]\nheaders = 'SECRET'"), "NAME=VALUE"),
        (toml("[target]\nsampel_rate = 1"), "unknown key \"sampel_rate\""),
        (toml("endpoint = 'http://h'"), "[target]"),
        (toml("[target]\ntype = 's3'\nTYPE = 'os'"), "twice"),
        (toml("[target.a]\nenable = true"), "no endpoint"),
        (toml("[target]\nendpoint = 'h?SECRET'"), "give a URL"),
        (
            variables(&["BOREHOLE_TARGET_SAMPLE_RATE_a=5"]),
            "sample_rate \"5\" for target:a (from BOREHOLE_TARGET_SAMPLE_RATE_A)",
        ),
        (variables(&["BOREHOLE_TARGET_ENDPIONT=x"]), "BOREHOLE_TARGET_ENDPIONT: unknown key"),
        (variables(&["OTEL_TRACES_SAMPLER=xray"]), "traceidratio"),
        (site(&[("enabled", "ture")], &[]), "ozone.tracing.enabled must be true or false"),
        (site(&[("enabled", "<")], &[]), "site.xml"),
    ] {
        let error = given.error();
        assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
    }
}

#[test]
fn a_temporary_change_gives_way_to_the_lasting_one_beneath() {
    let mut live = Live::default();
    for (pair, until) in
        [("user=lasting", None), ("user=first", Some(10)), ("user=second", Some(20))]
    {
        live.set(Entry::typed(&Scope::default_target(), pair, "").unwrap(), until);
    }
    let values = |live: Live| live.entries().map(|entry| entry.value).collect::<Vec<_>>();
    assert_eq!(
        (values(live.at(19)), values(live.at(20))),
        (vec!["second".into(), "lasting".into()], vec!["lasting".into()])
    );
}

/// Files in this format exist on users' machines. It must open in every later release.
#[test]
fn live_changes_of_format_1_open() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let stored = r#"{"format":1,"changes":[{"scope":"agent","key":"redact","value":"all","until":null},
        {"scope":"target:a","key":"sample_rate","value":"0.5","until":1800000000000}]}"#;
    std::fs::write(&file, stored).unwrap();
    insta::assert_snapshot!(Given { live: Live::load(file.path()).unwrap(), ..Given::default() }.shown(), @r"
    target redact=all (live change)
    target:a sample_rate=0.5 (live change until 2027-01-15T08:00:00Z)
    target:a redact=all (live change)
    ");
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]
    #[test]
    fn any_value_is_taken_or_refused_by_its_key(key in prop::sample::select(Key::ALL), value in "[a-z0-9 .,:=%/'\"é-]{0,12}") {
        let outcome = resolve::resolve(&[Entry::new(&Scope::default_target(), key, &value, "test")]);
        let start = format!("invalid {} ", key.name());
        prop_assert!(outcome.err().is_none_or(|error| error.0.starts_with(&start)));
    }

    #[test]
    fn a_damaged_file_is_taken_or_refused_by_its_name(at in 0..200usize, junk in "[<>/&\"'=\\[\\]a\n]{1,3}") {
        let damage = |text: &str| format!("{}{junk}{}", &text[..at % text.len()], &text[at % text.len()..]);
        let site = site(&[("enabled", "true"), ("sampler", "0.5")], &[]).ozone.unwrap();
        for (given, name) in [(Given { ozone: Some(damage(&site)), ..Given::default() }, "site.xml"), (toml(&damage("[target.a]\ntype = ['s3']\n")), "b.toml")] {
            prop_assert!(given.resolve().err().is_none_or(|error| error.0.contains(name)));
        }
    }
}
