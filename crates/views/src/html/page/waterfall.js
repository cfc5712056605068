// One step among its neighbours, above the CPUs that their threads ran on.

import { Chart, legend, MARGINS, nameAxis, numberAxis } from "./chart.js";
import { chooser, element, facts, note, section } from "./elements.js";
import { ALARM, PHASE_COLOURS, palette } from "./theme.js";
import { bytes, moment, time } from "./units.js";

/** @import { Datum, Drawing } from "./chart.js" */
/** @import { LaneStep, Parts, Scene } from "./data.js" */
/** @typedef {Datum & { band: number[], text: string, isMinor?: boolean, isCulprit?: boolean }} Bar Its band is its top and height, as shares of the lane's. */

const MOST_ROWS_IN_A_LANE = 4;
const TURN_LOOKS = {
  own: { name: "the step's threads", fill: "#44546a", text: "#fff" },
  job: { name: "rest of the job", fill: "#aab6c5", text: "#111" },
  other: { name: "other tasks", fill: ALARM, text: "#fff" },
  interrupt: { name: "interrupts", fill: "#7a3fa0", text: "#fff" },
  short: { name: "many short turns", fill: "#f2a679", text: "#111" },
  idle: { name: "idle", fill: "#e3f1ea", text: "#111" },
  unrecorded: { name: "not recorded", fill: "#e8e0cf", text: "#111" },
};

/** @param {Scene} scene */
export const sceneName = ({ name, step }) =>
  `${name} at ${moment(step.start_ns)}, α ${time(step.alpha_ns)}`;

/** @param {LaneStep} step */
const spanOf = ({ stages }) => [stages[0][1], stages[stages.length - 1][2]];

/**
 * Steps that are in flight together get a row each.
 * @param {LaneStep[]} steps
 */
function inRows(steps) {
  /** @type {number[]} */
  const ends = [];
  const placed = steps
    .toSorted((one, other) => spanOf(one)[0] - spanOf(other)[0])
    .map((step) => {
      const [start, end] = spanOf(step);
      let row = ends.findIndex((free) => free <= start);
      if (row < 0)
        row = ends.length < MOST_ROWS_IN_A_LANE ? ends.length : ends.indexOf(Math.min(...ends));
      ends[row] = Math.max(end, ends[row] ?? 0);
      return { step, row };
    });
  return placed.map(({ step, row }) => ({ step, band: [row / ends.length, 1 / ends.length] }));
}

/**
 * @param {string} name
 * @param {Bar[]} data
 * @param {string} fill
 * @param {string} textColour
 */
function barSeries(name, data, fill, textColour) {
  /** @type {(item: { dataIndex: number, coordSys: { x: number, width: number } }, api: { coord(at: number[]): number[], size(of: number[]): number[] }) => object | undefined} */
  const renderItem = ({ dataIndex, coordSys }, api) => {
    const { value, band, text, isMinor } = data[dataIndex];
    const [[left, middle], [right]] = [
      api.coord([value[0], value[2]]),
      api.coord([value[1], value[2]]),
    ];
    const [x, end] = [Math.max(left, coordSys.x), Math.min(right, coordSys.x + coordSys.width)];
    // A step that is too short to see takes the colour of its longest stage.
    if (end < x || (isMinor && end - x < 1)) return undefined;
    const lane = api.size([0, 1])[1] * 0.74;
    const shape = {
      x,
      y: middle + lane * (band[0] - 0.5),
      // A gap tells long neighbours of one colour apart.
      width: end - x > 8 ? end - x - 1 : Math.max(end - x, 1),
      height: lane * band[1],
    };
    const fits = shape.width > 48 && shape.height > 11;
    const label = {
      text: fits ? text : "",
      fill: textColour,
      fontSize: 12,
      width: shape.width - 8,
      overflow: "truncate",
    };
    return {
      type: "rect",
      shape,
      style: { fill },
      textContent: { style: label },
      textConfig: { position: "inside" },
    };
  };
  return { type: "custom", name, data, renderItem, color: fill, encode: { x: [0, 1], y: 2 } };
}

/**
 * @param {Scene} scene
 * @returns {Drawing}
 */
function waterfall(scene) {
  const [zero, { faint, line }] = [scene.step.start_ns, palette()];
  const cpus = [...new Set(scene.turns.map((turn) => turn.cpu))].sort((one, other) => one - other);
  const spotlit = scene.lanes.flatMap(({ steps }) => steps.filter((step) => step.is_spotlit));
  const stepLanes = [
    { name: `this step, ${scene.name}`, steps: spotlit },
    ...scene.lanes.map(({ name, steps }) => ({
      name,
      steps: steps.filter((it) => !it.is_spotlit),
    })),
  ];
  const steps = stepLanes.flatMap(({ name, steps }, lane) =>
    inRows(steps).map((it) => ({ ...it, name, lane })),
  );
  const stages = Object.entries(PHASE_COLOURS).map(([phase, fill]) => {
    const bars = steps.flatMap(({ step, band, name, lane }) =>
      step.stages
        .filter(([stage, start, end]) => stage === phase && start < end)
        .map(([, start, end]) => {
          const text = `${phase} ${time(end - start)}`;
          const tip = [text, `${name} at ${moment(spanOf(step)[0])}`, `α ${time(step.alpha_ns)}`];
          const isMinor = step.stages.some(([, from, to]) => to - from > end - start);
          return { value: [start - zero, end - zero, lane], band, text, tip, isMinor };
        }),
    );
    return barSeries(phase, bars, fill, phase === "flight" ? "#fff" : "#111");
  });
  const turns = Object.entries(TURN_LOOKS).map(([kind, { name, fill, text }]) => {
    const bars = scene.turns
      .filter((turn) => turn.kind === kind)
      .map(({ cpu, name, span: [start, end] }) => ({
        value: [start - zero, end - zero, stepLanes.length + cpus.indexOf(cpu)],
        band: kind === "interrupt" ? [0.7, 0.3] : [0, 1],
        text: kind === "other" ? `${name} · ${time(end - start)}` : name,
        isCulprit: kind !== "own" && !!scene.step.culprit && name.includes(scene.step.culprit),
        tip: [
          name,
          `${["idle", "unrecorded"].includes(kind) ? "" : "seen "}on CPU ${cpu} for ${time(end - start)}`,
          `from ${moment(start)}`,
        ],
      }));
    return barSeries(name, bars, fill, text);
  });
  const series = [...stages, ...turns].filter(({ data }) => data.length > 0);
  const lanes = [...stepLanes.map((lane) => lane.name), ...cpus.map((cpu) => `CPU ${cpu}`)];
  const [min, max] = scene.span.map((ns) => ns - zero);
  const xAxis = numberAxis("value", "time since this step began", time, { min, max });
  const slider = {
    height: 14,
    bottom: 4,
    showDetail: false,
    showDataShadow: false,
    brushSelect: false,
  };
  const culprits = turns.flatMap(({ data }) => data).filter((bar) => bar.isCulprit);
  culprits.sort(({ value: one }, { value: other }) => other[1] - other[0] - (one[1] - one[0]));
  return {
    startsAt: culprits[0],
    zoomsOver: [min, max],
    height: 116 + lanes.length * (lanes.length > 8 ? 26 : 34),
    grid: { ...MARGINS, bottom: 30 },
    legend: legend({ data: series.map(({ name }) => name) }),
    xAxis: {
      ...xAxis,
      axisLabel: { ...xAxis.axisLabel, showMinLabel: false, showMaxLabel: false },
    },
    yAxis: nameAxis(lanes, { inverse: true }),
    dataZoom: [
      {
        type: "slider",
        filterMode: "none",
        borderColor: line,
        handleStyle: { borderColor: faint },
        ...slider,
      },
    ],
    series,
  };
}

/** @param {Parts} parts */
function largestParts(parts) {
  const largest = Object.entries(parts).sort((one, other) => other[1] - one[1]);
  const shown = largest.filter(([, ns]) => ns > largest[0][1] / 20).slice(0, 3);
  return shown.map(([name, ns]) => `${name} ${time(ns)}`).join(", ");
}

/** @param {Scene} scene */
function sceneFacts({ step }) {
  const marks = [step.estimated && "estimated", step.perturbed && "timed under uprobes"];
  /** @type {[string, string | null][]} */
  const all = [
    ["α", [time(step.alpha_ns), ...marks].filter(Boolean).join(", ")],
    ["Size", step.bytes === null ? null : bytes(step.bytes)],
    ["Mostly in", largestParts(step.phases)],
    ["Because", step.causes && largestParts(step.causes)],
    ["Taken by", step.culprit],
  ];
  return facts(all.flatMap(([name, value]) => (value ? [[name, value]] : [])));
}

/**
 * The section, and a way to make links to each of its steps.
 * @param {Scene[]} scenes
 */
export function stepsSection(scenes) {
  let scene = scenes[0];
  const chart = new Chart("Steps by hop, and who had the CPUs", () => waterfall(scene));
  const [above, below] = [element("div"), element("div")];
  const remembered = Number(/^#step-(\d+)$/.exec(location.hash)?.[1] ?? 0);
  /** @param {number} index */
  const show = (index) => {
    scene = scenes[index];
    above.replaceChildren(sceneFacts(scene));
    const keys =
      "To zoom, drag the handles, or press + and −. The first arrow key goes to the task that took the CPU.";
    const cpus =
      scene.turns.length > 0
        ? keys
        : "The trace does not tell who had the CPUs here. To zoom, drag the handles, or press + and −.";
    const thinned = scene.is_thinned
      ? " The shortest steps or turns did not fit, and count as not recorded."
      : "";
    below.replaceChildren(note(cpus + thinned) ?? "");
    chart.invalidate();
  };
  const choice = chooser(
    "Step",
    scenes.map(sceneName),
    show,
    remembered < scenes.length ? remembered : 0,
  );
  const list = /** @type {HTMLSelectElement} */ (choice.control);
  // The address keeps the choice, for a reload and for a link.
  list.addEventListener("change", () =>
    history.replaceState(null, "", `#step-${list.selectedIndex}`),
  );
  const whole = section("steps", "Slow steps", choice, above, chart.figure, below);
  /** @param {number} index */
  const linkTo = (index) => {
    const link = element("a", { href: `#step-${index}` }, sceneName(scenes[index]));
    link.addEventListener("click", (event) => {
      event.preventDefault();
      list.selectedIndex = index;
      list.dispatchEvent(new Event("change"));
      whole.scrollIntoView();
      whole.focus();
    });
    return link;
  };
  return { whole, linkTo };
}
