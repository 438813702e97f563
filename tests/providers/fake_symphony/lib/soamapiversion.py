"""As in Symphony, `soamapi` cannot be found until this has been imported."""

import os
import sys

sys.path.append(os.path.join(os.path.dirname(__file__), "pythonapi"))
