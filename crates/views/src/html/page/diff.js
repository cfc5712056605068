// The sections of the page that compares two traces.

import { Chart, stackedBars } from "./chart.js";
import { caution, columns, element, facts, note, section, table } from "./elements.js";
import { diagnosisParts, verdictBanner } from "./findings.js";
import { ALARM, CAUSE_COLOURS, PHASE_COLOURS } from "./theme.js";
import { count, percent, time } from "./units.js";

/** @import { Diff, Measure } from "./data.js" */

const SIDES = /** @type {const} */ (["before", "after"]);
/** @type {Record<string, string | undefined>} */
const VERDICT_TONES = { better: "good", worse: "critical" };

/**
 * Two bars for each subject that has any measure.
 * @param {string} title
 * @param {[name: string, measures: Record<string, Measure>][]} subjects
 * @param {Record<string, string>} colours
 * @param {string} quantity
 * @param {(value: number) => string} unit
 */
function pairedBars(title, subjects, colours, quantity, unit) {
  const measured = subjects.filter(([, measures]) => Object.keys(measures).length > 0);
  const rows = measured.flatMap(([name, measures]) =>
    SIDES.map((side) => ({
      name: `${side}: ${name}`,
      parts: Object.fromEntries(Object.entries(measures).map(([part, it]) => [part, it[side]])),
    })),
  );
  return (
    rows.length > 0 &&
    new Chart(title, () => stackedBars(rows, colours, quantity, unit, {}, true)).figure
  );
}

/** @param {Diff} diff */
export function diffSections(diff) {
  const { hops, threads, steps_per_second: speed } = diff;
  const verdict = element(
    "section",
    { id: "findings" },
    verdictBanner(VERDICT_TONES[diff.verdict] ?? "unknown", diff.verdict_text),
    ...diff.changes.map((change) => element("p", {}, change)),
    speed && facts(SIDES.map((side) => [`All hops, ${side}`, `${count(speed[side])} steps/s`])),
    ...diff.warnings.map(caution),
  );
  const mean = "mean time in a step";
  const byPhase = pairedBars(
    "Mean α by phase",
    hops.map((hop) => [hop.name, hop.phases]),
    PHASE_COLOURS,
    mean,
    time,
  );
  const byCause = pairedBars(
    "Mean α by cause",
    hops.map((hop) => [hop.name, hop.causes]),
    CAUSE_COLOURS,
    mean,
    time,
  );
  const stalls = pairedBars(
    "Runnable, and off the CPU",
    threads.flatMap(({ name, stalled_share: stalled }) => (stalled ? [[name, { stalled }]] : [])),
    { stalled: ALARM },
    "share of the time",
    percent,
  );
  const diagnoses = diff.diagnoses.map((diagnosis, side) =>
    element("div", {}, element("h4", {}, SIDES[side]), ...diagnosisParts(diagnosis, () => [])),
  );
  return [
    verdict,
    (byPhase || byCause) && section("hops", "Hops", columns(byPhase, byCause)),
    stalls && section("threads", "Threads", stalls),
    section("figures", "Figures", table(diff.table), ...diff.remarks.map(note)),
    section("diagnoses", "Findings", columns(...diagnoses)),
  ].flatMap((it) => it || []);
}
