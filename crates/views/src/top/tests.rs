use commprobe_abi::verbs::WR_RDMA_WRITE;
use commprobe_analysis::live::Live;
use commprobe_diagnosis::diagnose;
use commprobe_trace::recent::{Limits, Recent};
use commprobe_trace::{
    Block, Completion, Connection, ConnectionId, Event, EventKind, Note, Pid, Post, Process, Start,
    Tid, Timestamp,
};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;

use super::*;

const HOSTILE: &str = "\x1b[2J\n\u{202e}名";

/// A look at a second in which each of `hops` made one step. The last hop's is the slowest.
fn snapshot(hops: u32) -> Snapshot {
    let start = Start { subject: HOSTILE.into(), host: HOSTILE.into(), ..Start::default() };
    let mut block = Block::default();
    block.notes.extend([
        Note::Start(start),
        Note::Process(Process { pid: Pid(1), rank: Some(0), ..Process::default() }),
        Note::Task { tid: Tid(1), pid: Pid(1), name: HOSTILE.into() },
        Note::Caveat { text: HOSTILE.into(), omits: None },
    ]);
    for qp in 0..hops {
        let (device, peer_number) = (Some(HOSTILE.to_owned()), Some(qp + 5000));
        let queue_pair = Connection {
            id: ConnectionId(qp),
            pid: Pid(1),
            number: qp,
            device,
            peer_number,
            ..Connection::default()
        };
        block.notes.push(Note::Connection(queue_pair));
        let since = u64::from(qp + 1) * 1_000_000;
        let drained = since + 1000 + 100 * u64::from(qp) + if qp + 1 == hops { 500_000 } else { 0 };
        let (wr_id, bytes, immediate, opcode) = (1, 8, 0, WR_RDMA_WRITE as u8);
        let qp = ConnectionId(qp);
        let post = Post {
            qp,
            since: Timestamp(since),
            wr_id,
            bytes,
            immediate,
            opcode,
            signalled: true,
            chained: false,
        };
        let done = Completion {
            qp,
            drained: Timestamp(drained),
            wr_id,
            bytes,
            immediate,
            opcode: 1,
            status: 0,
        };
        let calls =
            [(since + 100, EventKind::Post(post)), (drained + 100, EventKind::Completion(done))];
        block.events.extend(calls.map(|(time, kind)| Event {
            time: Timestamp(time),
            tid: Tid(1),
            cpu: 0,
            kind,
        }));
    }
    let mut recent = Recent::new(Limits { span_ns: u64::MAX, silent_span_ns: 0, events: 0 });
    recent.push(&block).unwrap();
    let look = Live::default().look(&recent.excerpt()).unwrap();
    Snapshot::new(diagnose(look.report), look.histories, recent.elapsed_ns(), false)
}

fn screen(hops: u32, has_colour: bool) -> Screen {
    let mut screen = Screen::new(Origin::Live, has_colour);
    screen.show(snapshot(hops));
    screen
}

/// The text, and whether any of it has a colour.
fn drawn(screen: &mut Screen, width: u16, height: u16) -> (String, bool) {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    let cells = terminal.backend().buffer().content();
    let has_colour = cells.iter().any(|cell| (cell.fg, cell.bg) != (Color::Reset, Color::Reset));
    (cells.iter().map(|cell| cell.symbol()).collect(), has_colour)
}

#[test]
fn of_a_thousand_hops_the_worst_come_first_and_all_can_be_reached() {
    let mut screen = screen(1000, true);
    let (text, _) = drawn(&mut screen, 80, 24);
    assert!(text.contains("›0 → ? qp 999 ") && text.contains(" of 1,000 "), "{text}");
    screen.press(KeyCode::End.into());
    let (text, _) = drawn(&mut screen, 80, 24);
    assert!(text.contains("›0 → ? qp 0 ") && text.contains("–1000 of 1,000"), "{text}");
    let mut lines = Vec::new();
    plain::write(&mut lines, &snapshot(1000)).unwrap();
    let lines = String::from_utf8(lines).unwrap();
    assert!(lines.lines().count() < 24 && lines.contains("1–8 of 1,000"), "{lines}");
    assert!(lines.contains("\\u{1b}[2J\\n") && !lines.contains(['\x1b', '\u{202e}']), "{lines}");
}

#[test]
fn every_page_fits_any_size_and_stays_inert() {
    let keys =
        [KeyCode::Esc, KeyCode::Enter, KeyCode::Char('f'), KeyCode::Char('t'), KeyCode::Char('?')];
    for mut screen in [screen(0, true), screen(30, true), Screen::new(Origin::Replay, true)] {
        for key in keys.into_iter().flat_map(|key| [key, KeyCode::End]) {
            screen.press(key.into());
            for (width, height) in [(0, 0), (1, 1), (3, 40), (200, 2), (20, 7), (80, 24), (250, 70)]
            {
                let (text, _) = drawn(&mut screen, width, height);
                assert!(!text.contains(['\x1b', '\n', '\u{202e}']), "{text}");
                assert!(width < 20 || text.contains("q quit"), "{text}");
            }
        }
    }
}

#[test]
fn without_colour_the_text_is_the_same() {
    let [coloured, plain] = [true, false].map(|it| drawn(&mut screen(3, it), 80, 24));
    assert!(coloured.1 && !plain.1);
    assert_eq!(coloured.0, plain.0);
}
