//! The comparison, as SVG.

use plotters::prelude::*;

use super::Contender;

const FONT: (&str, u32) = ("sans-serif", 15);
const OURS: RGBColor = RGBColor(0xc2, 0x41, 0x0c);
const THEIRS: RGBColor = RGBColor(0x64, 0x74, 0x8b);

struct Point {
    name: &'static str,
    at: (f64, f64),
    colour: RGBColor,
}

/// Memory against time. The first contender is tallow.
pub(super) fn peers(contenders: &[&Contender]) -> anyhow::Result<String> {
    let points = contenders
        .iter()
        .enumerate()
        .map(|(index, contender)| Point {
            name: contender.name,
            at: (
                contender.mean(|f| f.nanoseconds),
                contender.mean(|f| f.reserved),
            ),
            colour: if index == 0 { OURS } else { THEIRS },
        });
    draw(
        &points.collect::<Vec<_>>(),
        "ns an operation (simulated driver)",
        false,
    )
}

/// Memory against driver work, for each setting of `slack`.
pub(super) fn slack(settings: &[Contender]) -> anyhow::Result<String> {
    let points = settings.iter().map(|setting| Point {
        name: setting.name,
        at: (
            setting.figures.iter().map(|f| f.driver_ms).sum(),
            setting.mean(|f| f.reserved),
        ),
        colour: OURS,
    });
    let axis = "driver ms in the traces' second halves, added up (modelled)";
    draw(&points.collect::<Vec<_>>(), axis, true)
}

fn draw(points: &[Point], x_axis: &str, is_curve: bool) -> anyhow::Result<String> {
    let (right, top) = points
        .iter()
        .fold((1.0, 1.01), |(x, y): (f64, f64), point| {
            (x.max(point.at.0), y.max(point.at.1))
        });
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (720, 360)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..right * 1.3, 1.0..1.0 + (top - 1.0) * 1.15)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(THEIRS.mix(0.15))
            .x_labels(8)
            .y_labels(6)
            .x_label_formatter(&|x| format!("{x:.0}"))
            .y_label_formatter(&|y| format!("{y:.2}"))
            .label_style(FONT)
            .x_desc(x_axis)
            .y_desc("reserved / live")
            .draw()?;
        if is_curve {
            chart.draw_series(LineSeries::new(points.iter().map(|point| point.at), OURS))?;
        }
        chart.draw_series(points.iter().map(|point| {
            EmptyElement::at(point.at)
                + Circle::new((0, 0), 6, point.colour.filled())
                + Text::new(point.name, (10, -14), FONT.into_font().color(&point.colour))
        }))?;
        area.present()?;
    }
    Ok(svg)
}
