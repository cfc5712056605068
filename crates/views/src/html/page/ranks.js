// Who came late and who waited, and a way to look up any rank.

import { Chart } from "./chart.js";
import { chooser, element, facts, note, section, table } from "./elements.js";
import { bandsOf, inOneCollective, overWholeTrace, rankName } from "./timeline.js";
import { count, counted, moment, time } from "./units.js";

/** @import { Finding, RankRow, Ranks } from "./data.js" */

/**
 * @param {RankRow} row
 * @param {Finding[]} findings
 */
function rankCard(row, findings) {
  const own = findings.filter((finding) => finding.rank !== null && finding.rank === row.rank);
  const hops = row.hops.map(([name, basis, steps, ...tails]) => [
    name,
    basis,
    count(steps),
    ...tails.map((ns) => (ns === null ? "-" : time(ns))),
  ]);
  const headings = ["hop", "basis", "steps", "α p50", "α p99", "α max"];
  return [
    facts([
      ["Shown", `${rankName(row)} on ${row.host}, pid ${row.pid}`],
      ["Kept others waiting", time(row.late_ns)],
      ["Waited", time(row.waited_ns)],
      ["Findings", own.map((finding) => finding.cause).join(", ") || "none"],
    ]),
    hops.length > 0 && table({ rows: [headings, ...hops], left_aligned: [true, true] }),
    note(
      row.hop_count > hops.length &&
        `These have the slowest steps of its ${counted(row.hop_count, "hop")}.`,
    ),
  ].flatMap((it) => it || []);
}

/**
 * @param {RankRow[]} rows
 * @param {string} words A rank's number, or a host's name.
 */
function lookUp(rows, words) {
  const wanted = words.trim().replace(/^rank\s*/i, "");
  const byRank = rows.findIndex((row) => String(row.rank) === wanted);
  return byRank >= 0 ? byRank : rows.findIndex((row) => row.host === wanted);
}

/**
 * @param {Ranks} ranks
 * @param {Finding[]} findings
 */
export function ranksSections(ranks, findings) {
  const { rows, episodes } = ranks;
  const blamed = findings
    .map(({ rank }) => rows.findIndex((row) => rank !== null && row.rank === rank))
    .filter((row) => row >= 0);
  const latest = rows.reduce((most, row, at) => (row.late_ns > rows[most].late_ns ? at : most), 0);
  let [chosen, episode] = [blamed[0] ?? latest, episodes[0]];
  const bands = () => bandsOf(rows, [chosen, ...blamed.slice(0, 4), episode?.late ?? chosen]);
  const hasWaits = rows.some((row) => row.late_ns + row.waited_ns > 0);
  const whole =
    hasWaits &&
    new Chart("Who kept the others waiting, and when", () => overWholeTrace(ranks, bands()));
  const one =
    episode &&
    new Chart("Each rank, from its arrival to its leaving", () =>
      inOneCollective(rows, bands(), episode),
    );

  const card = element(
    "div",
    { class: "card", "aria-live": "polite" },
    ...rankCard(rows[chosen], findings),
  );
  const search = element("input", {
    type: "search",
    id: "rank",
    placeholder: "rank or host",
    size: "14",
  });
  search.addEventListener("input", () => {
    const found = search.value ? lookUp(rows, search.value) : chosen;
    if (found < 0) return card.replaceChildren(note(`No trace has "${search.value}".`) ?? "");
    chosen = found;
    card.replaceChildren(...rankCard(rows[chosen], findings));
    for (const chart of [whole, one]) if (chart) chart.invalidate();
  });
  const pooled =
    bands().length < rows.length ? " A line of several ranks shows the worst of them." : "";
  const overview = section(
    "ranks",
    "Ranks",
    element("label", { class: "chooser" }, "Look up", search),
    whole ? whole.figure : null,
    note(
      whole
        ? `A stronger colour is a larger share of that time.${pooled}`
        : "No rank was seen to wait for another.",
    ),
    note(
      ranks.left_out > 0 &&
        `The ${counted(ranks.left_out, "rank")} that kept others waiting least are left out.`,
    ),
    card,
  );
  if (!one) return [overview];
  const names = episodes.map(
    (it) => `${it.name} at ${moment(it.start_ns)}, ${time(it.lost_ns)} lost`,
  );
  const arrival =
    "Where only transfers are seen, a rank arrives with its first send, which may have waited for its receiver.";
  const choice = chooser("Collective", names, (index) => {
    episode = episodes[index];
    one.invalidate();
  });
  return [overview, section("wait", "How the wait spread", choice, one.figure, note(arrival))];
}
