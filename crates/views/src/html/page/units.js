// Numbers as the terminal's report shows them.

/**
 * As `toFixed`, but an exact half goes to the even digit, as in Rust.
 * @param {number} value
 * @param {number} decimals
 */
function fixed(value, decimals) {
  const isHalf = (value * 2 ** (decimals + 1)) % 2 === 1;
  const scale = 10 ** decimals;
  return (isHalf ? (2 * Math.round((value * scale) / 2)) / scale : value).toFixed(decimals);
}

/**
 * @param {number} amount
 * @param {string[]} units
 */
function scaled(amount, units) {
  let [value, unit] = [Math.abs(amount), 0];
  for (; value >= 999.5 && unit + 1 < units.length; unit++) value /= 1000;
  const decimals = unit === 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${amount < 0 ? "−" : ""}${fixed(value, decimals)} ${units[unit]}`;
}

/** @param {number} ns */
export const time = (ns) => scaled(ns, ["ns", "µs", "ms", "s"]);
/** @param {number} size */
export const bytes = (size) => scaled(size, ["B", "kB", "MB", "GB", "TB"]);
/** @param {number} perSecond */
export const rate = (perSecond) => `${bytes(perSecond)}/s`;
/** @param {number} ns */
export const moment = (ns) => `${(ns / 1e9).toFixed(6)} s`;
/** @param {number} number */
export const count = (number) => Math.round(number).toLocaleString("en");

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} share Of 1. */
export function percent(share) {
  if (share === 0) return "0 %";
  return share < 0.0005 ? "<0.1 %" : `${fixed(share * 100, share < 0.0995 ? 1 : 0)} %`;
}

/**
 * A unit's form for an axis, whose round numbers need no trailing zeros.
 * @param {(value: number) => string} unit
 * @returns {(value: number) => string}
 */
export const brief = (unit) => (value) => unit(value).replace(/\.0+ |(\.\d)0 /, "$1 ");
