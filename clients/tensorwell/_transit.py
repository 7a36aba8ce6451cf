"""Handles on their way to another process.

Note [Transit]
    `multiprocessing` pickles a worker's result, the worker drops it or exits, and only then is it
    unpickled, in a thread that cannot report an error: a pool would wait for ever. So under that
    pickler, a handle's storage is lent a short lease, which the receiver ends; and a handle that
    cannot be taken up arrives all the same, and raises when it is used. Any other pickle may never
    be loaded, or many times, so it keeps nothing alive, and fails when it is loaded.
"""

import os
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn, cast

from tensorwell._session import Address, Session
from tensorwell_core import documents
from tensorwell_core.backend import Backend
from tensorwell_core.documents import Document
from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.operations import queries


class Parcel(NamedTuple):
    """For `__reduce__` to pass on. It unpickles with that process's session and pinned handle."""

    session: Session
    handle: Handle

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.session.address, documents.of_handle(self.handle))


class Referral(NamedTuple):
    """A whole store's parcel. It unpickles with a session of its own, which may be closed."""

    session: Session

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, (self.session.address,)


@cache
def register() -> None:
    """A pickler copies these when it is made, so they must be there before any handle is."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(Parcel, _send)
    ForkingPickler.register(Referral, lambda referral: (_arrive, (referral.session.address,)))


def _send(parcel: Parcel) -> tuple[Any, ...]:
    session, handle = parcel
    lend = queries.Lend(tensor=handle, ticket=os.urandom(12).hex())
    with suppress(TensorwellError, OSError):  # a queue would drop the item, and strand its reader
        try:
            session.backend.run(lend)
        except Unavailable:  # a worker may close its store before its result is pickled
            Session.shared(session.address).backend.run(lend)
    return _receive, (session.address, documents.of_handle(handle), lend.ticket)


def _receive(address: Address, document: Document, ticket: str) -> Parcel:
    try:
        return _unpack(address, document, ticket)
    except (TensorwellError, OSError) as error:
        return Parcel(_lost(address, error), documents.to_handle(document))


def _unpack(address: Address, document: Document, ticket: str | None = None) -> Parcel:
    register()
    session = Session.shared(address)
    sent = documents.to_handle(document)
    handle = session.backend.run(queries.Attach.of(tensor=sent, ticket=ticket))
    handle.attrs = handle.attrs or sent.attrs  # the service forgets those of a former name
    handle.check_dtype()
    return Parcel(session, handle)


def _arrive(address: Address) -> Referral:
    try:
        return _follow(address)
    except (TensorwellError, OSError) as error:
        return Referral(_lost(address, error))


def _follow(address: Address) -> Referral:
    return Referral(Session.reopen(address))


def _lost(address: Address, error: Exception) -> Session:
    return Session(cast(Backend, _LostBackend(address.store_id, error)), address)


class _LostBackend:
    """Every call raises what the unpickling would have."""

    maps_memory = False

    def __init__(self, store_id: str, error: Exception) -> None:
        self.store_id = store_id
        self._kind = type(error) if isinstance(error, TensorwellError) else Unavailable
        self._cause = str(error)

    def close(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise self._kind(f"this came from another process, and was lost on the way: {self._cause}")
