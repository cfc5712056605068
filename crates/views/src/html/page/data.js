// The value that the Rust side embeds in the page. Times are nanoseconds since the trace began.

/** @typedef {{ rows: string[][], left_aligned: boolean[] }} Table Its first row is the headings. */
/** @typedef {Record<string, number>} Parts */

/**
 * @typedef {object} Finding
 * @property {string} cause
 * @property {number | null} rank
 * @property {"info" | "warning" | "critical"} severity
 * @property {number | null} cost_ns
 * @property {"measured" | "upper-bound" | "estimate" | null} cost_basis
 * @property {string} evidence
 * @property {[label: string, text: string][]} advice
 * @property {number[]} scenes
 */
/** @typedef {{ healthy: boolean | null, answer: [headline: string, explanation: string] | null, text: string, remarks: string[], findings: Finding[], flames: Flame[] }} Diagnosis */
/** @typedef {{ depth: number, start: number, share: number, others: number, name: string, own: boolean }} Bar */
/** @typedef {{ is_blamed: boolean, ranks: string, bars: Bar[] }} Flame */

/**
 * @typedef {object} Step
 * @property {number} start_ns
 * @property {number} alpha_ns
 * @property {number | null} bytes
 * @property {Parts} phases
 * @property {Parts | null} causes
 * @property {string | null} culprit
 * @property {boolean} estimated
 * @property {boolean} perturbed
 */
/** @typedef {[name: string, start: number, end: number]} Stage */
/** @typedef {{ is_spotlit: boolean, alpha_ns: number, stages: Stage[] }} LaneStep */
/** @typedef {{ cpu: number, kind: "own" | "job" | "other" | "interrupt" | "short" | "idle" | "unrecorded", name: string, span: number[] }} Turn */
/**
 * @typedef {object} Scene
 * @property {string} name
 * @property {Step} step
 * @property {number[]} span
 * @property {{ name: string, steps: LaneStep[] }[]} lanes
 * @property {Turn[]} turns
 * @property {boolean} is_thinned
 */

/** @typedef {{ column_ns: number, rows_per_decade: number, cells: [column: number, row: number, steps: number][] }} TimeMap */
/**
 * @typedef {object} Alpha
 * @property {number | null} p50
 * @property {number | null} p99
 * @property {number | null} total
 * @property {Parts} phases
 * @property {Parts | null} causes
 * @property {Record<string, { steps: number }>} phase_spread
 * @property {{ from_ns: number, to_ns: number, steps: number }[]} histogram
 */
/** @typedef {{ name: string, alpha_ns: Alpha, curve: [percent: number, ns: number][], over_time: TimeMap }} Hop */
/** @typedef {{ ends: string[], cells: [from: number, to: number, p99: number, max: number, hops: number][], is_cut: boolean }} Matrix */
/**
 * @typedef {object} Hops
 * @property {Hop[]} each
 * @property {string | null} cut
 * @property {Table} overview
 * @property {Table | null} phases
 * @property {Table | null} causes
 * @property {Table | null} sides
 * @property {Matrix} matrix
 */

/** @typedef {{ key: string, name: string, details: string[], warnings: string[], remote_paths: string[], children: Chip[] }} Chip */
/** @typedef {{ name: string, details: string[], proxies: Chip[], buffers: Chip[], devices: Chip[] }} NumaNode */
/** @typedef {{ nodes: NumaNode[], is_cut: boolean }} Places */

/** @typedef {{ from_bytes: number, to_bytes: number, latency_us: number, us_per_byte: number }} Segment */
/**
 * @typedef {object} Fit
 * @property {number | null} alpha_us
 * @property {number | null} beta_gb_s
 * @property {Segment[]} segments
 * @property {number[]} outlier_bytes
 * @property {string[]} notes
 */
/** @typedef {{ name: string, rows: { size: number, time_us: number }[], fit: Fit }} Sweep */

/**
 * @typedef {object} Report
 * @property {"report"} kind
 * @property {string} title
 * @property {string} headline
 * @property {string[]} summary
 * @property {string[]} notices
 * @property {number} duration_ns
 * @property {Diagnosis} diagnosis
 * @property {Scene[]} scenes
 * @property {[basis: string, map: TimeMap][]} over_time
 * @property {Hops} hops
 * @property {Table | null} threads
 * @property {string | null} threads_cut
 * @property {Places} places
 * @property {Table[]} placement
 * @property {string[]} kernel_work
 * @property {string[]} devices
 * @property {Table[]} calls
 * @property {string[]} collectives
 * @property {Sweep[]} fits
 * @property {{ facts: [string, string][], estimates: string[], sources: Table }} capture
 */

/**
 * @typedef {object} RankRow
 * @property {number | null} rank
 * @property {string} host
 * @property {number} pid
 * @property {number} late_ns
 * @property {number} waited_ns
 * @property {number[]} late Per cent of each column.
 * @property {number[]} waited
 * @property {[name: string, basis: string, steps: number, ...tails: (number | null)[]][]} hops
 * @property {number} hop_count
 */
/** @typedef {{ name: string, start_ns: number, lost_ns: number, late: number | null, visits: [row: number, from: number, to: number][] }} Episode */
/** @typedef {{ column_ns: number, rows: RankRow[], episodes: Episode[], left_out: number }} Ranks */

/**
 * @typedef {{ id: string, title: string, table: Table, remark: string }} Part
 * @typedef {"title" | "headline" | "summary" | "notices" | "diagnosis" | "scenes" | "hops"} Leading
 * @typedef {"threads" | "threads_cut" | "calls" | "collectives" | "capture"} Trailing
 * @typedef {Pick<Report, Leading | Trailing> & { kind: "cluster", parts: Part[], ranks: Ranks | null }} Cluster
 */

/** @typedef {{ before: number, after: number }} Measure */
/** @typedef {{ name: string, phases: Record<string, Measure>, causes: Record<string, Measure> }} HopChange */
/**
 * @typedef {object} Diff
 * @property {"diff"} kind
 * @property {string} title
 * @property {string[]} traces
 * @property {string} verdict
 * @property {string} verdict_text
 * @property {string[]} changes
 * @property {string[]} warnings
 * @property {Measure | null} steps_per_second
 * @property {HopChange[]} hops
 * @property {{ name: string, stalled_share: Measure | null }[]} threads
 * @property {Table | null} table
 * @property {string[]} remarks
 * @property {Diagnosis[]} diagnoses
 */

export {};
