// The sections of the page of several traces.

import { caution, element, note, section, table } from "./elements.js";
import { diagnosisParts } from "./findings.js";
import { flamesSection } from "./flames.js";
import { hopsSection } from "./hops.js";
import { ranksSections } from "./ranks.js";
import { callsSection, captureSection, verbatim } from "./report.js";
import { stepsSection } from "./waterfall.js";

/** @import { Cluster, Finding } from "./data.js" */

/** @param {Cluster} cluster */
export function clusterSections(cluster) {
  const steps = cluster.scenes.length > 0 ? stepsSection(cluster.scenes) : null;
  /** @param {Finding} finding */
  const linksOf = ({ scenes }) => [
    ...scenes.flatMap((index) => steps?.linkTo(index) ?? []),
    ...(cluster.ranks ? [element("a", { href: "#ranks" }, "the ranks")] : []),
  ];
  const findings = [...diagnosisParts(cluster.diagnosis, linksOf), ...cluster.notices.map(caution)];
  const collectives = verbatim(cluster.collectives);
  return [
    element("section", { id: "findings" }, ...findings),
    ...(cluster.ranks ? ranksSections(cluster.ranks, cluster.diagnosis.findings) : []),
    flamesSection(cluster.diagnosis),
    steps?.whole,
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
