"""The errors that treedecode raises. Apart from `Unavailable`, a failed call changes nothing."""


class Error(Exception):
    """The base class of every treedecode error."""


class InvalidRequest(Error, ValueError):
    """An argument has the wrong type, shape or value."""


class NotFound(Error):
    """The sequence or snapshot does not exist."""


class AlreadyExists(Error):
    """The name is taken."""


class CacheFull(Error):
    """A rank has no room for the tokens."""


class Unauthorized(Error):
    """The service did not accept the token."""


class Unavailable(Error):
    """The service or a rank cannot be reached, or the store is closed."""


class SnapshotError(Error):
    """A snapshot cannot be written, or is damaged, incomplete or of a newer format."""


BY_NAME = {error.__name__: error for error in Error.__subclasses__()}
