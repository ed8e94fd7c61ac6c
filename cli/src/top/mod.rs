//! The terminal view of `tallow top`.

mod board;
mod rows;
mod view;

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::interrupt::Interrupt;
use crate::process::Sample;
use board::Board;
pub use rows::as_text;

/// How soon a new sample is drawn.
const TICK: Duration = Duration::from_millis(50);

/// Runs until the user leaves.
pub fn show(pids: Vec<u32>, interval: Duration) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    // On a thread of its own, so that a process which does not answer holds up no key.
    let (sender, samples) = mpsc::sync_channel(0);
    thread::spawn(move || {
        while sender.send(Sample::take(&pids)).is_ok() {
            thread::sleep(interval);
        }
    });
    let terminal = ratatui::try_init().context("cannot take over the terminal");
    let outcome = terminal.and_then(|mut terminal| run(&mut terminal, &samples, &interrupt));
    ratatui::restore();
    outcome
}

fn run(
    terminal: &mut DefaultTerminal,
    samples: &Receiver<Result<Sample>>,
    interrupt: &Interrupt,
) -> Result<()> {
    let (mut board, mut has_changed) = (Board::default(), true);
    while !interrupt.has_come() {
        if let Ok(sample) = samples.try_recv() {
            board.add(sample?);
            has_changed = true;
        }
        if has_changed {
            terminal.draw(|frame| view::draw(frame, &board))?;
        }
        has_changed = event::poll(TICK)?;
        if let Some(Event::Key(key)) = has_changed.then(event::read).transpose()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                KeyCode::Down | KeyCode::Char('j') => board.move_choice(1),
                KeyCode::Up | KeyCode::Char('k') => board.move_choice(-1),
                _ => {}
            }
        }
    }
    Ok(())
}
