// Light and dark. The hues are Okabe and Ito's, which stay apart for colour-blind readers.

import { element } from "./elements.js";

const HUES = {
  sky: "#56b4e9",
  orange: "#e69f00",
  blue: "#0072b2",
  vermilion: "#d55e00",
  green: "#009e73",
  pink: "#cc79a7",
  yellow: "#f0e442",
  slate: "#8795a7",
  mist: "#c3ccd8",
};

/** @type {Record<string, string>} */
export const PHASE_COLOURS = {
  pickup: HUES.sky,
  doorbell: HUES.orange,
  queued: HUES.mist,
  size: HUES.slate,
  flight: HUES.blue,
  poll: HUES.pink,
  flush: HUES.green,
  handoff: HUES.yellow,
};

/** @type {Record<string, string>} */
export const CAUSE_COLOURS = {
  running: HUES.slate,
  preempted: HUES.vermilion,
  throttled: HUES.orange,
  wakeup: HUES.sky,
  migration: HUES.green,
  irq: HUES.yellow,
  tracer: HUES.pink,
  unexplained: HUES.blue,
};

export const ALARM = HUES.vermilion;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let isPrinting = false;

/** @returns {boolean} */
function isDark() {
  if (isPrinting) return false;
  const chosen = document.documentElement.dataset.theme;
  return chosen ? chosen === "dark" : systemIsDark.matches;
}

/** What a chart needs of the present theme. The ramp runs from faint to strong. */
export function palette() {
  const ramp = ["#cfe3f2", "#7db7dc", "#2f7fb8", "#174a7e", "#0b2140"];
  return isDark()
    ? {
        ink: "#e6eaf0",
        faint: "#9aa6b6",
        line: "#2c3542",
        card: "#171c24",
        accent: HUES.sky,
        ramp: ["#27496d", "#2f7fb8", "#7db7dc", "#cfe3f2", "#fff7c2"],
      }
    : {
        ink: "#18202b",
        faint: "#566374",
        line: "#e1e6ec",
        card: "#ffffff",
        accent: HUES.blue,
        ramp,
      };
}

/** @param {() => void} redraw */
export function themeButton(redraw) {
  const button = element("button", { type: "button", id: "theme" });
  const follow = () => {
    button.textContent = isDark() ? "Light theme" : "Dark theme";
    redraw();
  };
  button.addEventListener("click", () => {
    document.documentElement.dataset.theme = isDark() ? "light" : "dark";
    follow();
  });
  systemIsDark.addEventListener("change", follow);
  follow();
  return button;
}

/**
 * Paper is white whatever the theme.
 * @param {() => void} redraw Must be done when it returns.
 */
export function printInLight(redraw) {
  for (const name of ["beforeprint", "afterprint"]) {
    addEventListener(name, () => {
      isPrinting = name === "beforeprint";
      redraw();
    });
  }
}
