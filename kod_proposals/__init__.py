"""Finds the objects in a video, and lists each once with its best crop."""

import pkgutil

# In a ROS workspace, the generated `msg` and `srv` packages may be in another directory of this name.
__path__ = pkgutil.extend_path(__path__, __name__)
