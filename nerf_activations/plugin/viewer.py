"""What the model needs from nerfstudio's viewer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from nerfstudio.viewer.viewer_elements import ViewerControl
from torch import Tensor

if TYPE_CHECKING:
    from nerfstudio.viewer.viewer import Viewer
    from viser import ClientHandle

_VIEWER_UNITS = 10.0


class SceneView(ViewerControl):
    """Opens the viewer on the whole object, and tells which outputs it shows.

    Args:
        home: Gives the point to look at, a training camera's position, the up direction, and the object's radius
            (None if the scene has no bounds).
    """

    def __init__(self, home: Callable[[], tuple[Tensor, Tensor, Tensor, float | None]]) -> None:
        self._home = home
        self.is_open = False

    def _setup(self, viewer: Viewer) -> None:
        super()._setup(viewer)
        self.is_open = True
        self.viser_server.on_client_connect(self._aim)

    def _aim(self, client: ClientHandle) -> None:
        *points, radius = self._home()
        centre, eye, up = (point.cpu().double().numpy() for point in points)
        if radius is not None:
            narrowest = math.atan(math.tan(client.camera.fov / 2) * min(1, client.camera.aspect))
            eye = centre + (eye - centre) / np.linalg.norm(eye - centre) * radius / math.sin(narrowest)
        with client.atomic():
            client.camera.up_direction = up
            client.camera.position = eye * _VIEWER_UNITS
            client.camera.look_at = centre * _VIEWER_UNITS

    def shown_outputs(self) -> list[str]:
        if not self.is_open:
            return []
        panel = self.viewer.control_panel
        return [panel.output_render, *([panel.split_output_render] if panel.split else [])]
