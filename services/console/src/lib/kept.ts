// State in the browser's storage: `sessionStorage` for this tab, `localStorage` for all of them.
import { useMemo } from "react";
import { store } from "./store";

const PREFIX = "runyard.kept.";

// What has been read or written here. It stands in where the storage is full.
const texts = new Map<string, string | null>();
const changes = store(0);

addEventListener("storage", ({ key }) => key && texts.delete(key) && changes.set(changes.get() + 1));

/** The setter takes `undefined` to forget the value. */
export function useKept<T>(storage: Storage, name: string, fallback: T) {
  const key = PREFIX + name;
  const parse = (text?: string | null) => (text ? (JSON.parse(text) as T) : fallback);
  changes.use();
  if (!texts.has(key)) texts.set(key, storage.getItem(key));
  const text = texts.get(key);

  function set(change: T | undefined | ((earlier: T) => T)) {
    const value = change instanceof Function ? change(parse(texts.get(key))) : change;
    const next = value === undefined ? null : JSON.stringify(value);
    texts.set(key, next);
    changes.set(changes.get() + 1);
    try {
      if (next) storage.setItem(key, next);
      else storage.removeItem(key);
    } catch {
      storage.removeItem(key);
    }
  }
  return [useMemo(() => parse(text), [text]), set] as const;
}

export function forgetKept() {
  for (const storage of [sessionStorage, localStorage]) {
    for (const key of Object.keys(storage)) if (key.startsWith(PREFIX)) storage.removeItem(key);
  }
}
