import { Graph, layout, type Point } from "@dagrejs/dagre";
import { useMemo } from "react";
import type { Agent } from "@proto/agent_pb";
import { Card } from "@/ui/layout";
import { strategyOf } from "./parts";

type Box = { name: string; kind: string; caption?: string };
/** Arrows join boxes by their positions in the list. */
type Shape = { boxes: Box[]; arrows: { from: number; to: number; label?: string }[] };

const WIDTH = 148;
const HEIGHT = 52;
const cut = (text: string, length: number) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function graphShape({ graph }: Agent): Shape {
  const { nodes = [], edges = [] } = graph ?? {};
  const position = (id: string) => nodes.findIndex((node) => node.id === id);
  return {
    boxes: nodes.map(({ id, action: { case: kind = "member", value = "" } }) => ({
      name: id,
      kind,
      caption: kind === "approval" ? kind : `${kind} ${value}`,
    })),
    arrows: edges
      .map(({ from, to, when }) => ({ from: position(from), to: position(to), label: when }))
      .filter(({ from, to }) => from >= 0 && to >= 0),
  };
}

function teamShape(agent: Agent): Shape {
  const members = agent.members.map((name) => ({ name, kind: "member" }));
  const last = members.length;
  if (!last) return { boxes: [], arrows: [] };
  const fanOut = members.map((_, index) => ({ from: 0, to: index + 1 }));
  const input = { name: "Input", kind: "terminal", caption: "" };
  const output = { name: "Output", kind: "terminal", caption: "" };
  const coordinator = { name: agent.coordinator || agent.name, kind: "coordinator" };
  switch (strategyOf(agent)) {
    case "sequential": {
      const again = agent.maxRounds > 1 ? [{ from: last, to: 1, label: `up to ${agent.maxRounds} rounds` }] : [];
      const chain = [input, ...members].map((_, index) => ({ from: index, to: index + 1 }));
      return { boxes: [input, ...members, output], arrows: [...chain, ...again] };
    }
    case "parallel": {
      const fanIn = fanOut.map(({ to }) => ({ from: to, to: last + 1 }));
      return { boxes: [input, ...members, agent.coordinator ? coordinator : output], arrows: [...fanOut, ...fanIn] };
    }
    default:
      return { boxes: [coordinator, ...members], arrows: fanOut };
  }
}

/** Unless told to `untangle` them, boxes stay in the order given. */
function arrange({ boxes, arrows }: Shape, untangle: boolean) {
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ rankdir: "LR", nodesep: 20, ranksep: 44, marginx: 8, marginy: 8 });
  boxes.forEach((_, index) => graph.setNode(`${index}`, { width: WIDTH, height: HEIGHT }));
  arrows.forEach(({ from, to, label = "" }, index) => {
    graph.setEdge(
      `${from}`,
      `${to}`,
      { width: cut(label, 30).length * 6.4, height: label ? 18 : 0, labelpos: "r", labeloffset: 2 },
      `${index}`,
    );
  });
  layout(graph, { disableOptimalOrderHeuristic: !untangle });
  return {
    ...(graph.graph() as { width: number; height: number }),
    boxes: boxes.map((box, index) => ({ ...box, ...(graph.node(`${index}`) as Point) })),
    arrows: arrows.map((arrow, index) => ({
      ...arrow,
      ...(graph.edge(`${arrow.from}`, `${arrow.to}`, `${index}`) as Point & { points: Point[] }),
    })),
  };
}

/** A line through the points, with its corners rounded. */
function curve(points: Point[]) {
  const bends = points.slice(1, -1).map(({ x, y }, index) => {
    const next = points[index + 2]!;
    return `Q${x},${y} ${(x + next.x) / 2},${(y + next.y) / 2}`;
  });
  return `M${points[0]!.x},${points[0]!.y} ${bends.join(" ")} L${points.at(-1)!.x},${points.at(-1)!.y}`;
}

export function Drawing({ agent }: { agent: Agent }) {
  const isGraph = strategyOf(agent) === "graph";
  const shape = isGraph ? graphShape(agent) : teamShape(agent);
  const drawn = useMemo(() => shape.boxes.length && arrange(shape, isGraph), [JSON.stringify(shape)]);
  if (!drawn) return null;
  const { width, height, boxes, arrows } = drawn;
  const spoken = arrows
    .map(({ from, to, label }) => `${boxes[from]?.name} to ${boxes[to]?.name} ${label ?? ""}`)
    .join("; ");
  return (
    <Card title={isGraph ? "Graph" : "Team"}>
      <div
        className="drawing"
        role="img"
        aria-label={`Flow: ${spoken || boxes.map((box) => box.name).join(", ")}`}
        tabIndex={0}
      >
        <svg viewBox={`0 0 ${width} ${height}`} style={{ maxWidth: width, minWidth: width * 0.7 }}>
          <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">
            <polygon points="0,0 8,4 0,8" />
          </marker>
          {arrows.map(({ points, label, x, y }, index) => (
            <g key={index}>
              <title>{label}</title>
              <path d={curve(points)} markerEnd="url(#arrow)" />
              {label && (
                <text className="caption" x={x} y={y}>
                  {cut(label, 30)}
                </text>
              )}
            </g>
          ))}
          {boxes.map(({ name, kind, caption = kind, x, y }, index) => (
            <g key={index} className={`is-${kind}`} transform={`translate(${x} ${y})`}>
              <title>{`${name} ${caption}`}</title>
              <rect x={-WIDTH / 2} y={-HEIGHT / 2} width={WIDTH} height={HEIGHT} rx={caption ? 10 : HEIGHT / 2} />
              <text y={caption ? -8 : 0}>{cut(name, 18)}</text>
              <text className="caption" y={10}>
                {cut(caption, 22)}
              </text>
            </g>
          ))}
        </svg>
      </div>
    </Card>
  );
}
