"""Runs, their log, approvals, agents, triggers and the admin API."""
