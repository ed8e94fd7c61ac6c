//! Draws the board: all processes above, and below the chosen one's history, pools and owners.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Block, Chart, Dataset, GraphType, List, ListState, Paragraph};
use tallow::Bytes;

use super::board::{Board, Point};
use super::rows::{self, HEADER, NOBODY, Row};
use crate::process::{Sample, stacks_text};

const LIVE: Color = Color::Green;
const RESERVED: Color = Color::Blue;
/// Of each column in [`HEADER`].
const WIDTHS: [usize; HEADER.len()] = [7, 14, 3, 11, 11, 11, 11, 11, 6, 6];
const PROGRAM: usize = 1;
/// What a narrow terminal goes without, in turn. The pane below has the peaks too.
const DISPENSABLE: [usize; 3] = [7, 6, 2];
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const TREND: &str = "Trend";
const MIN_TREND_WIDTH: usize = 12;
const MAX_TREND_WIDTH: usize = 30;

pub fn draw(frame: &mut Frame<'_>, board: &Board) {
    let Some(sample) = board.sample() else {
        return frame.render_widget("Asking...", frame.area());
    };
    let columns = Columns::within(frame.area().width.into());
    let (lines, chosen) = process_lines(sample, board, &columns);
    let height = lines.len().min(usize::from(frame.area().height / 2)) as u16;
    let parts = [Length(1), Length(height), Fill(1), Length(1)];
    let [header, list, details, help] = frame.area().layout(&Layout::vertical(parts));

    let titles = columns.join(HEADER.map(String::from)) + TREND;
    frame.render_widget(Line::from(titles).bold(), header);
    let mut state = ListState::default().with_selected(chosen);
    frame.render_stateful_widget(List::new(lines).scroll_padding(1), list, &mut state);
    let mut hint = "q quit   ↑↓ choose".to_owned();
    if let Some(row) = board.chosen() {
        draw_details(frame, details, board, &row);
        hint += &format!("   To see what grows: tallow growth {}", row.process.pid);
    }
    frame.render_widget(hint.dim(), help);
}

/// Those that fit the terminal.
struct Columns {
    shown: Vec<usize>,
    trend_width: usize,
}

impl Columns {
    fn within(width: usize) -> Self {
        let taken = |shown: &[usize]| {
            shown
                .iter()
                .map(|&column| WIDTHS[column] + 1)
                .sum::<usize>()
        };
        let mut shown = Vec::from_iter(0..HEADER.len());
        for column in DISPENSABLE {
            if taken(&shown) + MIN_TREND_WIDTH > width {
                shown.retain(|&other| other != column);
            }
        }
        let trend_width = width.saturating_sub(taken(&shown)).min(MAX_TREND_WIDTH);
        Self { shown, trend_width }
    }

    fn join(&self, cells: [String; HEADER.len()]) -> String {
        let cell = |&column: &usize| match (&cells[column], WIDTHS[column]) {
            (text, width) if column == PROGRAM => fit(text, width) + " ",
            (text, width) => format!("{text:>width$} "),
        };
        self.shown.iter().map(cell).collect()
    }
}

/// Cuts or pads `text` to so many cells of the terminal, of which a character may take two.
fn fit(text: &str, width: usize) -> String {
    let mut text = Span::from(text.to_owned());
    while text.width() > width {
        text.content.to_mut().pop();
    }
    format!("{text}{}", " ".repeat(width - text.width()))
}

/// With the index of the chosen one.
fn process_lines(
    sample: &Sample,
    board: &Board,
    columns: &Columns,
) -> (Vec<Line<'static>>, Option<usize>) {
    let (mut lines, mut chosen) = (Vec::new(), None);
    let chosen_key = board.chosen().map(|row| row.key());
    for (heading, rows) in rows::by_card(sample) {
        lines.push(Line::from(heading).cyan());
        for row in rows {
            let mut cells = Span::from(columns.join(row.cells()));
            if Some(row.key()) == chosen_key {
                chosen = Some(lines.len());
                // Not the bars, which would then show a rise as a fall.
                cells = cells.reversed();
            }
            let latest = board.history(&row).rev().take(columns.trend_width);
            let trend = bars(&Vec::from_iter(latest.map(|point| point.live)));
            lines.push(Line::from_iter([cells, trend.fg(LIVE)]));
        }
    }
    lines.extend(rows::absences(sample).map(|line| Line::from(line).yellow()));
    if lines.is_empty() {
        lines.push(NOBODY.into());
    }
    (lines, chosen)
}

/// From the lowest of the values to the highest, so that a slow rise shows on top of a large model.
fn bars(newest_first: &[u64]) -> String {
    let values = newest_first.iter().copied();
    let (low, high) = (
        values.clone().min().unwrap_or(0),
        values.clone().max().unwrap_or(0),
    );
    let step = ((high - low) / BARS.len() as u64) + 1;
    (values
        .rev()
        .map(|value| BARS[((value - low) / step) as usize]))
    .collect()
}

fn draw_details(frame: &mut Frame<'_>, area: Rect, board: &Board, row: &Row<'_>) {
    let (process, device) = (row.process, row.device);
    let [chart, tables] = area.layout(&Layout::vertical([Fill(3), Fill(2)]));
    let [owners, pools] = tables.layout(&Layout::horizontal([Fill(3), Fill(2)]));

    let level = |name, now, peak| format!(" {name} {}, peak {} ", Bytes(now), Bytes(peak));
    let mut block = Block::bordered()
        .title(format!(" {} on GPU {} ", process.title(), device.ordinal).bold())
        .title_bottom(level("live", device.allocated, device.peak_allocated).fg(LIVE))
        .title_bottom(level("reserved", device.reserved, device.peak_reserved).fg(RESERVED));
    let notes = [
        device.limit.map(|limit| format!("limit {}", Bytes(limit))),
        process.observe_only.then(|| "only observed".into()),
        (process.recordings.iter()).find_map(|one| one.ended.is_none().then(|| "recording".into())),
    ];
    for note in notes.into_iter().flatten() {
        block = block.title(format!(" {note} "));
    }
    frame.render_widget(&block, chart);
    draw_history(
        frame,
        block.inner(chart),
        &Vec::from_iter(board.history(row)),
    );

    let pane = |title: String, lines: Vec<(u64, String)>| {
        let line = |(bytes, text)| Line::from(format!("{:>11}  {text}", Bytes(bytes)));
        Paragraph::new(Vec::from_iter(lines.into_iter().map(line)))
            .block(Block::bordered().title(title))
    };
    let title = format!(
        " Largest owners; stacks are {} ",
        stacks_text(&process.backtraces)
    );
    let lines = (device.owners.iter()).map(|owner| (owner.bytes, owner.to_string()));
    frame.render_widget(pane(title, lines.collect()), owners);
    let lines = (device.pools.iter()).map(|pool| (pool.reserved, pool.to_string()));
    frame.render_widget(pane(" Reserved by pool ".into(), lines.collect()), pools);
}

fn draw_history(frame: &mut Frame<'_>, area: Rect, history: &[&Point]) {
    let (Some(oldest), Some(newest)) = (history.first(), history.last()) else {
        return;
    };
    let seconds = |point: &Point| (point.time - oldest.time).as_secs_f64();
    let series = |level: fn(&Point) -> u64| {
        Vec::from_iter(
            history
                .iter()
                .map(|point| (seconds(point), level(point) as f64)),
        )
    };
    let (reserved, live) = (series(|point| point.reserved), series(|point| point.live));
    let line = |data, colour| {
        let dataset = Dataset::default().marker(Marker::Braille);
        dataset.graph_type(GraphType::Line).data(data).fg(colour)
    };
    let highest = history.iter().map(|point| point.live.max(point.reserved));
    let (span, top) = (seconds(newest).max(1.0), highest.max().unwrap_or(0).max(1));
    let time = Axis::default().bounds([0.0, span]);
    let size = Axis::default().bounds([0.0, top as f64]);
    let chart = Chart::new(vec![line(&reserved, RESERVED), line(&live, LIVE)])
        .x_axis(time.labels([format!("{span:.0} s ago"), "now".into()]))
        .y_axis(size.labels(["0".into(), Bytes(top).to_string()]));
    frame.render_widget(chart, area);
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use serde_json::json;

    use super::*;

    const HOSTILE: &str = "a\x1b[2J\nb";

    fn sample(live: u64) -> Sample {
        let process = |pid: u32, name, card| {
            let owner = json!({ "label": name, "pool": name, "blocks": 1, "bytes": live,
                "is_estimate": false, "sites": [] });
            let mut device = json!({ "card": card, "name": name, "ordinal": 0, "owners": [owner],
                "pools": [{ "name": name, "allocated": live, "reserved": live }] });
            let figures = "total requested allocated reserved cached idle waiting stranded direct \
                           peak_allocated peak_reserved hits misses failures";
            figures.split(' ').for_each(|key| device[key] = live.into());
            let process = json!({ "pid": pid, "instance": pid.to_string(), "name": name,
                "version": "", "observe_only": false, "backtraces": name, "recordings": [],
                "devices": [device] });
            serde_json::from_value(process).unwrap()
        };
        Sample {
            processes: vec![
                process(7, HOSTILE, "A"),
                process(8, "模型服务器模型服务器", "B"),
            ],
            unreachable: Vec::new(),
        }
    }

    fn screen(board: &Board, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, board)).unwrap();
        let cells = terminal.backend().buffer().content().iter();
        cells.map(|cell| cell.symbol()).collect()
    }

    #[test]
    fn labels_and_names_stay_text() {
        let mut board = Board::default();
        board.add(sample(1));
        for text in [screen(&board, 140, 30), rows::as_text(&sample(1))] {
            assert!(
                text.contains(r"a\u{1b}[2J\nb") && !text.contains('\x1b'),
                "{text}"
            );
        }
    }

    #[test]
    fn a_rise_shows_and_the_choice_stays_on_its_process() {
        let mut board = Board::default();
        board.add(sample(1000));
        (0..3).for_each(|_| board.move_choice(1));
        (1..8).for_each(|step| board.add(sample(1000 + step)));
        let text = screen(&board, 100, 24);
        assert!(
            text.contains("▁▂▃▄▅▆▇█") && text.contains("tallow growth 8"),
            "{text}"
        );
    }

    #[test]
    fn a_process_that_starts_later_does_not_take_the_panes() {
        let (mut board, mut alone) = (Board::default(), sample(1));
        alone.processes.remove(0);
        board.add(alone);
        board.add(sample(1));
        assert!(screen(&board, 100, 24).contains("tallow growth 8"));
    }

    #[test]
    fn any_figures_can_be_drawn_on_any_terminal() {
        let mut board = Board::default();
        for live in [0, u64::MAX] {
            board.add(sample(live));
            for (width, height) in [(1, 1), (3, 40), (200, 2), (20, 8)] {
                assert!(!screen(&board, width, height).trim().is_empty());
            }
        }
    }
}
