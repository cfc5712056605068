// The verdict and the findings, with commands ready to copy.

import { element, folded, note } from "./elements.js";
import { counted, time } from "./units.js";

/** @import { Diagnosis, Finding } from "./data.js" */

const FINDINGS_UNFOLDED = 5;
const COST_WORDS = { measured: "", "upper-bound": "up to ", estimate: "an estimated " };

/** @param {string} text */
function command(text) {
  const code = element("code", {}, text);
  const button = element("button", { type: "button", "aria-live": "polite" }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      // Some viewers deny a page the clipboard.
      getSelection()?.selectAllChildren(code);
      button.textContent = "Press Ctrl-C";
    }
  });
  button.addEventListener("blur", () => button.replaceChildren("Copy"));
  return element("span", { class: "command" }, code, button);
}

/** @param {string} text Has commands in backticks. */
const withCommands = (text) => text.split("`").map((part, at) => (at % 2 ? command(part) : part));

/**
 * @param {Finding} finding
 * @param {HTMLElement[]} links
 */
function findingCard(finding, links) {
  const { cause, severity, cost_ns, cost_basis, evidence } = finding;
  const cost = cost_ns !== null && `cost ${COST_WORDS[cost_basis ?? "measured"]}${time(cost_ns)}`;
  const advice = finding.advice.flatMap(([label, text]) => [
    element("dt", {}, label),
    element("dd", {}, ...withCommands(text)),
  ]);
  if (links.length > 0) {
    advice.push(element("dt", {}, "See"), element("dd", { class: "links" }, ...links));
  }
  const heading = element(
    "h3",
    {},
    element("span", { class: "badge" }, severity),
    element("span", { class: "cause" }, cause),
    cost && element("span", { class: "cost" }, cost),
  );
  // The first sentence says what happened, and the rest is its evidence.
  const end = evidence.includes(". ") ? evidence.indexOf(". ") + 1 : evidence.length;
  const said = element("p", {}, element("strong", {}, evidence.slice(0, end)), evidence.slice(end));
  return element(
    "article",
    { class: `finding ${severity}` },
    heading,
    said,
    element("dl", {}, ...advice),
  );
}

/**
 * @param {string} tone
 * @param {string} text
 */
export const verdictBanner = (tone, text) => element("h2", { class: `verdict ${tone}` }, text);

/**
 * @param {Diagnosis} diagnosis
 * @param {(finding: Finding) => HTMLElement[]} linksOf
 */
export function diagnosisParts({ healthy, answer, text, findings, remarks }, linksOf) {
  const worst = ["critical", "warning", "info"].find((it) =>
    findings.some((one) => one.severity === it),
  );
  const cards = findings.map((finding) => findingCard(finding, linksOf(finding)));
  const rest = cards.splice(FINDINGS_UNFOLDED);
  return [
    verdictBanner(worst ?? (healthy ? "good" : "unknown"), answer?.[0] ?? text),
    answer && element("p", { class: "answer" }, answer[1]),
    ...cards,
    rest.length > 0 &&
      folded(counted(rest.length, "more finding"), element("div", { class: "more" }, ...rest)),
    ...remarks.map(note),
  ];
}
