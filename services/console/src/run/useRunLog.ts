import { createClient } from "@connectrpc/connect";
import { useEffect, useRef, useState } from "react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { refresh } from "@/api/queries";
import { credential, isTransient, transport } from "@/api/transport";
import { tabVisible } from "@/lib/browser";
import { EMPTY_LOG, fold } from "./log";

const orchestrator = createClient(OrchestratorService, transport);
const MAX_PAUSE_MS = 5000;
// The gateway sends an empty event every 15 s, so a stream this quiet is dead.
const SILENCE_MS = 40_000;

export type Watched = ReturnType<typeof useRunLog>;

/**
 * Follows one run to its end, and rejoins by sequence whenever the stream breaks. A browser allows six
 * connections to a host over all its tabs, so a hidden tab lets its stream go.
 */
export function useRunLog(id: string, enabled = true) {
  const [log, setLog] = useState(EMPTY_LOG);
  const [broken, setBroken] = useState(false);
  const [error, setError] = useState<unknown>();
  const latest = useRef(log);
  const active = tabVisible.use() && enabled;

  useEffect(() => {
    if (!active) return;
    const leaving = new AbortController();
    const { signal } = leaving;
    let pause = 0;

    async function watch() {
      // After a break, the last event is asked for again: its arrival shows that the stream is back.
      const { sequence } = latest.current;
      const afterSequence = sequence && sequence - 1n;
      const silence = new AbortController();
      const watchdog = () => setTimeout(() => silence.abort(), SILENCE_MS);
      let timer = watchdog();
      const openedWith = credential.get();
      try {
        const options = { signal: AbortSignal.any([signal, silence.signal]) };
        for await (const event of orchestrator.watchRun({ id, afterSequence }, options)) {
          clearTimeout(timer);
          timer = watchdog();
          pause = 0;
          setBroken(false);
          if (!event.sequence || event.sequence > sequence) setLog((latest.current = fold(latest.current, event)));
        }
      } catch (failure) {
        // A stream ends when its token expires, and by then the session may have a new one.
        const renewed = credential.get() !== openedWith;
        if (!signal.aborted && !silence.signal.aborted && !isTransient(failure) && !renewed) throw failure;
      } finally {
        clearTimeout(timer);
      }
    }

    async function follow() {
      while (!latest.current.finished && !signal.aborted) {
        await watch();
        if (signal.aborted || latest.current.finished) return;
        setBroken(true);
        pause = Math.min(pause * 2 || 250, MAX_PAUSE_MS);
        await new Promise((resume) => setTimeout(resume, pause));
      }
    }

    follow().catch(setError);
    return () => leaving.abort();
  }, [id, active]);

  // At these moments the run's totals, the approval queue and the conversation list change.
  useEffect(() => {
    if (log.waiting || log.finished || error) void refresh();
  }, [log.waiting, log.finished, error]);

  return { log, broken: broken && !error, error };
}
