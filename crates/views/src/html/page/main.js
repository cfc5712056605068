// Reads the embedded value, and builds the page.

import { drawChartsNow, redrawCharts } from "./chart.js";
import { clusterSections } from "./cluster.js";
import { diffSections } from "./diff.js";
import { element, note } from "./elements.js";
import { reportSections } from "./report.js";
import { explainTerms } from "./terms.js";
import { printInLight, themeButton } from "./theme.js";

/** @import { Cluster, Diff, Report } from "./data.js" */

// The chart library empties elements through innerHTML. The browser refuses it anything else.
Reflect.get(window, "trustedTypes")?.createPolicy("default", {
  createHTML: (/** @type {string} */ markup) => (markup === "" ? markup : null),
});

/** @type {Report | Cluster | Diff} */
const page = JSON.parse(document.getElementById("data")?.textContent ?? "");
/** @param {Report | Cluster} report */
const sectionsOf = (report) =>
  report.kind === "report" ? reportSections(report) : clusterSections(report);
const pageSections = page.kind === "diff" ? diffSections(page) : sectionsOf(page);
const subtitles = page.kind === "diff" ? page.traces : [page.headline, ...page.summary];
const contents = pageSections.map(({ id, firstChild }, at) =>
  element("a", { href: `#${id}` }, at === 0 ? "Verdict" : firstChild?.textContent),
);
pageSections.forEach(explainTerms);
printInLight(drawChartsNow);
document.title = `${page.title} · commprobe`;
document.body.append(
  element(
    "nav",
    {},
    element("strong", {}, "commprobe"),
    element("div", {}, ...contents),
    themeButton(redrawCharts),
  ),
  element(
    "main",
    {},
    element("header", {}, element("h1", {}, page.title), ...subtitles.map(note)),
    ...pageSections,
  ),
);
