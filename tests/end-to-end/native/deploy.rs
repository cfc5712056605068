//! What `deploy/` ships, before other people's checkers and a real Prometheus.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::command_line::outcome;
use crate::support::driver::{self, Endless};
use crate::support::needs::{allowed_cpus, built};
use crate::support::{Background, NOBODY, Scratch, commprobe, pin, succeeded, wait_for};
use crate::workloads;

trials! {
    promtool_accepts_the_configuration_and_tests_every_rule [prometheus],
    the_manifests_match_kubernetes_schemas [kubernetes_schemas],
    systemd_accepts_the_unit [systemd],
    the_daemonsets_capabilities_suffice_and_each_is_needed [workloads, ebpf],
    prometheus_scrapes_the_units_agent_and_answers_the_dashboard [prometheus, workloads, ebpf],
}

const UNIT: &str = "systemd/commprobe-agent.service";
const DAEMONSET: &str = "kubernetes/daemonset.yaml";
/// Among those that systemd gives to a `DynamicUser`.
const DYNAMIC_USER: u32 = 61_234;

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(shipped(name)).unwrap()
}

/// The words after `key`, in a unit's line or in a YAML list of one line.
fn setting(name: &str, key: &str) -> Vec<String> {
    let text = read(name);
    let value = text.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    let words = value.split([' ', ',', '[', ']', '"']).filter(|word| !word.is_empty());
    words.map(str::to_owned).collect()
}

fn checker(scratch: &Scratch, name: &str, words: &str) -> Command {
    scratch.program(built("deploy-checkers").join(name), words)
}

fn promtool_accepts_the_configuration_and_tests_every_rule() {
    for (words, name) in [("check config", "prometheus.yml"), ("test rules", "alerts-test.yml")] {
        let file = shipped("prometheus").join(name);
        succeeded(checker(&Scratch::new(), "promtool", words).arg(file).output().unwrap());
    }
    let (rules, tests) = (read("prometheus/alerts.yml"), read("prometheus/alerts-test.yml"));
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {alert}\n")), "{alert} has no test");
    }
}

fn the_manifests_match_kubernetes_schemas() {
    let scratch = Scratch::new();
    let mut validate = checker(&scratch, "python", "-m kubernetes_validate --strict -k1.30 -k1.37");
    validate.env("PYTHONPATH", built("deploy-checkers/packages")).arg(shipped(DAEMONSET));
    let (code, printed, said) = outcome(&mut validate);
    // A kind that has no schema is only a warning.
    assert_eq!((code, printed.matches(" passed ").count()), (0, 4), "{printed}{said}");
}

fn systemd_accepts_the_unit() {
    let scratch = Scratch::new();
    let unit = read(UNIT).replace("/usr/local/bin/commprobe", commprobe());
    fs::write(scratch.path("commprobe-agent.service"), unit).unwrap();
    let (code, _, said) =
        outcome(&mut scratch.program("systemd-analyze", "verify ./commprobe-agent.service"));
    // An unknown key is only a warning.
    assert!(code == 0 && !said.contains("commprobe-agent"), "{said}");
}

/// Gives the body of a successful answer. A form makes it a POST.
fn ask(address: &str, path: &str, form: &str) -> Option<String> {
    let (method, length) = (if form.is_empty() { "GET" } else { "POST" }, form.len());
    let request = format!(
        "{method} {path} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {length}\r\n\
         Content-Type: application/x-www-form-urlencoded\r\n\r\n{form}"
    );
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    (head.split(' ').nth(1) == Some("200")).then(|| body.to_owned())
}

/// Starts a server on port 0, and gives the address that it logs after `marker`.
fn serve(command: &mut Command, log: &Path, marker: &str) -> (Background, String) {
    let file = File::create(log).unwrap();
    command.process_group(0).stdout(file.try_clone().unwrap()).stderr(file);
    let mut server = Background(command.spawn().unwrap());
    let address = wait_for("the server's address", || {
        let said = fs::read_to_string(log).unwrap();
        assert!(server.0.try_wait().unwrap().is_none(), "{said}");
        let rest = said.split_once(marker)?.1;
        Some(rest[..rest.find(['"', ' ', '\n'])?].to_owned())
    });
    (server, address)
}

/// A Slurm job with the dormant tap, whose user is neither root nor the agent's.
fn job_of_another_user(scratch: &Scratch) -> Endless {
    for name in ["nccl-driver", "mock/libibverbs.so.1"] {
        fs::copy(driver::file(name), scratch.path(name.trim_start_matches("mock/"))).unwrap();
    }
    let mut command = scratch.program(scratch.path("nccl-driver"), "calls flood --rate 10000");
    command.envs(scratch.tap_environment()).env("LD_LIBRARY_PATH", scratch.path(""));
    Endless::start(command.env("SLURM_JOB_ID", "812").uid(NOBODY).gid(NOBODY))
}

struct Agent {
    process: Background,
    address: String,
    _folder: Scratch,
}

impl Agent {
    /// Runs a shipped command line on one job, with a port and a folder of its own.
    fn start(words: &[String], user: u32, capabilities: &[String], job: &Endless) -> Self {
        let scratch = Scratch::new();
        let added = capabilities.iter().map(|name| format!(",+{}", name.to_lowercase()));
        let only = format!("-all{}", added.collect::<String>().replace("cap_", ""));
        // Root has its whole bounding set, and other users have their ambient one.
        let ambient = if user == 0 { "-all" } else { &only };
        let mut command = scratch.program(
            "setpriv",
            &format!(
                "--reuid {user} --regid {user} --clear-groups --no-new-privs \
                 --bounding-set {only} --inh-caps {ambient} --ambient-caps {ambient} ./commprobe"
            ),
        );
        let copy = scratch.path("commprobe");
        fs::hard_link(commprobe(), &copy)
            .or_else(|_| fs::copy(commprobe(), copy).map(drop))
            .unwrap();
        command.args(words.iter().filter_map(|word| match word.as_str() {
            "${LISTEN}" | "0.0.0.0:9464" => Some("127.0.0.1:0"),
            "/var/lib/commprobe" => Some("dumps"),
            "$OPTIONS" => None,
            word => Some(word),
        }));
        command.args(["-p", &job.pid().to_string()]);
        let (process, address) = serve(&mut command, &scratch.path("log"), "\"address\":\"");
        let status = procfs::process::Process::new(process.pid() as i32).unwrap().status().unwrap();
        assert_eq!((status.euid, status.capeff.count_ones()), (user, capabilities.len() as u32));
        Self { process, address, _folder: scratch }
    }

    fn metrics(&self) -> String {
        ask(&self.address, "/metrics", "").unwrap()
    }

    /// The value of the first series that has all these parts.
    fn value(&self, parts: &[&str]) -> Option<f64> {
        let metrics = self.metrics();
        let mut series = metrics.lines().filter(|line| !line.starts_with('#'));
        let line = series.find(|line| parts.iter().all(|part| line.contains(part)))?;
        line.rsplit(' ').next()?.parse().ok()
    }

    fn await_some(&self, parts: &[&str]) {
        wait_for(parts[0], || self.value(parts).filter(|value| *value > 0.0));
    }

    fn await_a_dump(&self) {
        self.process.signal(Signal::SIGUSR1);
        self.await_some(&["commprobe_dumps_total"]);
    }
}

const STEPS: [&str; 2] = ["commprobe_steps_total", "slurm_job=\"812\""];
const SCHEDULER: [&str; 2] = ["commprobe_source_up", "\"sched\""];

fn the_daemonsets_capabilities_suffice_and_each_is_needed() {
    let scratch = Scratch::new();
    let (words, all) = (setting(DAEMONSET, "args:"), setting(DAEMONSET, "add:"));
    for key in ["CapabilityBoundingSet=", "AmbientCapabilities="] {
        assert!(setting(UNIT, key).iter().map(|name| &name["CAP_".len()..]).eq(&all));
    }
    assert_eq!(all, ["BPF", "PERFMON", "DAC_READ_SEARCH", "SYS_PTRACE"]);
    let job = job_of_another_user(&scratch);
    let without = |missing: &str| {
        let others: Vec<_> = all.iter().filter(|name| *name != missing).cloned().collect();
        Agent::start(&words, 0, &others, &job)
    };
    // The rings go to the first agent that can open them, so these two have their chance.
    let shut_out = ["DAC_READ_SEARCH", "SYS_PTRACE"].map(without);
    let tap = ["commprobe_source_up", "\"tap\""];
    wait_for("the tap to be called down", || shut_out[0].value(&tap).filter(|up| *up == 0.0));
    let agent = Agent::start(&words, 0, &all, &job);
    for blind in ["BPF", "PERFMON"].map(without) {
        assert_eq!(wait_for("the scheduler's state", || blind.value(&SCHEDULER)), 0.0);
    }
    [STEPS, SCHEDULER].iter().for_each(|series| agent.await_some(series));
    assert!(ask(&agent.address, "/healthz", "").is_some());
    for agent in shut_out {
        agent.await_some(&["commprobe_jobs"]);
        assert_eq!(agent.value(&["commprobe_steps_total"]), None);
    }
    job.finish();
}

fn start_prometheus(scratch: &Scratch, target: &str) -> (Background, String) {
    let configuration = read("prometheus/prometheus.yml").replace("127.0.0.1:9464", target);
    fs::write(scratch.path("prometheus.yml"), configuration.replace("15s", "250ms")).unwrap();
    fs::copy(shipped("prometheus/alerts.yml"), scratch.path("alerts.yml")).unwrap();
    let flags =
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:0";
    let marker = "msg=\"Listening on\" address=";
    serve(&mut checker(scratch, "prometheus", flags), &scratch.path("log"), marker)
}

/// Whether the expression gives a number, with Grafana's variables filled in.
fn has_data(prometheus: &str, expression: &str) -> bool {
    let variables = [
        ("$__rate_interval", "1m"),
        ("$instance", ".*"),
        ("$slurm_job", "812"),
        ("$pod_uid", ".*"),
    ];
    let query = variables.iter().fold(expression.to_owned(), |it, (name, to)| it.replace(name, to));
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    ask(prometheus, "/api/v1/query", &format!("query={encoded}")).is_some_and(|answer| {
        let answer: Value = serde_json::from_str(&answer).unwrap();
        answer["data"]["result"].as_array().unwrap().iter().any(|it| it["value"][1] != "NaN")
    })
}

/// Those of the panels, and the series from which the variables take their values.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("grafana/dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let variables = list(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let inner = variable["query"].as_str()?.strip_prefix("label_values(")?;
        Some(inner.split(',').next()?.to_owned())
    });
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).chain(variables).collect()
}

fn prometheus_scrapes_the_units_agent_and_answers_the_dashboard() {
    let (scratch, cpu) = (Scratch::new(), *allowed_cpus().last().unwrap());
    let job = job_of_another_user(&scratch);
    let (words, capabilities) =
        (setting(UNIT, "ExecStart="), setting(UNIT, "AmbientCapabilities="));
    let agent = Agent::start(&words[1..], DYNAMIC_USER, &capabilities, &job);
    let (_server, prometheus) = start_prometheus(&scratch, &agent.address);

    agent.await_some(&STEPS);
    pin(job.pid(), cpu);
    let _fault = workloads::spinner(&scratch, "busy_loop", cpu);
    agent.await_some(&["commprobe_lost_seconds_total", "cpu-contention"]);
    agent.await_a_dump();
    fs::write(scratch.path("metrics"), agent.metrics()).unwrap();
    let metrics = File::open(scratch.path("metrics")).unwrap();
    succeeded(checker(&scratch, "promtool", "check metrics").stdin(metrics).output().unwrap());

    let (queries, rules) = (dashboard_queries(), read("prometheus/alerts.yml"));
    assert!(queries.len() > 20);
    // The rules' tests make up their series, so these must be shown to exist.
    let words = rules.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let series = words.filter(|word| word.starts_with("commprobe_"));
    // The mock's NIC is on no node, so where there are several, no post is known to be remote.
    let has_one_node = !Path::new("/sys/devices/system/node/node1").exists();
    let is_seen = |query: &&str| has_one_node || !query.contains("remote_posts");
    for query in queries.iter().map(String::as_str).chain(series).filter(is_seen) {
        wait_for(query, || has_data(&prometheus, query).then_some(()));
    }
    drop(agent);
    job.finish();
}
