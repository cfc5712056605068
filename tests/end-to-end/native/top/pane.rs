//! A real terminal, in a tmux server of the test's own.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Scratch, commprobe, succeeded, wait_for};

/// Runs commprobe, and notes its pid, its exit code and the terminal's modes around it.
const SCRIPT: &str = r#"stty -g > before
sh -c 'echo $$ > pid; exec "$@"' sh "$@"
echo $? > code; stty -g > after; echo shell again; exec sleep 600"#;

pub struct Pane<'a>(&'a Scratch);

impl<'a> Pane<'a> {
    /// Opens an 80×24 terminal on commprobe with these arguments.
    pub fn open(scratch: &'a Scratch, variables: &str, words: &str) -> Self {
        fs::write(scratch.path("script"), SCRIPT).unwrap();
        let pane = Self(scratch);
        let program = format!("env -u NO_COLOR {variables} {}", commprobe());
        pane.tmux(&format!("new-session -d -x 80 -y 24 sh script {program} {words}"));
        pane
    }

    pub fn tmux(&self, words: &str) -> String {
        let mut tmux = self.0.program("tmux", &format!("-u -f /dev/null -S ./tmux.socket {words}"));
        succeeded(tmux.env("LC_ALL", "C.UTF-8").env_remove("TMUX").output().unwrap())
    }

    pub fn press(&self, keys: &str) -> &Self {
        self.tmux(&format!("send-keys {keys}"));
        self
    }

    pub fn text(&self) -> String {
        self.tmux("capture-pane -p")
    }

    /// The screen, once it has all these texts.
    #[track_caller]
    pub fn shows(&self, texts: &[&str]) -> String {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let screen = self.text();
            if texts.iter().all(|text| screen.contains(text)) {
                return screen;
            }
            assert!(Instant::now() < deadline, "no {texts:?} in\n{screen}");
            std::thread::sleep(Duration::from_millis(40));
        }
    }

    fn noted(&self, name: &str) -> String {
        let read = || fs::read_to_string(self.0.path(name)).ok();
        wait_for(name, || read().filter(|text| text.ends_with('\n'))).trim().to_owned()
    }

    pub fn pid(&self) -> i32 {
        self.noted("pid").parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    /// Waits for commprobe to leave the terminal as it found it, and gives its exit code.
    #[track_caller]
    pub fn given_back(&self) -> u8 {
        self.shows(&["shell again"]);
        assert_eq!(self.noted("before"), self.noted("after"));
        assert_eq!(self.tmux("display-message -p #{alternate_on}#{cursor_flag}"), "01\n");
        self.noted("code").parse().unwrap()
    }
}

impl Drop for Pane<'_> {
    fn drop(&mut self) {
        let _ = self.0.program("tmux", "-S ./tmux.socket kill-server").output();
    }
}
