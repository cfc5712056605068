// Runs the web worker of Perfetto's trace processor, from the folder that is the argument.
// Its requests come on standard input, and its replies go to standard output.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { runInNewContext } from "node:vm";

/** @param {string} name */
const read = (name) => readFileSync(join(process.argv[2], name));

const worker = {
  WorkerGlobalScope: Object,
  location: { href: "" },
  console: new console.Console(process.stderr),
  XMLHttpRequest: class {
    /** @type {(method: string, name: string) => void} */
    open(_, name) {
      this.response = read(name);
    }
    send() {}
  },
  crypto,
  performance,
  TextDecoder,
  Uint8Array,
};
runInNewContext(String(read("engine_bundle.js")), Object.assign(worker, { self: worker }));

// The worker does not say when it is ready. It is once nothing is left to do.
process.once("beforeExit", () => {
  const port = { postMessage: (/** @type {Uint8Array} */ reply) => process.stdout.write(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(readFileSync(0)) });
});
