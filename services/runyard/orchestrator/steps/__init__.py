"""What a strategy can ask of a run. Each kind of step returns its recorded result, or works and records one."""
