//! Each of MinIO's trace types, triggered for real in both releases. Where MinIO's own trace has
//! the type, it is the witness. S3, Object, Storage and OS are scored in `traces` as well.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use borehole_tests::{
    agent::{Agent, capture},
    backends::collector::Collector,
    hosts::pid_namespace::PidNamespace,
    process::{Running, free_port, isolate_network, output, wait_for},
    servers::minio::{Minio, Options, PASSWORD, USER},
    spans::{Span, Spans},
    tools,
};
use serde_json::Value;

fn in_both_releases(test: impl Fn(&dyn Fn() -> Options) -> Result<()>) -> Result<()> {
    tools::both_minio_releases()?.into_iter().try_for_each(|program: PathBuf| {
        let environment = vec![
            ("MINIO_SCANNER_SPEED", "fastest".into()),
            ("MINIO_KMS_SECRET_KEY", format!("key:{}=", "A".repeat(43))),
        ];
        let options = || Options {
            program: Some(program.clone()),
            environment: environment.clone(),
            ..Options::default()
        };
        test(&options).with_context(|| format!("with {program:?}"))
    })
}

/// A server under both tracers.
struct Scene {
    minio: Minio,
    agent: Agent,
    collector: Collector,
    own_trace: Running,
}

impl Scene {
    fn new(minio: Minio) -> Result<Self> {
        let (agent, collector) = Agent::proxy(minio.pid(), "")?;
        Self::with(minio, agent, collector)
    }

    fn with(minio: Minio, agent: Agent, collector: Collector) -> Result<Self> {
        let mut own_trace =
            Running::start(&mut minio.mc_command("admin trace --json --verbose --all local")?)?;
        own_trace.wait_until("MinIO traced its scanner", |trace| {
            trace.stdout().contains("\"Scanner\"")
        })?;
        Ok(Self { minio, agent, collector, own_trace })
    }

    /// With three objects, `key-0` to `key-2`, that were stored after `preparation`.
    fn start(options: &Options, preparation: &[&str]) -> Result<Self> {
        let minio = Minio::start_with(options)?;
        preparation.iter().try_for_each(|command| minio.mc(command).map(drop))?;
        (0..3).try_for_each(|index| minio.put(&format!("key-{index}"), 500_000))?;
        Self::new(minio)
    }

    /// Waits for a span of this name and key, with spans of each of these names below it.
    fn finds(&self, name: &str, key: &str, below: &[&str]) -> Result<Span> {
        let found = wait_for(&format!("{name} of {key:?} over {below:?}"), || {
            let spans = self.collector.spans();
            let is_whole = |span: &&Span| {
                below.iter().all(|name| spans.below(span).any(|it| it.name.starts_with(name)))
            };
            Ok(spans
                .all
                .iter()
                .filter(|span| span.name == name && span.get("aws.s3.key") == key)
                .find(is_whole)
                .cloned())
        });
        let spans = self.collector.spans();
        let seen =
            spans.all.iter().filter(|span| !["OS", "Disk", "Storage"].iter().any(|it| span.is(it)));
        let seen: BTreeSet<_> = seen
            .map(|span| format!("{} {}", spans.lineage(span), span.get("aws.s3.key")))
            .collect();
        let span = found.with_context(|| format!("among {seen:#?}"))?;
        assert!(name.starts_with(&span.get("borehole.type").to_lowercase()), "{span:?}");
        // Work on one object has nothing of another's.
        let paths = spans.below(&span).map(|call| call.get("file.path"));
        assert_eq!(
            paths
                .filter(|path| key.starts_with("key-") && path.contains("/key-"))
                .find(|path| !path.contains(key)),
            None
        );
        Ok(span)
    }

    /// Waits for a record of MinIO's own that has this type and holds these words.
    fn witnessed(&self, trace_type: &str, words: &[&str]) -> Result<Value> {
        wait_for(&format!("MinIO's own {trace_type} record with {words:?}"), || {
            let text = self.own_trace.stdout();
            let lines = text.lines().filter(|line| words.iter().all(|word| line.contains(word)));
            Ok(lines
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|record| record["type"] == trace_type))
        })
    }

    /// Both tracers have a piece of this work for each of the three objects.
    fn agrees_on_each(&self, name: &str, below: &[&str], own_type: &str) -> Result<()> {
        ["key-0", "key-1", "key-2"].into_iter().try_for_each(|key| {
            assert_eq!(self.finds(name, key, below)?.get("aws.s3.bucket"), "photos");
            self.witnessed(own_type, &[key]).map(drop)
        })
    }

    fn start_job(&self, yaml: &str) -> Result<()> {
        fs::write(self.minio.dir.path().join("job.yaml"), yaml)?;
        self.minio.mc("batch start local job.yaml").map(drop)
    }
}

const WRITES: [&str; 3] = ["storage.RenameData", "os.fdatasync", "disk."];

fn replicate_to(minio: &Minio, target: &Minio) -> Result<()> {
    [minio, target]
        .iter()
        .try_for_each(|server| server.mc("version enable local/photos").map(drop))?;
    let bucket = format!("http://{USER}:{PASSWORD}@{}/photos", target.address);
    minio.mc(&format!("replicate add local/photos --remote-bucket {bucket}")).map(drop)
}

/// Two pools, each on a file system of its own, of which only the first has objects.
fn with_a_new_pool(options: Options, test: impl Fn(&Scene) -> Result<()>) -> Result<()> {
    let (namespace, dir) = (PidNamespace::new()?, tempfile::tempdir()?);
    let script =
        "for pool in old new; do mkdir $0/$pool; mount -t tmpfs -o size=300M none $0/$pool; done";
    output(
        borehole_tests::process::wrapped(&namespace.enter, "sh")
            .args(["-ec", script])
            .arg(dir.path()),
    )?;
    let mut options = Options {
        wrapper: namespace.enter.clone(),
        drives: Some(dir.path().join("old")),
        ..options
    };
    let first = Minio::start_with(&options)?;
    (0..3).try_for_each(|index| first.put(&format!("key-{index}"), 20 << 20))?;
    drop(first);
    options.arguments.push(format!("{}/new/d{{1...4}}", dir.path().display()));
    test(&Scene::new(Minio::start_with(&options)?)?)
}

#[test]
fn an_idle_server_gives_only_its_scanners_work() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        let spans = capture(scene.minio.pid(), "", || {
            std::thread::sleep(std::time::Duration::from_secs(12));
            Ok(())
        })?;
        // On a busy machine, a collection or a file call of an idle server can take long.
        let work =
            spans.all.iter().filter(|it| !["wait.Pause", "wait.Kernel"].contains(&&*it.name));
        let types: BTreeSet<_> = work.map(|span| span.get("borehole.type")).collect();
        let routine = BTreeSet::from(["Disk", "Internal", "OS", "Object", "Scanner", "Storage"]);
        assert!(types.is_subset(&routine) && types.contains("Scanner"), "{types:?}");
        Ok(())
    })
}

#[test]
fn s3_object_storage_and_os() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.minio.put("new", 500_000)?;
        let span = scene.finds(
            "s3.PutObject",
            "new",
            &["object.PutObject", "storage.CreateFile", "os.fdatasync", "disk."],
        )?;
        scene.witnessed("S3", &["s3.PutObject", span.get("aws.request_id")])?;
        scene.witnessed("Storage", &["storage.RenameData", " new"])?;
        scene.witnessed("OS", &["os.Rename", "/new/"]).map(drop)
    })
}

#[test]
fn admin() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.minio.mc("admin info local")?;
        scene.minio.mc("quota set local/photos --size 1GiB")?;
        assert_eq!(scene.finds("admin.ServerInfo", "", &["storage."])?.get("user.id"), USER);
        assert_eq!(
            scene.finds("admin.PutBucketQuotaConfig", "", &WRITES[..1])?.get("aws.s3.bucket"),
            "photos"
        );
        ["admin.ServerInfo", "admin.PutBucketQuotaConfig"]
            .iter()
            .try_for_each(|name| scene.witnessed("Internal", &[name]).map(drop))
    })
}

#[test]
fn internal() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.minio.mc("version enable local/photos")?;
        let span = scene.finds(
            "internal.SaveConfig",
            "buckets/photos/.metadata.bin",
            &["object.PutObject", "storage.RenameData", "disk."],
        )?;
        assert_eq!(scene.collector.spans().root(&span).name, "s3.PutBucketVersioning");
        scene.witnessed("Storage", &["RenameData", ".minio.sys buckets/photos/.metadata.bin"])?;
        ureq::get(format!("{}/minio/health/live", scene.minio.url())).call()?;
        wait_for("the health check", || {
            Ok(scene.collector.has_seen("health.LivenessCheck").then_some(()))
        })?;
        scene.witnessed("Internal", &["/minio/health/live"]).map(drop)
    })
}

#[test]
fn scanner() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.finds("scanner.ScanCycle", "", &["os.getdents64", "storage.", "disk."])?;
        scene.witnessed("Scanner", &["scanner.ScanCycle"]).map(drop)
    })
}

#[test]
fn healing() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        (0..3).try_for_each(|index| {
            fs::remove_dir_all(scene.minio.drives.join(format!("d2/photos/key-{index}")))
        })?;
        scene.minio.mc("admin heal --recursive local/photos")?;
        scene.agrees_on_each("healing.Object", &WRITES, "Healing")
    })
}

#[test]
fn ilm() -> Result<()> {
    in_both_releases(|options| {
        let (scene, tier) = (Scene::start(&options(), &[])?, Minio::start()?);
        let login =
            format!("--endpoint {} --access-key {USER} --secret-key {PASSWORD}", tier.url());
        scene.minio.mc(&format!("ilm tier add minio local COLD {login} --bucket photos"))?;
        scene.minio.mc(
            "ilm rule add local/photos --prefix key-0 --transition-days 0 --transition-tier COLD",
        )?;
        let today = &humantime::format_rfc3339(std::time::SystemTime::now()).to_string()[..10];
        output(
            scene
                .minio
                .mc_command(&format!(
                    "ilm rule add local/photos --prefix key-1 --expiry-date {today}"
                ))?
                .env("TZ", "UTC"),
        )?;
        scene.finds(
            "ilm.Transition",
            "key-0",
            &["s3.PutObject", "storage.ReadFileStream", "disk."],
        )?;
        scene.finds("ilm.Expiry", "key-1", &["object.DeleteObject", "storage.Delete"])?;
        scene.witnessed("ILM", &["transition", "key-0"])?;
        scene.witnessed("ILM", &["expiry", "key-1"]).map(drop)
    })
}

#[test]
fn replication() -> Result<()> {
    in_both_releases(|options| {
        let (scene, target) = (Scene::new(Minio::start_with(&options())?)?, Minio::start()?);
        replicate_to(&scene.minio, &target)?;
        (0..3).try_for_each(|index| scene.minio.put(&format!("key-{index}"), 500_000))?;
        for key in ["key-0", "key-1", "key-2"] {
            let span = scene.finds(
                "replication.Object",
                key,
                &["s3.PutObject", "storage.ReadFileStream", "disk."],
            )?;
            let spans = scene.collector.spans();
            let call = spans.below(&span).find(|call| call.name == "s3.PutObject").unwrap();
            assert!(span.parent.is_empty() && call.outgoing && call.is("Replication"), "{call:?}");
            assert_eq!(
                format!("{}:{}", call.get("server.address"), call.get("server.port")),
                target.address
            );
            assert_eq!(
                [call.get("http.request.method"), call.get("http.response.status_code")],
                ["PUT", "200"]
            );
            assert!(target.mc(&format!("stat local/photos/{key}"))?.contains("REPLICA"));
        }
        Ok(())
    })
}

#[test]
fn replication_resync() -> Result<()> {
    in_both_releases(|options| {
        let (scene, target) =
            (Scene::start(&options(), &["version enable local/photos"])?, Minio::start()?);
        replicate_to(&scene.minio, &target)?;
        let rule: Value =
            serde_json::from_str(&scene.minio.mc("replicate ls local/photos --json")?)?;
        let arn = rule["rule"]["Destination"]["Bucket"].as_str().unwrap();
        scene.minio.mc(&format!("replicate resync start local/photos --remote-bucket {arn}"))?;
        scene.agrees_on_each("replicationresync.Object", &["storage.", "s3."], "ReplicationResync")
    })
}

#[test]
fn batch_replication() -> Result<()> {
    in_both_releases(|options| {
        let (scene, target) = (Scene::start(&options(), &[])?, Minio::start()?);
        scene.start_job(&format!(
            "replicate: {{apiVersion: v1, source: {{type: minio, bucket: photos, snowball: {{disable: true}}}}, target: {{type: minio, bucket: photos, endpoint: '{}', credentials: {{accessKey: {USER}, secretKey: {PASSWORD}}}}}}}",
            target.url()
        ))?;
        scene.agrees_on_each(
            "batchreplication.Object",
            &["s3.PutObject", "storage.ReadFileStream"],
            "BatchReplication",
        )
    })
}

#[test]
fn batch_key_rotation() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &["encrypt set sse-s3 local/photos"])?;
        scene
            .start_job("keyrotate: {apiVersion: v1, bucket: photos, encryption: {type: sse-s3}}")?;
        scene.agrees_on_each(
            "batchkeyrotation.Object",
            &["kms.Decrypt", "storage.", "disk."],
            "BatchKeyRotation",
        )
    })
}

#[test]
fn batch_expire() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.start_job(
            "expire: {apiVersion: v1, bucket: photos, rules: [{type: object, name: '*'}]}",
        )?;
        scene.finds("batchexpire.Job", "", &["storage.WalkDir"])?;
        scene.witnessed("BatchExpire", &["key-1"])?;
        let is_delete = |spans: &Spans, span: &Span| {
            span.name.starts_with("os.re")
                && span.get("file.path").contains("key-1")
                && spans.root(span).is("BatchExpire")
        };
        wait_for("the delete", || {
            let spans = scene.collector.spans();
            Ok(spans.all.iter().any(|span| is_delete(&spans, span)).then_some(()))
        })
    })
}

#[test]
fn decommission() -> Result<()> {
    in_both_releases(|options| {
        with_a_new_pool(options(), |scene| {
            scene.minio.mc(&format!(
                "admin decommission start local {}/d{{1...4}}",
                scene.minio.drives.display()
            ))?;
            scene.finds("decommission.Bucket", "", &["storage.WalkDir"])?;
            scene.agrees_on_each("decommission.Object", &WRITES[..2], "Decommission")
        })
    })
}

#[test]
fn rebalance() -> Result<()> {
    in_both_releases(|options| {
        with_a_new_pool(options(), |scene| {
            scene.minio.mc("admin rebalance start local")?;
            scene.finds("rebalance.Object", "key-0", &WRITES[..2])?;
            scene.witnessed("Rebalance", &["RebalanceObject", "key-0"]).map(drop)
        })
    })
}

/// The agent runs first, and searches a PID namespace in which the server then starts.
fn from_its_exec(options: Options, test: impl Fn(&Scene) -> Result<()>) -> Result<()> {
    let (namespace, collector) = (PidNamespace::new()?, Collector::start()?);
    let mut agent = namespace.run("", &collector)?;
    agent.0.wait_until("it was searching", |agent| agent.stderr().contains("no server found"))?;
    // The server does not wait for its program to be read, and other tests compete for the CPU.
    let wrapper = [namespace.enter.clone(), vec!["nice".into(), "-n5".into()]].concat();
    let minio = Minio::start_with(&Options { wrapper, ..options })?;
    test(&Scene::with(minio, agent, collector)?)
}

#[test]
fn bootstrap() -> Result<()> {
    in_both_releases(|options| {
        from_its_exec(options(), |scene| {
            scene.finds("bootstrap.newObjectLayer", "", &["formatting.", "storage.", "disk."])?;
            scene.finds("bootstrap.globalIAMSys.Init", "", &["iam.Load"])?;
            let own = Running::start(
                &mut scene
                    .minio
                    .mc_command("admin trace --json --verbose --call bootstrap local")?,
            )?;
            // The scanner was started by one of the steps, and is not part of it.
            assert!(scene.finds("scanner.ScanCycle", "", &["disk."])?.parent.is_empty());
            for span in scene
                .collector
                .spans()
                .of_type("Bootstrap")
                .filter(|span| span.name != "bootstrap.Step")
            {
                assert_eq!(span.get("borehole.timing"), "", "{span:?}");
                let step = span.name["bootstrap.".len()..].replace('_', " ");
                wait_for(&format!("MinIO's own record of {step}"), || {
                    Ok(own.stdout().contains(&step).then_some(()))
                })?;
            }
            Ok(())
        })
    })
}

#[test]
fn formatting() -> Result<()> {
    in_both_releases(|options| {
        from_its_exec(options(), |scene| {
            let (span, spans) =
                (scene.finds("formatting.WaitForFormat", "", &["disk."])?, scene.collector.spans());
            let written = spans
                .below(&span)
                .map(|call| call.get("borehole.destination_path"))
                .filter(|path| path.ends_with("format.json"));
            let on_disk = ["d1", "d2", "d3", "d4"]
                .map(|drive| scene.minio.drives.join(drive).join(".minio.sys/format.json"));
            assert!(on_disk.iter().all(|path| path.exists()));
            assert_eq!(written.map(PathBuf::from).collect::<BTreeSet<_>>(), on_disk.into());
            Ok(())
        })
    })
}

#[test]
fn iam() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &[])?;
        scene.minio.mc("admin user add local someone a-long-password")?;
        scene.minio.mc("stat local/photos/key-0")?;
        let (created, spans) = (
            scene.finds("iam.CreateUser", "", &["storage.RenameData", "disk."])?,
            scene.collector.spans(),
        );
        assert_eq!(spans.root(&created).name, "admin.AddUser");
        scene.witnessed("Storage", &["RenameData", "iam/users/someone"])?;
        scene.finds("s3.HeadObject", "key-0", &["iam.IsAllowed"])?;
        let check = scene.finds("iam.IsAllowed", "", &[])?;
        assert!(check.end > check.start && check.get("borehole.timing").is_empty(), "{check:?}");
        Ok(())
    })
}

#[test]
fn kms() -> Result<()> {
    in_both_releases(|options| {
        let scene = Scene::start(&options(), &["encrypt set sse-s3 local/photos"])?;
        scene.minio.put("secret", 10)?;
        scene.minio.mc("cat local/photos/secret")?;
        scene.minio.mc("admin kms key status local")?;
        scene.finds("s3.PutObject", "secret", &["kms.GenerateKey"])?;
        scene.finds("s3.GetObject", "secret", &["kms.Decrypt"])?;
        scene.finds("kms.KeyStatus", "", &[])?;
        scene.witnessed("Internal", &["KeyStatus"]).map(drop)
    })
}

#[test]
fn ftp_and_sftp() -> Result<()> {
    // MinIO's FTP listens on every interface.
    isolate_network()?;
    in_both_releases(|options| {
        let dir = tempfile::tempdir()?;
        output(Command::new("openssl").args(["genrsa", "-out", "host.key"]).current_dir(&dir))?;
        let (ftp, sftp) =
            (format!("127.0.0.1:{}", free_port()?), format!("127.0.0.1:{}", free_port()?));
        let arguments = vec![
            format!("--ftp=address={ftp}"),
            format!("--sftp=address={sftp}"),
            format!("--sftp=ssh-private-key={}/host.key", dir.path().display()),
        ];
        let scene = Scene::start(&Options { arguments, ..options() }, &[])?;
        scene.minio.local_file("file", 500_000)?;
        for (url, [put, get]) in [
            (format!("ftp://{ftp}"), ["ftp.Put", "ftp.Get"]),
            (format!("sftp://{sftp}"), ["ftp.SftpPut", "ftp.SftpGet"]),
        ] {
            let curl = |flags: &[&str], key: &str| {
                let mut curl = Command::new("curl");
                curl.args([
                    "--silent",
                    "--show-error",
                    "--insecure",
                    "--user",
                    &format!("{USER}:{PASSWORD}"),
                ]);
                output(
                    curl.args(flags)
                        .arg(format!("{url}/photos/{key}"))
                        .current_dir(&scene.minio.dir),
                )
            };
            curl(&["--upload-file", "file"], put)?;
            assert_eq!(curl(&[], "key-0")?.len(), 500_000);
            assert_eq!(scene.finds(put, put, &WRITES)?.get("aws.s3.bucket"), "photos");
            scene.finds(get, "key-0", &["s3.GetObject", "storage.ReadFileStream", "os.read"])?;
            scene.witnessed("FTP", &[put])?;
        }
        let mut scene = scene;
        assert!(!scene.agent.stop()?.contains(PASSWORD) && !scene.collector.has_seen(PASSWORD));
        Ok(())
    })
}

#[test]
fn a_webhook_is_a_client_span_and_one_that_is_down_has_failed() -> Result<()> {
    in_both_releases(|options| {
        let hook =
            tiny_http::Server::http("127.0.0.1:0").map_err(|error| anyhow::anyhow!(error))?;
        let (mut options, port) =
            (options(), hook.server_addr().to_ip().unwrap().port().to_string());
        options.environment.extend([
            ("MINIO_AUDIT_WEBHOOK_ENABLE_down", "on".into()),
            ("MINIO_AUDIT_WEBHOOK_ENDPOINT_down", format!("http://127.0.0.1:{}", free_port()?)),
            ("MINIO_NOTIFY_WEBHOOK_ENABLE_hook", "on".into()),
            (
                "MINIO_NOTIFY_WEBHOOK_ENDPOINT_hook",
                format!("http://127.0.0.1:{port}/SECRET?token=SECRET"),
            ),
        ]);
        let scene = Scene::start(&options, &[])?;
        scene.minio.mc("event add local/photos arn:minio:sqs::hook:webhook --event put")?;
        scene.minio.put("announced", 1)?;
        hook.recv()?.respond(tiny_http::Response::empty(202))?;
        let call_of = |work| {
            let (span, spans) = (scene.finds(work, "", &["http.POST"])?, scene.collector.spans());
            anyhow::Ok(spans.below(&span).next().unwrap().clone())
        };
        let (sent, refused) = (call_of("network.NotifyWebhook")?, call_of("network.LogWebhook")?);
        assert_eq!(
            [sent.get("server.port"), sent.get("http.response.status_code")],
            [&port, "202"]
        );
        assert!(
            sent.outgoing && !sent.failed && refused.failed && !scene.collector.has_seen("SECRET")
        );
        Ok(())
    })
}
