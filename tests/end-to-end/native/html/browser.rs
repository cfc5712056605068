//! Headless Chromium, driven through its DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdout, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Background, Scratch, wait_for};

const FLAGS: &str = "--headless --remote-debugging-pipe --user-data-dir=profile --disable-gpu \
    --disable-quic --no-first-run --disable-background-networking --disable-component-update \
    --disable-sync --window-size=1240,900";

pub struct Browser {
    process: Background,
    messages: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    /// Console messages, exceptions, breaches of the page's policy, and requests.
    complaints: Vec<Value>,
    address: String,
    _profile: Scratch,
}

fn listen(output: ChildStdout) -> Receiver<Value> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        let texts = BufReader::new(output).split(0).map_while(Result::ok);
        let mut messages = texts.map_while(|text| serde_json::from_slice(&text).ok());
        messages.try_for_each(|message| sender.send(message))
    });
    receiver
}

impl Browser {
    pub fn start() -> Self {
        let profile = Scratch::new();
        let sandbox = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
        let mut shell = profile.program("sh", "-c");
        shell.arg(format!("exec chromium {FLAGS} {sandbox} 3<&0 4>&1 </dev/null >/dev/null 2>&1"));
        shell.env("XDG_CONFIG_HOME", profile.path("config"));
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = Background(shell.spawn().unwrap());
        let messages = listen(process.0.stdout.take().unwrap());
        let (complaints, address) = Default::default();
        let mut browser = Self {
            process,
            messages,
            session: None,
            calls: 0,
            complaints,
            address,
            _profile: profile,
        };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": parameters });
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        self.process.0.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.messages.recv_timeout(Duration::from_secs(60)).unwrap();
            match message["method"].as_str() {
                None => {
                    assert!(message["error"].is_null(), "{method}: {message}");
                    return message["result"].take();
                }
                Some("Network.requestWillBeSent")
                    if message["params"]["request"]["url"] == self.address => {}
                Some(
                    "Network.requestWillBeSent"
                    | "Runtime.consoleAPICalled"
                    | "Runtime.exceptionThrown"
                    | "Log.entryAdded",
                ) => self.complaints.push(message),
                Some(_) => {}
            }
        }
    }

    #[track_caller]
    pub fn value(&mut self, expression: &str) -> Value {
        let asked =
            json!({ "expression": expression, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", asked);
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        answer["result"]["value"].take()
    }

    /// The text of each element that the selector finds.
    #[track_caller]
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll('{selector}')].map(it => it.textContent)");
        serde_json::from_value(self.value(&all)).unwrap()
    }

    /// Waits until every chart is drawn, and fails if the page has complained or made a request.
    #[track_caller]
    pub fn settle(&mut self) {
        let is_drawn = format!(
            "location.href.startsWith('{}') && !!document.querySelector('main') \
             && !document.querySelector('[aria-busy=true]')",
            self.address
        );
        wait_for("the page", || {
            (self.value(&is_drawn) == true || !self.complaints.is_empty()).then_some(())
        });
        assert!(self.complaints.is_empty(), "{:#?}", self.complaints);
    }

    #[track_caller]
    pub fn open(&mut self, page: &Path) {
        self.address = format!("file://{}", page.display());
        self.call("Page.navigate", json!({ "url": self.address }));
        self.settle();
    }

    #[track_caller]
    pub fn reload(&mut self) {
        self.value("document.querySelector('main').remove()");
        self.call("Page.reload", json!({}));
        self.settle();
    }

    /// Gives an element the focus, and presses a key.
    #[track_caller]
    pub fn press(&mut self, selector: &str, key: &str) {
        self.value(&format!("document.querySelector('{selector}').focus()"));
        let text = if key == "Enter" { "\r" } else { "" };
        for kind in ["keyDown", "keyUp"] {
            self.call("Input.dispatchKeyEvent", json!({ "type": kind, "key": key, "text": text }));
        }
        self.settle();
    }

    /// The tooltips of a section's chart: for each series, the lines of each of its marks.
    #[track_caller]
    pub fn tips(&mut self, section: &str, chart: usize) -> Vec<Vec<Vec<String>>> {
        serde_json::from_value(self.value(&format!(
            "echarts.getInstanceByDom(document.querySelectorAll('#{section} .plot')[{chart}]) \
             .getOption().series.map(series => series.data.map(mark => mark.tip))"
        )))
        .unwrap()
    }
}
