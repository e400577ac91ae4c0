"""What the controller gives a new worker. execnet itself carries only built-in types."""

from typing import Any


def unpack(parcel: bytes | None) -> Any:
    """None for no parcel. Only a run with workers pays for importing pickle."""
    if parcel is None:
        return None
    import pickle

    return pickle.loads(parcel)
