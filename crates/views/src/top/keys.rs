//! What each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::screen::{Page, Screen};
use super::snapshot::key;

/// What a screen cannot do itself.
pub enum Request {
    Quit,
    Save,
}

impl Screen {
    pub fn press(&mut self, pressed: KeyEvent) -> Option<Request> {
        self.message = None;
        if pressed.modifiers.contains(KeyModifiers::CONTROL) {
            return (pressed.code == KeyCode::Char('c')).then_some(Request::Quit);
        }
        let page = self.page_length.max(1) as isize;
        match pressed.code {
            KeyCode::Char('q') => return Some(Request::Quit),
            KeyCode::Char('w') => return Some(Request::Save),
            KeyCode::Char('p' | ' ') => self.is_paused ^= true,
            KeyCode::Char('s') if self.page == Page::Overview => {
                (self.order, self.chosen) = (self.order.next(), None);
            }
            KeyCode::Char('f') => self.toggle(Page::Findings),
            KeyCode::Char('t') => self.toggle(Page::Threads),
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.toggle(Page::Help),
            KeyCode::Enter if self.page == Page::Overview => {
                self.move_cursor(0)?;
                self.toggle(Page::Hop);
            }
            KeyCode::Enter | KeyCode::Esc | KeyCode::Backspace => self.page = Page::Overview,
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::PageUp => self.move_by(-page),
            KeyCode::PageDown => self.move_by(page),
            KeyCode::Home => self.move_by(isize::MIN),
            KeyCode::End => self.move_by(isize::MAX),
            _ => {}
        }
        None
    }

    fn toggle(&mut self, page: Page) {
        (self.page, self.scroll) = (if self.page == page { Page::Overview } else { page }, 0);
    }

    fn move_by(&mut self, rows: isize) {
        match self.page {
            Page::Overview => _ = self.move_cursor(rows),
            _ => self.scroll = self.scroll.saturating_add_signed(rows),
        }
    }

    /// Absent if there is no hop.
    fn move_cursor(&mut self, rows: isize) -> Option<()> {
        let hops = self.snapshot.as_ref()?.hops(self.order);
        let place = self.cursor().unwrap_or(0).saturating_add_signed(rows);
        self.chosen = Some(key(hops.get(place).or(hops.last())?.1));
        Some(())
    }
}
