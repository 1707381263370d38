import { durationMs, type Duration } from "@bufbuild/protobuf/wkt";
import type { Usage } from "@proto/message_pb";

const LOCALE = "en";

export const count = (value: number | bigint) => value.toLocaleString(LOCALE);

export const plural = (value: number | bigint, noun: string) => `${count(value)} ${noun}${value == 1 ? "" : "s"}`;

export const percent = (share: number) => share.toLocaleString(LOCALE, { style: "percent", maximumFractionDigits: 1 });

/** Small amounts keep two significant digits, since one model call costs less than a cent. */
export const money = (usd = 0) =>
  usd.toLocaleString(LOCALE, {
    style: "currency",
    currency: "USD",
    ...(usd > 0 && usd < 0.1 && { minimumSignificantDigits: 2, maximumSignificantDigits: 2 }),
  });

/** A model with no price makes a cost unknown. What the others cost is then only a part of it. */
export function cost({ costUsd = 0, unpriced = false }: { costUsd?: number; unpriced?: boolean } = {}) {
  if (!unpriced) return money(costUsd);
  return costUsd ? `Unknown, over ${money(costUsd)}` : "Unknown";
}

export const totalCost = (parts: readonly ({ costUsd: number; unpriced: boolean } | undefined)[]) => ({
  costUsd: sum(parts, (part) => part?.costUsd ?? 0),
  unpriced: parts.some((part) => part?.unpriced),
});

export const tokens = (usage?: Usage) => (usage ? usage.inputTokens + usage.outputTokens : 0n);

export function elapsed(ms: number) {
  const rounded = (value: number) => Number(value.toFixed(1));
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${rounded(ms / 1000)} s`;
  return ms < 3_600_000 ? `${rounded(ms / 60_000)} min` : `${rounded(ms / 3_600_000)} h`;
}

export const duration = (value?: Duration) => (value ? elapsed(durationMs(value)) : "–");

export function bytes(size: number) {
  if (size < 1024) return `${size} B`;
  return size < 2 ** 20 ? `${(size / 1024).toFixed(1)} KiB` : `${(size / 2 ** 20).toFixed(1)} MiB`;
}

const UNITS = [
  ["year", 31_536_000],
  ["month", 2_592_000],
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;

export function relative(date: Date) {
  const seconds = (date.getTime() - Date.now()) / 1000;
  const unit = UNITS.find(([, length]) => Math.abs(seconds) >= length);
  if (!unit) return seconds > 5 ? "in under a minute" : "just now";
  return new Intl.RelativeTimeFormat(LOCALE, { style: "short" }).format(Math.round(seconds / unit[1]), unit[0]);
}

/** `UNKNOWN_OUTCOME` becomes "Unknown outcome". */
export const words = (name = "unknown") =>
  name.charAt(0).toUpperCase() + name.slice(1).toLowerCase().replaceAll("_", " ");

export const versioned = (agent: string, version: number) => (version ? `${agent}@${version}` : agent);

export const sum = <T>(items: readonly T[], value: (item: T) => number | bigint) =>
  items.reduce((total, item) => total + Number(value(item)), 0);
