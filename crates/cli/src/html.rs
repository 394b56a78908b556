//! Report pages: one HTML file with its style and SVG charts inside, and no scripts.
//!
//! Every string handed to a [`Page`] is shown as text, never read as markup.

use std::{ops::Range, path::Path};

use anyhow::Result;
use html_escape::encode_text as escape;
use plotters::{coord::types::RangedCoordf64, prelude::*};

use crate::output;

const STYLE: &str = "\
body{max-width:880px;margin:2rem auto;padding:0 1rem;font:15px/1.5 system-ui,sans-serif;\
color:#1f2328;background:#fff;overflow-wrap:anywhere}\
h1{font-size:1.5rem}h2{font-size:1.1rem;margin:2rem 0 .25rem}\
.table{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\
th,td{padding:.25rem .75rem;border-bottom:1px solid #d8dee4;text-align:right;overflow-wrap:normal}\
th:first-child,td:first-child{padding-left:0;text-align:left}\
svg{width:100%;height:auto}\
.legend{display:flex;flex-wrap:wrap;gap:0 1.25rem;margin:0;padding:0;list-style:none}\
.legend i{display:inline-block;width:.75em;height:.75em;margin-right:.4em}";

/// Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(240, 228, 66),
    RGBColor(0, 0, 0),
];
const CHART_PIXELS: (u32, u32) = (880, 320);
/// A line with more points than this is drawn without a dot on each.
const MAX_DOTS: usize = 40;

/// What an axis measures.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Axis<'a> {
    pub(crate) label: &'a str,
    pub(crate) scale: Scale,
}

/// How an axis spaces and writes its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scale {
    /// Any numbers.
    Plain,
    /// Counts and ids, which get no labels between whole numbers.
    Whole,
    /// Fractions, written as percentages.
    Percent,
    /// Sizes from 1 up, spaced by doubling and written as on the command line.
    Sizes,
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        if self == Self::Sizes { value.log2() } else { value }
    }

    fn show(self, position: f64) -> String {
        // Ticks are sums of steps, so they carry rounding errors.
        let tidy = |value: f64| (value * 1e6).round() / 1e6 + 0.0;
        match self {
            Self::Plain if position >= 1e4 => output::grouped(position.round() as u64),
            Self::Plain => tidy(position).to_string(),
            Self::Percent => format!("{}%", tidy(position * 100.0)),
            _ if tidy(position).fract() != 0.0 || tidy(position) < 0.0 => String::new(),
            Self::Whole => output::grouped(position.round() as u64),
            Self::Sizes => crate::size::show(position.round().exp2() as u64),
        }
    }
}

/// A named run of `(x, y)` points, in order of `x`. Points that are not finite are left out.
#[derive(Debug, Clone)]
pub(crate) struct Series {
    pub(crate) name: String,
    pub(crate) points: Vec<(f64, f64)>,
}

impl Series {
    pub(crate) fn new(name: impl ToString, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self { name: name.to_string(), points: points.into_iter().collect() }
    }
}

/// How a chart draws its series. The vertical axis always takes in zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marks {
    Lines,
    /// The first series at the bottom. All of them have the same `x` values.
    StackedAreas,
    /// Side by side around each `x`, which is a whole number.
    Bars,
}

/// A page, built from top to bottom.
#[derive(Debug)]
pub(crate) struct Page(String);

impl Page {
    pub(crate) fn new(title: &str) -> Self {
        let title = escape(title);
        Self(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n\
             <title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n"
        ))
    }

    pub(crate) fn heading(&mut self, text: &str) -> &mut Self {
        self.element("h2", text)
    }

    pub(crate) fn paragraph(&mut self, text: &str) -> &mut Self {
        self.element("p", text)
    }

    /// Takes what [`output::print_table`] takes.
    pub(crate) fn table(
        &mut self,
        header: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> &mut Self {
        self.0 += "<div class=\"table\"><table>\n<tr>";
        for cell in header {
            self.element("th", cell);
        }
        for row in rows {
            self.0 += "<tr>";
            for cell in row {
                self.element("td", &cell);
            }
        }
        self.0 += "</table></div>\n";
        self
    }

    /// Adds a chart and its legend. Every point is drawn, so thin long series to a few thousand.
    pub(crate) fn chart(
        &mut self,
        marks: Marks,
        x: Axis<'_>,
        y: Axis<'_>,
        series: &[Series],
    ) -> Result<&mut Self> {
        let svg = draw(marks, x, y, series)?;
        self.0 += "<ul class=\"legend\">";
        for (series, RGBColor(r, g, b)) in series.iter().zip(COLOURS.iter().cycle()) {
            let name = escape(&series.name);
            self.0 += &format!("<li><i style=\"background:rgb({r},{g},{b})\"></i>{name}");
        }
        self.0 += "</ul>\n";
        self.0 += &svg;
        Ok(self)
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        output::write_file(path, |file| Ok(file.write_all(self.0.as_bytes())?))
    }

    fn element(&mut self, tag: &str, text: &str) -> &mut Self {
        self.0 += &format!("<{tag}>{}</{tag}>\n", escape(text));
        self
    }
}

type Points = Vec<(f64, f64)>;
type Canvas<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

fn draw(marks: Marks, x: Axis<'_>, y: Axis<'_>, series: &[Series]) -> Result<String> {
    let runs = positions(marks, x.scale, y.scale, series);
    let points = || runs.iter().flatten();
    let margin = if marks == Marks::Bars { 0.5 } else { 0.0 };
    let across = span(points().flat_map(|point| [point.0 - margin, point.0 + margin]));
    let up = span(points().map(|point| point.1 * 1.04).chain([0.0]));

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, CHART_PIXELS).into_drawing_area();
        let mut canvas = ChartBuilder::on(&area)
            .margin_top(12)
            .margin_right(36)
            .x_label_area_size(44)
            .y_label_area_size(96)
            .build_cartesian_2d(across, up)?;
        canvas
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(230, 233, 237))
            .axis_style(RGBColor(140, 149, 159))
            .set_all_tick_mark_size(3)
            .label_style(("sans-serif", 16))
            .y_labels(7)
            .x_desc(x.label)
            .y_desc(y.label)
            .x_label_formatter(&|&position| x.scale.show(position))
            .y_label_formatter(&|&position| y.scale.show(position))
            .draw()?;
        draw_marks(&mut canvas, marks, &runs)?;
        area.present()?;
    }
    Ok(svg)
}

fn draw_marks(canvas: &mut Canvas<'_, '_>, marks: Marks, runs: &[Points]) -> Result<()> {
    // Last first: a stacked area reaches down to zero, and those below it cover the rest.
    for (nth, run) in runs.iter().enumerate().rev() {
        let (colour, points) = (COLOURS[nth % COLOURS.len()], run.iter().copied());
        match marks {
            Marks::Lines => {
                let dot = if run.len() <= MAX_DOTS { 3 } else { 0 };
                let style = colour.stroke_width(2).filled();
                canvas.draw_series(LineSeries::new(points, style).point_size(dot))?
            }
            Marks::StackedAreas => canvas.draw_series(AreaSeries::new(points, 0.0, colour))?,
            Marks::Bars => {
                let width = 0.8 / runs.len() as f64;
                canvas.draw_series(points.map(|(x, y)| {
                    let left = x - 0.4 + nth as f64 * width;
                    Rectangle::new([(left, 0.0), (left + width, y)], colour.filled())
                }))?
            }
        };
    }
    Ok(())
}

/// Where each series' points lie along the axes.
fn positions(marks: Marks, x: Scale, y: Scale, series: &[Series]) -> Vec<Points> {
    let mut below: Vec<f64> = Vec::new();
    let mut runs = Vec::new();
    for Series { points, .. } in series {
        if marks != Marks::StackedAreas {
            below.clear();
        }
        below.resize(below.len().max(points.len()), 0.0);
        let finite = points.iter().zip(&mut below).filter(|(point, _)| point.1.is_finite());
        let placed = finite.map(|(point, top)| {
            *top += point.1;
            (x.position(point.0), y.position(*top))
        });
        runs.push(placed.filter(|point| point.0.is_finite() && point.1.is_finite()).collect());
    }
    runs
}

/// A range that holds all `values` and is never empty.
fn span(values: impl Iterator<Item = f64>) -> Range<f64> {
    let ends = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    match ends.unwrap_or_default() {
        (low, high) if high - low > 1e-9 * high.abs().max(1.0) => low..high,
        (0.0, _) => 0.0..1.0,
        (only, _) => only - 1.0..only + 1.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_any_string_stays_text() {
        let text = "</svg><script>&amp;";
        let axis = Axis { label: text, scale: Scale::Plain };
        let mut page = Page::new(text);
        page.heading(text).paragraph(text).table(&[text], [vec![text.to_string()]]);
        page.chart(Marks::Lines, axis, axis, &[Series::new(text, [(0.0, 1.0)])]).unwrap();
        assert!(!page.0.contains("<script"));
        assert_eq!(page.0.matches("&lt;/svg&gt;&lt;script&gt;&amp;amp;").count(), 9);
    }

    #[test]
    fn areas_stack_and_lines_do_not() {
        let series = [
            Series::new("", [(1.0, 1.0), (4.0, f64::NAN)]),
            Series::new("", [(1.0, 2.0), (4.0, 5.0)]),
        ];
        let placed = |marks| positions(marks, Scale::Sizes, Scale::Plain, &series);
        assert_eq!(placed(Marks::StackedAreas), [vec![(0.0, 1.0)], vec![(0.0, 3.0), (2.0, 5.0)]]);
        assert_eq!(placed(Marks::Lines)[1], [(0.0, 2.0), (2.0, 5.0)]);
    }

    #[test]
    fn empty_flat_and_broken_series_still_get_axes() {
        let axis = Axis { label: "tokens", scale: Scale::Whole };
        for points in [&[][..], &[(0.0, 0.0)], &[(7.0, 7.0); 2], &[(f64::NAN, f64::INFINITY)]] {
            for marks in [Marks::Lines, Marks::StackedAreas, Marks::Bars] {
                let svg = draw(marks, axis, axis, &[Series::new("", points.to_vec())]).unwrap();
                assert_eq!(svg.matches("tokens").count(), 2);
            }
        }
    }

    #[test]
    fn each_scale_writes_its_own_labels() {
        assert_eq!(Scale::Plain.show(0.1 + 0.2), "0.3");
        assert_eq!(Scale::Percent.show(0.07), "7%");
        assert_eq!([2000.0, 0.5].map(|at| Scale::Whole.show(at)), ["2,000", ""]);
        assert_eq!([22.0, 21.5].map(|at| Scale::Sizes.show(at)), ["4M", ""]);
    }
}
