//! The figures of a run: printed as they come, and written as JSON and as a chart.

use std::{fmt::Write, fs, io, path::Path};

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Serialize)]
struct Figure {
    name: String,
    median: f64,
    least: f64,
    most: f64,
    target: Target,
    is_met: Option<bool>,
    /// For a ratio: each round's two sides.
    rounds: Vec<(f64, f64)>,
}

#[derive(Default)]
pub struct Report(Vec<Figure>);

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [values[0], values[values.len() / 2], values[values.len() - 1]]
}

impl Report {
    /// Each round has our figure, and the one that it is set against.
    pub fn ratio(&mut self, name: &str, unit: &str, target: Target, rounds: impl IntoIterator<Item = (f64, f64)>) {
        let rounds: Vec<_> = rounds.into_iter().collect();
        let [least, median, most] = spread(rounds.iter().map(|(ours, theirs)| ours / theirs));
        let (ours, theirs) = (spread(rounds.iter().map(|it| it.0))[1], spread(rounds.iter().map(|it| it.1))[1]);
        let text = format!("{median:.2} ({least:.2} to {most:.2}): {ours:.1} against {theirs:.1} {unit}");
        self.add(Figure { name: name.into(), median, least, most, target, is_met: None, rounds }, text);
    }

    pub fn value(&mut self, name: &str, target: Target, value: f64) {
        let figure = Figure {
            name: name.into(),
            median: value,
            least: value,
            most: value,
            target,
            is_met: None,
            rounds: Vec::new(),
        };
        self.add(figure, format!("{value:.2}"));
    }

    fn add(&mut self, mut figure: Figure, text: String) {
        let (is_met, target) = match figure.target {
            Target::AtLeast(bound) => (Some(figure.median >= bound), format!("at least {bound}")),
            Target::AtMost(bound) => (Some(figure.median <= bound), format!("at most {bound}")),
            Target::None => (None, String::new()),
        };
        let verdict =
            is_met.map_or(String::new(), |is_met| format!("  [{target}: {}]", if is_met { "met" } else { "MISSED" }));
        println!("{:64} {text}{verdict}", figure.name);
        figure.is_met = is_met;
        self.0.push(figure);
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        fs::write(path, serde_json::to_string_pretty(&self.0)?)?;
        fs::write(path.with_extension("svg"), self.chart())
    }

    /// The ratios in which more is better, as bars, each with a mark at its target.
    fn chart(&self) -> String {
        const LEFT: f64 = 400.0;
        let bars = self.0.iter().filter(|it| !it.rounds.is_empty());
        let bars: Vec<_> = bars
            .filter_map(|it| if let Target::AtLeast(bound) = it.target { Some((it, bound)) } else { None })
            .collect();
        let scale = 300.0 / bars.iter().map(|(it, bound)| it.median.max(*bound)).fold(1.0, f64::max);
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
"#,
            28 * bars.len() + 16
        );
        for (row, (Figure { name, median, is_met, .. }, bound)) in bars.into_iter().enumerate() {
            let (y, width, mark) = (28 * row + 12, median * scale, LEFT + bound * scale);
            let (colour, label) =
                (if *is_met == Some(true) { "#3f6fb5" } else { "#c9803a" }, (LEFT + width).max(mark) + 6.0);
            let _ = writeln!(
                svg,
                r#"<g transform="translate(0 {y})"><text x="8" y="14">{name}</text><rect x="{LEFT}" width="{width:.0}" height="20" fill="{colour}"/><path d="M{mark:.0} -2v24" stroke="black"/><text x="{label:.0}" y="14">{median:.2}</text></g>"#
            );
        }
        svg + "</svg>\n"
    }
}
