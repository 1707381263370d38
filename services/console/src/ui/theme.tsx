import { Moon, Sun, SunMoon } from "lucide-react";
import { useState } from "react";
import { IconButton } from "./buttons";

const STORAGE_KEY = "runyard.theme";
const ICONS = { system: SunMoon, light: Sun, dark: Moon };
const NEXT = { system: "light", light: "dark", dark: "system" } as const;

const root = document.documentElement.dataset;
root.theme = localStorage.getItem(STORAGE_KEY) ?? "system";

export function ThemeButton() {
  const [theme, setTheme] = useState(Object.values(NEXT).find((name) => name === root.theme) ?? "system");
  const cycle = () => {
    localStorage.setItem(STORAGE_KEY, (root.theme = NEXT[theme]));
    setTheme(NEXT[theme]);
  };
  return <IconButton icon={ICONS[theme]} label={`Theme: ${theme}`} onClick={cycle} />;
}
