//! A report as lines of text: all of it, or what fits a screen.

use super::fabrics::InUse;
use super::report::{Activity, Cq, Process, Qp, Report, Wait};
use super::table::{Cell, Column, lay_out};
use super::waits::Reason;
use crate::text::{count, duration, rate, width, wrap};
use bnxt_re_backend::Fill;
use ratatui_core::style::{Color, Stylize};
use ratatui_core::text::{Line, Span};
use std::time::Duration;

type Lines = Vec<Line<'static>>;

const fn words<T>(title: &'static str, drop_order: u8, cell: Cell<T>) -> Column<T> {
    Column { title, is_number: false, drop_order, cell }
}

const fn number<T>(title: &'static str, drop_order: u8, cell: Cell<T>) -> Column<T> {
    Column { title, is_number: true, drop_order, cell }
}

fn shown(value: Option<impl ToString>) -> Span<'static> {
    value.map(|value| value.to_string()).unwrap_or_default().into()
}

fn speed(per_second: Option<f64>) -> Span<'static> {
    match per_second {
        Some(value) if value > 0.0 => rate(per_second).green(),
        _ => rate(per_second).dim(),
    }
}

fn fill(prefix: &str, Fill { used, size }: Fill) -> Span<'static> {
    let text = format!("{prefix}{used}/{size}");
    if used == 0 { text.dim() } else { text.into() }
}

fn unread(cq: &Cq) -> Span<'static> {
    fill(if cq.exact || cq.unread.used == 0 { "" } else { "≤" }, cq.unread)
}

fn colour(reason: Reason) -> Color {
    match reason {
        Reason::NoMessage => Color::Cyan,
        Reason::NotPolled => Color::Yellow,
        _ => Color::Red,
    }
}

const PROCESSES: [Column<Process>; 11] = [
    words("HOST", 0, |it| shown(it.host.as_ref())),
    number("PID", 0, |it| shown(Some(it.pid))),
    number("RANK", 2, |it| shown(it.rank)),
    number("DEV", 5, |it| shown(it.device.filter(|&device| device != 0))),
    words("STATE", 0, |it| match it.state {
        Activity::Stopped => "stopped".red().bold(),
        Activity::Silent => "silent".red().bold(),
        Activity::Active => "active".green(),
        Activity::Polling => "polling".cyan(),
        Activity::Armed => "armed".cyan(),
        Activity::Idle => "idle".into(),
    }),
    number("QPS", 3, |it| shown(it.qps)),
    number("MSG/S OUT", 1, |it| speed(it.requested.map(|flow| flow.messages_per_second))),
    number("MSG/S IN", 4, |it| speed(it.served.map(|flow| flow.messages_per_second))),
    number("B/S OUT", 6, |it| speed(it.requested.map(|flow| flow.bytes_per_second))),
    number("B/S IN", 7, |it| speed(it.served.map(|flow| flow.bytes_per_second))),
    words("COMMAND", 0, |it| it.command.clone().into()),
];

const QPS: [Column<Qp>; 14] = [
    words("HOST", 2, |it| shown(it.host.as_ref())),
    number("PID", 0, |it| shown(Some(it.pid))),
    words("QP", 0, |it| shown(Some(it.qp))),
    words("TYPE", 9, |it| it.transport.clone().into()),
    words("STATE", 1, |it| match &*it.state {
        "RTS" => "RTS".into(),
        "ERR" | "SQE" => it.state.clone().red().bold(),
        _ => it.state.clone().yellow(),
    }),
    words("PEER", 2, |it| shown(it.peer)),
    number("PEER PID", 7, |it| shown(it.peer_pid)),
    number("SENDS", 3, |it| fill("", it.sends)),
    number("RECEIVES", 4, |it| fill(if it.srq.is_some() { "srq " } else { "" }, it.receives)),
    number("SEND CQ", 10, |it| unread(&it.send_cq)),
    number("RECV CQ", 5, |it| unread(&it.recv_cq)),
    number("PKT/S OUT", 6, |it| speed(it.packets_out_per_second)),
    number("IN", 8, |it| speed(it.packets_in_per_second)),
    words("WAIT", 0, |it| it.wait.map_or_else(Span::default, |why| why.label().fg(colour(why)))),
];

const FABRICS: [Column<InUse>; 3] = [
    words("FABRIC", 0, |it| it.name.clone().into()),
    number("DEVICES", 0, |it| shown(Some(it.devices))),
    words("STARTED BY", 0, |it| shown(it.started_by.as_ref())),
];

pub fn fabrics(fabrics: &[InUse]) -> Lines {
    match fabrics {
        [] => vec!["No fabric is in use.".into()],
        _ => lay_out(&FABRICS, fabrics, usize::MAX),
    }
}

fn title(report: &Report) -> Line<'static> {
    let mut pids: Vec<_> = report.processes.iter().map(|process| process.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    let waiting: usize = report.waits.iter().map(|wait| wait.qps.len()).sum();
    let (processes, qps) = (count(pids.len(), "process"), count(report.qps.len(), "QP"));
    let totals = format!("{processes}, {qps}, {waiting} waiting");
    Line::from_iter([totals.bold(), format!(" on fabric {}", report.fabric).into()])
}

/// A label, and a sentence that is wrapped with a hanging indent.
fn paragraph(label: Span<'static>, text: &str, columns: usize) -> Lines {
    let indent = width(&label.content);
    let labels = [label].into_iter().chain(std::iter::repeat(" ".repeat(indent).into()));
    let lines = labels.zip(wrap(text, columns.saturating_sub(indent)));
    lines.map(|(label, text)| Line::from_iter([label, text.into()])).collect()
}

fn age(seconds: f64) -> String {
    format!("{:>7}  ", duration(Duration::from_secs_f64(seconds)))
}

fn wait(wait: &Wait, columns: usize) -> Lines {
    paragraph(age(wait.seconds).fg(colour(wait.reason)).bold(), &wait.sentence(), columns)
}

/// A heading, and as many whole paragraphs as fit in `rows` lines with it.
fn prose(heading: &str, paragraphs: impl ExactSizeIterator<Item = Lines>, rows: usize) -> Lines {
    let (mut lines, mut left_out) = (vec![Line::default()], paragraphs.len());
    if left_out == 0 || rows < 2 {
        return Vec::new();
    }
    for paragraph in paragraphs {
        if lines.len() > 1 && lines.len() + paragraph.len() > rows {
            break;
        }
        lines.extend(paragraph);
        left_out -= 1;
    }
    let more = if left_out == 0 { String::new() } else { format!(" ({left_out} more)") };
    lines[0] = Line::from(format!("{heading}{more}")).reversed();
    lines.truncate(rows);
    lines
}

fn waits(report: &Report, columns: usize, rows: usize) -> Lines {
    prose("WHO WAITS FOR WHOM", report.waits.iter().map(|it| wait(it, columns)), rows)
}

fn explanations(report: &Report, columns: usize, rows: usize) -> Lines {
    let paragraphs = report.explanations.iter().map(|it| {
        let times = if it.count == 1 { String::new() } else { format!(", {} times", it.count) };
        let text = format!("Process {}{times}: {}", it.pid, it.text);
        paragraph(age(it.seconds_ago).yellow(), &text, columns)
    });
    prose("LATEST EXPLANATIONS", paragraphs, rows)
}

/// A table from row `first` on, in `rows` lines. If it is cut, its last line says where.
fn table<T>(of: &[Column<T>], all: &[T], first: usize, columns: usize, rows: usize) -> Lines {
    if all.is_empty() || rows < 2 {
        return Vec::new();
    }
    if all.len() < rows {
        return lay_out(of, all, columns);
    }
    let length = (rows - 2).max(1);
    let first = first.min(all.len() - length);
    let mut lines = lay_out(of, &all[first..first + length], columns);
    lines.push(format!("{} to {} of {}", first + 1, first + length, all.len()).dim().into());
    lines.truncate(rows);
    lines
}

fn processes(report: &Report, first: usize, columns: usize, rows: usize) -> Lines {
    if !report.processes.is_empty() {
        return table(&PROCESSES, &report.processes, first, columns, rows);
    }
    let mut lines = vec!["No device is open on this fabric.".into()];
    if !report.other_fabrics.is_empty() {
        lines.extend(["These are in use, and --fabric takes their names:".into(), "".into()]);
        lines.extend(fabrics(&report.other_fabrics));
    }
    lines.truncate(rows);
    lines
}

fn join(title: Line<'static>, sections: [Lines; 4], is_spaced: bool) -> Lines {
    let mut lines = vec![title];
    for section in sections.into_iter().filter(|section| !section.is_empty()) {
        lines.extend(is_spaced.then(Line::default));
        lines.extend(section);
    }
    lines
}

/// Everything, with each sentence on one line.
pub fn whole(report: &Report) -> Lines {
    const ANY: usize = usize::MAX;
    let sections = [
        waits(report, ANY, ANY),
        processes(report, 0, ANY, ANY),
        table(&QPS, &report.qps, 0, ANY, ANY),
        explanations(report, ANY, ANY),
    ];
    join(title(report), sections, true)
}

/// What fits on a screen, with the tables moved down by `scroll` rows, which is kept in range.
pub fn screenful(report: &Report, scroll: &mut usize, columns: usize, rows: usize) -> Lines {
    let is_spaced = rows >= 20;
    let wanted = [
        waits(report, columns, rows).len(),
        processes(report, 0, columns, rows).len(),
        if report.qps.is_empty() { 0 } else { report.qps.len() + 1 },
        explanations(report, columns, rows).len(),
    ];
    let gaps = if is_spaced { wanted.iter().filter(|&&lines| lines != 0).count() } else { 0 };
    let (mut given, mut left) = ([0; 4], rows.saturating_sub(1 + gaps));
    // Three passes give each section a minimum, then a fair share, then what is left, in order.
    for limits in [[4, 4, 4, 3], [rows / 2, rows / 4, rows / 4, rows / 6], [rows; 4]] {
        for section in 0..given.len() {
            let more =
                wanted[section].min(limits[section]).saturating_sub(given[section]).min(left);
            (given[section], left) = (given[section] + more, left - more);
        }
    }
    let waits = waits(report, columns, given[0]);
    let explanations = explanations(report, columns, given[3]);
    let qp_rows = given[2] + (given[0] - waits.len()) + (given[3] - explanations.len());
    let hidden = |all: usize, rows: usize| all.saturating_sub(rows.saturating_sub(2).max(1));
    *scroll = (*scroll)
        .min(hidden(report.qps.len(), qp_rows).max(hidden(report.processes.len(), given[1])));
    let sections = [
        waits,
        processes(report, *scroll, columns, given[1]),
        table(&QPS, &report.qps, *scroll, columns, qp_rows),
        explanations,
    ];
    join(title(report), sections, is_spaced)
}

#[cfg(test)]
mod tests {
    use super::super::report::Explanation;
    use super::*;

    #[test]
    fn a_screen_of_any_size_is_not_overfilled() {
        let text = "a long sentence ".repeat(12);
        let wait = |pid| Wait {
            pid,
            qps: vec![Default::default()],
            reason: Reason::NoReceive,
            peer_pid: None,
            seconds: 1.0,
            text: text.clone(),
        };
        let explanation = |pid| Explanation { pid, text: text.clone(), count: 2, seconds_ago: 3.0 };
        let report = Report {
            waits: (0..9).map(wait).collect(),
            qps: (0..100).map(|pid| Qp { pid, ..Qp::default() }).collect(),
            explanations: (0..9).map(explanation).collect(),
            ..Report::default()
        };
        for (columns, rows) in [0, 9, 80].into_iter().flat_map(|c| (1..60).map(move |r| (c, r))) {
            let lines = screenful(&report, &mut 1000, columns, rows);
            assert!(lines.len() <= rows, "{} lines in {columns} by {rows}", lines.len());
            let shows_the_end = lines.iter().any(|line| line.to_string().ends_with("100 of 100"));
            assert!(shows_the_end || rows < 12, "{columns} by {rows}");
        }
    }
}
