"""The pool and all that runs it: driver, scheduler, placement, metrics and jobs."""
