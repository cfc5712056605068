// Building the document. Strings only ever become text nodes.

/** @import { Table } from "./data.js" */
/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) if (child) made.append(child);
  return made;
}

/**
 * @param {string} id
 * @param {string} title
 * @param {Child[]} children
 */
export const section = (id, title, ...children) =>
  element("section", { id, tabindex: "-1" }, element("h2", {}, title), ...children);

/** @param {string | null | false} text */
export const note = (text) => (text ? element("p", { class: "note" }, text) : null);

/** @param {string} text */
export const caution = (text) => element("p", { class: "caution" }, text);

/** @param {Child[]} children */
export const columns = (...children) => element("div", { class: "columns" }, ...children);

/**
 * @param {string} summary
 * @param {Child} content
 */
export const folded = (summary, content) =>
  content ? element("details", {}, element("summary", {}, summary), content) : null;

/** A narrow screen leaves these columns out, so that the main ones are in view. */
const MINOR_COLUMNS = [
  "path",
  "basis",
  "bytes",
  "throughput",
  "α p50",
  "tid",
  "pid",
  "CPUs",
  "migrations",
  "on CPU",
  "asleep",
];

/** @param {Table | null} data */
export function table(data) {
  if (!data) return null;
  const [headings, ...rows] = data.rows;
  const classes = headings.map((heading, at) =>
    [!data.left_aligned[at] && "number", at > 0 && MINOR_COLUMNS.includes(heading) && "minor"]
      .filter(Boolean)
      .join(" "),
  );
  /** @type {(tag: "th" | "td", cells: string[]) => HTMLElement} */
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, at) => element(tag, { class: classes[at] }, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  const whole = element("table", {}, element("thead", {}, row("th", headings)), body);
  return element("div", { class: "scrolls" }, whole);
}

/** @param {[string, string][]} pairs */
export function facts(pairs) {
  const items = pairs.map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value)),
  );
  return element("dl", { class: "facts" }, ...items);
}

/**
 * A labelled list to choose from. `show` is called at once with the first choice.
 * @param {string} label
 * @param {string[]} names
 * @param {(index: number) => void} show
 */
export function chooser(label, names, show, first = 0) {
  const list = element("select", {}, ...names.map((name) => element("option", {}, name)));
  list.selectedIndex = first;
  list.addEventListener("change", () => show(list.selectedIndex));
  show(first);
  return element("label", { class: "chooser" }, label, list);
}
