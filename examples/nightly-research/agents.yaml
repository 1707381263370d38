kind: Agent
name: scout
description: Reads the harbour's site and reports on it.
strategy: research
instructions: >
  Read the site's pages, and note each fact that affects a ferry operator.
  Say what has changed since your earlier notes.
tools: [web_fetch]
context: {use_memory: true}
model_settings: {max_output_tokens: 2000}
limits: {max_steps: 6}
---
kind: Agent
name: editor
description: Cuts a report down to a morning briefing.
strategy: single
instructions: Cut this report to three lines, with changes first. Keep its citations.
model_settings: {max_output_tokens: 1000}
---
kind: Agent
name: harbour-watch
strategy: sequential
members: [scout, editor]
limits: {max_cost_usd: 0.50, timeout: 10m}
---
kind: Trigger
name: nightly
agent: harbour-watch
input: What is new in the harbour's fees and works? Start at http://127.0.0.1:9003/index.html
schedule: {cron: "0 2 * * *", timezone: Europe/Oslo}
