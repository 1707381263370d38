import { sum } from "@/lib/format";
import { Card } from "@/ui/layout";

interface DailyProps {
  title: string;
  days: string[];
  /** Stacked, first at the bottom. A null value is a day with nothing to measure. `texts` replace `format`. */
  series: { name: string; tone: string; values: (number | null)[]; texts?: string[] }[];
  format: (value: number) => string;
  top?: number;
  /** Where a day's runs are listed. */
  link: (day: string) => string;
}

const dayName = (day = "") =>
  new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

/** A round number at or above the value, whose half is round too. */
function roundUp(value: number) {
  if (!value) return 2;
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}

export function DailyChart({ title, days, series, format, top, link }: DailyProps) {
  const ceiling = top ?? roundUp(Math.max(...days.map((_, index) => sum(series, ({ values }) => values[index] ?? 0))));
  const legend = series.map(({ name, tone }) => (
    <span key={name} className="line small muted">
      <span className={`dot ${tone}`} /> {name}
    </span>
  ));
  return (
    <Card title={title} actions={series.length > 1 && legend}>
      <div className="chart small muted">
        <div className="axis y" aria-hidden>
          {[1, 0.5, 0].map((share) => (
            <span key={share}>{format(ceiling * share)}</span>
          ))}
        </div>
        <div className="plot">
          {days.map((day, index) => {
            const present = series.flatMap(({ values, ...rest }) =>
              values[index] == null ? [] : [{ ...rest, value: values[index] }],
            );
            const label = `${dayName(day)}: ${present.map(({ name, value, texts }) => `${name} ${texts?.[index] ?? format(value)}`).join(", ") || "no runs"}`;
            return (
              <a key={day} href={link(day)} tabIndex={-1} aria-label={label} title={label}>
                {present.map(({ name, tone, value }) => (
                  <span key={name} className={tone} style={{ height: `${(value / ceiling) * 100}%` }} />
                ))}
              </a>
            );
          })}
        </div>
        <div className="axis x" aria-hidden>
          <span>{dayName(days[0])}</span>
          <span>{dayName(days.at(-1))}</span>
        </div>
      </div>
    </Card>
  );
}

/** Labelled bars, each filled to its `share` of 1. */
export function Bars({
  rows,
}: {
  rows: { label: string; text: string; share: number; tone?: string; link?: string }[];
}) {
  return rows.map(({ label, text, share, tone = "info", link }) => (
    <div key={label}>
      <p className="line">
        <span className="grow clip">{link ? <a href={link}>{label}</a> : label}</span>{" "}
        <span className="muted small">{text}</span>
      </p>
      <div className="meter">
        <span className={tone} style={{ width: `${Math.min(share, 1) * 100}%` }} />
      </div>
    </div>
  ));
}
