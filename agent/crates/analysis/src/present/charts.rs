//! Charts, as SVG that plotters draws. They hold no text from the wire.

use std::ops::Range;

use borehole_model::{
    humanize::{self, count, date_time, local_time, period},
    time::{MINUTE, Window},
};
use maud::{Markup, PreEscaped, html};
use plotters::{coord::combinators::WithKeyPoints, coord::types::RangedCoordi64, prelude::*};

use crate::analyze::heat_map::{Column, FIRST_STEP_BITS, HeatMap, STEPS, round_length};

const WIDTH: u32 = 1100;
const TICKS: u64 = 8;
const MILLISECOND: u64 = 1_000_000;
/// The latency axis counts this many points for each doubling.
const POINTS: f64 = 1000.0;
/// These can be read on a light page and on a dark one.
const INK: RGBColor = RGBColor(128, 128, 128);
const BLUE: RGBColor = RGBColor(66, 133, 200);
const RED: RGBColor = RGBColor(221, 51, 51);
const HEAT: RGBColor = RGBColor(217, 95, 2);

type Axis = WithKeyPoints<RangedCoordi64>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

struct ValueAxis<'a> {
    range: Range<i64>,
    ticks: Vec<i64>,
    label: &'a dyn Fn(&i64) -> String,
}

fn milliseconds(nanoseconds: u64) -> i64 {
    (nanoseconds / MILLISECOND) as i64
}

/// Its ticks fall on round times of the local clock.
fn time_axis(window: Window) -> Axis {
    let step = milliseconds(round_length(window.length() / TICKS));
    let [since, until] = [window.since, window.until].map(milliseconds);
    let offset = i64::from(humanize::zone_offset(window.since)) * 1000;
    let first = (since + offset + step - 1) / step * step - offset;
    (since..until).with_key_points((first..=until).step_by(step as usize).collect())
}

/// Returns the SVG, and the pixels of the area within the axes.
fn draw(
    window: Window,
    height: u32,
    y: ValueAxis,
    fill: impl FnOnce(&mut Chart) -> Drawn,
) -> (Markup, [i32; 4]) {
    let pattern = match window.length() / MINUTE {
        0..8 => "%T",
        8..1440 => "%H:%M",
        _ => "%b %-d %H:%M",
    };
    let (mut svg, mut area) = (String::new(), [0; 4]);
    let all = || -> Drawn {
        let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        let mut chart = ChartBuilder::on(&root)
            .margin_top(10)
            .margin_right(40)
            .x_label_area_size(26)
            .y_label_area_size(76)
            .build_cartesian_2d(
                time_axis(window),
                y.range.clone().with_key_points(y.ticks.clone()),
            )?;
        chart
            .configure_mesh()
            .axis_style(INK)
            .bold_line_style(INK.mix(0.2))
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 16).into_font().color(&INK))
            .x_label_formatter(&|time| local_time(*time as u64 * MILLISECOND, pattern))
            .y_label_formatter(y.label)
            .draw()?;
        let (across, down) = chart.plotting_area().get_pixel_range();
        area = [across.start, down.start, across.end, down.end];
        fill(&mut chart)?;
        root.present()
    };
    all().expect("a string takes every write");
    (PreEscaped(svg), area)
}

fn caption(title: &str, window: Window) -> Markup {
    html! { figcaption { (title) " " small { (date_time(window.since)) " to " (date_time(window.until)) } } }
}

/// Its `data-` attributes let a script turn pixels into times and latencies.
pub fn heat_map(map: &HeatMap) -> Markup {
    let used = || (0..STEPS).filter(|step| map.columns.iter().any(|it| it.counts[*step] > 0.0));
    let lowest = used().next().unwrap_or(0);
    let steps = lowest..(used().next_back().unwrap_or(0) + 2).max(lowest + 8);
    let height_of = |step: usize| ((FIRST_STEP_BITS + step) as f64 * POINTS) as i64;
    let range = height_of(steps.start)..height_of(steps.end);
    let ticks = (5..13).flat_map(|power| [1, 3].map(|digit| digit * 10_u64.pow(power)));
    let ticks = ticks.map(|time| (((time as f64).log2() * POINTS) as i64, time));
    let ticks: Vec<_> = ticks.filter(|(at, _)| range.contains(at)).collect();
    let label = |at: &i64| match ticks.iter().find(|tick| tick.0 == *at).map_or(0, |tick| tick.1) {
        time @ ..1_000_000_000 => format!("{} ms", time as f64 / 1e6),
        time => format!("{} s", time / 1_000_000_000),
    };
    let most = map.columns.iter().flat_map(|column| column.counts).fold(1.0, f64::max);
    let cells = (0..).zip(&map.columns).flat_map(|(index, column)| {
        let [start, end] =
            [index, index + 1].map(|it| milliseconds(map.window.since + it * map.column_ns));
        column.counts.into_iter().enumerate().filter(|(_, held)| *held > 0.0).map(
            move |(step, held)| {
                // One slow request must show beside a million quick ones.
                let shade = 0.2 + 0.8 * held.ln_1p() / most.ln_1p();
                Rectangle::new(
                    [(start, height_of(step)), (end, height_of(step + 1))],
                    HEAT.mix(shade).filled(),
                )
            },
        )
    });
    let y = ValueAxis {
        range: range.clone(),
        ticks: ticks.iter().map(|it| it.0).collect(),
        label: &label,
    };
    let (svg, [left, top, right, bottom]) =
        draw(map.window, 300, y, |it| it.draw_series(cells).map(drop));
    let title = format!(
        "Requests by latency. A column is {}, and the darkest cell has {}.",
        period(map.column_ns),
        count(most as u64)
    );
    html! { figure.heat-map {
        (caption(&title, map.window))
        .surface role="img" aria-label="A heat map of latency over time"
            data-width=(WIDTH) data-left=(left) data-top=(top) data-right=(right) data-bottom=(bottom)
            data-since=(milliseconds(map.window.since)) data-until=(milliseconds(map.window.until))
            data-lowest=(range.start as f64 / POINTS) data-highest=(range.end as f64 / POINTS) { (svg) }
    } }
}

/// Lines of values over time, from zero. The second one is red.
pub fn lines(
    title: &str,
    window: Window,
    series: &[Vec<(u64, f64)>],
    unit: fn(f64) -> String,
) -> Markup {
    /// Values are drawn in thousandths, as the axes count in whole numbers.
    const SCALE: f64 = 1000.0;
    let most =
        series.iter().flatten().map(|(_, value)| value * SCALE).fold(SCALE, f64::max).min(1e17);
    let steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_i64.pow(power)));
    let step = steps.into_iter().find(|step| *step as f64 * 4.0 >= most).unwrap_or(1);
    let ticks: Vec<_> = (0..=(most / step as f64).ceil() as i64).map(|it| it * step).collect();
    let label = |value: &i64| unit(*value as f64 / SCALE);
    let y = ValueAxis { range: 0..ticks[ticks.len() - 1], ticks, label: &label };
    let (svg, _) = draw(window, 150, y, |chart| {
        series.iter().zip([BLUE, RED]).try_for_each(|(points, color)| {
            let points =
                points.iter().map(|(time, value)| (milliseconds(*time), (value * SCALE) as i64));
            chart.draw_series(LineSeries::new(points, color.stroke_width(2))).map(drop)
        })
    });
    html! { figure { (caption(title, window)) div role="img" aria-label=(title) { (svg) } } }
}

pub fn request_rates(map: &HeatMap) -> Markup {
    let rates = |value: fn(&Column) -> f64| {
        let middles =
            (0..).map(|index| map.window.since + index * map.column_ns + map.column_ns / 2);
        middles.zip(map.columns.iter().map(|it| value(it) * 1e9 / map.column_ns as f64)).collect()
    };
    let series = [rates(|it| it.counts.iter().sum()), rates(|it| it.errors)];
    lines("Requests a second, with errors in red.", map.window, &series, |rate| rate.to_string())
}
