//! One line of a dump: whatever a log put in front, an address, groups of hex, and a text column.

use clap::ValueEnum;

/// How the digits of a group lie in memory.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Order {
    /// First byte first, as xxd prints them
    Bytes,
    /// Each group is a little-endian number, as gdb and the kernel print them
    Words,
}

#[derive(Default)]
pub struct Row<'a> {
    /// The address of the row's first byte, if the line gives a real one.
    pub offset: Option<u64>,
    /// Whether a log has put something in front of it.
    is_logged: bool,
    pub groups: Vec<&'a str>,
}

/// A word of a line, and where it starts.
type Token<'a> = (usize, &'a str);

fn digits(group: &str) -> &str {
    group.strip_prefix("0x").or_else(|| group.strip_prefix("0X")).unwrap_or(group)
}

fn is_hex(group: &str) -> bool {
    !digits(group).is_empty() && digits(group).bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The value of a group of up to 16 digits.
pub fn number(group: &str) -> Option<u64> {
    u64::from_str_radix(digits(group), 16).ok().filter(|_| is_hex(group))
}

fn tokens(line: &str) -> Vec<Token<'_>> {
    let words = line.split(|c: char| c.is_whitespace() || ",{}".contains(c));
    let place = |word: &str| word.as_ptr().addr() - line.as_ptr().addr();
    words.filter(|word| !word.is_empty()).map(|word| (place(word), word)).collect()
}

/// The address with which a prefix ends. A log may join it to other text, and gdb adds a symbol.
fn address(prefix: &str) -> Option<&str> {
    let label = prefix.trim_end().strip_suffix(':')?;
    let label = label.split_once(" <").filter(|_| label.ends_with('>')).map_or(label, |(a, _)| a);
    let word = label.rsplit([' ', '\t', ':', ']']).next()?;
    let last_eight = word.get(word.len().checked_sub(8)?..).filter(|tail| is_hex(tail));
    Some(word).filter(|word| word.starts_with("0x") || word.len() == 16).or(last_eight)
}

/// Whether the line has an address, and so is meant as part of a dump.
pub fn has_address(line: &str) -> bool {
    let bare = tokens(line).first().is_some_and(|(_, word)| word.len() == 8 && is_hex(word));
    bare || line.match_indices(':').any(|(at, _)| address(&line[..=at]).is_some())
}

impl<'a> Row<'a> {
    /// Tries each place at which a prefix could end.
    pub fn parse(line: &'a str) -> Result<Self, String> {
        let all = tokens(line);
        let mut row = Self::after_prefix(line, &all);
        for (index, &(at, word)) in all.iter().enumerate() {
            let is_data = |(_, word): &Token<'_>| word.len() > 1 && is_hex(word);
            // Two groups of hex in a row are data, and are never skipped as a prefix.
            if row.is_ok() || all[index..].iter().take(2).filter(|word| is_data(word)).count() == 2
            {
                break;
            }
            if word.ends_with([':', ']', '=']) {
                let prefix = &line[..at + word.len()];
                row = Self::after_prefix(line, &all[index + 1..]).map(|row| {
                    // The kernel prints hashes in place of addresses.
                    let trusted = address(prefix).filter(|a| a.len() != 16 || a.starts_with("0x"));
                    Self {
                        offset: trusted.and_then(number).or(row.offset),
                        is_logged: index > 0,
                        ..row
                    }
                });
            }
        }
        row
    }

    fn after_prefix(line: &'a str, mut words: &[Token<'a>]) -> Result<Self, String> {
        let mut row = Self::default();
        // `hexdump -C` puts no colon after its offsets.
        if let [(_, first), (_, second), ..] = words
            && (first.len(), second.len()) == (8, 2)
            && !first.starts_with("0x")
            && is_hex(first)
        {
            (row.offset, words) = (number(first), &words[1..]);
        }
        for &(at, word) in words {
            if line[..at].ends_with("  ") && row.is_text_column(line[at..].trim_end()) {
                break;
            }
            if !is_hex(word) {
                return Err(format!("{:?} is not hex", word.chars().take(40).collect::<String>()));
            }
            row.groups.push(word);
        }
        Ok(row)
    }

    /// Whether `text` shows the row's bytes so far as characters. It may itself look like hex.
    fn is_text_column(&self, text: &str) -> bool {
        let shown = |byte: u8| if (b' '..=b'~').contains(&byte) { byte.into() } else { '.' };
        // No dump has longer rows, and a line may be long.
        (1..=64).contains(&self.groups.len())
            && [Order::Bytes, Order::Words].into_iter().flat_map(|order| self.bytes(order)).any(
                |bytes| {
                    let expected: String = bytes.into_iter().map(shown).collect();
                    text == expected.trim()
                        || text.starts_with('|') && text.len() == expected.len() + 2
                        || text.len() == expected.len() && text.contains('.')
                },
            )
    }

    /// The usual byte order of such a row, and whether the other order is possible too.
    pub fn order(&self) -> (Order, bool) {
        let first = self.groups.first().copied().unwrap_or_default();
        match (digits(first).len(), digits(first) != first) {
            (4 | 8 | 16, true) => (Order::Words, false),
            (4, false) if !self.is_logged => (Order::Bytes, true),
            (4 | 8 | 16, false) => (Order::Words, true),
            _ => (Order::Bytes, false),
        }
    }

    pub fn bytes(&self, order: Order) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        let width = self.groups.first().map_or(0, |first| digits(first).len());
        // gdb's `print/x` leaves out the leading zero of a byte.
        let is_array = self.groups.iter().all(|group| group.starts_with("0x") && group.len() <= 4);
        for (index, &group) in self.groups.iter().enumerate() {
            let (hex, start) = (digits(group), bytes.len());
            if !is_array && hex.len() % 2 == 1 {
                return Err(format!("{group:.40} has an odd number of digits ({})", hex.len()));
            }
            let is_remainder = index + 1 == self.groups.len() && hex.len() < width && hex == group;
            if !is_array && hex.len() != width && !is_remainder {
                let first = self.groups[0];
                return Err(format!("{first:.40} and {group:.40} differ in width"));
            }
            let pairs = hex.as_bytes().chunks(2).flat_map(str::from_utf8);
            bytes.extend(pairs.flat_map(|pair| u8::from_str_radix(pair, 16)));
            if order == Order::Words {
                bytes[start..].reverse();
            }
        }
        Ok(bytes)
    }
}
