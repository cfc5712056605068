// The ranks against time: over the whole trace, and in one slow collective.

import { legend, MARGINS, nameAxis, numberAxis } from "./chart.js";
import { ALARM, palette } from "./theme.js";
import { time } from "./units.js";

/** @import { Datum, Drawing } from "./chart.js" */
/** @import { Episode, RankRow, Ranks } from "./data.js" */
/** @typedef {{ name: string, rows: number[] }} Band One line of a picture, for one rank or several. */

const MOST_BANDS = 32;

/** @param {RankRow} row */
export const rankName = ({ rank, pid }) => (rank === null ? `pid ${pid}` : `rank ${rank}`);

/**
 * All ranks, of which those that are singled out keep a line to themselves.
 * @param {RankRow[]} rows
 * @param {number[]} singled
 * @returns {Band[]}
 */
export function bandsOf(rows, singled) {
  const size = Math.ceil(rows.length / MOST_BANDS);
  /** @type {number[][]} */
  const groups = [];
  for (const row of rows.keys()) {
    const last = groups.at(-1);
    const joins = last && last.length < size && ![row, last[0]].some((it) => singled.includes(it));
    if (joins) last.push(row);
    else groups.push([row]);
  }
  return groups.map((group) => {
    const [first, last] = [rows[group[0]], rows[group[group.length - 1]]];
    const several = `ranks ${first.rank ?? "?"}–${last.rank ?? "?"}`;
    return { name: group.length > 1 ? several : rankName(first), rows: group };
  });
}

/**
 * @param {string} name
 * @param {string} fill
 * @param {Datum[]} data Each value is a start, an end, a band and a strength.
 */
function spanSeries(name, fill, data) {
  /** @type {(item: { dataIndex: number }, api: { coord(at: number[]): number[], size(of: number[]): number[] }) => object} */
  const renderItem = ({ dataIndex }, api) => {
    const [start, end, band, opacity] = data[dataIndex].value;
    const [[x, middle], [right]] = [api.coord([start, band]), api.coord([end, band])];
    const height = api.size([0, 1])[1] * 0.8;
    const shape = { x, y: middle - height / 2, width: Math.max(right - x, 2), height };
    return { type: "rect", shape, style: { fill, opacity } };
  };
  const encode = { x: [0, 1], y: 2 };
  return { type: "custom", name, data, renderItem, color: fill, progressive: 0, encode };
}

/**
 * @param {Band[]} bands
 * @param {ReturnType<typeof spanSeries>[]} series The blamed rank's last.
 * @param {object} xAxis
 * @returns {Drawing}
 */
function banded(bands, series, xAxis) {
  const names = nameAxis(
    bands.map((band) => band.name),
    { inverse: true },
  );
  return {
    height: 96 + bands.length * (bands.length > 8 ? 16 : 30),
    grid: MARGINS,
    legend: legend(),
    xAxis,
    yAxis: { ...names, axisLabel: { ...names.axisLabel, interval: 0, hideOverlap: false } },
    series,
    startsAt: series[series.length - 1].data[0],
  };
}

/**
 * @param {Ranks} ranks
 * @param {Band[]} bands
 */
export function overWholeTrace({ rows, column_ns }, bands) {
  /** @type {(layer: "late" | "waited", did: string) => Datum[]} */
  const cells = (layer, did) => {
    const worst = bands.flatMap((band, at) =>
      rows[0][layer].map((_, column) => {
        const row = band.rows.reduce((a, b) =>
          rows[b][layer][column] > rows[a][layer][column] ? b : a,
        );
        return { at, column, row: rows[row], percent: rows[row][layer][column] };
      }),
    );
    const most = worst.reduce((most, cell) => Math.max(most, cell.percent), 10);
    // Every job has a little skew, which would cover the picture.
    const shown = worst.filter(({ percent }) => percent > most / 10);
    return shown.map(({ at, column, row, percent }) => ({
      value: [column * column_ns, (column + 1) * column_ns, at, 0.15 + (0.85 * percent) / most],
      tip: [
        `${rankName(row)} on ${row.host}`,
        `${did} for ${percent} % of the time`,
        `between ${time(column * column_ns)} and ${time((column + 1) * column_ns)}`,
      ],
    }));
  };
  const late = cells("late", "kept others waiting");
  // The keyboard starts at the first: the worst moment of the rank that was late for longest.
  const totals = bands.map((band) => Math.max(...band.rows.map((row) => rows[row].late_ns)));
  late.sort(
    ({ value: one }, { value: other }) => totals[other[2]] - totals[one[2]] || other[3] - one[3],
  );
  const series = [
    spanSeries("waiting", palette().accent, cells("waited", "waited")),
    spanSeries("keeping others waiting", ALARM, late),
  ];
  const scale = { min: 0, max: rows[0].late.length * column_ns };
  return banded(
    bands,
    series,
    numberAxis("value", "time since the first trace began", time, scale),
  );
}

/**
 * @param {RankRow[]} rows
 * @param {Band[]} bands
 * @param {Episode} episode
 */
export function inOneCollective(rows, bands, { visits, late }) {
  const spans = new Map(visits.map(([row, from, to]) => [row, [from, to]]));
  const bars = bands.flatMap((band, at) => {
    const own = band.rows.flatMap((row) => spans.get(row) ?? []);
    const [from, to] = [Math.min(...own), Math.max(...own)];
    const where = band.rows.length === 1 ? ` on ${rows[band.rows[0]].host}` : "";
    const tip = [band.name + where, `arrived after ${time(from)}`, `left after ${time(to)}`];
    return own.length > 0 ? [{ value: [from, to, at, 1], tip }] : [];
  });
  /** @param {Datum} bar */
  const isLate = (bar) => late !== null && bands[bar.value[2]].rows.includes(late);
  const series = [
    spanSeries(
      "in the collective",
      palette().accent,
      bars.filter((bar) => !isLate(bar)),
    ),
    spanSeries("the rank that they waited for", ALARM, bars.filter(isLate)),
  ];
  return banded(
    bands,
    series,
    numberAxis("value", "time since the first rank arrived", time, { min: 0 }),
  );
}
