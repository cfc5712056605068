// The sections of the page of several traces.

import { caution, element, note, section, table } from "./elements.js";
import { diagnosisParts } from "./findings.js";
import { flamesSection } from "./flames.js";
import { hopsSection } from "./hops.js";
import { callsSection, captureSection, verbatim } from "./report.js";

/** @import { Cluster } from "./data.js" */

/** @param {Cluster} cluster */
export function clusterSections(cluster) {
  const findings = [
    ...diagnosisParts(cluster.diagnosis, () => []),
    ...cluster.notices.map(caution),
  ];
  const collectives = verbatim(cluster.collectives);
  return [
    element("section", { id: "findings" }, ...findings),
    flamesSection(cluster.diagnosis),
    ...cluster.parts.map((part) =>
      section(part.id, part.title, table(part.table), note(part.remark)),
    ),
    callsSection(cluster),
    hopsSection(cluster.hops),
    collectives && section("collectives", "Collectives", collectives),
    cluster.threads &&
      section("threads", "Threads", table(cluster.threads), note(cluster.threads_cut)),
    captureSection(cluster),
  ].flatMap((it) => it || []);
}
