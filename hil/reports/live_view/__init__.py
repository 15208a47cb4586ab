"""The live view: a page in the browser that shows a run while it is in progress.

loop's events -> `LoopSampler` (a thread) -> pipe -> `server` (a process) -> page (BokehJS)
"""
