// Each hop's α: its parts, and its distribution.

import { Chart, MARGINS, numberAxis, stackedBars } from "./chart.js";
import { chooser, columns, folded, note, section, table } from "./elements.js";
import { rankToRank, tellingMeasure } from "./heat.js";
import { CAUSE_COLOURS, PHASE_COLOURS, palette } from "./theme.js";
import { count, counted, percent, time } from "./units.js";

/** @import { Drawing } from "./chart.js" */
/** @import { Hop, Hops, Parts } from "./data.js" */

/** On a logarithmic axis a bar needs a foot below 1, or one step would have no height. */
const HISTOGRAM_FOOT = 0.5;

/**
 * @param {Parts} parts
 * @param {(name: string, ns: number) => number} change
 */
const mapParts = (parts, change) =>
  Object.fromEntries(Object.entries(parts).map(([name, ns]) => [name, change(name, ns)]));

/** @param {Hop[]} hops */
function byPhase(hops) {
  const rows = hops.map(({ name, alpha_ns: { phases, phase_spread } }) => ({
    name,
    parts: mapParts(phases, (phase, ns) => Math.floor(ns / phase_spread[phase].steps)),
  }));
  return stackedBars(rows, PHASE_COLOURS, "mean time in a step", time);
}

/** @param {Hop[]} hops */
function byCause(hops) {
  const rows = hops.map(({ name, alpha_ns: { causes, total } }) => ({
    name,
    parts: mapParts(causes ?? {}, (_, ns) => ns / (total || 1)),
  }));
  return stackedBars(rows, CAUSE_COLOURS, "share of α", percent, { max: 1 });
}

/** @param {Hops} hops */
export function hopsSection({ each, cut, overview, phases, causes, sides, matrix }) {
  if (each.length === 0) return null;
  return section(
    "hops",
    "Hops",
    table(overview),
    note(cut),
    columns(
      phases && new Chart("Mean α by phase", () => byPhase(each)).figure,
      causes && new Chart("α by cause", () => byCause(each)).figure,
    ),
    note(!causes && "α has no causes here, since the scheduler was not seen."),
    folded("The phases as a table", table(phases)),
    folded("The causes as a table", table(causes)),
    folded("Local against remote steps", table(sides)),
    matrix.cells.length > 0 &&
      new Chart(`α ${tellingMeasure(matrix)} from rank to rank`, () => rankToRank(matrix)).figure,
    note(matrix.is_cut && `These are the ${matrix.ends.length} ends of the worst hops.`),
  );
}

/**
 * The same for every hop, so that they can be compared.
 * @param {Hop[]} hops
 */
function alphaAxis(hops, more = {}) {
  const buckets = hops.flatMap((hop) => hop.alpha_ns.histogram);
  const min = 10 ** Math.floor(Math.log10(Math.min(...buckets.map((it) => it.from_ns || 1))));
  const max = 10 ** Math.ceil(Math.log10(Math.max(...buckets.map((it) => it.to_ns))));
  return numberAxis("log", "α", time, { min, max, ...more });
}

/**
 * @param {Hop[]} hops
 * @param {Hop} chosen
 * @returns {Drawing}
 */
function histogram(hops, chosen) {
  const buckets = chosen.alpha_ns.histogram;
  const data = buckets.map(({ from_ns, to_ns, steps }) => ({
    value: [from_ns || 1, steps, to_ns],
    tip: [counted(steps, "step"), `α from ${time(from_ns)} to ${time(to_ns)}`],
  }));
  /** @type {(item: { dataIndex: number }, api: { coord(at: number[]): number[] }) => object} */
  const renderItem = ({ dataIndex }, api) => {
    const [from, steps, to] = data[dataIndex].value;
    const [[x, y], [right, foot]] = [api.coord([from, steps]), api.coord([to, HISTOGRAM_FOOT])];
    const shape = { x, y, width: Math.max(right - x - 1, 1), height: foot - y };
    return { type: "rect", shape, style: { fill: palette().accent } };
  };
  const max = 10 ** Math.ceil(Math.log10(Math.max(10, ...buckets.map((it) => it.steps))));
  const { p50, p99 } = chosen.alpha_ns;
  const markLine = {
    silent: true,
    symbol: "none",
    lineStyle: { color: palette().ink },
    label: { color: palette().ink, formatter: "{b}" },
    // Their labels turn away from each other, as the two may be close.
    data: Object.entries({ p50, p99 }).map(([name, ns], at) => ({
      name: `${name} ${time(ns ?? 0)}`,
      xAxis: Math.max(ns ?? 1, 1),
      label: { align: at === 0 ? "right" : "left", padding: [0, 4] },
    })),
  };
  return {
    height: 280,
    grid: { ...MARGINS, top: 26 },
    xAxis: alphaAxis(hops),
    yAxis: numberAxis("log", "steps", (steps) => (steps < 1 ? "" : count(steps)), {
      min: HISTOGRAM_FOOT,
      max,
    }),
    series: [{ type: "custom", data, renderItem, markLine, encode: { x: 0, y: 1 } }],
  };
}

/** @param {number} at */
const percentileName = (at) =>
  `p${Number(at.toFixed(Math.max(0, Math.ceil(1 - Math.log10(100 - at)))))}`;

/**
 * @param {Hop[]} hops
 * @param {Hop} chosen
 * @returns {Drawing}
 */
function percentiles(hops, chosen) {
  const { accent, faint } = palette();
  const series = hops.map((hop) => ({
    type: "line",
    silent: hop !== chosen,
    showSymbol: hop === chosen,
    symbol: "circle",
    symbolSize: 5,
    z: hop === chosen ? 3 : 2,
    color: hop === chosen ? accent : faint,
    lineStyle: hop === chosen ? { width: 2.5 } : { width: 1, opacity: 0.5 },
    data: hop.curve.map(([at, ns]) => ({
      value: [100 / (100 - at), Math.max(ns, 1)],
      tip: [hop.name, `${percentileName(at)}: ${time(ns)}`],
    })),
  }));
  return {
    height: 280,
    grid: { ...MARGINS, top: 14 },
    xAxis: numberAxis("log", "percentile", (oneIn) => percentileName(100 - 100 / oneIn), {
      min: 1,
    }),
    yAxis: alphaAxis(hops, { nameRotate: 0 }),
    series,
  };
}

/** @param {Hop[]} all */
export function spreadSection(all) {
  const hops = all.filter((hop) => hop.alpha_ns.histogram.length > 0);
  if (hops.length === 0) return null;
  const tails = hops.map((hop) => hop.alpha_ns.p99 ?? 0);
  let chosen = hops[0];
  const charts = [
    new Chart("Histogram", () => histogram(hops, chosen)),
    new Chart("Percentiles, with the other hops in grey", () => percentiles(hops, chosen)),
  ];
  /** @param {number} index */
  const show = (index) => {
    chosen = hops[index];
    for (const chart of charts) chart.invalidate();
  };
  const choice = chooser(
    "Hop",
    hops.map((hop) => hop.name),
    show,
    tails.indexOf(Math.max(...tails)),
  );
  return section("spread", "Distribution", choice, columns(...charts.map((chart) => chart.figure)));
}
