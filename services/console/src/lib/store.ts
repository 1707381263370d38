import { useSyncExternalStore } from "react";

/** A value outside React that components can follow. */
export function store<T>(value: T) {
  const listeners = new Set<() => void>();
  const get = () => value;
  const subscribe = (listener: () => void) => {
    listeners.add(listener);
    return () => listeners.delete(listener);
  };
  return {
    get,
    set(next: T) {
      value = next;
      listeners.forEach((listener) => listener());
    },
    use: () => useSyncExternalStore(subscribe, get),
  };
}

/** Values by key that outlive the components which show them. Setting `undefined` removes one. */
export function keyedStore<T>() {
  const all = store(new Map<string, T>());
  return {
    size: () => all.get().size,
    set(key: string, value?: T) {
      const next = new Map(all.get());
      if (value === undefined) next.delete(key);
      else next.set(key, value);
      all.set(next);
    },
    use: all.use,
  };
}
