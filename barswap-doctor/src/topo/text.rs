//! The tree and the matrix for a terminal.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use barswap_protocol::text::counted;

use super::{DiePosition, MAX_DIES, Node, Relation, Topology};
use crate::Gap;

impl Display for Topology {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for root in &self.tree {
            write_node(f, root, "", "")?;
        }
        if self.dies.len() > 1 {
            self.write_matrix(f)?;
            self.write_legend(f)?;
        }
        let notes = self.notes();
        if !self.dies.is_empty() && !notes.is_empty() {
            writeln!(f)?;
        }
        for note in notes {
            writeln!(f, "{note}")?;
        }
        Ok(())
    }
}

impl Topology {
    /// Returns what is not shown or may mislead, as sentences.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.dies.is_empty() {
            notes.push("No GPU was found.".to_owned());
        }
        if self
            .cards
            .iter()
            .filter_map(|card| card.link)
            .any(|link| link.generation == 1)
        {
            notes.push("An idle GPU slows its link to Gen1, so it may be faster at work.".into());
        }
        if self.omitted_dies > 0 {
            let omitted = counted(self.omitted_dies, "die");
            notes.push(format!("Not shown: {omitted} beyond the first {MAX_DIES}."));
        }
        notes.extend(self.missing.iter().map(Gap::sentence));
        notes
    }

    fn write_matrix(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = |die: &DiePosition| format!("die{}", die.index);
        writeln!(f)?;
        write_row(f, "", self.dies.iter().map(|die| format!(" {}", name(die))))?;
        for (a, row) in self.dies.iter().zip(&self.matrix) {
            let cells = self
                .dies
                .iter()
                .zip(row)
                .map(|(b, &relation)| self.cell(a, b, relation));
            write_row(f, &name(a), cells)?;
        }
        Ok(())
    }

    fn cell(&self, a: &DiePosition, b: &DiePosition, relation: Relation) -> String {
        let pair = [a.index.min(b.index), a.index.max(b.index)];
        let mark = if self.redirected.binary_search(&pair).is_ok() {
            "*"
        } else {
            ""
        };
        if a.card == b.card && a.index != b.index {
            format!("[{}]{mark}", relation.code())
        } else {
            format!(" {}{mark}", relation.code())
        }
    }

    fn write_legend(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f)?;
        for relation in self.matrix.iter().flatten().collect::<BTreeSet<_>>() {
            let (code, meaning) = relation.explain();
            writeln!(f, "  {code:6}{meaning}")?;
        }
        if self.cards.len() < self.dies.len() {
            writeln!(f, "  [ ]   dies of one card")?;
        }
        if !self.redirected.is_empty() {
            writeln!(f, "  *     ACS redirects their traffic up to the CPU")?;
        }
        Ok(())
    }
}

fn write_row(
    f: &mut Formatter<'_>,
    name: &str,
    cells: impl Iterator<Item = String>,
) -> fmt::Result {
    let cells: Vec<_> = cells.map(|cell| format!("{cell:6}")).collect();
    writeln!(f, "{name:6}{}", cells.concat().trim_end())
}

/// Writes a node and its children. `lead` begins the node's own line, and `indent` those below it.
fn write_node(f: &mut Formatter<'_>, node: &Node, lead: &str, indent: &str) -> fmt::Result {
    match node.detail.as_str() {
        "" => writeln!(f, "{lead}{}", node.label)?,
        detail => writeln!(f, "{lead}{}  ({detail})", node.label)?,
    }
    for (place, child) in node.children.iter().enumerate() {
        let is_last = place + 1 == node.children.len();
        let (branch, stem) = if is_last {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        write_node(
            f,
            child,
            &format!("{indent}{branch}"),
            &format!("{indent}{stem}"),
        )?;
    }
    Ok(())
}
