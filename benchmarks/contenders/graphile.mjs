// The roles of roles.py, played by Graphile Worker. graphile.py starts this, and sends the first message.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const input = createInterface({ input: process.stdin });
input.on("close", () => process.exit(1)); // The parent is gone.
const lines = input[Symbol.asyncIterator]();
const receive = async () => JSON.parse((await lines.next()).value);
const send = (message) => console.log(JSON.stringify(message));
// In seconds, on a clock that all processes share.
const clockOffset = Number(process.hrtime.bigint()) / 1e9 - performance.now() / 1e3;
const monotonic = () => clockOffset + performance.now() / 1e3;

const { packages, role, settings, queues, batch, options } = await receive();
const require = createRequire(`${packages}/`);
const { Logger, makeWorkerUtils, run } = require("graphile-worker");
const { Pool } = require("pg");

const logger = new Logger(() => (level, message) => level === "error" && console.error(message));
const { connectionString, ...worker } = settings;
const pgPool = new Pool({ connectionString, max: 10 });
pgPool.on("error", console.error).on("connect", (client) => client.on("error", console.error));
const config = { pgPool, logger, preset: { worker } };

// This opens the pool and installs the schema, so neither is timed.
async function connect() {
  const clients = await Promise.all(range(0, pgPool.options.max).map(() => pgPool.connect()));
  clients.forEach((client) => client.release());
  return makeWorkerUtils(config);
}

function range(first, end) {
  return Array.from({ length: end - first }, (_, index) => first + index);
}

function dispatchMany(utils, numbers) {
  const queueName = (number) => (queues ? `key_${number % queues}` : undefined);
  const job = (number) => ({ identifier: "noop", payload: { number }, queueName: queueName(number) });
  return utils.addJobs(numbers.map(job));
}

const roles = {
  async filler({ jobs }) {
    const utils = await connect();
    for (let first = 0; first < jobs; first += batch) {
      await dispatchMany(utils, range(first, Math.min(first + batch, jobs)));
    }
    send("filled");
  },

  async worker({ starts, timings }) {
    const times = new Map();
    function noop({ number }) {
      times.set(number, monotonic());
      if (times.size === starts) send(timings ? [...times] : "handled");
    }
    await receive();
    await connect();
    send("ready");
    await receive();
    const runner = await run({ ...config, taskList: { noop }, parsedCronItems: [] });
    await runner.promise;
    throw new Error("graphile-worker: the worker stopped by itself");
  },

  async producer({ jobs, seconds, tasks, many }) {
    const utils = await connect();
    await Promise.all(range(0, tasks).map((number) => utils.addJob("noop", { number })));
    send(tasks);
    await receive();
    let count = 0;
    const start = monotonic();
    async function produce() {
      while (count < jobs && monotonic() - start < seconds) {
        count += many ? batch : 1;
        await (many ? dispatchMany(utils, range(count - batch, count)) : utils.addJob("noop", { number: count }));
      }
    }
    await Promise.all(range(0, tasks).map(produce));
    send([count, monotonic() - start]);
  },

  async pacer({ jobs }) {
    const utils = await connect();
    send("ready");
    await receive();
    const times = [];
    for (let number = 0; number < jobs; number++) {
      await sleep(15 + 20 * Math.random());
      times.push(monotonic());
      await utils.addJob("noop", { number });
    }
    send(times);
  },
};

await roles[role](options);
