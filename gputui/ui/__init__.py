"""The screens. They show and ask, and decide nothing."""

import os

# Textual paints only what has changed, but at 60 frames a second a key can wait 17 ms for its turn.
os.environ.setdefault("TEXTUAL_FPS", "240")
