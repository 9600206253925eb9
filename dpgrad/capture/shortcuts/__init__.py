"""Shortcuts: cheap rules that make a model's common calls without the tracer, and leave the notes that it would leave.

The tracer stays on, and sees every call that no shortcut takes. A shortcut takes only the ordinary case of its call.
For anything else it declines, before it has changed anything.
"""

# The traced classes, the interception and the shortcuts need each other, and can be loaded only in that order.
import dpgrad.capture.traced_tensors  # noqa: F401
