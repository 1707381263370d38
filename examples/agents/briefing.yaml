# A plan over the documents that the tenant shares, every weekday morning.
kind: Agent
name: briefing
description: Answers a broad question by planning several searches.
instructions: Search for each part of the question on its own, then sum up with citations.
strategy: plan
tools: [document_search, calculator]
---
kind: Trigger
name: morning-briefing
agent: briefing
user: reports
input: Which deadlines and open risks do our documents name?
schedule: {cron: "0 7 * * MON-FRI", timezone: Europe/Oslo}
overlap: skip
