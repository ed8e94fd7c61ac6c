//! The comparison, as Markdown.

use anyhow::Context;
use xshell::Shell;

use super::{Contender, Figures};

/// A row for each allocator, the first of which is tallow.
pub(super) fn summary(contenders: &[&Contender]) -> String {
    let tallow = contenders[0].mean(|figures| figures.nanoseconds);
    let rows = contenders.iter().map(|contender| {
        let worst = contender.worst_footprint();
        let time = contender.mean(|figures| figures.nanoseconds);
        format!(
            "| {} | {:.3} | {worst:.3} | {:.3} | {time:.0} ns | {:.1} x |\n",
            contender.name,
            contender.mean(|figures| figures.reserved),
            contender.mean(|figures| figures.smallest),
            time / tallow,
        )
    });
    let head = "| Allocator | Reserved / live | Its worst | Smallest card / live | Time an operation | Against tallow |\n\
                |---|--:|--:|--:|--:|--:|\n";
    std::iter::once(head.to_owned()).chain(rows).collect()
}

/// A row for each trace: tallow, with the best of the peers in brackets.
pub(super) fn by_trace(names: &[&str], tallow: &Contender, peers: &[Contender]) -> String {
    let rows = names
        .iter()
        .zip(&tallow.figures)
        .enumerate()
        .map(|(trace, (name, own))| {
            let best = |figure: fn(&Figures) -> f64| {
                peers
                    .iter()
                    .map(|peer| figure(&peer.figures[trace]))
                    .fold(f64::INFINITY, f64::min)
            };
            format!(
                "| {name} | {:.0} | {:.3} ({:.3}) | {:.3} ({:.3}) | {:.0} ({:.0}) | {:.1} |\n",
                own.live / f64::from(1 << 20),
                own.reserved,
                best(|figures| figures.reserved),
                own.smallest,
                best(|figures| figures.smallest),
                own.nanoseconds,
                best(|figures| figures.nanoseconds),
                own.driver_ms,
            )
        });
    let head = "| Trace | Live, MiB | Reserved / live | Smallest card / live | ns an operation | Driver ms, second half |\n\
                |---|--:|--:|--:|--:|--:|\n";
    std::iter::once(head.to_owned()).chain(rows).collect()
}

/// Puts `table` between the page's `<!-- NAME -->` and `<!-- /NAME -->`.
pub(super) fn publish(shell: &Shell, page: &str, name: &str, table: &str) -> anyhow::Result<()> {
    let text = shell.read_file(page)?;
    let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
    let parts = text
        .split_once(&open)
        .and_then(|(before, rest)| Some((before, rest.split_once(&close)?.1)));
    let (before, after) =
        parts.with_context(|| format!("{page} has no place for the {name} table"))?;
    Ok(shell.write_file(page, format!("{before}{open}{table}{close}{after}"))?)
}
