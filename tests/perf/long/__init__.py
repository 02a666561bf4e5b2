"""loop8 with 30 turns and long messages."""

import os

os.environ["LOOP_TURNS"] = "30"
