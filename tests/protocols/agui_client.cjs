// A front end on the official client: it chats, approves what it is asked to, and tries again when a stream breaks.
const { HttpAgent } = require("@ag-ui/client");

const [url, key, ...said] = process.argv.slice(2);
const agent = new HttpAgent({ url, headers: { Authorization: `Bearer ${key}` } });
let broken = 0;

async function run(parameters) {
  for (;;) {
    let outcome;
    const onRunFinishedEvent = ({ event }) => void (outcome = event.outcome);
    await agent.runAgent(parameters, { onRunFinishedEvent }).catch(() => {});
    if (outcome) return outcome;
    if (++broken > 300) throw new Error("the server did not come back");
    await new Promise((done) => setTimeout(done, 200));
  }
}

(async () => {
  for (const [id, content] of said.entries()) {
    agent.addMessage({ id: `${id}`, role: "user", content });
    let outcome = await run({});
    while (outcome.type === "interrupt") {
      const approve = ({ id }) => ({ interruptId: id, status: "resolved", payload: { approved: true } });
      outcome = await run({ resume: outcome.interrupts.map(approve) });
    }
  }
  console.log(JSON.stringify({ broken, messages: agent.messages }));
})();
