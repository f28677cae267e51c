//! The whole terminal, for as long as `top` runs.

use std::io::{self, Write};

use console::truncate_str;
use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{Event, EventStream, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{execute, queue};
use futures::StreamExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

// These are the size of a terminal that does not tell its own.
const DEFAULT_LINES: usize = 24;
const DEFAULT_COLUMNS: usize = 80;

pub struct Screen {
    events: EventStream,
    /// The terminal must be restored even if the process is told to end.
    terminate: Signal,
}

pub struct Page<'a> {
    pub text: &'a str,
    /// So many lines of the text stay at the top. The other fields count from the line after them.
    pub fixed_lines: usize,
    pub first: usize,
    pub cursor: Option<usize>,
    pub help: &'a str,
}

pub enum Key {
    /// Down by so many lines, or up if the number is negative.
    Move(isize),
    Open,
    Back,
    Redraw,
    Quit,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen =
            Self { events: EventStream::new(), terminate: signal(SignalKind::terminate())? };
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, DisableLineWrap, Hide)?;
        Ok(screen)
    }

    /// The lines above the help.
    pub fn body_lines(&self) -> usize {
        match terminal::size() {
            Ok((_, lines @ 1..)) => usize::from(lines) - 1,
            _ => DEFAULT_LINES - 1,
        }
    }

    pub fn draw(&mut self, page: Page) -> io::Result<()> {
        let Page { text, fixed_lines, first, cursor, help } = page;
        let has_colour =
            anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
        let height = self.body_lines();
        let width = terminal::size().map_or(0, |(columns, _)| usize::from(columns));
        let width = if width == 0 { DEFAULT_COLUMNS } else { width };
        let cursor = cursor.map(|cursor| fixed_lines + cursor);
        let lines = text
            .lines()
            .enumerate()
            .filter(|&(number, _)| number < fixed_lines || number >= fixed_lines + first);
        let mut frame = Vec::new();
        queue!(frame, MoveTo(0, 0))?;
        for (number, line) in lines.take(height) {
            let marker = if Some(number) == cursor { "> " } else { "  " };
            let line = if has_colour {
                line.to_owned()
            } else {
                anstream::adapter::strip_str(line).to_string()
            };
            // A terminal would show a long line's last character in its last column, and so forge an address.
            let line = format!("{marker}{line}");
            queue!(
                frame,
                Clear(ClearType::CurrentLine),
                Print(truncate_str(&line, width, "…")),
                Print("\r\n")
            )?;
        }
        queue!(frame, Clear(ClearType::FromCursorDown), MoveTo(0, height as u16), Print(help))?;
        let mut out = io::stdout().lock();
        out.write_all(&frame)?;
        out.flush()
    }

    /// Safe to cancel.
    pub async fn key(&mut self) -> io::Result<Key> {
        let event = tokio::select! {
            event = self.events.next() => event.transpose()?,
            _ = self.terminate.recv() => None,
        };
        let Some(event) = event else { return Ok(Key::Quit) };
        let Event::Key(KeyEvent { code, modifiers, .. }) = event else { return Ok(Key::Redraw) };
        let page = self.body_lines() as isize;
        Ok(match code {
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => Key::Quit,
            KeyCode::Char('q') => Key::Quit,
            KeyCode::Up | KeyCode::Char('k') => Key::Move(-1),
            KeyCode::Down | KeyCode::Char('j') => Key::Move(1),
            KeyCode::PageUp => Key::Move(-page),
            KeyCode::PageDown => Key::Move(page),
            KeyCode::Enter | KeyCode::Right => Key::Open,
            KeyCode::Esc | KeyCode::Left => Key::Back,
            _ => Key::Redraw,
        })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        execute!(io::stdout(), Show, EnableLineWrap, LeaveAlternateScreen).ok();
        terminal::disable_raw_mode().ok();
    }
}
