// The sections of one trace's page.

import { caution, element, facts, folded, note, section, table } from "./elements.js";
import { diagnosisParts } from "./findings.js";
import { flamesSection } from "./flames.js";
import { timeSection } from "./heat.js";
import { hopsSection, spreadSection } from "./hops.js";
import { sizesSection } from "./sizes.js";
import { topology } from "./topology.js";
import { stepsSection } from "./waterfall.js";

/** @import { Finding, Report } from "./data.js" */

/** The sections that show each cause best, beside its steps. @type {[id: string, name: string, causes: RegExp][]} */
const SECTIONS_OF_CAUSES = [
  ["placement", "the placement", /numa|migration|binding|pcie/],
  ["stacks", "the stacks", /rank|mismatch/],
  ["calls", "the calls", /late-rank/],
  ["time", "α over time", /rank|contention|throttling|irq|wakeup|completion/],
  ["hops", "the hops", /link/],
];

/** @param {string[]} lines */
export const verbatim = (lines) =>
  lines.length > 0 && element("pre", { class: "scrolls" }, lines.join("\n"));

/** @param {Report} report */
function placementSection({ places, placement, kernel_work, devices }) {
  if (places.nodes.length + devices.length === 0) return null;
  const parts = [...topology(places), ...placement.map(table), ...kernel_work.map(note)];
  return section("placement", "Placement", ...parts, verbatim(devices));
}

/** @param {Pick<Report, "calls">} report */
export function callsSection({ calls }) {
  const terms =
    "A rank has waited while it was in a collective that another had not reached. " +
    "It kept the others waiting when it came last.";
  return calls.length > 0 && section("calls", "Calls", ...calls.map(table), note(terms));
}

/** @param {Pick<Report, "capture">} report */
export function captureSection({ capture }) {
  const sources = folded("Every source and its state", table(capture.sources));
  const estimates = capture.estimates.map((text) => element("p", {}, text));
  return section("capture", "Capture", facts(capture.facts), ...estimates, sources);
}

/** @param {Report} report */
export function reportSections(report) {
  const steps = report.scenes.length > 0 ? stepsSection(report.scenes) : null;
  const collectives = verbatim(report.collectives);
  const sections = [
    flamesSection(report.diagnosis),
    steps?.whole,
    timeSection(report),
    hopsSection(report.hops),
    spreadSection(report.hops.each),
    callsSection(report),
    collectives && section("collectives", "Collectives", collectives),
    report.threads &&
      section("threads", "Threads", table(report.threads), note(report.threads_cut)),
    placementSection(report),
    sizesSection(report.fits),
    captureSection(report),
  ].flatMap((it) => it || []);
  /** @param {string} cause */
  const showing = (cause) =>
    SECTIONS_OF_CAUSES.filter(
      ([id, , causes]) => causes.test(cause) && sections.some((it) => it.id === id),
    );
  // Where slow steps do not show the first finding, the section that does comes before them.
  const [first] = report.diagnosis.findings;
  if (first && (first.scenes.length === 0 || first.cause === "stalled-rank")) {
    const [id] = showing(first.cause)[0] ?? [];
    sections.sort((one, other) => Number(other.id === id) - Number(one.id === id));
  }
  /** @param {Finding} finding */
  const linksOf = ({ scenes, cause }) => [
    ...scenes.flatMap((index) => steps?.linkTo(index) ?? []),
    ...showing(cause).map(([id, name]) => element("a", { href: `#${id}` }, name)),
  ];
  const findings = [...diagnosisParts(report.diagnosis, linksOf), ...report.notices.map(caution)];
  return [element("section", { id: "findings" }, ...findings), ...sections];
}
