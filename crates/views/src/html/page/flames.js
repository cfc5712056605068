// Flame graphs of the blamed ranks and of the others, one above the other.

import { element, note, section } from "./elements.js";

/** @import { Bar, Diagnosis, Flame } from "./data.js" */

const FLAME_ROW_PX = 20;
/** A bar is marked if the other side has this much less of it, and half as much at most. */
const MARKED_EXCESS = 0.05;

/** @param {number} share */
const wholePercent = (share) => `${Math.round(100 * share)} %`;

/** @param {Flame} flame */
function flameGraph({ bars, ranks, is_blamed }) {
  const told = element("p", { class: "note told", "aria-live": "polite" });
  const graph = element("div", { class: is_blamed ? "flame blamed" : "flame" });
  /** @param {Pick<Bar, "start" | "share">} view */
  const zoom = (view) => {
    for (const [bar, button] of drawn) {
      const from = Math.max(0, (bar.start - view.start) / view.share);
      const to = Math.min(1, (bar.start + bar.share - view.start) / view.share);
      button.hidden = to - from < 1e-6;
      button.style.left = `${100 * from}%`;
      button.style.width = `${100 * (to - from)}%`;
    }
  };
  const whole = { start: 0, share: 1 };
  /** @type {Pick<Bar, "start" | "share">} */
  let view = whole;
  /** @type {[Bar, HTMLButtonElement][]} */
  const drawn = bars.map((bar) => {
    const isMarked = bar.share - bar.others >= Math.max(MARKED_EXCESS, bar.others);
    const classes = [bar.own && "own", isMarked && "marked"].filter(Boolean).join(" ");
    const text = `${bar.name}: ${wholePercent(bar.share)} here, ${wholePercent(bar.others)} on the other side`;
    const attributes = { type: "button", class: classes, tabindex: bar.own ? "0" : "-1" };
    const button = element("button", attributes, bar.name);
    button.style.top = `${bar.depth * FLAME_ROW_PX}px`;
    for (const event of ["pointerenter", "focus"]) {
      button.addEventListener(event, () => told.replaceChildren(text));
    }
    button.addEventListener("click", () => {
      view = view === bar ? whole : bar;
      zoom(view);
    });
    return [bar, button];
  });
  zoom(whole);
  graph.append(...drawn.map(([, button]) => button));
  graph.style.height = `${(1 + Math.max(...bars.map((bar) => bar.depth))) * FLAME_ROW_PX}px`;
  const title = `${is_blamed ? "At fault" : "The others"}${ranks && `: ${/^\d+$/.test(ranks) ? "rank" : "ranks"} ${ranks}`}`;
  const frame = element("div", { class: "flames" }, graph);
  return element("div", {}, element("h3", {}, title), frame, told);
}

/** @param {Diagnosis} diagnosis */
export function flamesSection({ flames }) {
  const terms =
    "Each bar is a function, under its caller, and as wide as its share of the samples. Your own are bold. " +
    "What one side does far more than the other is coloured. Click a bar to zoom in, and again to zoom out.";
  return flames.length > 0 && section("stacks", "Stacks", note(terms), ...flames.map(flameGraph));
}
