// The NUMA nodes side by side, with a line for each path that crosses between them.

import { element, note } from "./elements.js";

/** @import { Chip, Places } from "./data.js" */

const SVG = "http://www.w3.org/2000/svg";

/**
 * A curve between the sides of two boxes that face each other.
 * @param {DOMRect} from
 * @param {DOMRect} to
 * @param {DOMRect} frame
 */
function remotePath(from, to, frame) {
  const [goesLeft, goesRight] = [to.right < from.left, from.right < to.left];
  const [x1, x2] = [goesLeft ? from.left : from.right, goesRight ? to.left : to.right].map(
    (x) => x - frame.left,
  );
  const [y1, y2] = [from, to].map((box) => box.top + box.height / 2 - frame.top);
  const bend = goesLeft || goesRight ? (x1 + x2) / 2 : Math.max(x1, x2) + 28;
  const path = document.createElementNS(SVG, "path");
  path.setAttribute("d", `M${x1} ${y1} C${bend} ${y1} ${bend} ${y2} ${x2} ${y2}`);
  return path;
}

/** @param {Places} places */
export function topology({ nodes, is_cut }) {
  /** @type {Map<Chip, HTMLElement>} */
  const boxes = new Map();
  /** @type {(chips: Chip[]) => HTMLElement} */
  const list = (chips) => element("ul", {}, ...chips.map(item));
  /** @type {(chip: Chip) => HTMLElement} */
  const item = (chip) => {
    const box = element(
      "div",
      { class: chip.warnings.length > 0 ? "chip remote" : "chip" },
      element("strong", {}, chip.name),
      element("span", {}, chip.details.join(" · ")),
      ...chip.warnings.map((warning) => element("em", {}, warning)),
    );
    boxes.set(chip, box);
    return element("li", {}, box, chip.children.length > 0 && list(chip.children));
  };
  /** @type {(title: string, chips: Chip[]) => HTMLElement[]} */
  const band = (title, chips) => (chips.length > 0 ? [element("h4", {}, title), list(chips)] : []);
  const cards = nodes.map(({ name, details, proxies, buffers, devices }) =>
    element(
      "div",
      { class: "node" },
      element("h3", {}, name),
      note(details.join(" · ")),
      ...band("Proxies", proxies),
      ...band("Registered buffers", buffers),
      ...band("Devices", devices),
    ),
  );
  const lines = document.createElementNS(SVG, "svg");
  lines.setAttribute("aria-hidden", "true");
  const whole = element("div", { class: "topology" }, ...cards, lines);
  const byKey = new Map([...boxes].map(([chip, box]) => [chip.key, box]));
  const pairs = [...boxes].flatMap(([chip, from]) =>
    chip.remote_paths.flatMap((key) => byKey.get(key) ?? []).map((to) => [from, to]),
  );
  new ResizeObserver(() => {
    const frame = whole.getBoundingClientRect();
    const paths = pairs.map(([from, to]) =>
      remotePath(from.getBoundingClientRect(), to.getBoundingClientRect(), frame),
    );
    lines.replaceChildren(...paths);
  }).observe(whole);
  return [
    whole,
    note(
      pairs.length > 0 &&
        "A dashed line is a path between nodes. A proxy stands where it ran longest.",
    ),
    note(is_cut && "Not all fit here, so the most remote are shown. --json has all."),
  ];
}
