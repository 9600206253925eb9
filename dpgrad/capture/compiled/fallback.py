"""Why a call runs eagerly although it was to be compiled."""


class NotCompiled(Exception):
    """A call cannot run compiled. It is raised before the call has changed anything, so it can be made again eagerly.

    The message is a clause that completes "The layer runs eagerly, because ...".
    """


class NotCompiledNow(NotCompiled):
    """As `NotCompiled`, for a reason that lies in this one call and not in the model, such as a batch of one."""


def summary(error: Exception) -> str:
    """Return the first line of an error of torch's, and the line of the user's code that it names, if it does."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first_line = lines[0].rstrip(".") if lines else type(error).__name__
    places = [line for line in lines if line.startswith('File "')]
    return f"{first_line} ({places[-1]})" if places else first_line
