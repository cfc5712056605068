// A step's time against its size, with the line that the α-β model fits.

import { Chart, legend, MARGINS, numberAxis } from "./chart.js";
import { facts, note, section } from "./elements.js";
import { ALARM, palette } from "./theme.js";
import { bytes, rate, time } from "./units.js";

/** @import { Drawing } from "./chart.js" */
/** @import { Segment, Sweep } from "./data.js" */

/** A straight line is a curve on logarithmic axes. */
const POINTS_OF_A_SEGMENT = 24;

/** @param {Segment} segment */
function fittedLine({ from_bytes, to_bytes, latency_us, us_per_byte }) {
  const data = Array.from({ length: POINTS_OF_A_SEGMENT }, (_, at) => {
    const size = from_bytes * (to_bytes / from_bytes) ** (at / (POINTS_OF_A_SEGMENT - 1));
    return { value: [size, Math.max((latency_us + us_per_byte * size) * 1000, 1)], tip: [] };
  });
  return { type: "line", name: "fitted", data, color: ALARM, showSymbol: false, silent: true };
}

/**
 * @param {Sweep} sweep
 * @returns {Drawing}
 */
function timeAgainstSize({ rows, fit }) {
  const data = rows.map(({ size, time_us }) => ({
    value: [size, Math.max(time_us * 1000, 1)],
    tip: [bytes(size), `median ${time(time_us * 1000)}`],
  }));
  const medians = { type: "scatter", name: "median step", data, color: palette().accent, z: 3 };
  return {
    height: 320,
    grid: MARGINS,
    legend: legend(),
    xAxis: numberAxis("log", "size of a step", bytes),
    yAxis: numberAxis("log", "α and the size term", time),
    series: [medians, ...fit.segments.map(fittedLine)],
  };
}

/** @param {Sweep[]} sweeps */
export function sizesSection(sweeps) {
  const parts = sweeps.flatMap((sweep) => {
    const { alpha_us, beta_gb_s, notes, outlier_bytes } = sweep.fit;
    return [
      facts([
        ["α", alpha_us === null ? "unknown" : time(alpha_us * 1000)],
        ["β", beta_gb_s === null ? "unknown" : rate(beta_gb_s * 1e9)],
      ]),
      new Chart(`Time against size, of ${sweep.name}`, () => timeAgainstSize(sweep)).figure,
      note(notes.join(" ")),
      note(
        outlier_bytes.length > 0 &&
          `Left out of the fit as outliers: ${outlier_bytes.map(bytes).join(", ")}.`,
      ),
    ];
  });
  return parts.length > 0 ? section("sizes", "Sizes", ...parts) : null;
}
