"""Track points, a contour and their temperature through a recorded cine (`hil track`)."""

from hil.tools.track.frames import count_learning_frames, iter_estimates, read_cine_frames
from hil.tools.track.result import Tracks
from hil.tools.track.tracker import track

__all__ = ["Tracks", "count_learning_frames", "iter_estimates", "read_cine_frames", "track"]
