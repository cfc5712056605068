//! What the pages show. `Browser` fails a test on any console message, exception or request.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};

use super::browser::Browser;
use super::{FAR_RANK, holding, with_notes};
use crate::support::{Scratch, succeeded};

trials! {
    a_report_shows_the_figures_of_the_json_and_a_finding_leads_to_its_steps [chromium],
    hostile_names_stay_text_in_a_report_and_a_diff [chromium],
    a_clusters_page_leads_with_its_finding_and_path [chromium],
    a_late_ranks_page_leads_with_the_calls [chromium],
    a_thousand_hops_of_several_sizes_stay_small [chromium, two_cpus],
}

/// Writes the page, opens it, and gives the JSON of the same run.
#[track_caller]
pub fn show(browser: &mut Browser, scratch: &Scratch, words: &str, page: &str) -> Value {
    let json =
        succeeded(scratch.command(&format!("{words} --json --html {page}")).output().unwrap());
    browser.open(&scratch.path(page));
    serde_json::from_str(&json).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The text ends in a time, which is `ns` to three digits.
#[track_caller]
fn assert_time(text: &str, ns: f64) {
    let mut words = text.rsplit(' ');
    let unit = words.next().unwrap();
    let power = ["ns", "µs", "ms", "s"].iter().position(|it| *it == unit).unwrap();
    let shown = words.next().unwrap().parse::<f64>().unwrap() * 1000f64.powi(power as i32);
    assert!((shown - ns).abs() <= ns * 0.005 + 1.0, "{text} is not {ns} ns");
}

fn a_clusters_page_leads_with_its_finding_and_path() {
    let (mut browser, scratch) = (Browser::start(), Scratch::new());
    scratch.simulate("run", "--starved 5 --plugin");
    let report = show(&mut browser, &scratch, "report run", "page.html");
    assert!(browser.texts(".finding")[0].contains("rank 5's proxy (node002"));
    assert_eq!(browser.texts("nav a")[..3], ["Verdict", "Ranks", "How the wait spread"]);
    let held = report["cluster"]["critical_path"][0]["held_ns"].as_f64().unwrap();
    assert_time(&browser.texts("#path td")[1], held);
}

fn a_late_ranks_page_leads_with_the_calls() {
    let scratch = holding(include_bytes!("../../../fixtures/v4-h100-late-rank.trace"));
    let mut browser = Browser::start();
    let report = show(&mut browser, &scratch, "report job.trace", "page.html");
    assert_eq!(browser.texts("nav a")[..2], ["Verdict", "Calls"]);
    let late_ns = report["ranks"][1]["late_ns"].as_f64().unwrap();
    assert_time(browser.texts("#calls td").last().unwrap(), late_ns);
}

fn steps_in(marks: &[Vec<String>]) -> u64 {
    let count =
        |tip: &Vec<String>| tip[0].split(' ').next().unwrap().replace(',', "").parse::<u64>();
    marks.iter().map(|tip| count(tip).unwrap()).sum()
}

fn a_report_shows_the_figures_of_the_json_and_a_finding_leads_to_its_steps() {
    let (mut browser, scratch) = (Browser::start(), holding(FAR_RANK));
    let report = show(&mut browser, &scratch, "report job.trace", "page.html");
    figures_equal_the_json(&mut browser, &report);
    a_finding_leads_to_its_steps(&mut browser, &report);
    the_keyboard_zooms_a_waterfall(&mut browser);

    let remote = browser.texts(".node:nth-child(2) .remote");
    assert!(remote[0].contains("tid 241") && remote[0].contains("NIC: 100 % of doorbells"));
    assert!(browser.texts(".node:nth-child(1) .remote").is_empty());
    assert_eq!(browser.texts(".topology path").len(), 2, "from the proxy and from its buffer");

    let paper = "getComputedStyle(document.body).backgroundColor";
    let light = browser.value(paper);
    browser.press("#theme", "Enter");
    assert_ne!(browser.value(paper), light);

    // A trace that ends before its first block has nothing to draw, and says so.
    let cut = holding(&FAR_RANK[..20]);
    let report = show(&mut browser, &cut, "report job.trace", "page.html");
    assert_eq!(browser.texts(".verdict.unknown"), [report["verdict"]["text"].as_str().unwrap()]);
}

fn figures_equal_the_json(browser: &mut Browser, report: &Value) {
    let number = |value: &Value| value.as_f64().unwrap();
    // The remote proxy has no price, and still comes before what is only of note.
    let evidence = [2, 0, 1].map(|at| report["findings"][at]["evidence"].as_str().unwrap());
    assert_eq!(browser.texts("main > section:first-of-type .finding > p"), evidence);
    let (phases, curves) = (browser.tips("hops", 0).concat(), browser.tips("spread", 1));
    let matrix = browser.tips("hops", 2).concat();
    for (at, hop) in items(&report["hops"]).iter().enumerate() {
        let row = browser.texts(&format!("#hops > div tbody tr:nth-child({}) td", at + 1));
        let alpha = &hop["alpha_ns"];
        assert_eq!(row[3], hop["steps"].to_string());
        for (cell, key) in row[6..].iter().zip(["p50", "p99", "max"]) {
            assert_time(cell, number(&alpha[key]));
        }
        for tip in [format!("p50: {}", row[6]), format!("p99: {}", row[7])] {
            assert!(curves[at].iter().any(|it| it[1] == tip), "{tip}: {curves:?}");
        }
        assert_eq!(
            matrix[at],
            [row[0].clone(), format!("α p99 {}", row[7]), format!("α max {}", row[8])]
        );
        for (phase, total) in alpha["phases"].as_object().unwrap() {
            let tip = phases.iter().find(|tip| tip[0] == row[0] && tip[1].starts_with(phase));
            assert_time(
                &tip.unwrap()[1],
                number(total) / number(&alpha["phase_spread"][phase]["steps"]),
            );
        }
    }
    let timed = |at: usize| report["hops"][at]["timed_steps"].as_u64().unwrap();
    assert_eq!(steps_in(&browser.tips("time", 0)[0]), timed(0) + timed(1));
    assert_eq!(steps_in(&browser.tips("spread", 0)[0]), timed(1));
}

fn a_finding_leads_to_its_steps(browser: &mut Browser, report: &Value) {
    let finding = &report["findings"][0];
    assert_eq!(finding["cause"], "cpu-contention");
    assert_eq!(browser.texts(".finding:nth-of-type(2) code")[0], "taskset -c 0-1 COMMAND");
    assert_eq!(items(&finding["steps"]).len(), 3);
    for (at, step) in items(&finding["steps"]).iter().enumerate().rev() {
        browser.press(&format!(".finding:nth-of-type(2) a:nth-child({})", at + 1), "Enter");
        assert_eq!(browser.value("document.activeElement.id"), "steps");
        let chosen = browser.texts("#steps option:checked").concat();
        let start = format!("at {:.6} s", step["start_ns"].as_f64().unwrap() / 1e9);
        assert!(chosen.contains(&start), "{chosen}");
        assert_time(&chosen, step["alpha_ns"].as_f64().unwrap());
        let marks = browser.tips("steps", 0);
        let marks: Vec<_> = marks.concat().iter().map(|tip| tip.join(", ")).collect();
        assert!(marks.iter().any(|tip| tip.contains(&start)), "{marks:?}");
        assert!(
            marks.iter().any(|tip| tip.starts_with("kworker/u18:3 (tid 242), seen on CPU 2")),
            "{marks:?}"
        );
    }
}

fn the_keyboard_zooms_a_waterfall(browser: &mut Browser) {
    let shown_percent = "(({ start, end }) => Math.round(end - start))(echarts \
        .getInstanceByDom(document.querySelector('#steps .plot')).getOption().dataZoom[0])";
    for (key, percent) in [("+", 50), ("+", 25), ("ArrowRight", 25), ("-", 50)] {
        browser.press("#steps .plot", key);
        assert_eq!(browser.value(shown_percent), percent);
    }
}

fn hostile_names_stay_text_in_a_report_and_a_diff() {
    const NAME: &str = "=</script><img src=x onerror=alert(1)><!--\"'{b}\x1b[2J";
    let shown = NAME.replace('\x1b', "\\u{1b}");
    let trace = with_notes(FAR_RANK, |notes| {
        let names = ["lab", "sh", "ibv_rc_pingpong", "kworker/u18:3", "local_timer", "rxe0"];
        let rename =
            |notes: String, name| notes.replace(&format!("\"{name}\""), &json!(NAME).to_string());
        // Without ranks, the hops are named after their processes.
        names.into_iter().fold(notes.replace("\"rank\":", "\"unread\":"), rename)
    });
    let (mut browser, scratch) = (Browser::start(), holding(&trace));
    for (words, page) in
        [("report job.trace", "one.html"), ("diff job.trace job.trace", "two.html")]
    {
        show(&mut browser, &scratch, words, page);
        for selector in ["h1", "#hops table, #figures table"] {
            assert!(browser.texts(selector).concat().contains(&shown), "{words}: {selector}");
        }
        for section in browser
            .value("[...document.querySelectorAll('section:has(.plot)')].map(it => it.id)")
            .as_array()
            .unwrap()
        {
            browser.press(&format!("#{} .plot", section.as_str().unwrap()), "End");
        }
        browser.press("#hops .plot", "Home");
        for selector in ["#hops .tip", "#hops .spoken"] {
            assert!(browser.texts(selector).concat().contains(&shown), "{words}: {selector}");
        }
        assert_eq!((browser.texts("img").len(), browser.texts("script").len()), (0, 3));
    }
    assert!(browser.texts("#findings .verdict").concat().starts_with("Verdict: too little data."));

    // Were a script ever to try, the page's policy would stop it.
    let attempt = "try { document.body.innerHTML = '<b>'; 'written' } catch { 'refused' }";
    assert_eq!(browser.value(attempt), "refused");
}

fn a_thousand_hops_of_several_sizes_stay_small() {
    let scratch = Scratch::new();
    let bench =
        "bench all-reduce --algo direct --ranks 33 -b 1K -e 16K -f 4 -n 1 -w 0 -o job.trace";
    succeeded(scratch.command(bench).output().unwrap());
    let mut browser = Browser::start();
    let report = show(&mut browser, &scratch, "report job.trace", "page.html");
    assert!(fs::metadata(scratch.path("page.html")).unwrap().len() <= 5_000_000);
    let hops = items(&report["hops"]);
    let tails = hops.iter().filter_map(|hop| Some((hop, hop["alpha_ns"]["p99"].as_u64()?)));
    let pairs = tails.clone().map(|(hop, _)| (hop["from"].as_str(), hop["to"].as_str()));
    let pairs = HashSet::<_>::from_iter(pairs).len();
    assert!(pairs >= 1000 && browser.tips("hops", 2)[0].len() == pairs, "{pairs}");
    let worst = tails.map(|(_, p99)| p99).max().unwrap();
    let tails = browser.texts("#hops > div tbody td:nth-child(8)");
    assert!(tails.contains(&commprobe_text::units::time(worst)), "{worst} ns: {tails:?}");
    let cut = browser.texts("#hops .note").concat().replace(',', "");
    assert!(cut.contains(&format!("32 of {} hops", hops.len())), "{cut}");

    let fit = succeeded(scratch.command("model fit job.trace --json").output().unwrap());
    let fit: Value = serde_json::from_str(&fit).unwrap();
    assert_time(&browser.texts("#sizes dd")[0], fit["alpha_us"].as_f64().unwrap() * 1e3);
}
