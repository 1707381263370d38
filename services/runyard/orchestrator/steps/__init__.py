"""The kinds of step. Each says how it is recorded, and what a takeover and the run's end do with an open one."""
