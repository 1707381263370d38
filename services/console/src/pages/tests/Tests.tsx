import { Columns2, FlaskConical } from "lucide-react";
import { CaseService, TestState, type Test } from "@proto/cases_pb";
import { POLL, usePages } from "@/api/queries";
import { cost, count } from "@/lib/format";
import { href, navigate, useParam, useRoute } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { nameOf, TestBadge } from "./parts";
import { TestDetail } from "./TestDetail";

const isRunning = (test: Test) => test.state === TestState.RUNNING;

export function TestList({ agent }: { agent?: string }) {
  const query = usePages(CaseService.method.listTests, { agent }, (page) => page.tests, POLL);
  const [pickedParam, setPicked] = useParam("picked");
  const picked = pickedParam.split(",").filter(Boolean);
  const toggle = (id: string) =>
    setPicked((picked.includes(id) ? picked.filter((other) => other !== id) : [...picked.slice(-1), id]).join());
  return (
    <Loaded
      query={query}
      empty={
        <Empty icon={FlaskConical} title="No tests yet">
          Choose “Test” on an agent’s page.
        </Empty>
      }
    >
      {(tests) => {
        // The list is newest first, so the older test stands as the baseline.
        const pair = tests.map(({ id }) => id).filter((id) => picked.includes(id));
        return (
          <>
            <div className="row">
              <p className="grow muted">Tick two to compare the newer with the older.</p>
              <Button icon={Columns2} disabled={pair.length !== 2} onClick={() => navigate("tests", ...pair)}>
                Compare
              </Button>
            </div>
            <Table
              label="Tests"
              rows={tests}
              rowKey={(test) => test.id}
              columns={[
                {
                  title: "Test",
                  kind: "main",
                  cell: (test) => (
                    <div className="line">
                      <input
                        type="checkbox"
                        aria-label={`Compare ${test.id}`}
                        disabled={isRunning(test)}
                        checked={picked.includes(test.id)}
                        onChange={() => toggle(test.id)}
                      />
                      <div>
                        <a href={href("tests", test.id)}>
                          {nameOf(test.agent)} {test.baseline && `against ${nameOf(test.baseline)}`}
                        </a>
                        <p className="small muted">
                          {isRunning(test)
                            ? `${count(test.trialsDone)} of ${count(test.trials)} runs done`
                            : test.verdict}
                        </p>
                      </div>
                    </div>
                  ),
                },
                { title: "State", cell: (test) => <TestBadge state={test.state} /> },
                { title: "Cases", kind: "number", cell: (test) => count(test.cases) },
                {
                  title: "Runs passed",
                  kind: "number",
                  cell: ({ agent }) => (agent?.trials ? `${count(agent.passed)} of ${count(agent.trials)}` : "–"),
                },
                {
                  title: "Agent’s cost",
                  kind: "number",
                  cell: ({ agent }) => (agent?.trials ? cost(agent.usage) : "–"),
                },
                { title: "User", cell: (test) => test.user },
                { title: "Started", cell: (test) => <When time={test.createTime} /> },
              ]}
            />
          </>
        );
      }}
    </Loaded>
  );
}

export function Tests() {
  const [, id, against = ""] = useRoute().path;
  if (id) return <TestDetail key={id + against} id={id} against={against} />;
  return (
    <Page title="Tests" about="How agents did on their examples and cases.">
      <TestList />
    </Page>
  );
}
