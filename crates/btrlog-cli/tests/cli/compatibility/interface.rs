//! The commands, flags, JSON fields and metrics that scripts rely on, against the lists in `compatibility/api`.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::gateway::Gateway;
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::postgres::Site;
use crate::harness::process::{Process, btrlog, eventually, scratch};
use crate::harness::scrape::Page;
use crate::nodes::dashboards::live_page;
use crate::tools::inspect_journal::stopped_node;

type Lines = BTreeSet<String>;

/// With `BTRLOG_BLESS`, it adds what is new. Nothing removes a line.
#[track_caller]
fn assert_listed(name: &str, found: &Lines) {
    let path = super::folder().join("api").join(name);
    let mut listed: Lines = fs::read_to_string(&path).unwrap().lines().map(Into::into).collect();
    let lost: Vec<_> = listed.difference(found).collect();
    assert!(lost.is_empty(), "users may rely on these lines of {name}: {lost:#?}");
    if std::env::var_os("BTRLOG_BLESS").is_some() {
        listed.clone_from(found);
        fs::write(path, found.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }
    let new: Vec<_> = found.difference(&listed).collect();
    assert!(new.is_empty(), "if these are to be kept for ever, add them to {name} with BTRLOG_BLESS=1: {new:#?}");
}

/// Each argument's spellings and value, and the variable and choices that it has.
fn add_arguments(command: &str, lines: &mut Lines) {
    let help = Process::spawn(btrlog(scratch().path()).arg("help").args(command.split(' ').skip(1))).wait().quiet();
    let (mut section, mut argument) = ("", String::new());
    lines.insert(command.into());
    for line in help.lines().filter(|line| !line.is_empty()) {
        let (text, indent) = (line.trim_start(), line.len() - line.trim_start().len());
        let head = text.split_once("  ").map_or(text, |(head, _)| head);
        if indent == 0 {
            section = line;
        } else if section == "Commands:" && indent == 2 && head != "help" {
            add_arguments(&format!("{command} {head}"), lines);
        } else if section == "Arguments:" || section.ends_with("ptions:") {
            if (section == "Global options:" && command != "btrlog") || head == "-h, --help" {
                continue;
            }
            if indent <= 6 {
                argument = format!("{command} {head}");
                lines.insert(argument.clone());
            } else if let Some((choice, _)) = text.strip_prefix("- ").and_then(|it| it.split_once(':')) {
                lines.insert(format!("{argument} = {choice}"));
            }
            for (label, sign) in [("[env: ", "from"), ("[possible values: ", "="), ("[alias: ", "or")] {
                let values = text.split_once(label).and_then(|(_, rest)| rest.split_once(']'));
                lines.extend(values.iter().flat_map(|it| it.0.split(", ")).map(|it| format!("{argument} {sign} {it}")));
            }
        }
    }
}

#[test]
fn commands_and_flags() {
    let mut lines = Lines::new();
    add_arguments("btrlog", &mut lines);
    assert_listed("commands.txt", &lines);
}

fn metrics(page: &Page) -> Lines {
    let mut lines: Lines = page.0.lines().filter_map(|line| Some(line.strip_prefix("# TYPE ")?.into())).collect();
    for (name, labels) in page.samples().filter_map(|(series, _)| series.split_once('{')) {
        let names = labels.split(',').filter_map(|label| Some(label.split_once("=\"")?.0));
        lines.extend(names.map(|label| format!("{name}{{{label}}}")));
    }
    lines
}

pub fn assert_metrics_listed(name: &str, page: &Page) {
    assert_listed(name, &metrics(page));
}

#[test]
fn metrics_and_their_labels() {
    assert_metrics_listed("metrics.txt", &live_page());
}

/// The keys of these are users' names or a format's fields, or the value is null on some machines.
const OPAQUE: [&str; 4] = ["holds", "document", "identity", "io_trial"];

fn add_fields(path: &str, value: &Value, lines: &mut Lines) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_fields(&format!("{path}[]"), item, lines)),
        Value::Object(fields) => {
            for (name, field) in fields {
                let path = format!("{path}.{name}");
                if !OPAQUE.contains(&name.as_str()) {
                    add_fields(&path, field, lines);
                }
                lines.insert(path);
            }
        }
        _ => {}
    }
}

fn add_output(command: &str, output: &str, lines: &mut Lines) {
    assert!(!output.is_empty(), "{command} prints nothing");
    output.lines().for_each(|line| add_fields(&format!("{command}: "), &serde_json::from_str(line).unwrap(), lines));
}

/// Each is a command, then a bar and its arguments.
fn add_commands(cluster: &Cluster, commands: &[&str], lines: &mut Lines) {
    for line in commands {
        let (command, arguments) = line.split_once('|').unwrap_or((line, ""));
        add_output(command, &cluster.pipe(&format!("--json {command} {arguments}"), "k\tv\n").ok(), lines);
    }
}

#[test]
fn json_of_logs_and_nodes() {
    let (cluster, mut lines) = (Cluster::start_with(Setup::AUTO.secure(), 3, "--metrics 127.0.0.1:0"), Lines::new());
    add_fields("node: ", &cluster.nodes[0].ready, &mut lines);
    add_commands(&cluster, &["list", "limit list", "create|a", "create|b --shards 2", "append|a"], &mut lines);
    let mut writer = cluster.spawn("append a --acks --lease 1m");
    writer.commit("open");
    let watch = cluster.spawn("--json status --watch");
    add_output("status --watch", &watch.line(), &mut lines);
    add_commands(&cluster, &["info|a", "info|b", "status", "list", "read|a"], &mut lines);
    add_commands(&cluster, &["inspect|store/registry"], &mut lines);
    add_commands(&stopped_node(Setup::AUTO).0, &["inspect|node-0"], &mut lines);
    writer.finish("").ok();
    let segment = files::find(&cluster.store, "/seg/").into_iter().chain(files::find(&cluster.store, "/tail/"));
    add_commands(&cluster, &[&format!("inspect|{}", segment.min().unwrap().display())], &mut lines);

    let record = r#"{"data":"","headers":[{"name":"","value":""},{"name_base64":"/w==","value_base64":"/w=="}]}"#;
    cluster.pipe("append a --atomic --format jsonl", format!("{record}\n{record}")).ok();
    add_commands(&cluster, &["read|a"], &mut lines);

    let node = cluster.nodes[0].id();
    let commands = [
        "set|a --replicas 3",
        "hold set|a h --at 1",
        "hold list|a",
        "consumer save|a c --at 1",
        "consumer show|a c",
        "consumer list|a",
        "consumer remove|a c",
        "trim|a --before 2",
        "hold release|a h",
        "verify|a",
        "tidy|a",
        "fence|a",
        "force-close|a --yes",
        "delete|a --yes",
        "key init|--out other",
        "key rotate|--secret other",
        "key issue|--secret secret --prefix a --rights read --out key",
        "key issue|--secret secret --prefix a --rights read --out key --replace",
        "key show|key",
        "key show|other",
        "key revoke|key",
        "limit set|a --logs 1",
        "limit list",
        "limit remove|a",
        "kv put|--db d --log c a b",
        "kv get|--db d --log c a",
        "kv import|--db d --log c",
        "kv scan|--db d --log c",
        "kv delete|--db d --log c a",
        "kv put|--db d --log c --table t a b",
        "kv scan|--db d --log c --all-tables",
        "kv tables|--db d --log c",
        "kv delete-range|--db d --log c --prefix a",
        "kv drop-table|--db d --log c t",
        "kv changes|--log c",
        "kv check|--db d --log c",
        "kv shrink|--db d --log c",
        "kv convert|--db d",
        "kv snapshot|--db d --log c",
        "kv info|--log c",
        "kv copy|--db copy --log c",
        "kv backup|--db copy backup",
        "verify|c",
        "kv restore|--db e --log c",
        &format!("drain|{node}"),
        &format!("forget|{node}"),
    ];
    add_commands(&cluster, &commands, &mut lines);
    let follower = cluster.spawn("--json kv follow --db replica --log c");
    add_output("kv follow", &follower.line(), &mut lines);
    follower.stop(Signal::TERM).ok();
    add_commands(&cluster, &["repair", "repair|--registry node-1/policy"], &mut lines);
    add_commands(&cluster, &["create|gap --mode bucket", "append|gap"], &mut lines);
    std::fs::remove_file(&files::find(format!("{}/logs/gap@log", cluster.store), "/seg/")[0]).unwrap();
    add_output("repair", &cluster.run("--json repair gap").exits(8, "missing"), &mut lines);
    add_commands(&Cluster::start_with(Setup::AUTO, 0, ""), &["create|a", "detach|--yes"], &mut lines);
    assert_listed("json.txt", &lines);
}

#[test]
fn json_of_tools() {
    let (cluster, mut lines) = (Cluster::in_memory(Setup::AUTO), Lines::new());
    let commands = [
        "demo",
        "cost",
        "store check|--rounds 1",
        "store bench|--phases cas,bucket,follow --warm-up 0 --duration 50ms",
        "store bench|--dry-run",
        "bench append|--duration 10ms",
        "bench append|--duration 10ms --threads 4 --logs 2",
        "bench append|--duration 10ms --tasks 4 --logs 2",
        "bench append|--duration 100ms --interval 10ms --rate 1000 --zone a",
        "bench sweep|--duration 10ms --rates 1000",
        "bench scan|--total 1M --segment-size 256K",
        "bench takeover|--segment-size 256K",
        "bench idle|--logs 1 --duration 1ms --lease 1s",
        "bench write-amp|--records 2000 --cache-pages 24 --writes 100 --buffered",
        "bench lag|--duration 10ms",
        "bench ycsb|--records 100 --duration 10ms",
    ];
    add_commands(&cluster, &commands, &mut lines);
    // Its verdict depends on the machine, and on a loaded one a node may not answer in time.
    eventually("doctor has measured a path", || {
        add_output("doctor", &String::from_utf8(cluster.run("--json doctor").stdout).unwrap(), &mut lines);
        ["round_trip_us", "datagram_bytes"].iter().all(|field| lines.contains(&format!("doctor: .{field}")))
    });
    let dev = cluster.spawn("--json dev --store dev --nodes 1 --memory-only --serve 127.0.0.1:0");
    add_output("dev", &dev.line(), &mut lines);
    dev.stop(Signal::TERM).ok();
    assert_listed("json-tools.txt", &lines);
}

#[test]
fn json_and_metrics_of_the_gateway() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let gateway = Gateway::with_stream(&cluster, "");
    let page = gateway.raw("GET /metrics HTTP/1.1\nHost: localhost", b"");
    let mut lines = metrics(&Page(page.split_once("\r\n\r\n").unwrap().1.into()));
    add_fields("serve: ", &gateway.ready, &mut lines);
    assert!(gateway.raw("GET /health HTTP/1.1\nHost: localhost", b"").starts_with("HTTP/1.1 200"));
    assert_listed("gateway.txt", &lines);
}

#[test]
fn json_and_exit_codes_of_sqlite() {
    let (cluster, mut lines) = (Cluster::start_with(Setup::AUTO, 0, ""), Lines::new());
    let home = cluster.directory.path();
    btrlog_sqlite::register().unwrap();
    let uri = format!(
        "file:{}?vfs=btrlog&log=app&lease=100ms&store={}",
        home.join("app.db").display(),
        home.join(&cluster.store).display()
    );
    let db = rusqlite::Connection::open(uri).unwrap();
    db.execute_batch("CREATE TABLE t (v); INSERT INTO t VALUES ('tea')").unwrap();
    cluster.run("create other").ok();
    for (arguments, code, message) in [
        ("app --db app.db", 4, "move it away"),
        ("app --db new.db --at 1s", 2, "add --copy"),
        ("app --db new.db --copy --at 10m", 7, "reaches back only to position 0"),
        ("app --db absent/new.db", 1, "cannot create"),
        ("other --db new.db", 3, "holds no SQLite database"),
    ] {
        cluster.run(&format!("sqlite restore {arguments}")).exits(code, message);
    }
    let commands = [
        "sqlite restore|app --db old.db --copy --position 1",
        "sqlite info|app",
        "verify|app",
        "sqlite restore|app --db new.db",
    ];
    add_commands(&cluster, &commands, &mut lines);
    let count = |name| {
        rusqlite::Connection::open(home.join(name))?.query_row("SELECT count(*) FROM t", [], |row| row.get::<_, u32>(0))
    };
    assert_eq!((count("old.db"), count("new.db")), (Ok(0), Ok(1)));
    assert_listed("json-sqlite.txt", &lines);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn json_of_postgresql() {
    let (site, mut lines) = (Site::new(), Lines::new());
    let server = site.create("primary");
    let bridge = site.spawn("pg stream db --json --metrics 127.0.0.1:0", &server);
    add_output("pg stream", &bridge.line(), &mut lines);
    add_output("pg stream", &bridge.line(), &mut lines);
    add_fields("pg backup: ", &site.back_up(&server, ""), &mut lines);
    let sender = site.sender("");
    let standby = site.standby("standby", &sender);
    add_output("pg send", &sender.process.line(), &mut lines);
    add_output("pg send", &site.cluster.run("pg send db --json --print-conninfo").ok(), &mut lines);
    add_output("pg check", &site.spawn("pg check db --json", &server).wait().ok(), &mut lines);
    site.restore("copy", &["--copy"]).ok();
    add_commands(&site.cluster, &["pg info|db", "pg prune|db --keep 1", "verify|db"], &mut lines);
    add_output("pg restore", &site.restore("new", &["--take-over"]).ok(), &mut lines);
    add_output("pg promote", &site.promote(&standby, "").wait().ok(), &mut lines);
    assert_listed("json-postgresql.txt", &lines);
}
