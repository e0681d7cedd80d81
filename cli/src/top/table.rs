//! A table that drops columns to fit a narrow screen.

use crate::text::width;
use ratatui_core::style::Stylize;
use ratatui_core::text::{Line, Span};

const GAP: usize = 2;

/// Formats one column of a row.
pub type Cell<T> = fn(&T) -> Span<'static>;

pub struct Column<T> {
    pub title: &'static str,
    pub is_number: bool,
    /// When the table is too wide, the column with the highest value is dropped first. Those with 0
    /// stay.
    pub drop_order: u8,
    pub cell: Cell<T>,
}

/// A heading and a line for each row. Columns with nothing in them are left out.
pub fn lay_out<T>(columns: &[Column<T>], rows: &[T], room: usize) -> Vec<Line<'static>> {
    /// The last column may be cut short, but should have this much.
    const LAST_AT_LEAST: usize = 18;
    let mut filled: Vec<_> = columns
        .iter()
        .filter_map(|column| {
            let cells: Vec<_> = rows.iter().map(column.cell).collect();
            let widest = cells.iter().map(Span::width).max().filter(|&widest| widest != 0)?;
            let widest = match std::ptr::eq(column, columns.last()?) {
                true => widest.min(LAST_AT_LEAST),
                false => widest,
            };
            Some((column, widest.max(width(column.title)), cells))
        })
        .collect();
    while filled.iter().map(|(_, width, _)| width + GAP).sum::<usize>() > room.saturating_add(GAP) {
        let drop_order = (0..filled.len()).max_by_key(|&index| filled[index].0.drop_order);
        let Some(index) = drop_order.filter(|&index| filled[index].0.drop_order != 0) else {
            break;
        };
        filled.remove(index);
    }
    let mut lines = vec![Line::default(); rows.len() + 1];
    let mut padding = vec![0; lines.len()];
    for (column, width, cells) in filled {
        let cells = [Span::raw(column.title)].into_iter().chain(cells);
        for ((line, padding), cell) in lines.iter_mut().zip(&mut padding).zip(cells) {
            let slack = width.saturating_sub(cell.width());
            let before = if column.is_number { slack } else { 0 };
            *padding += before;
            // Padding is written only in front of something, so no line ends in spaces.
            if !cell.content.is_empty() {
                line.extend([Span::raw(" ".repeat(std::mem::take(padding))), cell]);
            }
            *padding += slack - before + GAP;
        }
    }
    lines[0] = std::mem::take(&mut lines[0]).reversed();
    lines
}
