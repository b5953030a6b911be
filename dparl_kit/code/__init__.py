"""Telling an edit or a patch of running code from a changed comment."""

from dparl_kit.code.description import Code, digest_of
from dparl_kit.code.earlier import EARLIER_RELEASES, EarlierCode, was_stored_as

__all__ = ["EARLIER_RELEASES", "Code", "EarlierCode", "digest_of", "was_stored_as"]
