import { useEffect, useRef, useState } from "react";

// About the time that it takes to notice a change and hold back a tap.
const STILL_MS = 600;
const LOOK_MS = 100;

export const OPEN_CARD = '[data-pending="true"]';

/** Where a card lies on its page, however far that is scrolled. A card that closes may shift all the others. */
function placeOf(card: Element) {
  let top = card.getBoundingClientRect().top;
  for (let frame = card.parentElement; frame; frame = frame.parentElement) top += frame.scrollTop;
  return { top, open: document.querySelectorAll(OPEN_CARD).length };
}

/**
 * Guards the buttons of a card. One that has just appeared or moved takes no click, since that was aimed at
 * whatever was there before. Put `ref` on any element in the card.
 */
export function useSteady() {
  const ref = useRef<HTMLFormElement>(null);
  const last = useRef({ top: NaN, open: 0, since: 0 });
  const [steady, setSteady] = useState(false);

  function look() {
    const card = ref.current?.closest("article");
    if (!card) return false;
    const { top, open } = placeOf(card);
    const stayed = Math.abs(top - last.current.top) < 4 && open >= last.current.open;
    last.current = { top, open, since: stayed ? last.current.since : performance.now() };
    const still = performance.now() - last.current.since >= STILL_MS;
    setSteady(still);
    return still;
  }

  useEffect(() => {
    look();
    const timer = setInterval(look, LOOK_MS);
    return () => clearInterval(timer);
  }, []);

  return { ref, steady, isSteady: look };
}
