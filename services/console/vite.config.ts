import { defineConfig } from "vite";

export default defineConfig({
  base: "./",
  resolve: { tsconfigPaths: true },
  server: { proxy: { "/runyard.v1.": "http://127.0.0.1:8080" } },
  build: {
    outDir: "../../gen/runyard/console",
    emptyOutDir: true,
    // The gateway's content security policy allows no data: addresses for fonts.
    assetsInlineLimit: 0,
    cssTarget: ["chrome123", "firefox120", "safari17.5"],
    license: { fileName: "assets/licenses.txt" },
    chunkSizeWarningLimit: 700,
    // The bundle is committed, so libraries get a file of their own that rarely changes.
    rolldownOptions: {
      checks: { moduleLevelDirective: false },
      output: { codeSplitting: { groups: [{ name: "libraries", test: /node_modules/ }] } },
    },
  },
});
