//! The live view. Sampling has a thread of its own, so keys and resizing never wait for it.

use super::report::{Observer, Report};
use super::{fabrics, page};
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use nix::sys::signal::{SigSet, Signal};
use ratatui_core::style::Stylize;
use ratatui_core::terminal::{Frame, Terminal};
use ratatui_core::text::Line;
use ratatui_crossterm::CrosstermBackend;
use ratatui_crossterm::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui_crossterm::crossterm::{cursor, execute, terminal};
use std::io::{self, Stdout};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

/// The first report comes this soon.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);
const KEYS: &str = "q quit   ↑ ↓ PgUp PgDn scroll   Tab next fabric";

enum Message {
    Report(Weak<Fabric>, Result<Box<Report>>),
    Input(io::Result<Event>),
    Signal(Signal),
}

/// The terminal, which is put back as it was when this is dropped.
struct Screen(Terminal<CrosstermBackend<Stdout>>);

impl Screen {
    fn enter() -> io::Result<Self> {
        let screen = Self(Terminal::new(CrosstermBackend::new(io::stdout()))?);
        terminal::enable_raw_mode()?;
        let clear = terminal::Clear(terminal::ClearType::All);
        execute!(io::stdout(), terminal::EnterAlternateScreen, clear)?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has hung up needs no repair.
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

/// Sends reports on a fabric until the returned `Arc` is dropped.
fn observe(fabric: Fabric, interval: Duration, messages: Sender<Message>) -> Arc<Fabric> {
    let shown = Arc::new(fabric.clone());
    let wanted = Arc::downgrade(&shown);
    thread::spawn(move || {
        let send = |report| _ = messages.send(Message::Report(wanted.clone(), report));
        let follow = || {
            let (mut observer, mut wait) = (Observer::new(fabric)?, FIRST_INTERVAL.min(interval));
            while wanted.strong_count() != 0 {
                send(Ok(Box::new(observer.report_after(wait)?)));
                wait = interval;
            }
            Ok(())
        };
        follow().unwrap_or_else(|error| send(Err(error)));
    });
    shown
}

fn listen(messages: &Sender<Message>) -> Result<()> {
    let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
    let signals = SigSet::from_iter(signals.into_iter().chain([Signal::SIGTSTP]));
    signals.thread_block()?;
    let (for_signals, for_input) = (messages.clone(), messages.clone());
    thread::spawn(move || {
        while signals.wait().is_ok_and(|signal| for_signals.send(Message::Signal(signal)).is_ok()) {
        }
    });
    thread::spawn(move || while for_input.send(Message::Input(event::read())).is_ok() {});
    Ok(())
}

fn fabric_after(current: &Fabric) -> Option<Fabric> {
    let all = fabrics::in_use();
    let place = all.iter().position(|it| it.fabric.path() == current.path());
    let next = all.get(place.map_or(0, |place| (place + 1) % all.len()))?;
    (next.fabric.path() != current.path()).then(|| next.fabric.clone())
}

fn draw(frame: &mut Frame<'_>, report: Option<&Report>, scroll: &mut usize) {
    let area = frame.area();
    let has_keys = area.height >= 12;
    let (columns, rows) = (area.width.into(), usize::from(area.height) - usize::from(has_keys));
    let mut lines = match report {
        Some(report) => page::screenful(report, scroll, columns, rows),
        None => vec!["Asking the devices…".into()],
    };
    lines.resize(rows, Line::default());
    lines.push(KEYS.dim().into());
    lines.into_iter().zip(area.rows()).for_each(|(line, row)| frame.render_widget(line, row));
}

pub fn show(fabric: Fabric, interval: Duration) -> Result<()> {
    let (sender, messages) = mpsc::channel();
    listen(&sender)?;
    let enter = || Screen::enter().context("cannot use the terminal; try --once");
    let mut screen = enter()?;
    let mut shown = observe(fabric, interval, sender.clone());
    let (mut report, mut scroll) = (None, 0_usize);
    loop {
        let area = screen.0.draw(|frame| draw(frame, report.as_deref(), &mut scroll))?.area;
        let (page, mut signal) = (usize::from(area.height / 3).max(1), None);
        match messages.recv()? {
            Message::Report(of, new) if of.strong_count() != 0 => report = Some(new?),
            Message::Report(..) => {}
            Message::Signal(received) => signal = Some(received),
            Message::Input(event) => {
                let Event::Key(KeyEvent { code, modifiers, .. }) = event? else { continue };
                match (code, modifiers.contains(KeyModifiers::CONTROL)) {
                    (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => {
                        return Ok(());
                    }
                    (KeyCode::Char('z'), true) => signal = Some(Signal::SIGTSTP),
                    (KeyCode::Down | KeyCode::Char('j'), _) => scroll += 1,
                    (KeyCode::Up | KeyCode::Char('k'), _) => scroll = scroll.saturating_sub(1),
                    (KeyCode::PageDown | KeyCode::Char(' '), _) => scroll += page,
                    (KeyCode::PageUp, _) => scroll = scroll.saturating_sub(page),
                    (KeyCode::Home, _) => scroll = 0,
                    (KeyCode::End, _) => scroll = usize::MAX / 2,
                    (KeyCode::Tab, _) => {
                        if let Some(next) = fabric_after(&shown) {
                            shown = observe(next, interval, sender.clone());
                            (report, scroll) = (None, 0);
                        }
                    }
                    _ => {}
                }
            }
        }
        if let Some(signal) = signal {
            drop(screen);
            crate::process::raise_blocked(signal)?;
            screen = enter()?;
        }
    }
}
