//! The live view: cards above, pods below.

use std::{sync::mpsc, thread, time::Duration};

use anyhow::Result;
use gpuyard_client::{
    Target,
    live::{self, Live},
    scope::Scope,
};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Block, Borders, Row, Table},
};

use super::tables::{self, Sort};

const KEYS: &str =
    "q quit   tab cards/pods   ↑↓ scroll   r reverse   sort: n name  b busy  m memory  u unused";

struct Screen {
    live: Live,
    failure: Option<String>,
    sort: Sort,
    is_reversed: bool,
    /// Which table scrolls, and how far each has.
    focus: usize,
    scrolled: [usize; 2],
}

pub(super) fn run(live: Live, sort: Sort, target: Target, scope: Scope) -> Result<()> {
    let (sender, news) = mpsc::channel();
    thread::spawn(move || {
        gpuyard_client::block_on(live::follow(&target, &scope, |live| sender.send(live).is_ok()))
    });
    let screen =
        Screen { live, failure: None, sort, is_reversed: false, focus: 0, scrolled: [0; 2] };
    let outcome = screen.show(&mut ratatui::try_init()?, &news);
    ratatui::restore();
    outcome
}

impl Screen {
    fn show(
        mut self,
        terminal: &mut DefaultTerminal,
        news: &mpsc::Receiver<Result<Live>>,
    ) -> Result<()> {
        loop {
            terminal.draw(|frame| self.draw(frame))?;
            // Draws again only for news, a key or a new size.
            loop {
                if let Ok(news) = news.try_recv() {
                    self.failure = news
                        .map(|live| self.live = live)
                        .err()
                        .map(|error| format!("Out of date: {error:#}"));
                    break;
                }
                if event::poll(Duration::from_millis(100))? {
                    match event::read()?.as_key_press_event() {
                        Some(key) if !self.press(key) => return Ok(()),
                        _ => break,
                    }
                }
            }
        }
    }

    /// Tells whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        let scrolled = &mut self.scrolled[self.focus];
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('n') => self.sort = Sort::Name,
            KeyCode::Char('b') => self.sort = Sort::Busy,
            KeyCode::Char('m') => self.sort = Sort::Memory,
            KeyCode::Char('u') => self.sort = Sort::Unused,
            KeyCode::Char('r') => self.is_reversed ^= true,
            KeyCode::Tab => self.focus ^= 1,
            KeyCode::Up => *scrolled = scrolled.saturating_sub(1),
            KeyCode::Down => *scrolled += 1,
            KeyCode::PageUp => *scrolled = scrolled.saturating_sub(10),
            KeyCode::PageDown => *scrolled += 10,
            KeyCode::Home => *scrolled = 0,
            _ => {}
        }
        true
    }

    fn draw(&mut self, frame: &mut Frame) {
        let cards = Vec::from_iter(tables::cards(&self.live, self.sort));
        let pods = Vec::from_iter(tables::pods(&self.live, self.sort));
        let height = (cards.len() + 3).min(usize::from(frame.area().height / 2)) as u16;
        let parts = [
            Constraint::Length(1),
            Constraint::Length(1),
            Constraint::Length(height),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [head, trouble, above, below, foot] = Layout::vertical(parts).areas(frame.area());
        frame.render_widget(Line::from(tables::summary(&self.live)).bold(), head);
        let gap = self.failure.as_ref().or(self.live.overview.gaps.first());
        frame.render_widget(Line::from(gap.map_or("", String::as_str)).yellow(), trouble);
        frame.render_widget(self.table(0, tables::CARDS, cards, above), above);
        frame.render_widget(self.table(1, tables::PODS, pods, below), below);
        frame.render_widget(Line::from(KEYS).dim(), foot);
    }

    fn table<const N: usize>(
        &mut self,
        which: usize,
        header: [&'static str; N],
        mut rows: Vec<tables::Row<N>>,
        area: Rect,
    ) -> Table<'static> {
        if self.is_reversed {
            rows.reverse();
        }
        let (count, capacity) = (rows.len(), usize::from(area.height.saturating_sub(2)));
        self.scrolled[which] = self.scrolled[which].min(count.saturating_sub(capacity));
        let shown = Vec::from_iter(rows.into_iter().skip(self.scrolled[which]).take(capacity));
        let width = |column: usize| {
            let widest = shown
                .iter()
                .map(|row| row.cells[column].chars().count())
                .fold(header[column].len(), usize::max) as u16;
            // In a narrow terminal, names give way and figures do not.
            if ["NODE", "MODEL", "POD", "WASTE"].contains(&header[column]) {
                Constraint::Max(widest)
            } else {
                Constraint::Length(widest)
            }
        };
        let widths = Vec::from_iter((0..N).map(width));
        let title = format!(
            "{} ({count}), by {} ",
            ["Cards", "Pods"][which],
            format!("{:?}", self.sort).to_lowercase()
        );
        let edge = if self.focus == which { Style::new().cyan() } else { Style::new().dim() };
        let rows = shown.into_iter().map(|row| {
            if row.is_troubled { Row::new(row.cells).red() } else { Row::new(row.cells) }
        });
        let block = Block::new().borders(Borders::TOP).title(title).border_style(edge);
        Table::new(rows, widths).header(Row::new(header).bold()).column_spacing(2).block(block)
    }
}
