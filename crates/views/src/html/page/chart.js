// A chart that follows the theme and the window's width, and can be read with the keyboard.

import { element } from "./elements.js";
import { palette } from "./theme.js";
import { brief } from "./units.js";

/** @typedef {{ value: number[], tip: string[], [key: string]: unknown }} Datum Its tip's first line is a heading. */
/** @typedef {{ data: Datum[], silent?: boolean, [key: string]: unknown }} Series */
/** @typedef {{ height: number, series: Series[], zoomsOver?: number[], startsAt?: Datum, [key: string]: unknown }} Drawing */

const NARROWEST_ZOOM = 100;

/** @type {typeof import("echarts")} */
const library = Reflect.get(window, "echarts");
/** @type {Set<Chart>} */
const allCharts = new Set();
/** @type {Set<Chart>} */
const staleCharts = new Set();

/** One at a time, so that the page answers meanwhile. */
function drawNext() {
  const [next] = staleCharts;
  staleCharts.delete(next);
  if (staleCharts.size > 0) setTimeout(drawNext);
  next?.draw();
}

export function redrawCharts() {
  for (const chart of allCharts) chart.invalidate();
}

export function drawChartsNow() {
  redrawCharts();
  for (const chart of staleCharts) chart.draw();
  staleCharts.clear();
}

/** @param {{ data: Datum }} item */
function tooltip({ data: { tip } }) {
  const lines = tip.map((line, at) => element(at === 0 ? "strong" : "div", {}, line));
  return element("div", { class: "tip" }, ...lines);
}

export class Chart {
  /** @type {import("echarts").ECharts | undefined} */
  #instance;
  /** @type {Drawing | undefined} */
  #drawing;
  #cursor = -1;
  #plot = element("div", {
    class: "plot",
    tabindex: "0",
    role: "application",
    "aria-busy": "true",
  });
  #spoken = element("p", { class: "spoken", "aria-live": "polite" });
  #describe;

  /**
   * @param {string} title
   * @param {() => Drawing} describe Is asked again whenever the chart is redrawn.
   */
  constructor(title, describe) {
    this.#describe = describe;
    this.#plot.setAttribute("aria-label", `${title}. The arrow keys read its values.`);
    this.#plot.addEventListener("keydown", (event) => this.#press(event));
    this.figure = element("figure", {}, element("figcaption", {}, title), this.#plot, this.#spoken);
    new ResizeObserver(() => this.#instance?.resize()).observe(this.#plot);
    allCharts.add(this);
  }

  invalidate() {
    this.#drawing = this.#describe();
    this.#plot.style.height = `${this.#drawing.height}px`;
    this.#plot.setAttribute("aria-busy", "true");
    if (staleCharts.size === 0) setTimeout(drawNext);
    staleCharts.add(this);
  }

  draw() {
    if (!this.#drawing) return;
    const { ink, faint, line, card } = palette();
    const { height, zoomsOver: _, startsAt: __, ...option } = this.#drawing;
    this.#instance ??= library.init(this.#plot);
    this.#instance.resize({ height });
    this.#cursor = -1;
    const looks = { backgroundColor: card, borderColor: line, textStyle: { color: ink } };
    const frame = {
      animation: false,
      textStyle: { color: faint, fontFamily: getComputedStyle(document.body).fontFamily },
      tooltip: { formatter: tooltip, confine: true, transitionDuration: 0, ...looks },
    };
    this.#instance.setOption({ ...frame, ...option }, true);
    this.#plot.setAttribute("aria-busy", "false");
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const all = (this.#drawing?.series ?? []).flatMap(({ data, silent }, seriesIndex) =>
      silent ? [] : data.map((datum, dataIndex) => ({ datum, seriesIndex, dataIndex })),
    );
    const first = all.findIndex(({ datum }) => datum === this.#drawing?.startsAt);
    const isNew = this.#cursor < 0;
    const here = isNew ? Math.max(first, 0) : this.#cursor;
    const series = all[here]?.seriesIndex;
    const earlier = all.findLast((it) => it.seriesIndex < series) ?? all.at(-1);
    /** @type {Record<string, number | undefined>} */
    const moves = {
      ArrowRight: isNew ? here : here + 1,
      ArrowLeft: isNew && first >= 0 ? here : here - 1,
      ArrowDown: isNew
        ? here
        : Math.max(
            all.findIndex((it) => it.seriesIndex > series),
            0,
          ),
      ArrowUp: isNew ? here : all.findIndex((it) => it.seriesIndex === earlier?.seriesIndex),
      Home: 0,
      End: -1,
      "+": here,
      "-": here,
    };
    const wanted = moves[event.key];
    if (event.key === "Escape") this.#instance?.dispatchAction({ type: "hideTip" });
    if (wanted === undefined || all.length === 0 || event.altKey || event.ctrlKey || event.metaKey)
      return;
    event.preventDefault();
    this.#cursor = (wanted + all.length) % all.length;
    const { datum, seriesIndex, dataIndex } = all[this.#cursor];
    this.#zoomAround(datum.value[0], { "+": 2, "-": 0.5 }[event.key] ?? 1);
    this.#instance?.dispatchAction({ type: "showTip", seriesIndex, dataIndex });
    this.#spoken.textContent = datum.tip.join(", ");
  }

  /**
   * @param {number} centre
   * @param {number} factor
   */
  #zoomAround(centre, factor) {
    if (!this.#drawing?.zoomsOver || !this.#instance) return;
    const [min, max] = this.#drawing.zoomsOver;
    // The handles may have changed it since the last key.
    const [shown] = /** @type {{ start: number, end: number }[]} */ (
      this.#instance.getOption().dataZoom
    );
    const present = ((max - min) * (shown.end - shown.start)) / 100;
    const width = Math.min(max - min, Math.max(present / factor, NARROWEST_ZOOM));
    const startValue = Math.max(min, Math.min(centre - width / 2, max - width));
    this.#instance?.dispatchAction({ type: "dataZoom", startValue, endValue: startValue + width });
  }
}

/**
 * @param {"value" | "log"} type
 * @param {string} name
 * @param {(value: number) => string} unit
 */
export function numberAxis(type, name, unit, more = {}) {
  const { faint, line } = palette();
  return {
    type,
    name,
    nameLocation: "middle",
    nameGap: 28,
    nameTextStyle: { color: faint },
    axisLabel: { color: faint, formatter: brief(unit), hideOverlap: true },
    axisLine: { show: false, onZero: false },
    axisTick: { show: false },
    splitLine: { lineStyle: { color: line } },
    ...more,
  };
}

/** @param {string[]} names */
export function nameAxis(names, more = {}) {
  const { ink, line } = palette();
  return {
    type: "category",
    data: names,
    axisLabel: { color: ink, width: 190, overflow: "truncate", hideOverlap: true },
    axisLine: { onZero: false, lineStyle: { color: line } },
    axisTick: { show: false },
    ...more,
  };
}

export const MARGINS = { left: 8, right: 24, top: 34, bottom: 12, outerBoundsMode: "same" };

export function legend(more = {}) {
  const textStyle = { color: palette().ink };
  return {
    type: "scroll",
    top: 0,
    left: 0,
    icon: "roundRect",
    itemWidth: 12,
    itemHeight: 12,
    textStyle,
    ...more,
  };
}

/**
 * A bar for each row, made of its parts.
 * @param {{ name: string, parts: Record<string, number> }[]} rows
 * @param {Record<string, string>} colours
 * @param {string} quantity
 * @param {(value: number) => string} unit
 * @returns {Drawing}
 */
export function stackedBars(rows, colours, quantity, unit, scale = {}, withTotals = false) {
  const seen = Object.keys(colours).filter((part) => rows.some((row) => row.parts[part] > 0));
  const series = seen.map((part) => ({
    type: "bar",
    name: part,
    stack: "whole",
    barMaxWidth: 20,
    itemStyle: { color: colours[part], borderColor: palette().card, borderWidth: 0.5 },
    data: rows.flatMap(({ name, parts }, at) =>
      part in parts
        ? [{ value: [parts[part], at], tip: [name, `${part}: ${unit(parts[part])}`] }]
        : [],
    ),
  }));
  // A bar that is a hundredth of its neighbour looks like none without its figure.
  const totals = {
    type: "scatter",
    silent: true,
    symbolSize: 0,
    label: { show: true, position: "right", color: palette().ink, formatter: "{b}" },
    data: rows.map(({ parts }, at) => {
      const total = Object.values(parts).reduce((sum, part) => sum + part, 0);
      return { name: unit(total), value: [total, at], tip: [] };
    }),
  };
  return {
    height: 100 + rows.length * (rows.length > 8 ? 20 : 32),
    grid: { ...MARGINS, right: withTotals ? 64 : MARGINS.right },
    legend: legend(),
    xAxis: numberAxis("value", quantity, unit, scale),
    yAxis: nameAxis(
      rows.map((row) => row.name),
      { inverse: true },
    ),
    series: withTotals ? [...series, totals] : series,
  };
}
