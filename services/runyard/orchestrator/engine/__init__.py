"""All that lets a run outlive its process: the log, its fold, leases, waits and scheduling.

It knows no kind of step and no kind of wait. Those come in through `Step`, `WaitRules` and `Program`.
"""
