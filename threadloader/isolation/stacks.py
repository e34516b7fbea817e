"""Reads the stacks of other threads while they run."""

import gc
import sys
import threading
import traceback
from types import FrameType


def stack_of(thread: threading.Thread) -> list[tuple[FrameType, int]]:
    """Its frames and their lines, innermost first. Empty for the caller's own or an ended one."""
    # Python 3.11 may collect while it makes a frame's object. If a finalizer then lets that
    # thread leave the frame, the process crashes.
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle would keep the callers' variables alive
        top = frames.get(thread.ident or 0)
        return list(traceback.walk_stack(top)) if top else []
    finally:
        if was_enabled:
            gc.enable()
