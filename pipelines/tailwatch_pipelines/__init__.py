"""Frames in, frames out: no database, socket or clock. Private; the public API is in `tailwatch`."""
