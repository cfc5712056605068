// The heat maps: α over time, and from rank to rank.

import { Chart, MARGINS, nameAxis, numberAxis } from "./chart.js";
import { chooser, note, section } from "./elements.js";
import { palette } from "./theme.js";
import { counted, time } from "./units.js";

/** @import { Drawing } from "./chart.js" */
/** @import { Matrix, Report, TimeMap } from "./data.js" */

/**
 * Colours by the third value, which is a logarithm.
 * @param {number} least
 * @param {number} most
 * @param {(value: number) => string} unit
 */
function colourScale(least, most, unit) {
  const { ramp, faint } = palette();
  return {
    dimension: 2,
    min: Math.log10(least),
    max: Math.log10(most),
    text: [unit(most), unit(least)],
    inRange: { color: ramp },
    textStyle: { color: faint },
    orient: "horizontal",
    left: 0,
    top: 0,
    itemWidth: 10,
    hoverLink: false,
  };
}

/**
 * @param {TimeMap} map
 * @param {number} durationNs
 * @returns {Drawing}
 */
function overTime({ cells, column_ns, rows_per_decade }, durationNs) {
  /** @param {number} row */
  const edge = (row) => 10 ** (row / rows_per_decade);
  const decades = cells.map(([, row]) => Math.floor(row / rows_per_decade));
  const data = cells.map(([column, row, steps]) => ({
    value: [
      column * column_ns,
      edge(row),
      Math.log10(steps),
      (column + 1) * column_ns,
      edge(row + 1),
    ],
    tip: [
      counted(steps, "step"),
      `α from ${time(edge(row))} to ${time(edge(row + 1))}`,
      `between ${time(column * column_ns)} and ${time((column + 1) * column_ns)}`,
    ],
  }));
  /** @type {(item: { dataIndex: number }, api: { coord(at: number[]): number[], visual(name: string): string }) => object} */
  const renderItem = ({ dataIndex }, api) => {
    const [start, low, , end, high] = data[dataIndex].value;
    const [[x, y], [right, bottom]] = [api.coord([start, high]), api.coord([end, low])];
    const shape = { x, y, width: Math.max(right - x - 1, 1), height: Math.max(bottom - y - 1, 1) };
    return { type: "rect", shape, style: { fill: api.visual("color") } };
  };
  const [min, max] = [10 ** Math.min(...decades), 10 ** (Math.max(...decades) + 1)];
  const most = Math.max(2, ...cells.map((cell) => cell[2]));
  return {
    height: 300,
    grid: MARGINS,
    visualMap: colourScale(1, most, (steps) => counted(steps, "step")),
    xAxis: numberAxis("value", "time since the trace began", time, { min: 0, max: durationNs }),
    yAxis: numberAxis("log", "α", time, { min, max, nameRotate: 0 }),
    series: [{ type: "custom", data, renderItem, progressive: 0, encode: { x: 0, y: 1 } }],
  };
}

/** @param {Report} report */
export function timeSection({ over_time, hops, duration_ns }) {
  const maps = [
    ...over_time.map(([basis, map]) => ({ name: `all ${basis} hops`, map })),
    ...hops.each.map((hop) => ({ name: hop.name, map: hop.over_time })),
  ].filter(({ map }) => map.cells.length > 0);
  if (maps.length === 0) return null;
  let shown = maps[0].map;
  const chart = new Chart("Steps by when they began and by their α", () =>
    overTime(shown, duration_ns),
  );
  const choice = chooser(
    "Hop",
    maps.map(({ name }) => name),
    (index) => {
      shown = maps[index].map;
      chart.invalidate();
    },
  );
  const hint = note("A high cell is a slow step. In a blank column, no step was seen to begin.");
  return section("time", "Over time", choice, chart.figure, hint);
}

/**
 * A rare stall does not show in a p99, so the slowest step stands in where it tells cells further apart.
 * @param {Matrix} matrix
 */
export function tellingMeasure({ cells }) {
  const [p99, max] = [2, 3].map((at) => {
    const all = cells.map((cell) => Math.max(cell[at], 1));
    return Math.max(...all) / Math.min(...all);
  });
  return p99 < 10 && max > 2 * p99 ? "max" : "p99";
}

/**
 * @param {Matrix} matrix
 * @returns {Drawing}
 */
export function rankToRank(matrix) {
  const [{ ends, cells }, shown] = [matrix, tellingMeasure(matrix) === "max" ? 3 : 2];
  const { card, faint } = palette();
  const tails = cells.map((cell) => Math.max(cell[shown], 1));
  const data = cells.map(([from, to, p99, max, hops], at) => ({
    value: [to, from, Math.log10(tails[at])],
    tip: [
      `${ends[from]} → ${ends[to]}`,
      `α p99 ${time(p99)}${hops > 1 ? `, the highest of ${hops} hops` : ""}`,
      `α max ${time(max)}`,
    ],
  }));
  /** @param {{ dataIndex: number }} item */
  const formatter = ({ dataIndex }) => time(cells[dataIndex][shown]);
  const titled = { nameLocation: "middle", nameGap: 28, nameTextStyle: { color: faint } };
  // A narrower scale would make a small difference look like a large one.
  const [least, most] = [Math.min(...tails), Math.max(...tails)];
  return {
    height: Math.min(150 + ends.length * 28, 700),
    grid: ends.length <= 4 ? { ...MARGINS, width: 130 * ends.length } : MARGINS,
    visualMap: colourScale(least, Math.max(most, least * 10), time),
    xAxis: nameAxis(ends, { name: "receiver", ...titled }),
    yAxis: nameAxis(ends, { name: "sender", inverse: true, ...titled }),
    series: [
      {
        type: "heatmap",
        data,
        progressive: 0,
        label: { show: ends.length <= 8, formatter },
        itemStyle: { borderColor: card, borderWidth: 1 },
      },
    ],
  };
}
