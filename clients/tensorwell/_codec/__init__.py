"""Python values as MessagePack, for state and for records. Nothing here is ever pickled."""

from tensorwell._codec.decoder import Decoder, decode
from tensorwell._codec.encoder import Encoder, Path, encode
from tensorwell._codec.tags import Tag

__all__ = ["Decoder", "Encoder", "Path", "Tag", "decode", "encode"]
