// The report's own words, explained where they stand.

import { element } from "./elements.js";

const MEANINGS = {
  rank: "one process of the job",
  proxy: "a rank's network thread",
  step: "one transfer from one rank to another",
  hop: "one direction of a connection between two ranks",
  α: "a step's delay, apart from its size and from queueing",
  basis: "which ends of a hop were traced",
  p99: "the α that 99 in 100 steps stay under",
  doorbell: "handing the step to the NIC",
  flight: "its time in the network",
  poll: "its wait for a proxy to notice it",
  stalled: "ready to run, and without a CPU",
  "critical path": "the chain of transfers that the whole job waited for",
  β: "the rate at which a large step's bytes move",
};

/** @typedef {keyof typeof MEANINGS} Term */

/** Those that each section uses, by its id. @type {Record<string, Term[] | undefined>} */
const TERMS_OF_SECTIONS = {
  findings: ["rank", "proxy", "step", "α"],
  steps: ["step", "α", "doorbell", "flight", "poll"],
  time: ["step", "hop", "α"],
  hops: ["hop", "step", "α", "p99", "basis"],
  spread: ["hop", "α", "p99"],
  collectives: ["step", "α"],
  threads: ["proxy", "stalled"],
  placement: ["proxy", "doorbell"],
  sizes: ["α", "β"],
  figures: ["hop", "α", "stalled"],
  ranks: ["rank", "hop", "α"],
  path: ["critical path"],
  hosts: ["stalled"],
  links: ["p99"],
};

/** @param {HTMLElement} section */
export function explainTerms(section) {
  const terms = TERMS_OF_SECTIONS[section.id]?.map((term) =>
    element("span", {}, element("dfn", {}, term), `: ${MEANINGS[term]}. `),
  );
  if (terms) section.append(element("p", { class: "terms" }, ...terms));
}
