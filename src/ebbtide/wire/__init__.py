"""Frames, the handshake, connections and serialization."""
