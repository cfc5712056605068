//! Whether a reader finds the culprit: among many ranks, by keyboard, on a phone and on paper.

use std::fs;

use serde_json::{Value, json};

use super::browser::Browser;
use super::pages::show;
use super::{FAR_RANK, holding};
use crate::native::scheduler::pinned_ring;
use crate::support::needs::allowed_cpus;
use crate::support::whole_job::Traced;
use crate::support::{Background, Scratch, pin, succeeded};
use crate::workloads;

trials! {
    a_thousand_ranks_show_who_was_late_and_any_can_be_looked_up [chromium],
    the_real_jobs_merged_page_shows_its_late_rank [chromium, workloads, two_cpus],
    a_merged_page_opens_each_cited_step [chromium],
    a_stall_of_hundreds_of_switches_leaves_no_lane_blank [chromium, ebpf, two_cpus],
    a_page_explains_itself_and_keeps_its_place [chromium],
    a_diff_gives_the_figure_of_each_bar [chromium],
}

const OPTION: &str =
    "echarts.getInstanceByDom(document.querySelector('#SECTION .plot')).getOption()";

fn option(browser: &mut Browser, section: &str, path: &str) -> Value {
    browser.value(&(OPTION.replace("SECTION", section) + path))
}

fn look_up(browser: &mut Browser, words: &str) -> String {
    browser.value("document.querySelector('#rank').select()");
    browser.call("Input.insertText", json!({ "text": words }));
    browser.settle();
    browser.texts("#ranks .card").concat()
}

fn a_thousand_ranks_show_who_was_late_and_any_can_be_looked_up() {
    let (mut browser, scratch) = (Browser::start(), Scratch::new());
    scratch
        .simulate("run", "--hosts 64 --rails 16 --late 777 --plugin --steps 126 --collectives 20");
    let report = show(&mut browser, &scratch, "report run", "page.html");
    let answer = browser.texts(".verdict").concat();
    assert!(answer.starts_with("Rank 777 on node048"), "{answer}");
    let [waited, late] = &browser.tips("ranks", 0)[..] else { panic!() };
    assert!(late[0][0] == "rank 777 on node048" && !waited.is_empty(), "{late:?}");
    assert_eq!(browser.tips("wait", 0)[1][0][0], "rank 777 on node048");
    assert!(browser.texts("#hops > div tbody td")[0].contains("777"));
    let strengths = option(&mut browser, "ranks", ".series[0].data.length");
    assert!(strengths.as_u64() < Some(4000), "{strengths}");

    let card = look_up(&mut browser, "1000");
    assert!(card.contains("rank 1000 on node062") && card.contains("1000 →"), "{card}");
    assert!(
        option(&mut browser, "ranks", ".yAxis[0].data")
            .as_array()
            .unwrap()
            .contains(&json!("rank 1000"))
    );
    assert!(look_up(&mut browser, "node048").contains("rank 768 on node048"));
    assert!(look_up(&mut browser, "2000").contains("No trace has"));
    assert_cited_steps_open(&mut browser, &report);
}

/// The page puts the gravest finding first, so all links are followed.
fn assert_cited_steps_open(browser: &mut Browser, report: &Value) {
    let findings = report["findings"].as_array().unwrap();
    let cited = findings.iter().flat_map(|finding| finding["steps"].as_array().unwrap());
    let mut moments = Vec::from_iter(
        cited.map(|step| format!("at {:.6} s", step["start_ns"].as_f64().unwrap() / 1e9)),
    );
    for at in 0..browser.texts(".links a[href^=\"#step\"]").len() {
        browser.value(&format!(
            "document.querySelectorAll('.links a[href^=\"#step\"]')[{at}].click()"
        ));
        browser.settle();
        let marks = browser.tips("steps", 0).concat().concat().concat();
        let chosen = browser.texts("#steps option:checked").concat();
        moments.retain(|moment| !(chosen.contains(moment) && marks.contains(moment)));
    }
    assert_eq!(moments, [""; 0]);
}

fn the_real_jobs_merged_page_shows_its_late_rank() {
    let scratch = Scratch::new();
    Traced::rank_by_rank(&scratch, "", "--rounds 60 --late 1 --late-by 20ms");
    let mut browser = Browser::start();
    let report = show(&mut browser, &scratch, "report run", "page.html");
    let [waited, late] = &browser.tips("ranks", 0)[..] else { panic!() };
    let mostly = |marks: &[Vec<String>], rank| {
        marks.iter().filter(|it| it[0].starts_with(rank)).count() > marks.len() / 2
    };
    assert!(mostly(late, "rank 1") && mostly(waited, "rank 0"), "{late:?}");
    assert_eq!(browser.tips("wait", 0).concat().len(), 2);
    assert!(look_up(&mut browser, "rank 0").contains("0 → 1"));
    assert_cited_steps_open(&mut browser, &report);
}

fn a_merged_page_opens_each_cited_step() {
    let (mut browser, scratch) = (Browser::start(), holding(FAR_RANK));
    let report = show(&mut browser, &scratch, "report .", "page.html");
    assert!(report["cluster"].is_object() && !browser.texts("#steps option").is_empty());
    assert_cited_steps_open(&mut browser, &report);
}

/// Two tasks that yield to each other take a proxy's CPU whenever they like.
fn a_stall_of_hundreds_of_switches_leaves_no_lane_blank() {
    let scratch = Scratch::new();
    let ring = pinned_ring(&scratch).0;
    let mut tracer = scratch.attach(&format!("-p {} -d 0.6", ring.pid()));
    let yielder = |name| Background::start(workloads::command(&scratch, "yield").arg(name));
    let crowd = [yielder("ping"), yielder("pong")];
    for (task, name) in crowd.iter().zip(["ping", "pong"]) {
        pin(task.descendant(name), allowed_cpus()[1]);
    }
    let script = format!(
        "chrt -f -p 1 {}; chrt -f -p 1 {}; sleep 0.02; kill -9 {0} {1}",
        crowd[0].pid(),
        crowd[1].pid()
    );
    succeeded(
        scratch
            .program("taskset", &format!("-c {} sh -c", allowed_cpus()[0]))
            .arg(script)
            .output()
            .unwrap(),
    );
    assert!(tracer.0.wait().unwrap().success());
    let mut browser = Browser::start();
    show(&mut browser, &scratch, "report job.trace", "page.html");
    let covered = format!(
        "(({{ series, xAxis: [{{ min, max }}], yAxis: [{{ data }}] }}) => data.flatMap((name, lane) => name.startsWith('CPU') ? \
         [series.filter(it => it.name != 'interrupts').flatMap(it => it.data).filter(it => it.value[2] == lane) \
         .reduce((sum, {{ value }}) => sum + Math.min(value[1], max) - Math.max(value[0], min), 0) / (max - min)] : []))({})",
        OPTION.replace("SECTION", "steps")
    );
    let shares: Vec<f64> = serde_json::from_value(browser.value(&covered)).unwrap();
    assert!(
        !shares.is_empty() && shares.iter().all(|share| (share - 1.0).abs() < 0.001),
        "{shares:?}"
    );
    let names = option(&mut browser, "steps", ".series.map(it => it.name)").to_string();
    assert!(names.contains("not recorded"), "{names}");
}

fn a_page_explains_itself_and_keeps_its_place() {
    let (mut browser, scratch) = (Browser::start(), holding(FAR_RANK));
    let report = show(&mut browser, &scratch, "report job.trace", "page.html");
    assert!(
        ["α", "proxy"]
            .iter()
            .all(|term| browser.texts("#findings dfn").contains(&term.to_string()))
    );
    assert_eq!(browser.texts("#hops dfn")[0], "hop");
    let marks =
        option(&mut browser, "spread", ".series[0].markLine.data.map(it => it.name.slice(0, 3))");
    assert_eq!(marks, json!(["p50", "p99"]));

    // No two cited steps lie in one stall.
    let steps = report["findings"][0]["steps"].as_array().unwrap();
    let mut spans = Vec::from_iter(
        steps.iter().map(|it| ["start_ns", "alpha_ns"].map(|key| it[key].as_u64().unwrap())),
    );
    spans.sort_unstable();
    assert!(spans.windows(2).all(|pair| pair[0][0] + pair[0][1] <= pair[1][0]), "{spans:?}");

    browser.press(".finding:nth-of-type(2) a:nth-child(2)", "Enter");
    let chosen = browser.texts("#steps option:checked");
    browser.press("#steps .plot", "ArrowRight");
    assert!(browser.texts("#steps .spoken")[0].starts_with("kworker/u18:3"));
    let chart = "echarts.getInstanceByDom(document.querySelector('#steps .plot'))";
    browser.value(&format!("{chart}.dispatchAction({{ type: 'dataZoom', start: 40, end: 60 }})"));
    browser.press("#steps .plot", "+");
    assert_eq!(
        option(&mut browser, "steps", ".dataZoom.map(it => Math.round(it.end - it.start))[0]"),
        10
    );
    assert!(browser.texts("#steps .note").concat().contains("zoom"));
    browser.reload();
    assert_eq!(browser.texts("#steps option:checked"), chosen);

    let ink = |browser: &mut Browser| {
        [
            option(browser, "steps", ".yAxis[0].axisLabel.color"),
            browser.value("getComputedStyle(document.body).color"),
        ]
    };
    let light = ink(&mut browser);
    browser.press("#theme", "Enter");
    assert!(ink(&mut browser).iter().zip(&light).all(|(dark, light)| dark != light));
    browser.call("Emulation.setEmulatedMedia", json!({ "media": "print" }));
    browser.value("dispatchEvent(new Event('beforeprint'))");
    assert_eq!(ink(&mut browser), light);
    browser.call("Emulation.setEmulatedMedia", json!({ "media": "" }));

    let phone = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    browser.call("Emulation.setDeviceMetricsOverride", phone);
    for selector in ["#theme", "#hops > div th:last-child", "#threads th:last-child"] {
        let right = browser
            .value(&format!("document.querySelector('{selector}').getBoundingClientRect().right"));
        assert!(right.as_f64() <= Some(360.0), "{selector} ends at {right}");
    }
}

fn a_diff_gives_the_figure_of_each_bar() {
    let (mut browser, scratch) = (Browser::start(), holding(FAR_RANK));
    fs::write(scratch.path("after.trace"), FAR_RANK).unwrap();
    show(&mut browser, &scratch, "diff job.trace after.trace", "page.html");
    let figures = option(&mut browser, "hops", ".series.at(-1).data.map(it => it.name)");
    assert!(figures.as_array().unwrap().len() == 4 && figures[0] == figures[1], "{figures}");
    let table = browser.texts("#figures td, #figures .note").join("|");
    assert!(
        ["× 1.00", "on CPUs", "far from NIC", "beyond 20 %"].iter().all(|it| table.contains(it)),
        "{table}"
    );
    assert!(browser.texts("#findings p").concat().contains("Still: Rank 1"));
}
