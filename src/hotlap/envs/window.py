"""A window for environments that draw their own pictures."""

from typing import Any

import numpy as np

from hotlap.errors import ConfigError

TITLE, DPI = "hotlap", 100


class Window:
    """Opens at the first picture, in that picture's size."""

    def __init__(self) -> None:
        self._picture: Any = None

    def show(self, pixels: np.ndarray) -> bool:
        """Show the picture [height, width, 3], and return whether the window is still open."""
        from matplotlib import pyplot

        if self._picture is None:
            figure = pyplot.figure(TITLE, figsize=(pixels.shape[1] / DPI, pixels.shape[0] / DPI), dpi=DPI)
            if figure.canvas.required_interactive_framework is None:
                raise ConfigError("Matplotlib finds no way to open a window. Install Tk or Qt, or use --video FILE.")
            self._picture = figure.figimage(pixels)
            figure.show()
        self._picture.set_data(pixels)
        self._picture.figure.canvas.draw_idle()
        self._picture.figure.canvas.flush_events()
        return pyplot.fignum_exists(TITLE)
