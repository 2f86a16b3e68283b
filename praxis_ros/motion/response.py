"""Where DROID's arm would have gone for the policy's targets.

The policy learned from a soft arm, which trailed its commands by about 30 mm. Each chunk therefore
begins by leading the arm again, and a stiff arm that obeyed at once would jump at every seam.
"""

import cv2
import numpy as np

from praxis_ros.rigs.pose import Floats

# The share of the gap to its target that DROID's arm closes in a tick, fitted to real episodes.
DROID_SHARE = 0.21
# The same mean delay together with the tick that a spline of joint commands adds.
SPLINE_SHARE = 1 / (1 / DROID_SHARE - 1)
SETTLING_ROWS = 12  # after a chunk's last row, by when 6% of the gap is left


def lagged(start: Floats, targets: Floats, share: float) -> Floats:
    """Transforms (targets, 4, 4): where an arm that begins at `start` is after each target."""
    found, here = [], start
    for target in targets:
        # For a single rotation, OpenCV takes a tenth of the time of `rigs.pose`.
        turn = cv2.Rodrigues(target[:3, :3] @ here[:3, :3].T)[0]
        rotation = cv2.Rodrigues(share * turn)[0] @ here[:3, :3]
        here = here + share * (target - here)
        here[:3, :3] = rotation
        found.append(here)
    return np.array(found)
