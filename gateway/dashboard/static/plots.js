// The three plots, drawn by uPlot.

import { byId } from "./dom.js";

const LEAST = 0.01;
const MOST = 100;
const CLICK_RADIUS = 20;

const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const lines = { stroke: colour("line"), width: 1 };
const axis = (more) => ({ stroke: colour("quiet"), grid: lines, ticks: lines, ...more });
const clock = axis({ space: 80, values: (_, times) => times.map((t) => new Date(t * 1000).toTimeString().slice(0, 8)) });

function plot(id, height, options) {
  const holder = byId(id);
  const data = options.series.map(() => []);
  const made = new uPlot({ width: 300, height, cursor: { drag: { x: false } }, ...options }, data, holder);
  new ResizeObserver(() => made.setSize({ width: holder.clientWidth, height })).observe(holder);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => made.redraw(true, true));
  return made;
}

function drawSloBox(chart) {
  const { ctx, bbox } = chart;
  const [right, top] = [chart.valToPos(1, "x", true), chart.valToPos(1, "y", true)];
  const box = [bbox.left, top, right - bbox.left, bbox.top + bbox.height - top];
  ctx.save();
  ctx.fillStyle = ctx.strokeStyle = colour("good")();
  ctx.strokeRect(...box);
  ctx.globalAlpha = 0.08;
  ctx.fillRect(...box);
  ctx.restore();
}

export function scatter(onPick) {
  let points = [];
  const dots = (label, name, fill) => ({
    label, stroke: colour(name), paths: () => null,
    points: { show: true, size: 6, space: 0, fill: colour(fill) },
  });
  const times = (label) => axis({ label, labelFont: "13px system-ui", filter: (_, ticks) => ticks, values: (_, ticks) => ticks.map((n) => `${n}×`) });
  const chart = plot("scatter", 270, {
    scales: { x: { time: false, distr: 3, range: [LEAST, MOST] }, y: { distr: 3, range: [0.1, 10] } },
    axes: [{ ...times("TTFT"), splits: [0.01, 0.1, 1, 10, 100] }, { ...times("TPOT"), splits: [0.1, 0.3, 1, 3, 10] }],
    series: [{}, dots("in both SLOs", "good", "good"), dots("missed", "bad", "card")],
    legend: { live: false },
    cursor: { x: false, y: false, points: { show: false }, drag: { x: false } },
    hooks: { drawAxes: [drawSloBox] },
  });
  chart.over.addEventListener("click", ({ offsetX, offsetY }) => {
    const distance = ({ x, y }) => Math.hypot(chart.valToPos(x, "x") - offsetX, chart.valToPos(y, "y") - offsetY);
    const [nearest] = points.toSorted((a, b) => distance(a) - distance(b));
    if (nearest && distance(nearest) < CLICK_RADIUS) onPick(nearest);
  });
  return (answers) => {
    const within = (value, least, most) => Math.min(Math.max(value, least), most);
    points = answers
      .map(([timestamp, id, met, ttft, tpot]) => ({ timestamp, id, met, x: within(ttft, LEAST, MOST), y: within(tpot, 0.1, 10) }))
      .sort((a, b) => a.x - b.x);
    const heights = (met) => points.map((point) => (point.met === met ? point.y : null));
    chart.setData([points.map((point) => point.x), heights(true), heights(false)]);
  };
}

const line = (label, name, more) => ({ label, stroke: colour(name), width: 2, points: { show: false }, paths: uPlot.paths.stepped({ align: 1 }), ...more });
const fromZero = { range: (_, __, most) => [0, Math.max(most * 1.2, 4)] };

export function sliders() {
  const chart = plot("sliders", 140, {
    scales: { y: { range: [-0.03, 1.03] }, tokens: fromZero },
    axes: [
      clock,
      axis({ values: (_, shares) => shares.map((n) => `${Math.round(100 * n)}%`) }),
      axis({ scale: "tokens", side: 1, grid: { show: false }, values: (_, counts) => counts.map((n) => (n < 1000 ? n : `${n / 1000}k`)) }),
    ],
    series: [{}, line("prefill-heavy", "prefill"), line("decode-heavy", "decode", { dash: [6, 4] }), line("transfer cap, tokens", "other", { scale: "tokens", width: 1 })],
    legend: { live: false },
  });
  return (samples, fleet) => {
    const of = (name) => samples.map((sample) => sample.sliders[fleet]?.[name] ?? null);
    chart.setData([samples.map((sample) => sample.time), of("prefill_share"), of("decode_share"), of("transfer_cap_tokens")]);
  };
}

export function queue() {
  const chart = plot("queue", 190, {
    scales: { y: fromZero },
    axes: [clock, axis({ incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000] })],
    series: [{}, line("waiting", "other")],
    legend: { show: false },
  });
  return (samples) => chart.setData([samples.map((sample) => sample.time), samples.map((sample) => sample.queue)]);
}
